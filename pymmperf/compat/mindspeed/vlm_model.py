"""`mindspeed_mm.models.vlm_model`: the losses that `install` puts on the host's `VLMModel`, fused with its head."""

import importlib
import inspect
from collections.abc import Callable
from functools import partial, wraps
from typing import Any

import torch
from torch import Tensor

from pymmperf._utils import versions
from pymmperf._utils.overrides import Override
from pymmperf.compat import _host
from pymmperf.compat.mindspeed._deferred_logits import DeferredLogits, Product
from pymmperf.compat.mindspeed._weighted_loss import fused_loss, logits_loss, next_labels, reciprocal, sample_weights
from pymmperf.context_parallel.sharding import SequenceSharding
from pymmperf.distributed.collectives import all_gather_equal
from pymmperf.distributed.groups import SOLO
from pymmperf.integrations.transformers.lm_head import warn_unfused
from pymmperf.ops.checks import check_choice

__all__ = ["Qwen3_5TextModel", "VLMModel"]

_IGNORE_INDEX = -100
_LOGITS_WERE_READ = "pymmperf_logits_were_read"
_ALGORITHMS = ("ulysses_cp_algo", "megatron_cp_algo", "hybrid_cp_algo")


def _loss(
    logits: Tensor, labels: Tensor, weights: Tensor | None, vocab_group: Any, ignore_index: int = _IGNORE_INDEX
) -> Tensor:
    options: dict[str, Any] = {"vocab_group": vocab_group, "ignore_index": ignore_index}
    if not isinstance(logits, DeferredLogits):
        return logits_loss(logits, labels, weights, **options)
    if (product := logits.product).was_edited:
        return logits_loss(product.value, labels, weights, **options)
    return fused_loss(product.hidden, product.weight, labels, weights, **options)


def _negatives_ignored(labels: Tensor, ignore_index: int = _IGNORE_INDEX) -> Tensor:
    """The host's vocabulary-parallel losses ignore every negative label."""
    return labels.where(labels >= 0, ignore_index)


def _weights(mask: Tensor) -> Tensor | None:
    """None leaves the tokens' losses apart, for Megatron's schedule to normalise."""
    if _host.argument("calculate_per_sample_loss"):
        return sample_weights(mask)
    return None if _host.argument("calculate_per_token_loss") else reciprocal(mask.sum())


def _own_labels(labels: Tensor, algorithm: str) -> tuple[Tensor, SequenceSharding]:
    """Return this rank's labels as the host's decoder splits its tokens, and the shards joined in rank order."""
    group, length = _host.group("cp"), labels.shape[1]
    joined = SequenceSharding(length, group)
    if algorithm == "ulysses_cp_algo":
        return joined.split(labels), joined
    if length % (2 * group.size()):
        raise ValueError(f"{algorithm} needs a multiple of {2 * group.size()} tokens, got {length}")
    if algorithm == "hybrid_cp_algo":  # Unlike the host's other models, this one takes the Ulysses slice first.
        groups = importlib.import_module("mindspeed.core.context_parallel.model_parallel_utils")
        labels = SequenceSharding(length, groups.get_context_parallel_group_for_hybrid_ulysses()).split(labels)
        group = groups.get_context_parallel_group_for_hybrid_ring()
    return SequenceSharding(labels.shape[1], group, order="zigzag").split(labels), joined


def _why_not_fused(model: Any, head: Any) -> str | None:
    if type(head).__name__ != "ColumnParallelLinear" or "forward" in vars(head) or head.bias is not None:
        return f"the head, a {type(head).__name__}, is not Megatron's plain ColumnParallelLinear without a bias"
    if versions.output_hooks(head):
        return "the head has hooks that expect logits"
    if head.gather_output and _host.group("tp").size() > 1:
        return "the head gathers its logits (parallel_output is false)"
    for option in ("use_torch_fsdp2", "use_custom_fsdp", "defer_embedding_wgrad_compute"):
        if _host.argument(option):
            return f"with --{option.replace('_', '-')}, the head's weight is only usable inside the head's own call"
    # Tensor-parallel ranks must all take the same path, but perhaps only one of them has read the logits.
    if vars(model).get(_LOGITS_WERE_READ) and _host.group("tp").size() == 1:
        return "something other than VLMModel's loss reads the logits"
    return None


