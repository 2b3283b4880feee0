"""`patch_model`: balanced encoders and a fused loss for stock transformers models."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from pymmperf._overrides import Override, forward_like
from pymmperf.balance.encoder.arguments import positional_names
from pymmperf.balance.report import BalanceReport
from pymmperf.comm.groups import GroupLike, separate_group, warn_if_too_early
from pymmperf.integrations.transformers import qwen2_5_vl
from pymmperf.integrations.transformers.census import Census
from pymmperf.integrations.transformers.fused_loss import FusedLoss, can_fuse
from pymmperf.ops.checks import as_int
from pymmperf.ops.cross_entropy import DEFAULT_WORKSPACE_BYTES

_HANDLE = "_pymmperf_patch"


def patch_model(
    model: nn.Module,
    *,
    dp_group: GroupLike = None,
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
            Under FSDP2 it must hold every rank that the encoder is sharded over.
        cp_group: must be None or a single rank; context parallelism is not supported.
        balance_encoder: share images and videos among the ranks by their cost. All ranks of the group then
            have to make equally many training calls, which rules out DDP's `join`. In a step with no images on
            any rank, a trainable encoder gets zero gradients rather than none, as default DDP requires.
        fuse_loss: use `linear_cross_entropy`. A training call with labels then returns `logits=None`.
        workspace_bytes: the fused loss's memory budget.
    """
    target = qwen2_5_vl.find_model(model)
    if cp_group is not None and not isinstance(cp_group, dist.ProcessGroup):
        raise TypeError(f"cp_group must be a process group or None, got {cp_group!r}")
    if cp_group is not None and cp_group.size() > 1:
        raise NotImplementedError(f"patch_model has no context parallelism, but cp_group has {cp_group.size()} ranks")
    workspace_bytes = as_int("workspace_bytes", workspace_bytes, minimum=1)
    census = None
    if balance_encoder:
        warn_if_too_early("patch_model", dp_group)
    if balance_encoder and dist.is_initialized() and dist.get_world_size() > 1:
        group = separate_group(dp_group)
        census = Census(target, group) if group.size() > 1 else None
    return PatchHandle(target, census, workspace_bytes if fuse_loss else None)


class PatchHandle:
    """What `patch_model` returns. The patch is one override of `forward`; all else lasts for one call."""

    def __init__(self, model: nn.Module, census: Census | None, workspace_bytes: int | None) -> None:
        if _HANDLE in vars(model):
            vars(model)[_HANDLE].remove()
        self._model, self._census, self._workspace_bytes = model, census, workspace_bytes
        self._stock_forward: Callable[..., Any] = model.forward
        stock_class = qwen2_5_vl.stock_class(model)
        # accelerate wraps forward for mixed precision, and keeps the original under this name.
        unwrapped = vars(model).get("_original_forward", model.forward)
        self._has_stock_forward = getattr(unwrapped, "__func__", None) is stock_class.forward
        self._argument_names = positional_names(type(model).forward)[1:] or positional_names(stock_class.forward)[1:]
        forward = forward_like(self._forward, self._stock_forward)
        self._overrides = [Override(model, "forward", forward), Override(model, _HANDLE, self)]

    @property
    def last(self) -> BalanceReport:
        """What the latest call of the encoder gained."""
        return BalanceReport() if self._census is None else self._census.runner.last

    @property
    def total(self) -> BalanceReport:
        return BalanceReport() if self._census is None else self._census.runner.total

    def remove(self) -> None:
        """Restore the stock model. Calling it again does nothing."""
        while self._overrides:
            self._overrides.pop().undo()

    def _forward(self, *args: Any, **kwargs: Any) -> Any:
        model = self._model
        # A wrapper added after the patch may still call it once it is removed.
        if not model.training or not self._overrides:
            return self._stock_forward(*args, **kwargs)
        positional = self._argument_names[: len(args)]
        inputs = dict(zip(positional, args, strict=False)) | kwargs
        with ExitStack() as call:
            # Without gradients this is no training step, so the other ranks may not be making the call.
            if self._census is not None and torch.is_grad_enabled():
                call.enter_context(self._census.equal_encoder_calls(model, inputs))
            fused = None
            wants_loss = inputs.get("labels") is not None
            if self._workspace_bytes is not None and wants_loss and can_fuse(model, self._has_stock_forward):
                fused = call.enter_context(FusedLoss(model, inputs, self._workspace_bytes))
            keywords = {name: inputs[name] for name in kwargs}
            output = self._stock_forward(*map(inputs.get, positional), *args[len(positional) :], **keywords)
            return output if fused is None else fused.without_logits(output)
