"""Running an encoder's forward between the exchanges, and what is remembered from call to call."""

import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import nn
from torch.utils.module_tracker import ModuleTracker

from pymmperf._utils.eager import run_eagerly
from pymmperf.balance.encoder.arguments import Arguments, Parameters
from pymmperf.balance.encoder.backward_scope import BackwardScope
from pymmperf.balance.encoder.call import Call
from pymmperf.balance.encoder.fsdp import is_fully_sharded, warn_if_output_is_hidden
from pymmperf.balance.encoder.inputs import (
    CallForm,
    InputForms,
    agree_on_forms,
    agree_on_settings,
    describe_inputs,
    read_items,
)
from pymmperf.balance.encoder.outputs import Leaf, Path, label_of, map_tensors, tensors_in, with_tensors
from pymmperf.balance.encoder.placement import Placement
from pymmperf.balance.encoder.spec import EncoderSpec
from pymmperf.balance.report import Reporting
from pymmperf.distributed.groups import device_types
from pymmperf.distributed.sizes import Gathered
from pymmperf.distributed.tensor_meta import TensorMeta, main_device, needing_gradient
from pymmperf.ops.checks import IntArray
from pymmperf.ops.rank_table.balance import as_tolerance

_MOST_CHECKED_KINDS = 1024
_counters: WeakKeyDictionary[Any, Iterator[int]] = WeakKeyDictionary()


class _LeafForm(NamedTuple):
    field: int
    tensor: TensorMeta
    needs_gradient: bool


class _OutputForm(NamedTuple):
    leaves: dict[Path, _LeafForm]
    containers: Any
    """For a pipeline's early stages: the output, with empty tensors."""