def _defer(model: Any, head: Any, input_: Tensor, weight: Tensor | None = None, **_: Any) -> tuple[Tensor, None]:
    """Takes the place of the head's `forward`. Computing the logits later on needs no other rank."""
    is_sharded = _host.group("tp").size() > 1
    mappings: Any = importlib.import_module("megatron.core.tensor_parallel.mappings") if is_sharded else None
    if is_sharded and head.sequence_parallel:  # The loss sums the ranks' gradients, so this only splits them.
        input_ = mappings.gather_from_sequence_parallel_region(input_, tensor_parallel_output_grad=False)

    def linear(hidden: Tensor, weight: Tensor) -> Tensor:
        vars(model)[_LOGITS_WERE_READ] = True
        hidden = mappings.copy_to_tensor_model_parallel_region(hidden) if is_sharded else hidden
        return torch.nn.functional.linear(hidden, weight)

    weight = head.weight if weight is None else weight
    return DeferredLogits.of(Product(input_, weight, input_.dtype, linear, torch.is_grad_enabled())), None


class VLMModel:
    """The methods read only `args` and Megatron's groups. Their logits may be deferred ones, which they fuse."""

    @staticmethod
    def forward(original: Callable[..., Any]) -> Callable[..., Any]:
        """Return the host's `forward`, in which a call with labels defers its logits."""
        position = list(inspect.signature(original).parameters).index("labels") - 1

        @wraps(original)
        def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
            labels = args[position] if len(args) > position else kwargs.get("labels")
            head = getattr(getattr(self, "text_decoder", None), "output_layer", None)
            if labels is None or head is None:
                return original(self, *args, **kwargs)
            if (reason := _why_not_fused(self, head)) is not None:
                warn_unfused(reason)
                return original(self, *args, **kwargs)
            with Override(head, "forward", partial(_defer, self, head)):
                return original(self, *args, **kwargs)

        return forward

    def compute_language_model_loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        """From logits [B, S, V] and shifted labels. With `calculate_per_token_loss`, the B·S tokens' own losses."""
        loss = _loss(logits, labels, _weights(labels != _IGNORE_INDEX), SOLO)
        return loss.flatten() if loss.dim() else loss

    def compute_loss_with_tensor_parallel(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Likewise, from this rank's part of the vocabulary. The tokens' own losses are [B, S]."""
        return _loss(logits, _negatives_ignored(labels), _weights(labels >= 0), _host.group("tp"))

    def compute_loss_with_context_parallel(self, logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        """(the whole loss, the count of labels), from this rank's shard of the logits and whole, unshifted labels.

        The gradient is multiplied by the number of context-parallel ranks, by which the training script divides.
        """
        algorithm, group = _host.argument("context_parallel_algo", "ulysses_cp_algo"), _host.group("cp")
        check_choice("context_parallel_algo", algorithm, _ALGORITHMS)
        shifted = _negatives_ignored(next_labels(labels, _IGNORE_INDEX))
        own_labels, joined = _own_labels(shifted, algorithm)
        weights = _weights(mask := shifted != _IGNORE_INDEX)
        share, counts = _loss(logits, own_labels, weights, _host.group("tp")), mask.sum(1)
        if weights is None:
            losses = joined.gather(share)
            return losses[:, :-1] if algorithm == "ulysses_cp_algo" else losses, counts
        loss = all_gather_equal(share, group).sum() + (share - share.detach()) * group.size()
        return loss, counts.float().mean() if _host.argument("calculate_per_sample_loss") else counts.sum()


class Qwen3_5TextModel:
    """Of `mindspeed_mm.mcore.models.qwen3_5`."""

    def compute_language_model_loss(self, labels: Tensor, logits: Tensor, ignore_index: int = -100) -> Tensor:
        """The mean loss, from unshifted labels [B, S] and this rank's part of the vocabulary's logits [S, B, V]."""
        shifted = _negatives_ignored(next_labels(labels, ignore_index).T, ignore_index)
        return _loss(logits, shifted, reciprocal((shifted != ignore_index).sum()), _host.group("tp"), ignore_index)
