"""`linear_cross_entropy`, for a whole head or one that is sharded along the vocabulary."""

from typing import Any, Literal, TypedDict, overload

from torch import Tensor
from typing_extensions import Unpack

from pymmperf._utils.eager import run_eagerly
from pymmperf.distributed.collectives import as_bytes
from pymmperf.distributed.groups import GroupLike
from pymmperf.loss.metrics import TokenMetrics, per_token_metrics, token_metrics
from pymmperf.loss.vocabulary import checked_head
from pymmperf.ops.checks import check_tensor
from pymmperf.ops.cross_entropy import small
from pymmperf.ops.cross_entropy.arguments import (
    Options,
    check_class_weights,
    check_head,
    check_tokens,
    checked_settings,
    is_dtensor,
)
from pymmperf.ops.cross_entropy.autograd import Results, differentiable_results
from pymmperf.ops.cross_entropy.settings import Settings


class _Keywords(TypedDict, total=False):
    bias: Tensor | None
    token_weights: Tensor | None
    reduction: Literal["mean", "sum", "none"]
    ignore_index: int
    label_smoothing: float
    z_loss: float
    softcap: float | None
    workspace_bytes: int | None
    vocab_group: GroupLike
    class_weights: Tensor | None
    low_memory: bool


@overload
def linear_cross_entropy(
    hidden: Tensor, weight: Tensor, labels: Tensor, *, return_metrics: Literal[True], **options: Unpack[_Keywords]
) -> tuple[Tensor, TokenMetrics]: ...
@overload
def linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    *,
    return_metrics: Literal[False] = False,
    **options: Unpack[_Keywords],
) -> Tensor: ...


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
    class_weights: Tensor | None = None,
    low_memory: bool = False,
    return_metrics: bool = False,
) -> Any:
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
        class_weights: [V], whole even where the head is sharded, as `weight` in `torch.nn.functional.cross_entropy`.
            The label's also multiplies the `z_loss` term. With `label_smoothing` too, the softmax is plain torch's.
        low_memory: do without that fp32 accumulator, and without holding gradients from forward to backward. It costs a
            fourth matrix product, and no precision. `reduction="none"` always works so.
        return_metrics: also return a `TokenMetrics`, from the same pass.

    Returns:
        The loss in fp32, or in fp64 for fp64 inputs: a scalar, or [...] for "none". With `return_metrics`, the pair of
        both. A whole head makes no collective. A sharded one makes a metadata all-gather, a small all-gather for each
        chunk (two with metrics), and an all-reduce of the gradient of `hidden`.

    Raises:
        IndexError: if a label is outside the vocabulary.
        ValueError: if the shapes do not fit, an option is out of range, or the ranks of a sharded head differ in
            their labels or options. There, any rank's bad argument is raised on all.

    Example:
        >>> pymmperf.linear_cross_entropy(torch.ones(3, 4), torch.ones(2, 4), torch.tensor([0, 1, -100]))
        tensor(0.6931)
    """
    is_usual = token_weights is None and softcap is None and workspace_bytes is None and vocab_group is None
    if is_usual and class_weights is None and not (low_memory or return_metrics):
        loss = small.shortcut(hidden, weight, bias, labels, reduction, ignore_index, label_smoothing, z_loss)
        if loss is not None:
            return loss
    options = Options(
        reduction,
        ignore_index,
        label_smoothing,
        z_loss,
        softcap,
        workspace_bytes,
        low_memory=low_memory,
        return_metrics=return_metrics,
    )
    results, settings = checked_results(
        hidden, weight, bias, labels, token_weights, class_weights, options, vocab_group
    )
    if not return_metrics:
        return results.loss
    per_token = per_token_metrics(results, labels)
    return results.loss, token_metrics(per_token, labels, settings, token_weights, class_weights)


def checked_results(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    labels: Tensor,
    token_weights: Tensor | None,
    class_weights: Tensor | None,
    options: Options,
    vocab_group: GroupLike,
) -> tuple[Results, Settings]:
    """Check a caller's arguments, and run the chunk loop."""
    if vocab_group is not None or is_dtensor(weight):
        return _sharded_results(hidden, weight, bias, labels, token_weights, class_weights, options, vocab_group)
    check_head(hidden, weight, bias)
    check_tokens(hidden, labels, token_weights)
    check_class_weights(hidden, class_weights, weight.shape[0])
    settings = checked_settings(hidden, weight, bias, options)
    return differentiable_results(hidden, weight, bias, labels, token_weights, settings, None, class_weights), settings


def logits_cross_entropy(logits: Tensor, labels: Tensor, token_weights: Tensor, ignore_index: int) -> Tensor:
    """Return the weighted sum, from finished logits [..., V]."""
    check_tokens(logits, labels, token_weights)
    settings = checked_settings(logits, None, None, Options("sum", ignore_index))
    return differentiable_results(logits, None, None, labels, token_weights, settings).loss


@run_eagerly
def _sharded_results(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    labels: Tensor,
    token_weights: Tensor | None,
    class_weights: Tensor | None,
    options: Options,
    vocab_group: GroupLike,
) -> tuple[Results, Settings]:
    with checked_head(hidden, weight, bias, vocab_group, options, class_weights) as (head, metadata):
        check_tensor("weight", weight)
        check_tokens(head.hidden, labels, token_weights)
        check_class_weights(head.hidden, class_weights, None)
        metadata.same["the shape of class_weights"] = None if class_weights is None else list(class_weights.shape)
        metadata.same_data["labels"] = labels.long().numpy(force=True)
        for name, weights in (("token_weights", token_weights), ("class_weights", class_weights)):
            metadata.same_data[name] = () if weights is None else as_bytes(weights).numpy(force=True)
    check_class_weights(head.hidden, class_weights, head.vocabulary)
    return head.results(head.hidden, labels, token_weights, class_weights), head.settings