class Runner(Reporting):
    call_type = Call

    def __init__(
        self,
        name: str,
        spec: EncoderSpec,
        placement: Placement,
        tolerance: float = 0.01,
        context: Callable[[], AbstractContextManager[Any]] | None = None,
    ) -> None:
        """`context` is open while the encoder runs, forward and backward."""
        if not isinstance(spec, EncoderSpec):
            raise TypeError(f"spec must be an EncoderSpec, got {spec!r}")
        self.spec, self.placement, self.context, self._tolerance = spec, placement, context, as_tolerance(tolerance)
        # The number tells two encoders of one class apart.
        number = next(_counters.setdefault(placement.group, itertools.count(1)))
        self._name = f"{name} (balancer {number}, tolerance {self._tolerance})"
        self._devices = sorted(filter(torch.amp.is_autocast_available, {"cpu", *device_types(placement.group)}))
        self._earlier_forms: InputForms | None = None
        self._checked_kinds: set[Hashable] = set()

    def run(
        self, encoder: nn.Module, forward: Callable[..., Any], parameters: Parameters, /, *args: Any, **kwargs: Any
    ) -> Any:
        arguments, call, kind, scope = self._begin(encoder, parameters, args, kwargs)
        with nullcontext() if self.context is None else self.context():
            output = forward(*arguments.args, **arguments.kwargs)
        return self._finish(encoder, output, call, kind, scope)

    @run_eagerly
    def _begin(
        self, encoder: nn.Module, parameters: Parameters, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> tuple[Arguments, Call, Hashable, BackwardScope | None]:
        spec, placement, arguments = self.spec, self.placement, Arguments(parameters, args, kwargs)
        own = arguments if placement.owner >= 0 else Arguments(parameters, (), {})
        settings, labels = arguments.settings(spec.argument_keys), [arguments.label(key) for key in spec.inputs]

        def describe() -> tuple[CallForm, IntArray]:
            forms, integers = describe_inputs(spec, own)
            needs_gradient = tuple(getattr(own.get(key), "requires_grad", False) for key in spec.inputs)
            casts = [torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind) for kind in self._devices]
            mode = encoder.training, arguments.switches(), *casts
            return CallForm(self._name, torch.is_grad_enabled(), forms, needs_gradient, settings, mode), integers

        gathered = placement.exchange.gather_with_form(describe)
        forms = agree_on_forms(spec, labels, gathered, self._earlier_forms)
        for name, value in agree_on_settings(spec, gathered).items():
            if name in settings and settings[name] != value:
                arguments.set(name, value)
        needs_gradient = np.any([form.needs_gradient for form in gathered.forms], axis=0).tolist()
        if any(needs_gradient) and torch.is_grad_enabled() and is_fully_sharded(encoder):
            # FSDP2 has seen the inputs already, and orders its backward collectives by this.
            name = f"under FSDP2, an empty input must require a gradient if others do; requires_grad of {labels}"
            gathered.agreed(lambda form: list(form.needs_gradient), name)
        call = self.call_type(
            spec, placement, forms, read_items(spec, forms, self._by_owner(gathered)), self._tolerance
        )
        call.send_inputs(arguments, needs_gradient)
        scope = None
        if self.context is not None:
            # Either may lie on the CPU: parameters that FSDP2 offloads, or inputs that the encoder moves itself.
            device = main_device([*itertools.islice(encoder.parameters(), 1), *call.received])
            scope = BackwardScope(self.context, device)
        modes = frozenset(form.mode for form in gathered.forms)
        return arguments, call, (forms, *needs_gradient, torch.is_grad_enabled(), modes, call.has_blanks), scope

    def _by_owner(self, gathered: Gathered) -> list[IntArray]:
        replicas = self.placement.owners.reshape(len(self.placement.owners), -1).tolist()
        for first, *others in replicas:
            for rank in others:
                if not np.array_equal(gathered.values[first], gathered.values[rank]):
                    raise ValueError(
                        f"ranks {first} and {rank} are one replica of the decoder, so they must give {self._name} "
                        "the same items, but the sizes differ"
                    )
        return [gathered.values[ranks[0]] for ranks in replicas]

    @run_eagerly
    def _finish(self, encoder: nn.Module, output: Any, call: Call, kind: Hashable, scope: BackwardScope | None) -> Any:
        anchors = [] if scope is None else [scope.anchor]
        if self.placement.is_pipelined:
            # A stage may use neither its inputs nor its output here, yet both have a part in the backward pass.
            anchors += [x for _, x in tensors_in([call.received, output]) if x.requires_grad]
        if self.placement.is_pipelined or kind not in self._checked_kinds:
            warn_if_output_is_hidden(encoder, output)
            output, leaves = self._check_on_all_ranks(call, output)
            if len(self._checked_kinds) >= _MOST_CHECKED_KINDS:
                self._checked_kinds.clear()
            self._checked_kinds.add(kind)
        else:
            leaves, _ = call.check_output(output)
        features, returned = call.return_features(leaves, anchors)
        if scope is not None:
            scope.open_after(returned)
        self._remember(call)
        return with_tensors(output, leaves, features)

    def _remember(self, call: Call) -> None:
        if not ModuleTracker().is_bw:  # Activation checkpointing repeats the call there.
            self._earlier_forms = call.forms
            self._record(call.report())

    def _check_on_all_ranks(self, call: Call, output: Any) -> tuple[Any, list[Leaf]]:
        """One more exchange, so that a wrong spec raises on every rank, and early stages learn the output's form."""
        placement = self.placement
        leaves: list[Leaf] = []
        is_last_stage = placement.last_stage[placement.group.rank()]

        def describe() -> tuple[_OutputForm | None, list[int]]:
            if not is_last_stage:
                return None, []
            leaves[:], forms = call.check_output(output)
            call.check_blank(leaves)
            described = {
                leaf.path: _LeafForm(leaf.field, form, leaf.tensor.requires_grad)
                for leaf, form in zip(leaves, forms, strict=True)
            }
            blank = torch.empty(0, device="meta")
            return _OutputForm(described, map_tensors(output, lambda *_: blank) if placement.is_pipelined else None), []

        gathered = placement.exchange.gather_with_form(describe)
        gathered.agreed(lambda form: list(form.leaves), "the list of tensors in the output", placement.last_stage)
        described, containers = gathered.forms[gathered.form_of[placement.last_stage.argmax()]]
        for path in described:
            for part, name in (("tensor", label_of(path)), ("needs_gradient", f"requires_grad of {label_of(path)}")):
                gathered.agreed(lambda form: getattr(form.leaves[path], part), name, placement.last_stage)  # noqa: B023
        if is_last_stage:
            return output, leaves
        return containers, [
            Leaf(path, field, needing_gradient(form.empty(), needs_gradient))
            for path, (field, form, needs_gradient) in described.items()
        ]
