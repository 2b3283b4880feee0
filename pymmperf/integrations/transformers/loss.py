"""The loss of one training call: computed in the place of the head if possible, and in the chosen mode."""

import warnings
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from pymmperf._utils import versions
from pymmperf._utils.eager import profiled, run_eagerly
from pymmperf._utils.overrides import Override
from pymmperf.balance.tokens.head import HeadPlan
from pymmperf.context_parallel.documents import find_documents, shift_rows
from pymmperf.context_parallel.sharding import SequenceSharding
from pymmperf.distributed.groups import GroupLike
from pymmperf.integrations.transformers.batch import has_stock_loss, keeps_all_logits
from pymmperf.integrations.transformers.lm_head import FusedHead, adapter_columns, why_not_fusable_head
from pymmperf.integrations.transformers.padding import next_token_labels
from pymmperf.loss.causal import causal_lm_loss, checked_denominator
from pymmperf.loss.denominator import encode_shares, loss_denominator, mean_of_shares
from pymmperf.loss.linear import linear_cross_entropy
from pymmperf.loss.modes import GLOBAL_MODES, LossMode, Targets, make_targets
from pymmperf.ops.checks import IntArray

DENOMINATOR = "loss_denominator"
"""The keyword that the patch adds to the model's `forward`."""


def why_not_fused(model: Any, has_stock_forward: bool) -> str | None:
    """Why something other than the stock loss may need the logits; None if nothing does."""
    if not has_stock_forward:
        return "the model has a forward of its own, which may read the logits"
    reason = why_not_fusable_head(model.get_output_embeddings())
    return reason or (None if has_stock_loss(model) else "the model has a custom loss_function")


class LossOptions(NamedTuple):
    mode: LossMode | None
    """None is the stock model's."""
    workspace_bytes: int | None
    softcap: str | None
    """The name of the attribute in the text config."""


def check_not_dropped(model: Any, denominator: Any) -> None:
    """For a call whose loss the patch does not make. Whoever gives a denominator no longer divides the loss."""
    if denominator is None or not torch.is_grad_enabled():
        return
    if not model.training:
        raise ValueError(f"{DENOMINATOR} has no effect in evaluation mode; call model.train() first")
    raise ValueError(
        f"{DENOMINATOR} has no effect on a call without labels, or of the base model; "
        "a trainer that makes the loss itself cannot use a loss_mode"
    )


def warn_bypassed(message: str) -> None:
    """Say that a feature did not run. Pickled models refer to this function by its name."""
    warnings.warn(f"pymmperf {message}.", RuntimeWarning, stacklevel=2)


