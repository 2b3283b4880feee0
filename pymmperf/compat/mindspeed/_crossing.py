"""An encoder's call in another layout, split into the two halves that a pre-hook and a hook can run."""

from functools import partial
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import nn

from pymmperf.balance.costs import FloatArray
from pymmperf.balance.encoder.arguments import Arguments, Parameters
from pymmperf.balance.encoder.call import Call
from pymmperf.balance.encoder.outputs import Leaf, find_leaves, label_of, with_tensors
from pymmperf.balance.encoder.placement import Placement
from pymmperf.balance.encoder.runner import Runner
from pymmperf.balance.encoder.spec import EncoderSpec
from pymmperf.balance.rows import Rows, lengths_of
from pymmperf.comm.groups import resolve_group, separate_group
from pymmperf.comm.sizes import SizeExchange
from pymmperf.compat import _host
from pymmperf.compat.mindspeed._states import change_parallel_state, stored_state, using_state
from pymmperf.layouts.config import DECODER
from pymmperf.layouts.layout import DIMS, own_group_among
from pymmperf.ops.checks import IntArray
from pymmperf.ops.rank_table.balance import turns_of


def _frames(arguments: dict[Any, Any]) -> Any:
    return [1] * len(arguments[0]) if arguments.get(1) is None else (arguments[1] != 0).flatten(1).sum(1)


_SPECS = {
    # Any usual merge size divides the blank's sides.
    "image_encoder": EncoderSpec(inputs={0: Rows()}, sizes=1, blank=(1, 12, 12)),
    "audio_encoder": EncoderSpec(inputs={0: Rows(1, pad_dim=-1), 1: Rows(1, pad_dim=-1)}, sizes=_frames, blank=16),
}


class _Runs(Placement):
    """MindSpeed-MM's cut: the pooled items in runs of ceil(items / replicas)."""

    def unbalanced(self, owners: IntArray) -> IntArray:
        return np.arange(len(owners)) // max(1, -(-len(owners) // self.encoder_count))

    def balanced(self, start: IntArray, costs: FloatArray, sizes: IntArray, tolerance: float) -> IntArray:
        return start


class _RunsByOwner(_Runs):
    """The same for equal counts, but no replica mixes owners. Its output then needs no dividing."""

    def unbalanced(self, owners: IntArray) -> IntArray:
        each, left_over = divmod(self.encoder_count, len(self.owners))
        if left_over:
            return super().unbalanced(owners)
        return owners * each + turns_of(owners) // -(-np.bincount(owners)[owners] // each)


class _HookCall(Call):
    def _held_widths(self) -> IntArray:
        return self.items.widths.max(axis=0)  # Padded outputs are then alike on all ranks.


