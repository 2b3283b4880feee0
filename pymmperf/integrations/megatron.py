"""Keeping megatron-core's global parallel state in step with the active layout."""

import inspect
import math
from types import ModuleType
from typing import Any
from weakref import WeakSet

import torch.distributed as dist

from pymmperf.comm.groups import resolve_group, timeout_of
from pymmperf.comm.sizes import SizeExchange
from pymmperf.layouts import ModuleLayouts
from pymmperf.layouts.layout import Layout

State = dict[str, Any]
_GROUP_GETTERS = {
    "tp": "get_tensor_model_parallel_group",
    "cp": "get_context_parallel_group",
    "pp": "get_pipeline_model_parallel_group",
    "dp": "get_data_parallel_group",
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
    if timeout := timeout_of(dist.group.WORLD):
        options.setdefault("distributed_timeout_minutes", math.ceil(timeout.total_seconds() / 60))
    found, states = snapshot(mpu), {}
    try:
        if mpu.model_parallel_is_initialized():
            _check_on_all_ranks(mpu, layouts.decoder)
            states[layouts.decoder] = found
        for layout in (layout for layout in layouts.values() if layout not in states):
            # destroy_model_parallel would close groups that the other states still hold.
            vars(mpu).update({name: {} if isinstance(value, dict) else None for name, value in found.items()})
            mpu.initialize_model_parallel(
                tensor_model_parallel_size=layout.tp,
                context_parallel_size=layout.cp,
                pipeline_model_parallel_size=layout.pp,
                **{"order": layouts.order.replace("dp", "ep-dp"), **options},
            )
            _check_on_all_ranks(mpu, layout)
            states[layout] = snapshot(mpu)
    except BaseException:
        vars(mpu).update(found)
        raise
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


def _check_on_all_ranks(mpu: ModuleType, layout: Layout) -> None:
    def check() -> list[int]:
        for dim, getter in _GROUP_GETTERS.items():
            theirs, ours = (
                dist.get_process_group_ranks(group) for group in (getattr(mpu, getter)(), layout.group(dim))
            )
            if theirs != ours:
                raise ValueError(f"Megatron's {dim} group is {theirs}, but that of {layout} is {ours}")
        return []

    SizeExchange(resolve_group(None)).gather(check)
