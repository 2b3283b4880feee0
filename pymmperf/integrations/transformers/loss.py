"""The loss of one training call: computed in the place of the head if possible, and in the chosen mode."""

import warnings
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from pymmperf._utils.overrides import Override
from pymmperf.context_parallel.documents import find_documents
from pymmperf.context_parallel.sharding import SequenceSharding
from pymmperf.distributed.groups import GroupLike
from pymmperf.integrations.transformers.head import head_obstacle, replace_head
from pymmperf.loss.causal import causal_lm_loss
from pymmperf.loss.linear import linear_cross_entropy

DENOMINATOR = "loss_denominator"
"""The keyword that the patch adds to the model's `forward`."""


def has_stock_loss(model: Any) -> bool:
    from transformers.loss.loss_utils import ForCausalLMLoss

    return model.loss_function is ForCausalLMLoss


def fusion_obstacle(model: Any, has_stock_forward: bool) -> str | None:
    """Why something other than the stock loss may need the logits; None if nothing does."""
    if not has_stock_forward:
        return "the model has a forward of its own, which may read the logits"
    reason = head_obstacle(model.get_output_embeddings(), may_be_sharded=True)
    return reason or (None if has_stock_loss(model) else "the model has a custom loss_function")


class LossOptions(NamedTuple):
    mode: str | None
    """None is the stock model's."""
    workspace_bytes: int | None
    softcap: str | None
    """The name of the attribute in the text config."""


def check_normalisation(model: Any, inputs: Mapping[str, Any], mode: str | None, denominator: Any) -> None:
    if mode is None:
        if denominator is not None:
            raise ValueError(f"{DENOMINATOR} needs a loss_mode in patch_model; the stock loss takes num_items_in_batch")
        return
    if not has_stock_loss(model):
        raise ValueError(f"loss_mode={mode!r} would replace the model's custom loss_function; use one or the other")
    if inputs.get("num_items_in_batch") is not None and denominator is not None:
        raise ValueError(f"the call has both num_items_in_batch and {DENOMINATOR}")
    if inputs.get("num_items_in_batch") is not None and mode != "token_mean":
        raise ValueError(
            f"num_items_in_batch counts labels, which is not the denominator of loss_mode={mode!r}; "
            f"pass {DENOMINATOR} instead, or with a Trainer, give patch_model the trainer"
        )


def check_not_dropped(model: Any, denominator: Any) -> None:
    """For a call whose loss the patch does not make. Whoever gives a denominator no longer divides the loss."""
    if denominator is None or not torch.is_grad_enabled():
        return
    if not model.training:
        raise ValueError(f"{DENOMINATOR} has no effect in evaluation mode; call model.train() first")
    raise ValueError(
        f"{DENOMINATOR} has no effect on a call without labels; "
        "a Trainer whose compute_loss makes the loss from the logits cannot use a loss_mode"
    )


def warn_bypassed(mode: str) -> None:
    warnings.warn(
        f"pymmperf does not apply loss_mode={mode!r} to a training call without labels. "
        "A Trainer with label smoothing or a compute_loss_func withholds them, and makes the loss itself.",
        RuntimeWarning,
        stacklevel=2,
    )