class Crossing(Runner):
    """Nothing describes the encoder's output here, so a second exchange of sizes tells how its rows divide."""

    call_type = _HookCall

    def __init__(self, name: str) -> None:
        """Every rank makes it."""
        placement = (_Runs if name == "image_encoder" else _RunsByOwner)(*_arrange(name))
        super().__init__(name, _SPECS[name], placement, context=partial(using_state, name))
        self._module_name, self.groups = name, _groups_of(name)
        self._open: list[tuple[Any, ...] | None] = []

    def enter(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        self._open.append(None)
        change_parallel_state(DECODER)
        module = module if isinstance(module, nn.Module) else nn.Sequential()
        parameters = Parameters.of(module, ())
        # The images' owners are known here without the count of them in each sample.
        if len(args) == 3 and list(parameters.positional[2:3]) in ([], ["text_img_num"]):
            args = (*args[:2], None)[: 2 + len(parameters.positional[2:3])]
        arguments, call, _, scope = self._begin(module, parameters, args, kwargs)
        self._open[-1] = call, scope
        change_parallel_state(self._module_name)
        return arguments

    def leave(self, module: Any, output: Any) -> Any:
        """`output` is None if the encoder or the pre-hook has raised."""
        change_parallel_state(DECODER)
        if not self._open:
            raise RuntimeError(f"the forward hook of {self._module_name} ran without its pre-hook")
        if (opened := self._open.pop()) is None or output is None:
            return None
        call, scope = opened
        leaves: list[Leaf] = []

        def describe() -> tuple[Any, Any]:
            leaves[:] = find_leaves(self.spec, output)
            forms = [(str(Rows().form(label_of(path), x, None)), x.requires_grad) for path, _, x in leaves]
            return forms, [_divide_rows(module, call, leaf) for leaf in leaves]

        gathered = self.placement.exchange.gather_with_form(describe)
        gathered.agreed(list, f"the output of {self._module_name}, with its requires_grad,")
        rows = np.zeros((len(leaves), len(call.encoders)), dtype=np.int64)
        by_replica = [gathered.values[rank].reshape(len(leaves), -1) for rank in self.placement.speakers]
        rows[:, np.argsort(call.encoders, kind="stable")] = np.concatenate(by_replica, axis=1)
        features, returned = call.return_features(leaves, [scope.anchor], rows)
        scope.open_after(returned)
        self._remember(call)
        return with_tensors(output, leaves, features)


def _divide_rows(module: Any, call: Call, leaf: Leaf) -> IntArray:
    """The output rows of each item that this rank has encoded. Only each owner's total matters."""
    lengths, owners, total = (
        lengths_of(call.items.sizes[call.encoded]),
        call.items.owners[call.encoded],
        len(leaf.tensor),
    )
    if len(set(owners.tolist())) <= 1:
        return total * (np.arange(len(owners)) == 0)
    guesses = []
    for part in module.modules() if isinstance(module, nn.Module) else ():
        if (output_lengths := getattr(part, "_get_feat_extract_output_lengths", None)) is not None:
            found = output_lengths(torch.from_numpy(lengths))
            guesses.append(np.asarray(found[-1] if isinstance(found, tuple) else found))
    if total == len(lengths):
        guesses.append(np.ones_like(lengths))
    if total and not (lengths * total % lengths.sum()).any():
        guesses.append(lengths * total // lengths.sum())
    guesses.append(np.full_like(lengths, total // len(lengths)))
    if (rows := next((guess for guess in guesses if guess.sum() == total), None)) is None:
        raise ValueError(
            f"{label_of(leaf.path)} has {total} rows for items of lengths {lengths.tolist()}, which belong to several "
            "decoder replicas, and no known rule divides them; use pymmperf.ModuleLayouts with an EncoderSpec"
        )
    return rows


def _groups_of(name: str) -> list[dist.ProcessGroup]:
    return [_host.group(dim, stored_state(module)) for module in (DECODER, name) for dim in DIMS]


def _arrange(name: str) -> tuple[IntArray, IntArray, dist.ProcessGroup]:
    """The decoder's and the encoder's ranks as [pp, dp, cp, tp], and their group."""
    exchange = SizeExchange(resolve_group(None))
    places = np.stack(exchange.gather(lambda: [group.rank() for group in _groups_of(name)])).reshape(-1, 2, len(DIMS))
    grids = []
    for module, coordinates in zip((DECODER, name), places.swapaxes(0, 1), strict=True):
        grid = np.full(coordinates.max(axis=0) + 1, -1)
        grid[tuple(coordinates.T)] = np.arange(len(places))
        if grid.size != len(places) or (grid < 0).any():
            sizes = dict(zip(DIMS, grid.shape, strict=True))
            raise ValueError(f"the groups of {module}, of sizes {sizes}, do not make up {len(places)} ranks")
        grids.append(grid)
    if len(grids[0]) == len(grids[1]) == 1:
        return grids[0], grids[1], separate_group(None)
    if (places[:, 0, 0] != places[:, 1, 0]).any():
        raise ValueError(
            f"the hooks need {name} and {DECODER} on the same pipeline stages, but they have pp {len(grids[1])} and "
            f"{len(grids[0])}; pymmperf.ModuleLayouts allows any"
        )
    # Only some stages call the encoder, so each stage is a job of its own.
    stages, stage = np.sort(grids[0].reshape(len(grids[0]), -1)), places[dist.get_rank(), 0, 0]
    decoder, encoder = (np.searchsorted(stages[stage], grid[stage : stage + 1]) for grid in grids)
    return decoder, encoder, own_group_among(stages)


_crossings: dict[str, Crossing] = {}


def crossing_of(name: str) -> Crossing:
    """Made anew, by all ranks, whenever the stored states have other groups."""
    if name not in _crossings or _crossings[name].groups != _groups_of(name):
        _crossings[name] = Crossing(name)
    return _crossings[name]