class CallLoss:
    """Takes the place of the model's `loss_function` for one forward pass, and if it `fuses`, of its head as well."""

    request: Any = None
    """What the call asks for beside the loss."""

    def __init__(
        self,
        model: Any,
        inputs: Mapping[str, Any],
        options: LossOptions,
        denominator: Any,
        dp_group: GroupLike,
        fuses: bool,
    ) -> None:
        self._model, self._inputs, self._options, self._dp_group = model, inputs, options, dp_group
        self._given, self._trains = denominator, model.training and inputs.get("labels") is not None
        self.fuses, self.mode = fuses, options.mode if self._trains else None
        self.denominator = inputs.get("num_items_in_batch") if denominator is None else denominator
        self.sharding: SequenceSharding | None = None
        """If this is set, the head gets this rank's shard of the tokens."""
        self.head_plan: HeadPlan | None = None
        """If this is set, the ranks share the head's work."""
        self.has_started = self._was_taken = False
        self.needs_dict = fuses
        """Whether `finish` reads the output's fields by name."""
        self._ignore_index = inputs.get("ignore_index", -100)
        self._on_host: Mapping[str, Any] = inputs
        self._head: FusedHead | None = None

    @property
    def needs_all_ranks(self) -> bool:
        """Whether the ranks' labels have yet to be counted together."""
        return self.mode in GLOBAL_MODES and self.denominator is None

    def check(self) -> None:
        """Refuse a call that would not be normalised as its caller expects."""
        mode, has_count = self.mode, self._inputs.get("num_items_in_batch") is not None
        if not self._trains:
            check_not_dropped(self._model, self._given)
        elif mode is None:
            if self._given is not None:
                raise ValueError(
                    f"{DENOMINATOR} needs a loss_mode in patch_model; the stock loss takes num_items_in_batch"
                )
        elif not has_stock_loss(self._model):
            raise ValueError(f"loss_mode={mode!r} would replace the model's custom loss_function; use one or the other")
        elif has_count and self._given is not None:
            raise ValueError(f"the call has both num_items_in_batch and {DENOMINATOR}")
        elif has_count and mode != "token_mean":
            raise ValueError(
                f"num_items_in_batch counts labels, which is not the denominator of loss_mode={mode!r}; "
                f"pass {DENOMINATOR} instead, or with a Trainer, give patch_model the trainer"
            )

    def count_labels(self, host: Mapping[str, Tensor]) -> IntArray:
        """Keep the fields on the host, and return the bits of this rank's share of the denominator, if it has one.

        An unfused model may change its labels, so there they are counted when they reach the loss.
        """
        self._on_host = {**self._inputs, **host}
        if self.mode is None or not (self.needs_all_ranks and self.fuses and keeps_all_logits(self._inputs)):
            return np.zeros(0, dtype=np.int64)
        return np.array([self._targets(self.mode).divisor_share], dtype=np.float64).view(np.int64)

    def _targets(self, mode: str) -> Targets:
        labels, bounds, is_shifted = self._labels_by_document()
        return make_targets(labels, mode, bounds, self._ignore_index, is_shifted)

    def _labels_by_document(self) -> tuple[Tensor, IntArray | None, bool]:
        """Return the labels, their documents' bounds unless only some logits are kept, and whether they are shifted."""
        documents, is_shifted = find_documents(self._on_host), self._on_host.get("shift_labels") is not None
        labels = _shaped(self._on_host["shift_labels" if is_shifted else "labels"], torch.Size(documents.is_real.shape))
        return labels, documents.bounds if labels.numel() == documents.is_real.size else None, is_shifted

    def _token_weights(self) -> Tensor:
        """Return what the mode multiplies each position's loss by, flat and on the host."""
        mode: Any = self.mode
        targets = self._targets(mode)
        if self.needs_all_ranks:
            (labels, bounds, is_shifted), self.has_started = self._labels_by_document(), True
            options: Any = {"dp_group": self._dp_group, "ignore_index": self._ignore_index, "shifted": is_shifted}
            self.denominator = float(loss_denominator([labels], mode=mode, cu_seqlens=[bounds], **options))
        if (divisor := checked_denominator(self.denominator, targets, mode)) is None:
            divisor = mean_of_shares(mode, np.array([encode_shares(mode, [targets.divisor_share])]))
        return torch.from_numpy(targets.weights.ravel() / (divisor or 1))

    def enter(self, stack: ExitStack) -> None:
        if self.fuses:
            budget, cap = self._options.workspace_bytes, self._options.softcap
            softcap = None if cap is None else getattr(self._model.config.get_text_config(), cap)
            head = FusedHead(stack, self._model, self._from_hidden, softcap=softcap, workspace_bytes=budget)
            stack.enter_context(Override(self, "_head", head))  # Kept for longer, it would hold the graph in a cycle.
            if self.head_plan is not None:
                self.head_plan.extra_columns = adapter_columns(self._model.get_output_embeddings())
        if self.fuses or self.mode is not None:
            stack.enter_context(Override(self._model, versions.LOSS_FUNCTION, self._loss_function))

    def finish(self, output: Any) -> Any:
        """Return the model's output, less what took the place of the logits."""
        self._check_taken()
        if not self.fuses:
            return output
        if self._wants_dict():
            return type(output)(**{name: value for name, value in output.items() if name != "logits"})
        return tuple(None if name == "logits" else value for name, value in output.items())

    def _check_taken(self) -> None:
        if (self.fuses or self.mode is not None) and not self._was_taken:
            raise RuntimeError(
                f"{type(self._model).__name__} made its loss without its loss_function, so the patch cannot set it; "
                "call patch_model with fuse_loss=False and no loss_mode"
            )

    def _wants_dict(self) -> bool:
        given = self._inputs.get("return_dict")
        return bool(self._model.config.return_dict if given is None else given)

    def _from_hidden(self, hidden: Tensor, weight: Tensor, **options: Any) -> Tensor:
        if self.head_plan is not None:
            return self._with_other_ranks(self.head_plan, hidden, weight, options)
        if self.mode is None and self.sharding is None:
            return self._as_stock(hidden, weight, options)
        return self._in_mode(hidden, weight, self._on_host, options)

    def _loss_function(self, logits: Tensor, labels: Tensor, *_vocab_size: int, **options: Any) -> Tensor:
        self._was_taken = True
        if self._head is None or (loss := self._head.loss) is None:
            with profiled("loss"):
                # Some models of older releases do not hand their keywords on.
                targets = {"labels": labels, "shift_labels": self._inputs.get("shift_labels"), **options}
                return self._in_mode(logits, None, targets, {})
        self._take(labels)
        return loss

    def _take(self, labels: Tensor) -> None:
        self._was_taken = True
        if labels is not self._inputs["labels"] and not torch.equal(labels, self._inputs["labels"].to(labels.device)):
            raise RuntimeError(f"{type(self._model).__name__} changed the labels; patch it with fuse_loss=False")

    def _as_stock(self, hidden: Tensor, weight: Tensor, options: dict[str, Any]) -> Tensor:
        """Normalised as transformers' `ForCausalLMLoss` does it, without reading the labels on the host."""
        labels = self._inputs.get("shift_labels")
        if labels is None:
            labels = shift_rows(self._inputs["labels"], self._ignore_index)
        labels = _shaped(labels, hidden.shape[:-1]).to(hidden.device)
        reduction: Literal["mean", "sum"] = "mean" if self.denominator is None else "sum"
        loss = linear_cross_entropy(
            hidden, weight, labels, reduction=reduction, ignore_index=self._ignore_index, **options
        )
        return loss if self.denominator is None else divide(loss, self.denominator)

    @run_eagerly
    def _with_other_ranks(self, plan: HeadPlan, hidden: Tensor, weight: Tensor, options: dict[str, Any]) -> Tensor:
        """Any rank may make a token's loss, but its owner weights it, so the owner's gradient scales it too."""
        rows, labels, labelled = self._labelled_rows(hidden)

        def compute(hidden: Tensor, labels: Tensor) -> Tensor:
            return linear_cross_entropy(
                hidden, weight, labels, reduction="none", ignore_index=self._ignore_index, **options
            )

        losses = plan.losses(compute, rows, labels)
        if self.mode is None:
            return divide(losses.sum(), len(losses) if self.denominator is None else self.denominator)
        return (losses * self._token_weights()[labelled].to(losses.dtype).to(rows.device, non_blocking=True)).sum()

    def _labelled_rows(self, hidden: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the hidden states that predict a label, those labels, and on the host, their flat positions."""
        labels, device = next_token_labels(self._on_host), hidden.device
        assert labels is not None
        labelled = (labels != self._ignore_index).nonzero()[:, 0]
        rows = hidden.flatten(0, -2).index_select(0, labelled.to(device, non_blocking=True))
        if torch.is_autocast_enabled(device.type):
            rows = rows.to(torch.get_autocast_dtype(device.type))
        return rows, labels[labelled].to(device, non_blocking=True), labelled

    def _in_mode(
        self,
        hidden: Tensor,
        weight: Tensor | None,
        targets: Mapping[str, Any],
        options: dict[str, Any],
    ) -> Tensor:
        is_shifted, mode, sharding = targets.get("shift_labels") is not None, self.mode, self.sharding
        tokens = hidden.shape[:-1] if sharding is None else torch.Size([*hidden.shape[:-2], sharding.length])
        # The stock loss knows no documents, and Trainer's count of labels does not either.
        documents = None if mode is None else find_documents(self._on_host)
        bounds = documents.bounds if documents is not None and documents.is_real.size == tokens.numel() else None
        labels, self.has_started = _shaped(targets["shift_labels" if is_shifted else "labels"], tokens), True
        loss, whole = causal_lm_loss(
            hidden,
            weight,
            labels,
            mode=mode or ("micro_batch_mean" if self.denominator is None else "token_mean"),
            denominator=self.denominator,
            dp_group=self._dp_group,
            sharding=sharding,
            cu_seqlens=bounds,
            shifted=is_shifted,
            ignore_index=self._ignore_index,
            **options,
        )
        # The value of the whole micro-batch, as callers log it, with the gradient of this rank's share.
        return loss if sharding is None else whole + (loss - loss.detach())


def divide(loss: Tensor, count: Any) -> Tensor:
    # Not clamped to 1: a count averaged over ranks can be a fraction.
    return loss / (torch.where(count == 0, 1, count).to(loss.device) if isinstance(count, Tensor) else count or 1)


def _shaped(labels: Tensor, tokens: torch.Size) -> Tensor:
    """The stock loss flattens both, so it takes labels of any shape with the right size."""
    return labels.reshape(tokens) if labels.numel() == tokens.numel() else labels
