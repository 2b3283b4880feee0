"""An encoder's call in another layout, split into the two halves that a pre-hook and a hook can run."""

from functools import partial
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import nn

from pymmperf._utils import versions
from pymmperf.balance.encoder.arguments import Arguments, Parameters
from pymmperf.balance.encoder.call import EncoderCall
from pymmperf.balance.encoder.outputs import Leaf, find_leaves, label_of
from pymmperf.balance.encoder.runner import EncoderRunner
from pymmperf.balance.encoder.spec import EncoderSpec
from pymmperf.balance.plans import Assignment, Items, Placement
from pymmperf.balance.rows import Rows, lengths_of
from pymmperf.compat import _host
from pymmperf.compat.mindspeed._states import change_parallel_state, stored_state, using_state
from pymmperf.distributed.groups import resolve_group, separate_group
from pymmperf.distributed.metadata import all_gather_metadata
from pymmperf.layouts.config import DECODER
from pymmperf.layouts.layout import DIMS, own_group_among
from pymmperf.ops.checks import IntArray
from pymmperf.ops.rank_table.balance import sum_by_rank, turns_of


def _frames(arguments: dict[Any, Any]) -> Any:
    return [1] * len(arguments[0]) if arguments.get(1) is None else (arguments[1] != 0).flatten(1).sum(1)


_SPECS = {
    # Any usual merge size divides the dummy item's sides.
    "image_encoder": EncoderSpec(inputs={0: Rows()}, sizes=1, blank=(1, 12, 12)),
    "audio_encoder": EncoderSpec(inputs={0: Rows(1, pad_dim=-1), 1: Rows(1, pad_dim=-1)}, sizes=_frames, blank=16),
}


def _assign_in_runs(placement: Placement, items: Items, by_owner: bool) -> Assignment:
    """MindSpeed-MM's assignment: the pooled items in runs of ceil(items / replicas).

    With `by_owner`, each owner's items are split separately. That is the same for equal counts, and no replica
    then mixes owners.
    """
    owners, (each, left_over) = items.owners, divmod(placement.encoder_count, len(placement.owners))
    if by_owner and not left_over:
        encoders = owners * each + turns_of(owners) // -(-np.bincount(owners)[owners] // each)
    else:
        encoders = np.arange(len(owners)) // max(1, -(-len(owners) // placement.encoder_count))
    return Assignment(encoders, encoders)


