"""Replacing a causal language model's head and loss by `linear_cross_entropy`, for one forward pass."""

import warnings
from typing import Any

import torch
from torch import Tensor, nn

from pymmperf._overrides import Override
from pymmperf.loss.linear import linear_cross_entropy


def has_stock_loss(model: Any) -> bool:
    from transformers.loss.loss_utils import ForCausalLMLoss

    return model.loss_function is ForCausalLMLoss


def head_obstacle(head: nn.Module) -> str | None:
    """Why the head is not a plain product; None if it is."""
    hooks = [*head._forward_hooks.values(), *head._backward_hooks.values(), *head._backward_pre_hooks.values()]
    if type(head).forward is not nn.Linear.forward or "forward" in vars(head):
        return f"the head, a {type(head).__module__}.{type(head).__name__}, has a forward of its own"
    if any(not str(getattr(hook, "__module__", "")).startswith("torch.distributed.fsdp") for hook in hooks):
        return "the head has hooks that expect logits"
    return None


def warn_unfused(reason: str) -> None:
    warnings.warn(f"pymmperf leaves the loss unfused: {reason}.", RuntimeWarning, stacklevel=3)


def can_fuse(model: Any, has_stock_forward: bool) -> bool:
    """Whether nothing but the stock loss reads the logits, and the head is a plain product. If not, warns why."""
    reason = head_obstacle(model.get_output_embeddings())
    if not has_stock_forward:
        reason = "the model has a forward of its own, which may read the logits"
    elif reason is None and not has_stock_loss(model):
        reason = "the model has a custom loss_function"
    if reason is not None:
        warn_unfused(reason)
    return reason is None


class FusedLoss:
    """A context in which the head computes the loss, normalised as transformers' `ForCausalLMLoss` does it.

    The work happens inside the head's own call, because only there has FSDP2 gathered its weight.
    """

    def __init__(self, model: Any, inputs: dict[str, Any], workspace_bytes: int) -> None:
        self._model, self._inputs, self._workspace_bytes = model, inputs, workspace_bytes
        self._head = model.get_output_embeddings()

    def __enter__(self) -> "FusedLoss":
        self._overrides = [
            Override(self._head, "forward", self._compute_loss),
            Override(self._model, "_loss_function", self._take_loss),
        ]
        return self

    def __exit__(self, *exception: object) -> None:
        while self._overrides:
            self._overrides.pop().undo()

    def _compute_loss(self, hidden: Tensor) -> Tensor:
        ignore_index = self._inputs.get("ignore_index", -100)
        labels = self._inputs.get("shift_labels")
        if labels is None:
            labels = nn.functional.pad(self._inputs["labels"][..., 1:], (0, 1), value=ignore_index)
        if labels.numel() == hidden.shape[:-1].numel():
            labels = labels.reshape(hidden.shape[:-1])  # The stock loss flattens both.
        label_count = self._inputs.get("num_items_in_batch")
        self._loss = linear_cross_entropy(
            hidden,
            self._head.weight,
            labels.to(hidden.device),
            bias=self._head.bias,
            reduction="mean" if label_count is None else "sum",
            ignore_index=ignore_index,
            workspace_bytes=self._workspace_bytes,
        )
        if label_count is not None:
            # Not clamped to 1: a count averaged over ranks can be a fraction.
            label_count = torch.as_tensor(label_count, device=hidden.device)
            self._loss = self._loss / torch.where(label_count == 0, 1, label_count)
        # Returned so that FSDP2 can hook its backward, but kept here, since FSDP2 may round a module's output.
        return self._loss

    def _take_loss(self, *_args: Any, **_kwargs: Any) -> Tensor:
        return self._loss

    def without_logits(self, output: Any) -> Any:
        """The model's output, less what stood in for the logits."""
        if isinstance(output, tuple):
            return (self._loss, None, *output[2:])
        return type(output)(**{name: value for name, value in output.items() if name != "logits"})
