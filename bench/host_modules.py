"""Importing single modules from a checkout of MindSpeed-MM, to run them on CPU ranks without Megatron or an NPU."""

import importlib
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any
from unittest import mock

import torch.distributed as dist
from torch import Tensor

from pymmperf.compat import configure, mindspeed

MODULES = {
    "fsdp_loss": "fsdp.loss.loss_func",
    "fsdp_cp": "fsdp.distributed.context_parallel.communication",
    "cp": "models.common.communications",
    "utils": "utils.utils",
    "balance": "utils.data_balance.data_balance",
    "sorting": "utils.data_balance.balance_sorting_algo",
    "vlm": "models.vlm_model",
}
_IMPORTED_BY_THOSE = (
    "fsdp.features.memory.chunkloss.chunkloss",
    "fsdp.distributed.context_parallel.utils",
    "utils.data_balance.batch_generator",
)
_PACKAGES = ("mindspeed_mm", "mindspeed", "megatron", "google")
_OPTIONS = ("hetero_parallel", "encoder_dp_balance", "calculate_per_sample_loss", "calculate_per_token_loss")
_ARGS = SimpleNamespace(**dict.fromkeys(_OPTIONS, False))
_MPU = SimpleNamespace(
    get_data_parallel_world_size=dist.get_world_size,
    get_data_parallel_rank=dist.get_rank,
    get_data_parallel_group=lambda: dist.group.WORLD,
    is_pipeline_first_stage=lambda: True,
)
_STATE = {
    **vars(_MPU),
    "mpu": _MPU,
    "get_args": lambda: _ARGS,
    "get_actual_seq_len": lambda: None,
    "get_parallel_state": lambda: SimpleNamespace(is_cp_enable=lambda: False),
    "INT64_MAX": 2**63 - 1,
    "AVG_PER_STEP_TOKEN_NUM": "avg_per_step_token_num",
}


def path_of(folder: Path, name: str) -> Path:
    return Path(folder, "mindspeed_mm", *name.split(".")).with_suffix(".py")


def _stand_in(name: str) -> Any:
    if name.startswith("__"):
        raise AttributeError(name)
    return _STATE[name] if name in _STATE else type(name, (), {})


class _Finder(MetaPathFinder, Loader):
    """Runs the timed modules with the CPU in place of their device. Their other imports get empty classes."""

    def __init__(self, folder: Path) -> None:
        self.imported: list[str] = []
        self.paths = {
            f"mindspeed_mm.{name}": path_of(folder, name) for name in (*MODULES.values(), *_IMPORTED_BY_THOSE)
        }

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        return (
            ModuleSpec(name, self, is_package=name not in self.paths) if name.partition(".")[0] in _PACKAGES else None
        )

    def exec_module(self, module: ModuleType) -> None:
        self.imported.append(module.__name__)
        if (path := self.paths.get(module.__name__)) is None:
            vars(module)["__getattr__"] = _stand_in
        else:
            source = re.sub(r"""(?<=['"])npu(?=['"])|(?<=\.)(npu|cuda)(?=\(\))""", "cpu", path.read_text("utf-8"))
            exec(compile(source.replace("torch.npu.is_available()", "False"), path, "exec"), vars(module))


def _import(folder: Path) -> tuple[SimpleNamespace, dict[str, ModuleType]]:
    """Return a new copy of the modules, by our short names and by their own. None stays in `sys.modules`."""
    with mock.patch.object(sys, "meta_path", [finder := _Finder(folder), *sys.meta_path]):
        host = {short: importlib.import_module(f"mindspeed_mm.{name}") for short, name in MODULES.items()}
    modules = {name: sys.modules.pop(name) for name in finder.imported}
    return SimpleNamespace(**host), {name: modules[name] for name in finder.paths}


def _all_to_all(outputs: list[Tensor], inputs: list[Tensor], group: Any = None) -> None:
    """Straight between the callers' buffers, as NCCL and HCCL do. gloo's own takes only equal shapes."""
    rank, works = dist.get_rank(), []
    for peer in set(range(len(inputs))) - {rank}:
        works += [dist.irecv(outputs[peer], peer)] if outputs[peer].numel() else []
        works += [dist.isend(inputs[peer].contiguous(), peer)] if inputs[peer].numel() else []
    outputs[rank].view(-1).copy_(inputs[rank].reshape(-1))
    for work in works:
        work.wait()


@contextmanager
def stock_and_switched(folder: Path) -> Iterator[tuple[SimpleNamespace, SimpleNamespace]]:
    """Yield two copies of the host's `MODULES`. `install` has switched the second, as `pymmperf run` does."""
    (stock, _), (switched, modules) = _import(folder), _import(folder)
    gloo_all_gather = dist.all_gather

    def all_gather(outputs: list[Tensor], x: Tensor, group: Any = None, **options: Any) -> Any:
        if all(output.shape == x.shape for output in outputs):
            return gloo_all_gather(outputs, x, group, **options)
        return _all_to_all(outputs, [x] * len(outputs))

    def all_gather_base(output: Tensor, x: Tensor, group: Any = None) -> None:
        gloo_all_gather(list(output), x, group)

    configure(args=_ARGS, dp_group=dist.group.WORLD)
    sys.modules.update(modules)
    installation = mindspeed.install(count_calls=True)
    try:
        if installation.left_alone:
            raise ValueError(f"this checkout has signatures that are not known: {installation.left_alone}")
        with mock.patch.multiple(dist, all_to_all=_all_to_all, all_gather=all_gather, _all_gather_base=all_gather_base):
            yield stock, switched
    finally:
        installation.remove()
        configure()
        for name in modules:
            del sys.modules[name]
