"""MindSpeed-MM's own context-parallel group, which is apart from Megatron's, and the zigzag functions."""

from types import SimpleNamespace
from typing import Any

import numpy as np
import torch.distributed as dist
from torch import Tensor

from pymmperf.compat.mindspeed._packed import hosts_sequence_ends, packed_sharding
from pymmperf.context_parallel.sharding import SequenceSharding
from pymmperf.distributed.groups import resolve_group
from pymmperf.layouts.layout import own_group_among
from pymmperf.ops.checks import as_int, check_tensor, wrap_dim
from pymmperf.ops.zigzag import zigzag_restore

_own = SimpleNamespace(size=None, group=None)


def initialize_context_parallel(context_parallel_size: int) -> None:
    """Groups of that many consecutive ranks. Every rank calls this."""
    if is_context_parallel_initialized():
        raise AssertionError("the context-parallel group is already initialised")
    size, world_size = as_int("context_parallel_size", context_parallel_size, minimum=1), dist.get_world_size()
    if world_size % size:
        raise ValueError(f"context_parallel_size={size} does not divide the {world_size} ranks")
    set_context_parallel_group(size, own_group_among(np.arange(world_size).reshape(-1, size)))


def set_context_parallel_group(size: int | None, group: Any) -> None:
    _own.size, _own.group = size, group


def is_context_parallel_initialized() -> bool:
    return _own.group is not None


def _initialised() -> SimpleNamespace:
    if not is_context_parallel_initialized():
        raise AssertionError("the context-parallel group is not initialised")
    return _own


def get_context_parallel_group() -> dist.ProcessGroup:
    return _initialised().group


def get_context_parallel_world_size() -> int:
    return _initialised().size


def get_context_parallel_rank() -> int:
    size = get_context_parallel_world_size()
    return dist.get_rank() % size


def get_context_parallel_group_rank() -> int:
    """Which of the groups this rank is in."""
    size = get_context_parallel_world_size()
    return dist.get_rank() // size


def reorder_output(attn_output: Tensor, cp_rank: int, cp_size: int, cp_group: Any, dim: int = 0) -> Tensor:
    """Zigzag shards, joined in rank order, back in sequence order. It does not communicate."""
    return zigzag_restore(attn_output, world_size=cp_size, dim=dim)


def zigzag_sharding(x: Tensor, process_group: Any, dim: int, *, is_shard: bool) -> SequenceSharding:
    group = resolve_group(process_group)
    check_tensor("input_", x)
    length, ranks = x.shape[wrap_dim(dim, x.dim())], group.size()
    name, multiple = ("gather", 2) if is_shard else ("split", 2 * ranks)
    if ranks > 1 and length % multiple:
        raise ValueError(f"the zigzag {name} needs a multiple of {multiple} along dim {dim}, got the length {length}")
    return SequenceSharding(length * ranks if is_shard else length, group, order="zigzag")


def split_forward_gather_backward_with_megatron_cp(input_: Tensor, process_group: Any, dim: int = 0) -> Tensor:
    """Of 2·ranks blocks, this rank's and its mirror image. The gradient is gathered and divided by the ranks."""
    return zigzag_sharding(input_, process_group, dim, is_shard=False).split(input_, dim=dim, gather_gradient=True)


def gather_forward_split_backward_with_megatron_cp(
    input_: Tensor, process_group: Any, dim: int = 0, pad_multiple: int | None = None, *, actual_seq_len: Any = None
) -> Tensor:
    """The inverse. The gradient is this rank's blocks, times the ranks.

    With `actual_seq_len`, or MindSpeed's own, it is the inverse of the packed split, and does not scale.
    """
    if (ends := hosts_sequence_ends() if actual_seq_len is None else actual_seq_len) is not None:
        return packed_sharding(ends, process_group, pad_multiple).gather(input_, dim=dim, gradient_scale=1)
    return zigzag_sharding(input_, process_group, dim, is_shard=True).gather(input_, dim=dim)
