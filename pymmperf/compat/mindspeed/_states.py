"""A stored parallel state for each module, and switching between them."""

import copy
import functools
import importlib.util
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch.distributed as dist

from pymmperf.compat import _host
from pymmperf.integrations import megatron
from pymmperf.integrations.megatron import GROUP_KEYS, State, build_state, snapshot
from pymmperf.layouts import ModuleLayouts
from pymmperf.layouts.config import DECODER, STANDARD_MODULES, entries_of

_ParallelStatesDict: dict[str, State] = {}
_HeteroParallelModules = list(STANDARD_MODULES)
_DIMS = ("tp", "cp", "pp")


def parallel_config_extract(args_dict: Any) -> list[dict[Any, dict[str, Any]]]:
    """`{key: {tp, cp, pp}}` for every keyed dict that has all three, in pre-order."""

    def walk(node: Any, key: Any) -> Iterator[dict[Any, dict[str, Any]]]:
        if isinstance(node, dict):
            if key is not None and all(dim in node for dim in _DIMS):
                yield {key: {dim: node[dim] for dim in _DIMS}}
            for name, child in node.items():
                yield from walk(child, name)
        elif isinstance(node, list):
            for item in node:
                yield from walk(item, key)

    return list(walk(args_dict, None))


def initial_modules_mpu(reuse_module: str, args: Any) -> None:
    """Store the live state for `reuse_module`, and build one for every other module in `args`. Every rank calls this.

    The reused state is live again afterwards.
    """
    if not dist.is_initialized():
        raise RuntimeError("initial_modules_mpu needs torch.distributed: call init_process_group first")
    live = _host.live_state()
    if _host.megatron_state() not in (None, live):
        raise RuntimeError("Megatron's parallel state does not exist yet: call initialize_model_parallel first")
    reused = [reuse_module] if isinstance(reuse_module, str) else list(reuse_module)
    found = {name: sizes for hit in parallel_config_extract(entries_of(args)) for name, sizes in hit.items()}
    wanted = {name: sizes for name, sizes in found.items() if name not in reused}
    states = dict.fromkeys(reused, snapshot(live))
    if live is _host.megatron_state():
        states |= {name: build_state(live, **sizes) for name, sizes in wanted.items()}
    elif wanted:
        for name, layout in ModuleLayouts(wanted, decoder=next(iter(wanted))).items():
            states[name] = {key: layout.group(dim) for dim, key in GROUP_KEYS.items()}
    _ParallelStatesDict.update(states)


def stored_state(module: str) -> State:
    if module not in _ParallelStatesDict:
        raise KeyError(f"{module!r} has no parallel state; initial_modules_mpu has stored {list(_ParallelStatesDict)}")
    return _ParallelStatesDict[module]


def change_parallel_state(module: str) -> None:
    """Make the module's stored state the live one."""
    megatron.switch_state(_host.live_state(), stored_state(module))


def using_state(module: str) -> AbstractContextManager[None]:
    return megatron.using_state(_host.live_state(), stored_state(module))


def initial_megatron_hetero_parallel_wrapper(fn: Callable[..., Any]) -> Callable[..., None]:
    """Decorates Megatron's initialisation, so that it also builds the encoders' states."""

    @functools.wraps(fn)
    def wrapper(*args: Any, **kwargs: Any) -> None:
        fn(*args, **kwargs)
        if (model := _host.argument("mm.model")) is None:
            raise ValueError("hetero parallelism needs the model's config in args.mm.model")
        model = copy.deepcopy(model)
        if "pretrain_vlm" in sys.modules or importlib.util.find_spec("pretrain_vlm") is not None:
            importlib.import_module("pretrain_vlm")._configure_modules(model, _HeteroParallelModules)
        initial_modules_mpu(DECODER, model)

    return wrapper


def hetero_align_config(config_inner: Any, config_outer: Any) -> None:
    config_inner.pipeline_model_parallel_size = config_outer.pp
    config_inner.context_parallel_size = config_outer.cp
    config_inner.tensor_model_parallel_size = config_outer.tp
