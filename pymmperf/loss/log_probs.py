"""`linear_log_probs`: the labels' log-probabilities and the entropy, for preference and RL losses."""

from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from pymmperf._utils.eager import run_eagerly
from pymmperf.context_parallel.sharding import SequenceSharding, check_sharding
from pymmperf.distributed.collectives import all_reduce_sum
from pymmperf.distributed.groups import GroupLike
from pymmperf.distributed.metadata import all_gather_metadata
from pymmperf.loss.linear import checked_results
from pymmperf.loss.metrics import per_token_metrics, token_metrics
from pymmperf.loss.reshard import reshard_tokens
from pymmperf.loss.vocabulary import checked_head, needs_gradient
from pymmperf.ops.checks import check_tensor
from pymmperf.ops.cross_entropy.arguments import Options, check_label_dtype
from pymmperf.ops.cross_entropy.autograd import Results
from pymmperf.ops.cross_entropy.settings import Settings
from pymmperf.ops.cross_entropy.tokens import check_labels_on_host


def linear_log_probs(
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    *,
    bias: Tensor | None = None,
    temperature: float = 1.0,
    return_entropy: bool = False,
    ignore_index: int = -100,
    softcap: float | None = None,
    workspace_bytes: int | None = None,
    vocab_group: GroupLike = None,
    sharding: SequenceSharding | None = None,
    return_metrics: bool = False,
) -> Any:
    """The log-probability of each label under `softmax((hidden @ weight.T + bias) / temperature)`, without the logits.

    Ignored tokens are dropped before the matrix products. The backward pass makes the logits again, a tile of the
    vocabulary at a time, so it needs no fp32 copy of the head's gradient. It follows autocast, and runs under
    torch.compile and activation checkpointing. Under FSDP2, call it where `weight` is unsharded.

    Args:
        hidden: [..., H]. With `sharding`, this rank's shard, [..., its tokens, H].
        weight: [V, H].
        labels: [...], already shifted, and always of the whole sequence. Each is in [0, V) or equals `ignore_index`.
        temperature: divides the logits, after any soft cap. From 1e-6 to 1e6, and in float16 from 0.01.
        return_entropy: also return the entropy of each token's distribution, which has a gradient too.
        workspace_bytes: bounds the memory used beyond the inputs, their gradients and a few numbers a token.
        sharding: how the sequence is shared among context-parallel ranks. The labelled tokens are spread evenly over
            them, and every rank gets the results for the whole sequence. All must then compute the same loss; once
            DDP or FSDP2 has averaged over them, the gradients are those of one process.
        return_metrics: also return a `TokenMetrics`, from the same pass.
        bias, ignore_index, softcap, vocab_group: as for `linear_cross_entropy`.

    Returns:
        The log-probabilities in fp32 (fp64 for fp64), shaped like `labels` and 0 where ignored. With `return_entropy`
        or `return_metrics`, a tuple of them and what was asked for, in that order. `sharding` makes a metadata
        all-gather, at most one all-to-all each way, and a small all-reduce for each result.

    Raises:
        IndexError: if a label is outside the vocabulary.
        ValueError: if the shapes do not fit, an option is out of range, or ranks that communicate differ in their
            labels or options. Any rank's bad argument is raised on all of those.

    Example:
        >>> hidden, weight, labels = torch.ones(3, 4), torch.ones(2, 4), torch.tensor([0, 1, -100])
        >>> pymmperf.linear_log_probs(hidden, weight, labels, return_entropy=True)
        (tensor([-0.6931, -0.6931,  0.0000]), tensor([0.6931, 0.6931, 0.0000]))
    """
    options = Options(
        "none",
        ignore_index,
        softcap=softcap,
        workspace_bytes=workspace_bytes,
        temperature=temperature,
        return_entropy=return_entropy,
        return_metrics=return_metrics,
    )
    if sharding is None:
        results, settings = checked_results(hidden, weight, bias, labels, None, None, options, vocab_group)
        fields = _fields(results, labels, settings)
    else:
        fields, settings = _over_sequence(hidden, weight, bias, labels, options, vocab_group, sharding)
    log_probs, entropy, *per_token = fields
    extras: list[Any] = [entropy] if return_entropy else []
    if return_metrics:
        extras.append(token_metrics(per_token, labels.to(log_probs.device), settings))
    return (log_probs, *extras) if extras else log_probs


def _fields(results: Results, labels: Tensor, settings: Settings) -> list[Tensor]:
    metrics = per_token_metrics(results, labels) if settings.with_metrics else []
    return [0 - results.loss, results.entropy, *metrics]  # Negating would leave -0 at ignored tokens.


@run_eagerly
def _over_sequence(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    labels: Tensor,
    options: Options,
    vocab_group: GroupLike,
    sharding: SequenceSharding,
) -> tuple[list[Tensor], Settings]:
    check_sharding(sharding)
    group = sharding.group
    with all_gather_metadata(group, "the sharding's group") as over_cp:
        with checked_head(hidden, weight, bias, vocab_group, options) as (head, over_vocabulary):
            check_tensor("weight", weight)
            sharding.check_whole("labels, which must not be sharded,", labels, -1)
            check_label_dtype(labels)
            if list(head.hidden.shape[:-1]) != (shard := [*labels.shape[:-1], sharding.sizes[group.rank()]]):
                raise ValueError(f"hidden has shape {list(head.hidden.shape)}, but this rank's shard is {shard}")
            on_host = labels.long().numpy(force=True)
            over_cp.same = head.options() | {
                "the dtype and width of hidden": (head.hidden.dtype, head.hidden.shape[-1]),
                "requires_grad of hidden": needs_gradient(head.hidden),
            }
            over_cp.same_data = {"whole labels": on_host, "sharding": sharding.division.runs}
            over_vocabulary.same_data = over_cp.same_data | {"shard of the sequence": group.rank()}
        check_labels_on_host(on_host, head.vocabulary, ignore_index := head.settings.ignore_index)
    states, tokens = reshard_tokens(head.hidden, np.flatnonzero(on_host != ignore_index), sharding)
    places, own_labels = (torch.from_numpy(x).to(states.device) for x in (tokens, on_host.take(tokens)))

    def joined(own: Tensor) -> Tensor:
        return _Joined.apply(own, places, on_host.size, group).view(labels.shape)

    log_probs, entropy, *metrics = _fields(head.results(states, own_labels), own_labels, head.settings)
    fields = [joined(log_probs), joined(entropy) if head.settings.with_entropy else entropy]
    if metrics:
        top_tokens, _, *others = metrics
        fields += [joined(top_tokens - ignore_index) + ignore_index, fields[1].detach(), *map(joined, others)]
    return fields, head.settings


class _Joined(torch.autograd.Function):
    """Every rank's values at their places, and 0 elsewhere. The gradient is scaled as by `SequenceSharding.gather`."""

    @staticmethod
    def forward(ctx: Any, own: Tensor, places: Tensor, size: int, group: dist.ProcessGroup) -> Tensor:
        ctx.places, ctx.ranks = places, group.size()
        whole = own.new_zeros(size).index_copy_(0, places, own)
        if ctx.ranks > 1:
            all_reduce_sum(whole, group)
        return whole

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        return grad_output.index_select(0, ctx.places) * ctx.ranks, None, None, None
