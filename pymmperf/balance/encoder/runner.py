"""Running an encoder in three steps (plan, dispatch, combine), and what is remembered from call to call."""

import itertools
import traceback
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
import torch.distributed as dist
from torch import nn

from pymmperf._utils.eager import is_recomputing, profiled, run_eagerly
from pymmperf._utils.tree import Path, map_tensors, tensors_in
from pymmperf._utils.versions import output_hooks
from pymmperf.balance.encoder.arguments import Arguments
from pymmperf.balance.encoder.backward_scope import BackwardScope
from pymmperf.balance.encoder.call import EncoderCall
from pymmperf.balance.encoder.fsdp import has_own_collectives, is_fully_sharded, warn_if_output_is_hidden
from pymmperf.balance.encoder.inputs import CallInfo, InputMetas, agree_on_call, describe_inputs, labels_of, read_items
from pymmperf.balance.encoder.outputs import Leaf, label_of, with_tensors
from pymmperf.balance.encoder.piece_call import Cutting, PieceCall
from pymmperf.balance.encoder.spec import EncoderSpec
from pymmperf.balance.plans import Placement, Planner, assign_by_cost
from pymmperf.balance.report import Reporting
from pymmperf.distributed.groups import SharedGroup, device_types
from pymmperf.distributed.metadata import all_gather_metadata, share_error
from pymmperf.distributed.tensor_meta import TensorMeta, main_device, needing_gradient
from pymmperf.ops.checks import IntArray

_MAX_REMEMBERED = 1024


class _CallOrder:
    """The balancers of one group by number, and the order in which they have been called."""

    def __init__(self) -> None:
        self.numbers, self.latest = itertools.count(1), 0
        self._successors: dict[int, set[int]] = {0: set()}

    def record(self, number: int) -> None:
        self._successors[self.latest].add(number)
        self._successors.setdefault(number, set())
        self.latest = number

    def is_always_followed(self, number: int) -> bool:
        """A balancer that was first called before this one begins the next forward pass, so it does not count."""
        order, successors = list(self._successors), self._successors[number]
        return len(successors) == 1 and order.index(*successors) > order.index(number)


_orders: WeakKeyDictionary[Any, _CallOrder] = WeakKeyDictionary()


class Announcement(NamedTuple):
    """A call whose items an earlier all-gather has carried, so that it needs none of its own."""

    key: Hashable
    """The same on all ranks, and equal only for calls with the same dtypes, shapes and settings."""
    sizes: list[IntArray]
    """Each rank's integers, as `describe_inputs` would give them."""


class _LeafInfo(NamedTuple):
    field: int
    tensor: TensorMeta
    requires_grad: bool


class _OutputInfo(NamedTuple):
    leaves: dict[Path, _LeafInfo]
    containers: Any
    """The output, with empty tensors."""

    def empty_leaves(self) -> list[Leaf]:
        return [
            Leaf(path, field, needing_gradient(meta.empty(), requires_grad))
            for path, (field, meta, requires_grad) in self.leaves.items()
        ]