class Crossing:
    """Nothing describes the encoder's output here, so a second all-gather tells how its rows divide."""

    def __init__(self, name: str, placement: Placement, group: dist.ProcessGroup) -> None:
        self._name = name
        self._runner = EncoderRunner(name, _SPECS[name], placement, group, context=partial(using_state, name))
        self._open: list[tuple[Any, ...] | None] = []

    def enter(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        self._open.append(None)
        change_parallel_state(DECODER)
        module = module if isinstance(module, nn.Module) else nn.Sequential()
        parameters = Parameters.of(module, ())
        has_counts = len(args) == 3 and list(parameters.positional[2:3]) in ([], ["text_img_num"])
        self._runner.planner = partial(_assign_in_runs, by_owner=has_counts or self._name == "audio_encoder")
        if has_counts:  # They keep owners apart in the original. Here the owners are known without them.
            args = (*args[:2], None)[: 2 + len(parameters.positional[2:3])]
        arguments = Arguments(parameters, args, kwargs)
        call = self._runner.plan(module, arguments)
        call.widths = call.items.widths.max(axis=0)  # Padded outputs are then alike on all ranks.
        self._open[-1] = call, self._runner.dispatch(call, module, arguments)
        change_parallel_state(self._name)
        return arguments

    def leave(self, module: Any, output: Any) -> Any:
        """`output` is None if the encoder or the pre-hook has raised."""
        change_parallel_state(DECODER)
        if not self._open:
            raise RuntimeError(f"the forward hook of {self._name} ran without its pre-hook")
        if (opened := self._open.pop()) is None or output is None:
            return None
        (call, scope), runner = opened, self._runner
        with all_gather_metadata(runner.group) as metadata:
            leaves = find_leaves(runner.spec, output)
            metas = [(str(Rows().checked_meta(label_of(path), x, None)), x.requires_grad) for path, _, x in leaves]
            metadata.same[f"the output of {self._name}, with its requires_grad,"] = metas
            metadata.sizes = [len(leaf.tensor) for leaf in leaves]
        totals = np.stack([metadata.all_sizes[rank] for rank in runner.placement.stages[-1, :, 0, 0]], axis=1)
        lengths = [_divide_rows(module, call, *each) for each in zip(leaves, totals, strict=True)]
        return runner.combine(call, output, leaves, scope, lengths)


def _divide_rows(module: Any, call: EncoderCall, leaf: Leaf, totals: IntArray) -> IntArray:
    """Each item's output rows, from each replica's total. Only the sums by replica and owner matter."""
    lengths, encoders, owners = lengths_of(call.items.sizes), call.assignment.after, call.items.owners
    totals = totals * (np.bincount(encoders, minlength=len(totals)) > 0)  # Dummy items do not count.
    if not ((np.diff(encoders) == 0) & (np.diff(owners) != 0)).any():
        return totals[encoders] * (turns_of(encoders) == 0)
    rules = [lengths * totals.sum() // max(1, lengths.sum()), np.full_like(lengths, totals.sum() // len(lengths))]
    for part in module.modules() if isinstance(module, nn.Module) else ():
        if (output_lengths := versions.audio_length_rule(part)) is not None:
            found = output_lengths(torch.from_numpy(lengths))
            rules.insert(0, np.asarray(found[-1] if isinstance(found, tuple) else found))
    for rows in rules:
        if np.array_equal(sum_by_rank(rows, encoders, len(totals)), totals):
            return rows
    raise ValueError(
        f"{label_of(leaf.path)} has {totals.tolist()} rows on the encoder's replicas, some of which serve several "
        "decoder replicas, and no known rule divides them; use pymmperf.ModuleLayouts with an EncoderSpec"
    )


def _groups_of(name: str) -> list[dist.ProcessGroup]:
    return [_host.group(dim, stored_state(module)) for module in (DECODER, name) for dim in DIMS]


def _make_crossing(name: str) -> Crossing | str:
    """Return the crossing, or why there is none. Every rank calls this."""
    with all_gather_metadata(resolve_group(None)) as metadata:
        metadata.sizes = [group.rank() for group in _groups_of(name)]
    places = np.stack(metadata.all_sizes).reshape(-1, 2, len(DIMS))
    grids = []
    for module, coordinates in zip((DECODER, name), places.swapaxes(0, 1), strict=True):
        grid = np.full(coordinates.max(axis=0) + 1, -1)
        grid[tuple(coordinates.T)] = np.arange(len(places))
        if grid.size != len(places) or (grid < 0).any():
            sizes = dict(zip(DIMS, grid.shape, strict=True))
            raise ValueError(f"the groups of {module}, of sizes {sizes}, do not make up {len(places)} ranks")
        grids.append(grid)
    decoder, encoder = grids
    if len(encoder) == 1:
        # All stages of the decoder call the encoder. They are listed among its cp ranks, but their gradients add up.
        owners = decoder.swapaxes(0, 1).reshape(1, decoder.shape[1], -1, decoder.shape[3])
        return Crossing(name, Placement(owners, encoder, gradient_scale=len(decoder)), separate_group(None))
    if (places[:, 0, 0] != places[:, 1, 0]).any():
        return (
            f"the hooks need {name} with pp 1 or on the same pipeline stages as {DECODER}, but they have pp "
            f"{len(encoder)} and {len(decoder)}; pymmperf.ModuleLayouts allows any"
        )
    # Only some stages call the encoder, so each stage is a job of its own.
    stages, stage = np.sort(decoder.reshape(len(decoder), -1)), places[dist.get_rank(), 0, 0]
    decoder, encoder = (np.searchsorted(stages[stage], grid[stage : stage + 1]) for grid in grids)
    return Crossing(name, Placement(decoder, encoder), own_group_among(stages))


_crossings: dict[str, tuple[list[dist.ProcessGroup], Crossing | str]] = {}


def prepare(name: str) -> Crossing | str:
    """Made anew, by all ranks, whenever the stored states have other groups."""
    if name not in _crossings or _crossings[name][0] != _groups_of(name):
        _crossings[name] = _groups_of(name), _make_crossing(name)
    return _crossings[name][1]


def crossing_of(name: str) -> Crossing:
    """Raises only now, since a state may have been stored for an encoder that the model lacks."""
    if isinstance(crossing := prepare(name), str):
        raise ValueError(crossing)
    return crossing
