"""What a balanced call has to know of FSDP2."""

import warnings
from typing import Any

import torch
from torch import nn

from pymmperf._utils import versions
from pymmperf._utils.tree import tensors_in
from pymmperf.balance.encoder.outputs import label_of


def is_fully_sharded(module: nn.Module) -> bool:
    from torch.distributed.fsdp import FSDPModule

    return isinstance(module, FSDPModule)


def has_own_collectives(module: nn.Module) -> bool:
    """Whether sharded parameters (FSDP, DTensor, ZeRO-3) or batch statistics make the module talk to other ranks."""
    if any(hasattr(p, "device_mesh") or versions.is_zero3_parameter(p) for p in module.parameters()):
        return True
    return any(isinstance(each, nn.SyncBatchNorm) or versions.is_fsdp1_wrapper(each) for each in module.modules())


def warn_if_output_is_hidden(encoder: nn.Module, output: Any) -> None:
    """FSDP2 starts a module's backward pass from hooks on its output. Without them it may skip the reduction."""
    if not (versions.FSDP2_MAY_MISS_DATACLASSES and is_fully_sharded(encoder)):
        return
    seen = set(map(id, versions.leaves_that_fsdp2_finds(output)))
    if hidden := [path for path, x in tensors_in(output) if x.requires_grad and id(x) not in seen]:
        warnings.warn(
            f"FSDP2 in torch {torch.__version__} may not find {label_of(hidden[0])} of {type(encoder).__name__}, "
            "and would then get its gradients wrong. Return a tuple or a dict, or register the output's class "
            "with torch.export.register_dataclass.",
            RuntimeWarning,
            stacklevel=2,
        )