class EncoderRunner(Reporting):
    cutting: Cutting | None = None
    """With this, images may be cut, and the encoder must take them as `Pieces`."""
    skips_dummies = False
    """Whether a rank that has nothing to encode, and owes no gradient, leaves the encoder out."""
    _hook_count = 0
    """Of the encoder, when its output was first seen."""

    def __init__(
        self,
        name: str,
        spec: EncoderSpec,
        placement: Placement,
        group: dist.ProcessGroup,
        planner: Planner = assign_by_cost,
        context: Callable[[], AbstractContextManager[Any]] | None = None,
    ) -> None:
        """`context` is open while the encoder runs, forward and backward."""
        self.spec, self.placement, self.planner, self.context = spec, placement, planner, context
        self._ranks = SharedGroup(group)
        # The number tells two encoders of one class apart.
        self._number = next(_orders.setdefault(group, _CallOrder()).numbers)
        self._name = f"{name} (balancer {self._number})"
        self._devices = sorted(filter(torch.amp.is_autocast_available, {"cpu", *device_types(group)}))
        self._earlier_metas: InputMetas | None = None
        self._announced: dict[Hashable, CallInfo] = {}
        self._outputs: dict[Hashable, _OutputInfo] = {}
        self.peers_continue = True
        """After an exception: whether the other ranks have finished the call, and go on to their next one."""

    @property
    def group(self) -> dist.ProcessGroup:
        return self._ranks.group

    def autocast_dtypes(self) -> tuple[Any, ...]:
        return tuple(torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind) for kind in self._devices)

    def run(
        self,
        encoder: nn.Module,
        forward: Callable[..., Any],
        arguments: Arguments,
        announcement: Announcement | None = None,
    ) -> Any:
        call = self.plan(encoder, arguments, announcement)
        if (output := self._output_without_encoding(call)) is not None:
            return output
        try:
            scope = self.dispatch(call, encoder, arguments)
            if (known := self._output_of_idle_rank(call, encoder)) is not None:
                return self.combine(call, known.containers, known.empty_leaves(), None)
            with nullcontext() if self.context is None else self.context():
                output = forward(*arguments.args, **arguments.kwargs)
            return self.combine(call, *self._checked_output(call, encoder, output), scope)
        except Exception as error:
            self._finish_after_error(call, encoder, error)
            raise

    @run_eagerly
    def plan(self, encoder: nn.Module, arguments: Arguments, announcement: Announcement | None = None) -> EncoderCall:
        """Learn every rank's items, and assign them. Whatever this raises, it raises on all ranks."""
        with profiled("encoder.plan"):
            self.peers_continue = False
            if not is_recomputing():
                _orders.setdefault(self.group, _CallOrder()).record(self._number)
            if announcement is not None and announcement.key in self._announced:
                info, sizes = self._announced[announcement.key], announcement.sizes
            else:
                info, sizes = self._gather(encoder, arguments)
                if announcement is not None and all(map(np.array_equal, sizes, announcement.sizes)):
                    _remember(self._announced, announcement.key, info)
            call = self._make_call(info, sizes)
            self.peers_continue = True
            return call

    def _gather(self, encoder: nn.Module, arguments: Arguments) -> tuple[CallInfo, list[IntArray]]:
        spec, labels = self.spec, labels_of(self.spec, arguments)
        with all_gather_metadata(self.group) as metadata:
            own = arguments if self.placement.owner_of[self.group.rank()] >= 0 else arguments.emptied()
            metas, sizes = describe_inputs(spec, own)
            requires_grad = tuple(getattr(own.get(key), "requires_grad", False) for key in spec.inputs)
            mode = encoder.training, arguments.switches(), self.autocast_dtypes()
            is_idle = len(sizes) == len(spec.inputs) and not is_training(encoder)
            metadata.same = {
                "the encoder that is called": self._name,
                "torch.is_grad_enabled()": torch.is_grad_enabled(),
            }
            metadata.sizes = sizes
            metadata.info = CallInfo(metas, requires_grad, arguments.settings(spec.argument_keys), mode, is_idle)
        info = agree_on_call(spec, labels, metadata, self._earlier_metas)
        if any(info.requires_grad) and torch.is_grad_enabled() and is_fully_sharded(encoder):
            # FSDP2 has seen the inputs already, and orders its backward collectives by this.
            name = f"under FSDP2, an empty input must require a gradient if others do; requires_grad of {labels[:-1]}"
            metadata.assert_same(name, lambda each: list(each.requires_grad))
        return info, metadata.all_sizes

    def _make_call(self, info: CallInfo, sizes: list[IntArray]) -> EncoderCall:
        replicas = self.placement.owners.reshape(len(self.placement.owners), -1).tolist()
        for first, *others in replicas:
            for rank in others:
                if not np.array_equal(sizes[first], sizes[rank]):
                    raise ValueError(
                        f"ranks {first} and {rank} are one replica of the decoder, so they must give {self._name} "
                        "the same items, but the sizes differ"
                    )
        if not is_recomputing():
            self._earlier_metas = info.inputs
        items = read_items(self.spec, info.inputs.size_shape, [sizes[ranks[0]] for ranks in replicas])
        if self.cutting is not None:
            return PieceCall(self.cutting, self.spec, self.placement, self.group, info, items)
        return EncoderCall(self.spec, self.placement, self.group, info, items, self.planner(self.placement, items))

    @run_eagerly
    def dispatch(self, call: EncoderCall, encoder: nn.Module, arguments: Arguments) -> BackwardScope | None:
        """Put the items that this rank encodes into `arguments`. `combine` takes the result."""
        with profiled("encoder.dispatch"):
            call.dispatch(arguments)
        if self.context is None:
            return None
        # Either may lie on the CPU: parameters that FSDP2 offloads, or inputs that the encoder moves itself.
        tensors = [*itertools.islice(encoder.parameters(), 1), *(call.received or ())]
        return BackwardScope(self.context, main_device(tensors))

    @run_eagerly
    def combine(
        self,
        call: EncoderCall,
        output: Any,
        leaves: list[Leaf],
        scope: BackwardScope | None,
        lengths: Sequence[IntArray] | None = None,
    ) -> Any:
        """Return the output with the features of this rank's own items for its `leaves`."""
        with profiled("encoder.combine"):
            anchors = [] if scope is None else [scope.anchor]
            features, results = call.combine(leaves, anchors + call.anchors, lengths)
        if scope is not None:
            scope.open_after(results)
        if not is_recomputing():
            self._record(call.report())
        return with_tensors(output, leaves, features)

    @run_eagerly
    def _output_without_encoding(self, call: EncoderCall) -> Any:
        """If no rank has items and no gradient is owed, return an empty output like an earlier one."""
        if not call.info.is_idle or self.context is not None:
            return None
        known = self._outputs.get(_kind_of(call.info, True)) or self._outputs.get(_kind_of(call.info, False))
        if known is None or any(leaf.requires_grad for leaf in known.leaves.values()):
            return None
        return self.combine(call, known.containers, known.empty_leaves(), None)

    @run_eagerly
    def _output_of_idle_rank(self, call: EncoderCall, encoder: nn.Module) -> _OutputInfo | None:
        """Return an earlier call's kind of output, if the other ranks can do without this one's dummy item."""
        known = self._outputs.get(_kind_of(call.info, True)) if self.skips_dummies and call.is_idle else None
        if known is None or any(leaf.requires_grad for leaf in known.leaves.values()):
            return None
        # The encoder may have been unfrozen since that call.
        if is_training(encoder) or has_own_collectives(encoder) or any(map(is_fully_sharded, encoder.modules())):
            return None
        if _count_hooks(encoder) != self._hook_count:  # Such as that of `enable_input_require_grads`.
            return None
        call.join_inner_exchanges(encoder)
        return known

    @run_eagerly
    def _checked_output(self, call: EncoderCall, encoder: nn.Module, output: Any) -> tuple[Any, list[Leaf]]:
        """A new kind of call takes one more all-gather, so that a wrong spec raises on every rank.

        So does every call of a pipeline, whose early stages learn the output's shapes from it.
        """
        placement, kind = self.placement, _kind_of(call.info, call.has_dummies)
        if kind in self._outputs and not placement.is_pipelined:
            return output, call.check_output(output)[0]
        if placement.is_pipelined:
            # A stage may use neither its inputs nor its output here, yet both have a part in the backward pass.
            call.anchors = [x for _, x in tensors_in([call.received, output]) if x.requires_grad]
        warn_if_output_is_hidden(encoder, output)
        self.peers_continue, is_last_stage = False, placement.is_last_stage[self.group.rank()]
        with all_gather_metadata(self.group) as metadata:
            if is_last_stage:
                leaves, metas = call.check_output(output)
                call.check_dummy(leaves)
                infos = {
                    x.path: _LeafInfo(x.field, m, x.tensor.requires_grad) for x, m in zip(leaves, metas, strict=True)
                }
                containers = map_tensors(output, lambda *_: torch.empty(0, device="meta"))
                metadata.info = _OutputInfo(infos, containers if placement.is_pipelined else None)
        among = placement.is_last_stage
        for path in metadata.assert_same("the list of tensors in the output", lambda info: list(info.leaves), among):
            for part, name in (("tensor", label_of(path)), ("requires_grad", f"requires_grad of {label_of(path)}")):
                metadata.assert_same(name, lambda info: getattr(info.leaves[path], part), among)  # noqa: B023
        self.peers_continue, agreed = True, metadata.info_of(among.argmax())
        if not placement.is_pipelined:
            self._hook_count = self._hook_count if self._outputs else _count_hooks(encoder)
            _remember(self._outputs, kind, agreed._replace(containers=containers))
        return (output, leaves) if is_last_stage else (agreed.containers, agreed.empty_leaves())

    def join_after_error(self, encoder: nn.Module, announcement: Announcement | None, error: Exception) -> None:
        """Take part in a call that this rank will no longer reach, because it has raised `error`."""
        if announcement is None or announcement.key not in self._announced:
            self._stop_peers(error)
        else:
            call = self._make_call(self._announced[announcement.key], announcement.sizes)
            if self._output_without_encoding(call) is None:
                self._finish_after_error(call, encoder, error)

    @run_eagerly
    def _finish_after_error(self, call: EncoderCall, encoder: nn.Module, error: Exception) -> None:
        """Join the call's remaining exchanges, so that the other ranks finish it. Their features may then be NaN.

        If the encoder has collectives of its own, the others wait in one of those, and only this process's exit
        or a time-out frees them. Waiting for them here would delay that.
        """
        is_replicated = self.placement.encoder_count < self.group.size()
        if not self.peers_continue or is_recomputing() or is_replicated or has_own_collectives(encoder):
            self.peers_continue = False
            return
        traceback.clear_frames(error.__traceback__)  # After running out of memory, this frees the activations.
        if call.exchange.started == 0:
            call.dispatch(None)
        call.join_inner_exchanges(encoder)
        if (known := self._outputs.get(_kind_of(call.info, call.has_dummies))) is None:
            self._stop_peers(error)
        elif call.exchange.started == 1:
            leaves = known.leaves.items()
            call.combine([Leaf(path, x.field, call.invalid_output(x.field, x.tensor)) for path, x in leaves], [])

    @run_eagerly
    def stop_next_encoder(self, error: Exception) -> None:
        """If another balanced encoder has always come next, the other ranks will wait there. Make them raise."""
        if is_recomputing():  # Checkpointing raises on purpose, to end its recomputation early.
            return
        order = _orders[self.group]
        order.latest = 0  # The call that comes after an error says nothing about the usual order.
        if self.peers_continue and order.is_always_followed(self._number):
            self._stop_peers(error)

    def _stop_peers(self, error: Exception) -> None:
        """Join the all-gather in which the other ranks are waiting, which tells them of the error."""
        self.peers_continue = False
        share_error(self.group, error)


def is_training(module: nn.Module) -> bool:
    """Whether a call of the module now would owe its parameters a gradient."""
    return torch.is_grad_enabled() and any(parameter.requires_grad for parameter in module.parameters())


def _count_hooks(encoder: nn.Module) -> int:
    return sum(len(output_hooks(module)) for module in encoder.modules())


def _kind_of(info: CallInfo, has_dummies: bool) -> Hashable:
    """Calls of one kind have outputs with the same dtypes and trailing shapes."""
    return info.inputs, info.requires_grad, torch.is_grad_enabled(), info.mode, has_dummies


def _remember(memory: dict[Hashable, Any], key: Hashable, value: Any) -> None:
    if len(memory) >= _MAX_REMEMBERED:
        memory.clear()
    memory[key] = value
