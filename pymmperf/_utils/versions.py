"""Every private or version-dependent access to torch and transformers. Each has a test that fails when it moves."""

from typing import Any

from torch import nn
from torch.nn.parallel import DistributedDataParallel

ORIGINAL_FORWARD = "_original_forward"
"""Where accelerate keeps a model's `forward` once it has wrapped that for mixed precision."""


def is_inside_ddp_join() -> bool:
    """Whether the running DDP module has been given to `join`."""
    ddp: Any = DistributedDataParallel._get_active_ddp_module()
    return ddp is not None and ddp._join_config.enable


def has_tensor_parallel_mark(module: nn.Module) -> bool:
    """Whether torch's `parallelize_module` or a `tp_plan` of transformers has been applied to the module."""
    return "_distribute_module_applied" in vars(module) or is_tp_plan_forward(vars(module).get("forward"))


def is_tp_plan_forward(forward: Any) -> bool:
    return getattr(forward, "__module__", None) == "transformers.distributed.tensor_parallel"


def aligns_causal_masks_top_left() -> bool:
    """Whether transformers' FlashAttention takes fewer queries than keys for the first tokens, and not the last."""
    from transformers.modeling_flash_attention_utils import flash_attn_supports_top_left_mask

    return bool(flash_attn_supports_top_left_mask())
