"""Making every rank call each encoder equally often and in one order, whatever its own batch holds."""

import zlib
from collections.abc import Callable, Hashable, Mapping
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from pymmperf._utils.eager import run_eagerly
from pymmperf._utils.overrides import Override
from pymmperf._utils.tree import tensors_in
from pymmperf._utils.upload import upload
from pymmperf._utils.versions import takes_return_dict
from pymmperf.balance.encoder.arguments import Arguments, Parameters
from pymmperf.balance.encoder.dummy import run_dummy
from pymmperf.balance.encoder.inputs import item_table
from pymmperf.balance.encoder.piece_call import Cutting
from pymmperf.balance.encoder.runner import Announcement, EncoderRunner, is_training
from pymmperf.balance.plans import Placement
from pymmperf.balance.report import BalanceReport
from pymmperf.balance.rows import read_sizes
from pymmperf.integrations.transformers.batch import present_modalities
from pymmperf.integrations.transformers.family import ModelFamily, Tower, resolve
from pymmperf.integrations.transformers.unused import find_unused, is_sharded, parameters_of
from pymmperf.integrations.transformers.vision.host import OnHost
from pymmperf.ops.checks import IntArray


class TowerPlan(NamedTuple):
    """The calls that every rank makes of one encoder in one forward pass."""

    announcements: list[Announcement | None]
    """For each call. None means that the call has to gather its own sizes."""
    own_calls: int
    """The first ones, which the model makes by itself on this rank. The others are dummy calls."""
    can_trade: bool
    is_refused: bool
    """The tower is to be balanced, but this call's items do not allow it."""


def encoder_parameters(model: Any, tower: Tower) -> Parameters:
    encoder = resolve(model, tower.encoder)
    # peft's wrapper for `modules_to_save` passes its arguments on, under other names.
    return Parameters.of(getattr(encoder, "original_module", encoder), tower.spec.argument_keys)


class EncoderCallSync:
    """The modalities of a tower share its encoder and one format, so only the number of calls has to agree."""

    def __init__(self, model: Any, family: ModelFamily, placement: Placement, group: dist.ProcessGroup) -> None:
        self.family = family
        self.runners = [EncoderRunner(tower.encoder, tower.spec, placement, group) for tower in family.towers]
        self.latest = self.runners[0]
        self.unused: dict[Hashable, list[int]] = {}
        self._parameters = [encoder_parameters(model, tower) for tower in family.towers]

    def cut_images(self, cuttings: Mapping[str, Cutting]) -> None:
        """For `balance_tokens`. The encoders that `cuttings` names by their paths take pieces of images."""
        for tower, runner in zip(self.family.towers, self.runners, strict=True):
            runner.cutting, runner.skips_dummies = cuttings.get(tower.encoder), True

    @property
    def total(self) -> BalanceReport:
        return sum((runner.total for runner in self.runners), BalanceReport())

    def begin_call(self, index: int, args: Any, kwargs: dict[str, Any]) -> tuple[EncoderRunner, Arguments]:
        self.latest = self.runners[index]
        return self.latest, Arguments(self._parameters[index], args, kwargs)

    def describe(self, model: Any, inputs: dict[str, Any], host: Mapping[str, Tensor]) -> dict[str, Any]:
        """Check this rank's media, and return the integers from which `plan` works, by name."""
        if self.family.check is not None:
            self.family.check(inputs)
        described: dict[str, Any] = {}
        switches = sorted((name, value) for name, value in inputs.items() if isinstance(value, bool))
        for tower, runner in zip(self.family.towers, self.runners, strict=True):
            present, encoder = present_modalities(tower, inputs, host), resolve(model, tower.encoder)
            data = [inputs[modality.data] for modality in present]
            shapes = sorted({tuple(x.shape[x.dim() - tower.uniform_dims :]) for x in data})
            trains, weight = is_training(encoder), next(encoder.parameters(), None)
            state = trains, encoder.training, getattr(weight, "dtype", None), torch.is_grad_enabled()
            options = switches, [inputs.get(name) for name in tower.options], runner.autocast_dtypes()
            # DDP waits for every trainable parameter's gradient, even in a step with no items anywhere.
            min_calls = trains or (tower.projector is not None and is_training(resolve(model, tower.projector)))
            kinds = [_digest(state, options)] * len(tower.modalities)
            for call in range(len(tower.modalities)):
                table = np.zeros(0, dtype=np.int64)
                if call < len(present) and (item_sizes := present[call].item_sizes) is not None:
                    x, name = data[call], present[call].sizes or "sizes"
                    sizes = read_sizes(name, item_sizes(x, host.get(name)))
                    table = item_table(tower.spec, sizes, [*[present[call].data] * len(tower.spec.inputs), name])
                    metas = [(y.dtype, y.device.type, y.requires_grad) for y in (x, inputs.get(name, x))]
                    kinds[call] = _digest(state, options, metas, shapes)
                described[f"{tower.encoder} {call}"] = np.append(np.zeros(len(tower.spec.inputs), np.int64), table)
            can_move = all(
                each.can_move is None or each.can_move(inputs[each.data], host.get(each.sizes or ""))
                for each in present
            )
            described[tower.encoder] = [len(present), min_calls, _digest(shapes) if can_move else -1, *kinds]
        return described

    def plan(self, gathered: Mapping[str, list[IntArray]], rank: int) -> list[TowerPlan]:
        """From what every rank's `describe` has returned."""
        plans = []
        for tower in self.family.towers:
            calls, min_calls, shapes, *kinds = np.stack(gathered[tower.encoder]).T
            is_announced = tower.spec.padded_input is None and all(each.item_sizes for each in tower.modalities)
            announcements = [
                Announcement(frozenset(kinds[call].tolist()), gathered[f"{tower.encoder} {call}"])
                if is_announced
                else None
                for call in range(max(calls.max(), min_calls.max()))
            ]
            can_trade = tower.balance and len(set(shapes[calls > 0].tolist())) <= 1 and bool(shapes.min() >= 0)
            plans.append(TowerPlan(announcements, int(calls[rank]), can_trade, tower.balance and not can_trade))
        return plans


