"""`patch_model`: balanced encoders and a fused loss for stock transformers models."""

import functools
import inspect
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from pymmperf.comm import SizeExchange
from pymmperf.comm.groups import separate_group
from pymmperf.integrations.transformers import qwen2_5_vl
from pymmperf.integrations.transformers.census import equal_encoder_calls
from pymmperf.integrations.transformers.fused_loss import FusedLoss, can_fuse
from pymmperf.integrations.transformers.overrides import Override
from pymmperf.ops.checks import as_int
from pymmperf.ops.cross_entropy import DEFAULT_WORKSPACE_BYTES

_HANDLE = "_pymmperf_patch"


def patch_model(
    model: nn.Module,
    *,
    dp_group: "dist.ProcessGroup | None" = None,
    cp_group: "dist.ProcessGroup | None" = None,
    balance_encoder: bool = True,
    fuse_loss: bool = True,
    workspace_bytes: int = DEFAULT_WORKSPACE_BYTES,
) -> "PatchHandle":
    """Speed up the training of a transformers Qwen2.5-VL model, with the same loss and gradients.

    Call it on every rank, after `init_process_group` and before DDP or `fully_shard`. It changes no parameter
    and no checkpoint key, and only training calls differ: evaluation and `generate` run the stock code and no
    collective. Patching again replaces the earlier patch.

    Args:
        model: a `Qwen2_5_VLForConditionalGeneration`, or a wrapper around one.
        dp_group: the ranks that share images. The default is all ranks, or none without torch.distributed.
        cp_group: must be None or a single rank; context parallelism is not supported.
        balance_encoder: share images and videos among the ranks by their cost. All ranks then have to make
            equally many training calls, as under DDP.
        fuse_loss: use `linear_cross_entropy`. A training call with labels then returns `logits=None`.
        workspace_bytes: the fused loss's memory budget.
    """
    target = qwen2_5_vl.find_model(model)
    if cp_group is not None and cp_group.size() > 1:
        raise NotImplementedError(f"patch_model has no context parallelism, but cp_group has {cp_group.size()} ranks")
    workspace_bytes = as_int("workspace_bytes", workspace_bytes, minimum=1)
    exchange = None
    if balance_encoder and dist.is_initialized() and dist.get_world_size() > 1:
        group = separate_group(dp_group)
        exchange = SizeExchange(group) if group.size() > 1 else None
    return PatchHandle(target, exchange, workspace_bytes if fuse_loss else None)


class PatchHandle:
    """What `patch_model` returns. The patch is one override of `forward`; all else lasts for one call."""

    def __init__(self, model: nn.Module, exchange: SizeExchange | None, workspace_bytes: int | None) -> None:
        if _HANDLE in vars(model):
            vars(model)[_HANDLE].remove()
        self._model, self._exchange, self._workspace_bytes = model, exchange, workspace_bytes
        self._stock_forward: Callable[..., Any] = model.forward
        self._argument_names = list(inspect.signature(type(model).forward).parameters)[1:]
        # Trainer and generate read forward's signature to choose what to pass.
        forward = functools.update_wrapper(functools.partial(self._forward), self._stock_forward, updated=())
        self._overrides = [Override(model, "forward", forward), Override(model, _HANDLE, self)]

    def remove(self) -> None:
        """Restore the stock model. Calling it again does nothing."""
        while self._overrides:
            self._overrides.pop().undo()

    def _forward(self, *args: Any, **kwargs: Any) -> Any:
        model = self._model
        # A wrapper added after the patch may still call it once it is removed.
        if not model.training or not self._overrides:
            return self._stock_forward(*args, **kwargs)
        inputs = dict(**dict(zip(self._argument_names, args, strict=False)), **kwargs)
        with ExitStack() as call:
            # Without gradients this is no training step, so the other ranks may not be making the call.
            if self._exchange is not None and torch.is_grad_enabled():
                call.enter_context(equal_encoder_calls(model, inputs, self._exchange))
            if self._workspace_bytes is None or inputs.get("labels") is None or not can_fuse(model):
                return self._stock_forward(**inputs)
            fused = call.enter_context(FusedLoss(model, inputs, self._workspace_bytes))
            return fused.without_logits(self._stock_forward(**inputs))
