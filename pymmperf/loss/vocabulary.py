"""The LM head as one rank sees it: whole, or a shard of the vocabulary."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from pymmperf.distributed.collectives import all_gather_equal, all_reduce_sum
from pymmperf.distributed.groups import SOLO, GroupLike, resolve_group
from pymmperf.distributed.metadata import Metadata, all_gather_metadata
from pymmperf.ops.checks import INT64_MAX, check_tensor
from pymmperf.ops.cross_entropy.arguments import Options, check_head, checked_settings, is_dtensor
from pymmperf.ops.cross_entropy.autograd import Results, differentiable_results
from pymmperf.ops.cross_entropy.chunks import logit_columns, max_chunk_rows
from pymmperf.ops.cross_entropy.settings import Settings
from pymmperf.ops.cross_entropy.shards import VocabularyShard

_MAY_DIFFER = ("backend", "workspace_bytes")
_FSDP_HINT = "; a weight that FSDP2 has sharded is whole only inside its module's forward, so call the loss there"


@dataclass
class Head:
    """This rank's operands as plain tensors. With no weight, `hidden` is the logits."""

    hidden: Tensor
    weight: Tensor | None
    bias: Tensor | None
    settings: Settings
    vocabulary: int = 0
    shard: VocabularyShard | None = None

    def results(
        self, hidden: Tensor, labels: Tensor, token_weights: Tensor | None = None, class_weights: Tensor | None = None
    ) -> Results:
        operands = hidden, self.weight, self.bias
        return differentiable_results(*operands, labels, token_weights, self.settings, self.shard, class_weights)

    def options(self) -> dict[str, Any]:
        """Return the settings that ranks which work together must share."""
        return {name: value for name, value in self.settings._asdict().items() if name not in _MAY_DIFFER}


@contextmanager
def checked_head(
    hidden: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    vocab_group: GroupLike,
    options: Options,
    class_weights: Tensor | None = None,
) -> Iterator[tuple[Head, Metadata]]:
    """An `all_gather_metadata` block over the head's ranks. After it, the head knows its part of the vocabulary."""
    group = _group_of(hidden if weight is None else weight, "logits" if weight is None else "weight", vocab_group)
    with all_gather_metadata(group, "the sharded head", _FSDP_HINT if is_dtensor(weight) else "") as metadata:
        hidden, weight, bias = operands = (hidden, weight, bias) if group is SOLO else _to_local(hidden, weight, bias)
        if weight is not None:
            check_head(hidden, weight, bias, is_shard=group.size() > 1)
        elif bias is not None:
            raise ValueError("bias needs a weight; with weight=None the first argument is the finished logits")
        check_tensor("logits", hidden)
        head = Head(*operands, settings := checked_settings(*operands, options))
        metadata.same = head.options() | {
            "the width of the head": None if weight is None else weight.shape[1],
            "the width of hidden": None if weight is None else hidden.shape[-1],  # A low-rank bias adds to it.
            # These decide which collectives the gradients take.
            "the dtype of [hidden, weight, bias]": [getattr(x, "dtype", None) for x in operands],
            "requires_grad of [hidden, weight, bias]": [needs_gradient(x) for x in operands],
        }
        yield head, metadata
        metadata.sizes = (
            logit_columns(hidden, weight),
            max_chunk_rows(hidden, weight, INT64_MAX, settings, class_weights),
        )
    columns, max_rows = np.stack(metadata.all_sizes).T.tolist()
    head.vocabulary = sum(columns)
    if head.vocabulary == 0:
        raise ValueError("the vocabulary is empty")
    if group.size() > 1:
        collectives = partial(all_gather_equal, group=group), partial(all_reduce_sum, group=group)
        head.shard = VocabularyShard(sum(columns[: group.rank()]), head.vocabulary, min(max_rows), *collectives)


def needs_gradient(x: Tensor | None) -> bool:
    return x is not None and x.requires_grad and torch.is_grad_enabled()


def _group_of(sharded: Any, name: str, vocab_group: GroupLike) -> dist.ProcessGroup:
    """Return the ranks over which the weight, or the logits, are sharded."""
    given = SOLO if vocab_group is None else resolve_group(vocab_group, "vocab_group")
    if not is_dtensor(sharded):
        return given
    dim, placements = 0 if name == "weight" else sharded.dim() - 1, sharded.placements
    if len(placements) != 1 or not (placements[0].is_shard(dim) or placements[0].is_shard(dim - sharded.dim())):
        raise ValueError(
            f"{name} is a DTensor, so it must be sharded on dim {dim} over a mesh of one dimension, "
            f"got placements {placements}{_FSDP_HINT}"
        )
    own = sharded.device_mesh.get_group()
    if given is not SOLO and (ranks := dist.get_process_group_ranks(given)) != dist.get_process_group_ranks(own):
        raise ValueError(f"vocab_group has the ranks {ranks}, but {name} is sharded over {sharded.device_mesh}")
    return own


def _to_local(hidden: Any, weight: Any, bias: Any) -> tuple[Tensor, Tensor | None, Tensor | None]:
    if weight is None:
        return hidden.to_local() if is_dtensor(hidden) else hidden, None, bias
    if is_dtensor(hidden):
        from torch.distributed.tensor import Replicate

        hidden = hidden.redistribute(placements=[Replicate()] * hidden.device_mesh.ndim).to_local()
    if is_dtensor(weight) and is_dtensor(bias):
        bias = bias.redistribute(placements=weight.placements).to_local()
    return hidden, weight.to_local() if is_dtensor(weight) else weight, bias