def _digest(*values: Any) -> int:
    return zlib.crc32(repr(values).encode())


def _as_view(_embedding: nn.Module, _args: Any, output: Tensor) -> Tensor:
    """Put the embedding's backward pass, for which FSDP2 gathers, after the encoders' on every rank.

    Checkpointing makes a frozen embedding's output a leaf, whose hooks would run between dummy calls and real ones.
    """
    return output.view_as(output) if output.requires_grad else output


class EncoderPass:
    """One forward pass. A tower's dummy calls follow its real ones, just before the next tower or the decoder."""

    def __init__(self, sync: EncoderCallSync, plans: list[TowerPlan], model: Any, inputs: Mapping[str, Any]) -> None:
        self._sync, self._towers, self._model, self._inputs = sync, sync.family.towers, model, inputs
        self._plans, self._pending = plans, [list(plan.announcements) for plan in plans]
        self._dummy_calls = [len(plan.announcements) - plan.own_calls for plan in plans]
        self._is_dummy = False
        self._anchors: list[Tensor] = []
        for runner in sync.runners:
            runner.peers_continue = True

    @run_eagerly
    def enter(self, stack: ExitStack) -> None:
        """Modules are looked up now, so that the exchanges lie outside any checkpoint wrapper around an encoder."""
        for index, tower in enumerate(self._towers):
            encoder = resolve(self._model, tower.encoder)
            if self._plans[index].can_trade:
                stack.enter_context(
                    Override(encoder, "forward", partial(self._encode, index, encoder, encoder.forward))
                )
            # Ahead of FSDP2's hooks, which need one order of modules on all ranks. They are set even with no dummy
            # call to make, because compiled code does not notice a hook that comes and goes.
            if index > 0:
                stack.enter_context(
                    encoder.register_forward_pre_hook(partial(self._before_encoder, index), prepend=True)
                )
        after_towers = partial(self._before_encoder, len(self._towers))
        for path in self._sync.family.after_towers:
            stack.enter_context(resolve(self._model, path).register_forward_pre_hook(after_towers, prepend=True))
        decoder = resolve(self._model, self._sync.family.decoder)
        stack.enter_context(decoder.register_forward_pre_hook(self._before_decoder, prepend=True, with_kwargs=True))
        with suppress(NotImplementedError):  # A model of the user's own need not name its embedding.
            if (embedding := self._model.get_input_embeddings()) is not None:
                stack.enter_context(embedding.register_forward_hook(_as_view))

    def join_after_error(self, error: Exception) -> bool:
        """Take part in the calls that are left. Return whether the other ranks carry on after them."""
        if not all(runner.peers_continue for runner in self._sync.runners):
            return False
        for tower, runner, plan, pending in zip(
            self._towers, self._sync.runners, self._plans, self._pending, strict=True
        ):
            for announcement in pending if plan.can_trade else ():
                runner.join_after_error(resolve(self._model, tower.encoder), announcement, error)
                if not runner.peers_continue:
                    return False
        return True

    def _encode(self, index: int, encoder: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        runner, arguments = self._sync.begin_call(index, args, kwargs)
        run = partial(run_dummy, runner) if self._is_dummy else runner.run
        output = run(encoder, forward, arguments, self._next_announcement(index))
        features = [x for _, x in tensors_in(output)]
        if len({x.requires_grad for x in features}) > 1:
            # A dummy call's features all enter at the first layer. Were only the real ones that enter later to need
            # a gradient, the ranks' backward passes would end at different layers.
            self._anchors += features
        return output

    @run_eagerly
    def _next_announcement(self, index: int) -> Announcement | None:
        return self._pending[index].pop(0) if self._pending[index] else None

    @run_eagerly
    def _before_encoder(self, index: int, _encoder: nn.Module, _args: Any) -> None:
        if not self._is_dummy:
            self._make_dummy_calls(index)

    @run_eagerly
    def _before_decoder(self, decoder: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        self._make_dummy_calls(len(self._towers))
        unused = self._unused_parameters([*self._anchors, *(x for _, x in tensors_in([args, kwargs]))])
        parameters = [p for p in unused if not is_sharded(p)]
        anchors, self._anchors = [x for x in (*self._anchors, *parameters) if x.requires_grad], []
        if not anchors or not torch.is_grad_enabled():
            return args, kwargs
        if (embeddings := kwargs.get("inputs_embeds")) is None:
            raise TypeError(f"the family's decoder, a {type(decoder).__name__}, is not called with inputs_embeds")
        # The sum of no elements is 0 whatever the tensor holds, but it brings the tensor into the backward pass.
        zero = sum(x.flatten()[:0].sum().to(embeddings) for x in anchors)
        return args, {**kwargs, "inputs_embeds": embeddings + zero}

    def _unused_parameters(self, results: list[Tensor]) -> list[Tensor]:
        """Return those that `results` do not depend on. The graph is walked once for each kind of call."""
        model, known = self._model, self._sync.unused
        unused: dict[int, Tensor] = {}
        for tower, plan in zip(self._towers, self._plans, strict=True) if torch.is_grad_enabled() else ():
            parameters = parameters_of(model, tower)
            trains = tuple(p.requires_grad for p in parameters)
            given = tuple(self._inputs.get(each.data) is not None for each in tower.modalities)
            options = repr([self._inputs.get(name) for name in tower.options])
            kind = tower.encoder, trains, given, options, len(plan.announcements), plan.can_trade
            if kind not in known:
                known[kind] = find_unused(model, parameters, results) if any(trains) else []
            listed = [p for path in tower.unused for p in resolve(model, path).parameters()]
            unused |= {id(p): p for p in (*listed, *(parameters[index] for index in known[kind]))}
        return list(unused.values())

    def _make_dummy_calls(self, towers: int) -> None:
        for index, tower in enumerate(self._towers[:towers]):
            while self._dummy_calls[index]:
                self._dummy_calls[index] -= 1
                self._dummy_forward(tower, self._sync.runners[index].cutting is not None)

    def _dummy_forward(self, tower: Tower, takes_pieces: bool) -> None:
        """Go through the model's own method, so that the projector runs too."""
        text = self._inputs.get("input_ids")
        device = (self._inputs["inputs_embeds"] if text is None else text).device
        on_host = {each.sizes for each in tower.modalities if takes_pieces}  # Reading them back is a host sync.
        item = {name: x if name in on_host else upload(x, device) for name, x in tower.blank.items()}
        options = {name: self._inputs[name] for name in tower.options if self._inputs.get(name) is not None}
        features = resolve(self._model, tower.features)
        features = features.stock if isinstance(features, OnHost) else features
        with Override(self, "_is_dummy", True):
            output = features(**item, **options, **({"return_dict": True} if takes_return_dict(features) else {}))
        # Keep only what the model would go on to use: FSDP2 needs the same backward pass on every rank.
        if tower.projector is not None and getattr(output, "pooler_output", None) is not None:
            output = output.pooler_output
        self._anchors += [x for _, x in tensors_in(output)]
