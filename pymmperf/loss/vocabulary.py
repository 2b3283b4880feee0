"""The LM head as one rank sees it: whole, or a shard of the vocabulary."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy.typing as npt
import torch
import torch.distributed as dist
from torch import Tensor

from pymmperf.distributed.agreement import Claim, agree
from pymmperf.distributed.collectives import all_gather_equal
from pymmperf.distributed.groups import SOLO, GroupLike, resolve_group
from pymmperf.ops.checks import INT64_MAX, check_tensor
from pymmperf.ops.cross_entropy.arguments import check_head, is_dtensor
from pymmperf.ops.cross_entropy.autograd import differentiable_loss
from pymmperf.ops.cross_entropy.chunks import Settings, logit_columns, max_chunk_rows
from pymmperf.ops.cross_entropy.shards import VocabularyShard

_Result = TypeVar("_Result")

_MAY_DIFFER = ("backend", "workspace_bytes")
_FSDP_HINT = "; a weight that FSDP2 has sharded is whole only inside its module's forward, so call the loss there"


class Operands(NamedTuple):
    """Plain tensors. With no weight, `hidden` is the logits."""

    hidden: Tensor
    weight: Tensor | None
    bias: Tensor | None


class AgreedHead(NamedTuple):
    operands: Operands
    settings: Settings
    vocabulary: int
    shard: VocabularyShard | None

    def loss(self, hidden: Tensor, labels: Tensor, token_weights: Tensor | None) -> Tensor:
        _, weight, bias = self.operands
        return differentiable_loss(hidden, weight, bias, labels, token_weights, self.settings, self.shard)


def agree_on_head(
    hidden: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    vocab_group: GroupLike,
    check: Callable[[Operands], tuple[_Result, Settings, Mapping[str, npt.ArrayLike]]],
) -> tuple[_Result, AgreedHead]:
    """Find each rank's part of the vocabulary, in one exchange that also carries any rank's fault to all.

    `check` looks at the caller's other arguments. It returns a result to hand back, the settings, and the data
    that shows whether the ranks have the same tokens.
    """
    group = _group_of(hidden if weight is None else weight, "logits" if weight is None else "weight", vocab_group)

    def describe() -> tuple[tuple[_Result, Operands, Settings], Claim]:
        operands = Operands(hidden, weight, bias) if group is SOLO else _local_operands(hidden, weight, bias)
        _check_operands(operands, is_shard=group.size() > 1)
        result, settings, data = check(operands)
        options = {name: value for name, value in settings._asdict().items() if name not in _MAY_DIFFER} | {
            "the width of the head": None if operands.weight is None else operands.weight.shape[1],
            # These decide which collectives the gradients take.
            "the dtype of [hidden, weight, bias]": [getattr(x, "dtype", None) for x in operands],
            "requires_grad of [hidden, weight, bias]": [needs_gradient(x) for x in operands],
        }
        counts = logit_columns(*operands[:2]), max_chunk_rows(*operands[:2], INT64_MAX, settings)
        return (result, operands, settings), Claim(options, data, counts)

    hint = _FSDP_HINT if is_dtensor(weight) else ""
    (result, operands, settings), counts = agree(group, "the sharded head", describe, hint)
    columns, max_rows = counts.T.tolist()
    if (vocabulary := sum(columns)) == 0:
        raise ValueError("the vocabulary is empty")
    if group.size() == 1:
        return result, AgreedHead(operands, settings, vocabulary, None)
    collectives = partial(all_gather_equal, group=group), partial(dist.all_reduce, group=group)
    shard = VocabularyShard(sum(columns[: group.rank()]), vocabulary, min(max_rows), *collectives)
    return result, AgreedHead(operands, settings, vocabulary, shard)


def needs_gradient(x: Tensor | None) -> bool:
    return x is not None and x.requires_grad and torch.is_grad_enabled()


def _check_operands(operands: Operands, is_shard: bool) -> None:
    hidden, weight, bias = operands
    if weight is not None:
        check_head(hidden, weight, bias, is_shard)
        return
    check_tensor("logits", hidden)
    if bias is not None:
        raise ValueError("bias needs a weight; with weight=None the first argument is the finished logits")


def _group_of(sharded: Any, name: str, vocab_group: GroupLike) -> dist.ProcessGroup:
    """The ranks over which the weight, or the logits, are sharded."""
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


def _local_operands(hidden: Any, weight: Any, bias: Any) -> Operands:
    if weight is None:
        return Operands(hidden.to_local() if is_dtensor(hidden) else hidden, None, bias)
    if is_dtensor(hidden):
        from torch.distributed.tensor import Replicate

        hidden = hidden.redistribute(placements=[Replicate()] * hidden.device_mesh.ndim).to_local()
    if is_dtensor(weight) and is_dtensor(bias):
        bias = bias.redistribute(placements=weight.placements).to_local()
    return Operands(hidden, weight.to_local() if is_dtensor(weight) else weight, bias)
