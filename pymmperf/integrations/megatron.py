"""Keeping megatron-core's global parallel state in step with the active layout."""

import inspect
import math
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from types import ModuleType
from typing import Any
from weakref import WeakSet

import torch.distributed as dist

from pymmperf._utils.overrides import Override
from pymmperf._utils.versions import timeout_of
from pymmperf.distributed.groups import resolve_group
from pymmperf.distributed.metadata import all_gather_metadata, comparable
from pymmperf.layouts import ModuleLayouts
from pymmperf.layouts.layout import GroupDim, Layout

State = dict[str, Any]
GROUP_KEYS: dict[GroupDim, str] = {
    "tp": "_TENSOR_MODEL_PARALLEL_GROUP",
    "cp": "_CONTEXT_PARALLEL_GROUP",
    "pp": "_PIPELINE_MODEL_PARALLEL_GROUP",
    "dp": "_DATA_PARALLEL_GROUP",
}
# MindSpeed wraps initialize_model_parallel, and keeps its ring, hybrid and overlap groups in modules of its own.
_MINDSPEED_MODULES = ("mindspeed.core.context_parallel.model_parallel_utils", "mindspeed.core.parallel_state")
_MINDSPEED_PREFIXES = ("_CONTEXT_", "_TENSOR_", "_PIPELINE_", "_TP_")
MINDSPEED_KEY = "_MINDSPEED_STATE"
_bound: WeakSet[Layout] = WeakSet()


def bind_megatron(layouts: ModuleLayouts, **options: Any) -> None:
    """Give every module a `megatron.core.parallel_state` of its own, live whenever its layout is the active one.

    Every rank calls this. A state that exists already becomes the decoder's, and must match its layout. `options` go
    to `initialize_model_parallel` for the states that are built. Calling it again does nothing.

    It makes Megatron's groups, with one metadata all-gather over all ranks first and one for each layout.

    Raises:
        ValueError: on all ranks, if their options differ, or Megatron's groups are not those of a layout.
        RuntimeError: on all ranks, inside a `layouts.use` block.

    Example:
        >>> dist = torch.distributed
        >>> dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        >>> pymmperf.bind_megatron(pymmperf.ModuleLayouts({"image_encoder": {}, "text_decoder": {}}))
        >>> from megatron.core import parallel_state
        >>> parallel_state.get_tensor_model_parallel_world_size()
        1
        >>> parallel_state.destroy_model_parallel()
    """
    from megatron.core import parallel_state as mpu

    if layouts.decoder in _bound:
        return
    with all_gather_metadata(resolve_group(None)) as metadata:
        if layouts.active is not layouts.decoder:
            raise RuntimeError(f"bind_megatron must be called outside layouts.use({layouts.active.name!r})")
        options.setdefault("order", layouts.order.replace("dp", "ep-dp"))
        metadata.same = {name: comparable(value) for name, value in options.items()}
        metadata.same["model_parallel_is_initialized()"] = has_state = mpu.model_parallel_is_initialized()
    states = {layouts.decoder: _checked_on_all_ranks(snapshot(mpu), layouts.decoder)} if has_state else {}
    for layout in (layout for layout in layouts.values() if layout not in states):
        states[layout] = _checked_on_all_ranks(build_state(mpu, layout.tp, layout.cp, layout.pp, **options), layout)
    switch_state(mpu, states[live := layouts.decoder])

    def switch(layout: Layout) -> None:
        nonlocal live
        states[live] = snapshot(mpu)  # Schedules write to the state: the virtual pipeline rank, for one.
        switch_state(mpu, states[live := layout])

    layouts.on_switch(switch)
    _bound.add(layouts.decoder)


def snapshot(mpu: ModuleType) -> State:
    """Return the live state, which Megatron keeps in the module's private variables."""
    private = {name: value for name, value in vars(mpu).items() if name.startswith("_") and not name.startswith("__")}
    state = {name: x for name, x in private.items() if not inspect.isroutine(x) and not inspect.isclass(x)}
    state[MINDSPEED_KEY] = {(module.__name__, name): vars(module)[name] for module, name in _mindspeed_variables()}
    return state


def _mindspeed_variables() -> list[tuple[ModuleType, str]]:
    modules = filter(None, map(sys.modules.get, _MINDSPEED_MODULES))
    return [(module, name) for module in modules for name in vars(module) if name.startswith(_MINDSPEED_PREFIXES)]


def switch_state(mpu: ModuleType, state: State) -> None:
    vars(mpu).update(state)
    for module, name in _mindspeed_variables() if MINDSPEED_KEY in state else ():
        vars(module)[name] = state[MINDSPEED_KEY].get((module.__name__, name))


@contextmanager
def using_state(mpu: ModuleType, state: State) -> Iterator[None]:
    earlier = snapshot(mpu)
    switch_state(mpu, state)
    try:
        yield
    finally:
        switch_state(mpu, earlier)


def build_state(mpu: ModuleType, tp: int, cp: int, pp: int, **options: Any) -> State:
    """Make another state, and leave the live one as it is. Every rank calls this."""
    if timeout := timeout_of(dist.group.WORLD):
        options.setdefault("distributed_timeout_minutes", math.ceil(timeout.total_seconds() / 60))
    with using_state(mpu, {}), fresh_state(mpu, cp):
        mpu.initialize_model_parallel(
            tensor_model_parallel_size=tp, context_parallel_size=cp, pipeline_model_parallel_size=pp, **options
        )
        return snapshot(mpu)


@contextmanager
def fresh_state(mpu: ModuleType, cp: int) -> Iterator[None]:
    """Clear the live state, for a call of `initialize_model_parallel` inside the block.

    `destroy_model_parallel` would close groups that other states still hold, and it leaves some variables as they are.
    """
    switch_state(mpu, {name: type(x)() if isinstance(x, (dict, list)) else None for name, x in snapshot(mpu).items()})
    with ExitStack() as stack:
        # MindSpeed reads the algorithm from the job's arguments, and refuses a hybrid one that has nothing to divide.
        for module in filter(None, map(sys.modules.get, _MINDSPEED_MODULES)) if cp == 1 else ():
            with suppress(AssertionError):  # Megatron has not parsed its arguments.
                args = getattr(module, "get_args", lambda: None)()
                if str(getattr(args, "context_parallel_algo", None)).startswith("hybrid"):
                    stack.enter_context(Override(args, "context_parallel_algo", "megatron_cp_algo"))
        yield


def _checked_on_all_ranks(state: State, layout: Layout) -> State:
    with all_gather_metadata(resolve_group(None)):
        for dim, key in GROUP_KEYS.items():
            theirs, ours = (dist.get_process_group_ranks(group) for group in (state[key], layout.group(dim)))
            if theirs != ours:
                raise ValueError(f"Megatron's {dim} group is {theirs}, but that of {layout} is {ours}")
    return state