class CallLoss:
    """Takes the place of the model's `loss_function` for one forward pass, and with `fuse`, of its head as well."""

    def __init__(
        self, model: Any, inputs: Mapping[str, Any], options: LossOptions, denominator: Any, dp_group: GroupLike
    ) -> None:
        self._model, self._inputs, self._options, self._dp_group = model, inputs, options, dp_group
        self._denominator = inputs.get("num_items_in_batch") if denominator is None else denominator
        self._ignore_index = inputs.get("ignore_index", -100)
        self._fused_loss: Tensor | None = None
        self._was_taken = False

    def from_logits(self, call: ExitStack) -> None:
        call.enter_context(Override(self._model, "_loss_function", self._loss_function))

    def fuse(self, call: ExitStack, sharding: SequenceSharding | None) -> None:
        """With `sharding`, the head gets this rank's shard of the tokens."""
        self._head, self._sharding = self._model.get_output_embeddings(), sharding
        replace_head(call, self._head, self._head_forward)
        self.from_logits(call)

    def check_taken(self) -> None:
        if not self._was_taken:
            raise RuntimeError(
                f"{type(self._model).__name__} made its loss without its loss_function, so the patch cannot set it; "
                "call patch_model with fuse_loss=False and no loss_mode"
            )

    def _head_forward(self, hidden: Tensor) -> Tensor:
        cap = self._options.softcap
        options = {
            "bias": self._head.bias,
            "softcap": None if cap is None else getattr(self._model.config.get_text_config(), cap),
            "workspace_bytes": self._options.workspace_bytes,
        }
        # The loss is kept here too, since FSDP2 may round what a module returns, and Gemma caps it.
        if self._options.mode is None and self._sharding is None:
            self._fused_loss = self._as_stock(hidden, self._head.weight, options)
        else:
            self._fused_loss = self._in_mode(hidden, self._head.weight, self._inputs, self._sharding, options)
        return self._fused_loss

    def _loss_function(self, logits: Tensor, labels: Tensor, *_vocab_size: int, **options: Any) -> Tensor:
        self._was_taken = True
        if self._fused_loss is None:
            return self._in_mode(logits, None, {"labels": labels, **options}, None, {})
        if labels is not self._inputs["labels"] and not torch.equal(labels, self._inputs["labels"].to(labels.device)):
            raise RuntimeError(f"{type(self._model).__name__} changed the labels; patch it with fuse_loss=False")
        # Trainer and some models change the loss in place, which would drop the hook that FSDP2 has put on it.
        return self._fused_loss.clone()

    def _as_stock(self, hidden: Tensor, weight: Tensor, options: dict[str, Any]) -> Tensor:
        """Normalised as transformers' `ForCausalLMLoss` does it, without reading the labels on the host."""
        labels = self._inputs.get("shift_labels")
        if labels is None:
            labels = nn.functional.pad(self._inputs["labels"][..., 1:], (0, 1), value=self._ignore_index)
        labels = _shaped(labels, hidden.shape[:-1]).to(hidden.device)
        reduction = "mean" if self._denominator is None else "sum"
        loss = linear_cross_entropy(
            hidden, weight, labels, reduction=reduction, ignore_index=self._ignore_index, **options
        )
        if self._denominator is None:
            return loss
        # Not clamped to 1: a count averaged over ranks can be a fraction.
        label_count = torch.as_tensor(self._denominator, device=hidden.device)
        return loss / torch.where(label_count == 0, 1, label_count)

    def _in_mode(
        self,
        hidden: Tensor,
        weight: Tensor | None,
        targets: Mapping[str, Any],
        sharding: SequenceSharding | None,
        options: dict[str, Any],
    ) -> Tensor:
        is_shifted, mode = targets.get("shift_labels") is not None, self._options.mode
        tokens = hidden.shape[:-1] if sharding is None else torch.Size([*hidden.shape[:-2], sharding.length])
        loss, whole = causal_lm_loss(
            hidden,
            weight,
            _shaped(targets["shift_labels" if is_shifted else "labels"], tokens),
            mode=mode or ("micro_batch_mean" if self._denominator is None else "token_mean"),
            denominator=self._denominator,
            dp_group=self._dp_group,
            sharding=sharding,
            # The stock loss knows no documents, and Trainer's count of labels does not either.
            cu_seqlens=None if mode is None else find_documents(self._inputs).bounds,
            shifted=is_shifted,
            ignore_index=self._ignore_index,
            **options,
        )
        # The value of the whole micro-batch, as callers log it, with the gradient of this rank's share.
        return loss if sharding is None else whole + (loss - loss.detach())


def _shaped(labels: Tensor, tokens: torch.Size) -> Tensor:
    """The stock loss flattens both, so it takes labels of any shape with the right size."""
    return labels.reshape(tokens) if labels.numel() == tokens.numel() else labels


def without_logits(output: Any, as_tuple: bool) -> Any:
    """The model's output, less what stood in for the logits."""
    if as_tuple:
        return tuple(None if name == "logits" else value for name, value in output.items())
    return type(output)(**{name: value for name, value in output.items() if name != "logits"})
