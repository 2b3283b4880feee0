"""`linear_cross_entropy`, for a whole head or one that is sharded along the vocabulary."""

from typing import Any, Literal

from torch import Tensor

from pymmperf._utils.eager import run_eagerly
from pymmperf.distributed.collectives import as_bytes
from pymmperf.distributed.groups import GroupLike
from pymmperf.loss.vocabulary import checked_head
from pymmperf.ops.checks import check_tensor
from pymmperf.ops.cross_entropy import small
from pymmperf.ops.cross_entropy.arguments import check_head, check_tokens, checked_settings, is_dtensor
from pymmperf.ops.cross_entropy.autograd import differentiable_loss


def linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    *,
    bias: Tensor | None = None,
    token_weights: Tensor | None = None,
    reduction: Literal["mean", "sum", "none"] = "mean",
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    softcap: float | None = None,
    workspace_bytes: int | None = None,
    vocab_group: GroupLike = None,
) -> Tensor:
    """The cross-entropy of `hidden @ weight.T + bias`, computed a chunk of tokens at a time.

    Ignored tokens are dropped before the matrix products, and only the gradients that are needed are made.
    It follows autocast, and runs under torch.compile and activation checkpointing. Under FSDP2, call it where
    `weight` is unsharded: inside the forward of the module that owns it. It has no second derivative.

    Args:
        hidden: [..., H].
        weight: [V, H].
        labels: [...], already shifted. Each is in [0, V) or equals `ignore_index`.
        bias: [V]. Or [V, r], with `hidden` [..., H + r]: it then multiplies the last r columns, as LoRA's B does, and
            trains without the gradient of a frozen `weight`.
        token_weights: [...], a constant weight w for each token (default 1).
        reduction: "sum" is the sum of w * loss. "mean" divides that by the sum of w over labelled tokens, and is
            0 where that sum is 0. "none" is w * loss, shaped like `labels`.
        label_smoothing: as in `torch.nn.functional.cross_entropy`.
        z_loss: adds `z_loss * logsumexp(logits) ** 2` to each token's loss.
        softcap: first replaces the logits by `softcap * tanh(logits / softcap)`.
        workspace_bytes: bounds the memory used beyond the inputs, their gradients and, for a 16-bit weight, an
            fp32 accumulator of its size. The default is 2 GiB on a GPU or an NPU, and 256 MiB elsewhere.
        vocab_group: the ranks that hold the rows of `weight` and `bias`, in rank order and in any sizes. They pass
            the same tokens, and each gets the whole loss and the whole gradient of `hidden`. A `weight` that is a
            DTensor sharded on dim 0 needs no group. None means that the head is whole.

    Returns:
        The loss in fp32, or in fp64 for fp64 inputs: a scalar, or [...] for "none". A whole head makes no collective.
        A sharded one makes a metadata all-gather, a small all-gather for each chunk, and an all-reduce of the
        gradient of `hidden`.

    Raises:
        IndexError: if a label is outside the vocabulary.
        ValueError: if the shapes do not fit, an option is out of range, or the ranks of a sharded head differ in
            their labels or options. There, any rank's bad argument is raised on all.

    Example:
        >>> pymmperf.linear_cross_entropy(torch.ones(3, 4), torch.ones(2, 4), torch.tensor([0, 1, -100]))
        tensor(0.6931)
    """
    if token_weights is None and softcap is None and workspace_bytes is None and vocab_group is None:
        loss = small.shortcut(hidden, weight, bias, labels, reduction, ignore_index, label_smoothing, z_loss)
        if loss is not None:
            return loss
    options = reduction, ignore_index, label_smoothing, z_loss, softcap, workspace_bytes
    if vocab_group is not None or is_dtensor(weight):
        return _sharded_loss(hidden, weight, bias, labels, token_weights, options, vocab_group)
    check_head(hidden, weight, bias)
    check_tokens(hidden, labels, token_weights)
    settings = checked_settings(hidden, weight, bias, *options)
    return differentiable_loss(hidden, weight, bias, labels, token_weights, settings)


def logits_cross_entropy(logits: Tensor, labels: Tensor, token_weights: Tensor, ignore_index: int) -> Tensor:
    """Return the weighted sum, from finished logits [..., V]."""
    check_tokens(logits, labels, token_weights)
    settings = checked_settings(logits, None, None, "sum", ignore_index, 0.0, 0.0, None, None)
    return differentiable_loss(logits, None, None, labels, token_weights, settings)


@run_eagerly
def _sharded_loss(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    labels: Tensor,
    token_weights: Tensor | None,
    options: tuple[Any, ...],
    vocab_group: GroupLike,
) -> Tensor:
    with checked_head(hidden, weight, bias, vocab_group, options) as (head, metadata):
        check_tensor("weight", weight)
        check_tokens(head.hidden, labels, token_weights)
        weights = () if token_weights is None else as_bytes(token_weights).numpy(force=True)
        metadata.same_data.update(labels=labels.long().numpy(force=True), token_weights=weights)
    return head.loss(head.hidden, labels, token_weights)
