"""Keeping megatron-core's global parallel state in step with the active layout."""

import inspect
import math
from types import ModuleType
from typing import Any
from weakref import WeakSet

import torch.distributed as dist

from pymmperf.distributed.groups import resolve_group, timeout_of
from pymmperf.distributed.sizes import SizeExchange
from pymmperf.layouts import ModuleLayouts
from pymmperf.layouts.layout import Layout

State = dict[str, Any]
GROUP_KEYS = {
    "tp": "_TENSOR_MODEL_PARALLEL_GROUP",
    "cp": "_CONTEXT_PARALLEL_GROUP",
    "pp": "_PIPELINE_MODEL_PARALLEL_GROUP",
    "dp": "_DATA_PARALLEL_GROUP",
}
_bound: WeakSet[Layout] = WeakSet()


def bind_megatron(layouts: ModuleLayouts, **options: Any) -> None:
    """Give every module a `megatron.core.parallel_state` of its own, live whenever its layout is the active one.

    Every rank calls this. A state that exists already becomes the decoder's, and must match its layout. `options` go
    to `initialize_model_parallel` for the states that are built. Calling it again does nothing.
    """
    from megatron.core import parallel_state as mpu

    if layouts.decoder in _bound:
        return
    if layouts.active is not layouts.decoder:
        raise RuntimeError(f"bind_megatron must be called outside layouts.use({layouts.active.name!r})")
    states = {}
    if mpu.model_parallel_is_initialized():
        states[layouts.decoder] = _checked_on_all_ranks(snapshot(mpu), layouts.decoder)
    options.setdefault("order", layouts.order.replace("dp", "ep-dp"))
    for layout in (layout for layout in layouts.values() if layout not in states):
        states[layout] = _checked_on_all_ranks(build_state(mpu, layout.tp, layout.cp, layout.pp, **options), layout)
    live = layouts.decoder
    vars(mpu).update(states[live])

    def switch(layout: Layout) -> None:
        nonlocal live
        states[live] = snapshot(mpu)  # Schedules write to the state: the virtual pipeline rank, for one.
        live = layout
        vars(mpu).update(states[live])

    layouts.on_switch(switch)
    _bound.add(layouts.decoder)


def snapshot(mpu: ModuleType) -> State:
    """Megatron keeps its state in the module's private variables."""
    private = {name: value for name, value in vars(mpu).items() if name.startswith("_") and not name.startswith("__")}
    return {
        name: value for name, value in private.items() if not inspect.isroutine(value) and not inspect.isclass(value)
    }


def build_state(mpu: ModuleType, tp: int, cp: int, pp: int, **options: Any) -> State:
    """Another state, leaving the live one as it is. Every rank calls this."""
    if timeout := timeout_of(dist.group.WORLD):
        options.setdefault("distributed_timeout_minutes", math.ceil(timeout.total_seconds() / 60))
    live = snapshot(mpu)
    try:
        # destroy_model_parallel would close groups that the other states still hold.
        vars(mpu).update({name: {} if isinstance(value, dict) else None for name, value in live.items()})
        mpu.initialize_model_parallel(
            tensor_model_parallel_size=tp, context_parallel_size=cp, pipeline_model_parallel_size=pp, **options
        )
        return snapshot(mpu)
    finally:
        vars(mpu).update(live)


def _checked_on_all_ranks(state: State, layout: Layout) -> State:
    def check() -> list[int]:
        for dim, key in GROUP_KEYS.items():
            theirs, ours = (dist.get_process_group_ranks(group) for group in (state[key], layout.group(dim)))
            if theirs != ours:
                raise ValueError(f"Megatron's {dim} group is {theirs}, but that of {layout} is {ours}")
        return []

    SizeExchange(resolve_group(None)).gather(check)
    return state
