"""`mindspeed_mm.models.common.communications`: contiguous split and gather, and the Ulysses exchange."""

from typing import Any

import numpy as np
import torch.distributed as dist
from torch import Tensor

from pymmperf._utils.eager import run_eagerly
from pymmperf.compat import _host
from pymmperf.compat.mindspeed import _known_sizes
from pymmperf.compat.mindspeed._packed import hosts_sequence_ends, packed_bounds
from pymmperf.context_parallel.sharding import Order, SequenceSharding
from pymmperf.distributed import scatter_gather
from pymmperf.distributed.division import contiguous_division
from pymmperf.distributed.groups import SOLO, resolve_group
from pymmperf.distributed.metadata import Metadata, all_gather_metadata
from pymmperf.distributed.scatter_gather import Axis
from pymmperf.distributed.tensor_meta import TensorMeta
from pymmperf.ops.checks import (
    IntArray,
    Integers,
    as_int,
    as_int_array,
    as_world_size,
    check_choice,
    check_tensor,
    checked_total,
    wrap_dim,
)
from pymmperf.ops.lengths import near_equal_sizes

_ORDERS: dict[str, Order] = {"ulysses_cp_algo": "contiguous", "megatron_cp_algo": "zigzag", "hybrid_cp_algo": "hybrid"}


def cal_split_sizes(dim_size: int, world_size: int) -> list[int]:
    """Near-equal, with the longer ones first."""
    return near_equal_sizes(as_int("dim_size", dim_size, 0), as_world_size("world_size", world_size)).tolist()


def gradient_scale(grad_scale: str | None, ranks: int) -> float:
    scales = {"up": ranks, "down": 1 / ranks, "none": 1, None: 1}
    if grad_scale not in scales:
        raise ValueError(f"grad_scale must be 'up', 'down' or None, got {grad_scale!r}")
    return scales[grad_scale]


def _length(x: Tensor, dim: int) -> int:
    check_tensor("input_", x)
    return x.shape[wrap_dim(dim, x.dim())]


def checked_sizes(name: str, sizes: Integers, group: dist.ProcessGroup) -> IntArray:
    checked_total(name, array := as_int_array(name, sizes))
    if len(array) != group.size():
        raise ValueError(f"{name} has {len(array)} entries, but the group has {group.size()} ranks")
    return array


def _size_exchange(x: Tensor, dim: int, sizes: Integers | None, group: dist.ProcessGroup) -> Metadata:
    """Sizes that are neither given nor known are exchanged. Bad arguments are reported inside the block."""
    is_valid = isinstance(x, Tensor) and isinstance(dim, int) and -x.dim() <= dim < x.dim()
    is_needed = sizes is None and _known_sizes.needs_exchange(group, x.shape[dim] if is_valid else None)
    return all_gather_metadata(group if is_needed else SOLO)


def _shard_sizes(metadata: Metadata, dim: int, sizes: Integers | None, group: dist.ProcessGroup) -> list[int]:
    """Return every rank's length along `dim`. The metadata holds each rank's shape, or only this rank's."""
    if sizes is not None:
        array, length = checked_sizes("gather_sizes", sizes, group), metadata.all_sizes[0][dim]
        if array[group.rank()] != length:
            raise ValueError(f"gather_sizes is {array.tolist()}, but rank {group.rank()} has {length} along dim {dim}")
        return array.tolist()
    if len(metadata.all_sizes) == 1:
        return [int(metadata.all_sizes[0][dim])] * group.size()
    metadata.assert_same("input_", str)
    shapes = np.stack(metadata.all_sizes)
    if ((others := np.delete(shapes, dim, axis=1)) != others[0]).any():
        raise ValueError(
            f"the ranks' tensors may differ only along dim {dim}, but their other sizes are {others.tolist()}"
        )
    return shapes[:, dim].tolist()


def _axis(dim: int, sizes: list[int], group: dist.ProcessGroup) -> Axis:
    _known_sizes.remember(group, sizes)
    return Axis(dim, contiguous_division(*sizes), group)


def _describe(metadata: Metadata, x: Tensor) -> None:
    check_tensor("input_", x)
    metadata.info, metadata.sizes = TensorMeta.of(x, *range(x.dim())), x.shape


@run_eagerly
def split_forward_gather_backward(
    input_: Tensor,
    process_group: Any,
    dim: int,
    grad_scale: str | None = "down",
    split_sizes: Integers | None = None,
    shift: bool = False,
) -> Tensor:
    """This rank's slice. `shift` subtracts the last element of the slice before, as cumulative lengths need."""
    group, length = resolve_group(process_group), _length(input_, dim)
    if split_sizes is None and length % group.size():
        raise AssertionError(
            f"the length {length} along dim {dim} does not divide by {group.size()} ranks; pass split_sizes"
        )
    sharding = SequenceSharding(length, group, sizes=split_sizes)
    _known_sizes.remember(group, sharding.sizes)
    piece = sharding.split(
        input_, dim=dim, gather_gradient=True, gradient_scale=gradient_scale(grad_scale, group.size())
    )
    start = sum(sharding.sizes[: group.rank()])
    return piece - input_.detach().narrow(dim, start - 1, 1) if shift and start else piece


@run_eagerly
def gather_forward_split_backward(
    input_: Tensor, process_group: Any, dim: int, grad_scale: str | None = None, gather_sizes: Integers | None = None
) -> Tensor:
    """All ranks' slices, joined. The gradient is this rank's part."""
    group = resolve_group(process_group)
    with _size_exchange(input_, dim, gather_sizes, group) as metadata:
        _describe(metadata, input_)
        dim, scale = wrap_dim(dim, input_.dim()), gradient_scale(grad_scale, group.size())
        metadata.same.update(dim=dim, grad_scale=grad_scale or "none")
    axis = _axis(dim, _shard_sizes(metadata, dim, gather_sizes, group), group)
    return scatter_gather.gather(input_, axis, sum_gradient=False, gradient_scale=scale)


def _gather(input_: Tensor, pg: Any, dim: int = -1, gather_size: Integers | None = None) -> Tensor:
    return gather_forward_split_backward(input_.detach(), pg, dim, gather_sizes=gather_size)


@run_eagerly
def all_to_all(
    input_: Tensor,
    process_group: Any,
    scatter_dim: int = 2,
    gather_dim: int = 1,
    scatter_sizes: Integers | None = None,
    gather_sizes: Integers | None = None,
) -> Tensor:
    """Split `scatter_dim` among the ranks, by default near-equally, and join what arrives on `gather_dim`."""
    group = resolve_group(process_group)
    with _size_exchange(input_, gather_dim, gather_sizes, group) as metadata:
        _describe(metadata, input_)
        if (scatter_dim := wrap_dim(scatter_dim, input_.dim())) == (gather_dim := wrap_dim(gather_dim, input_.dim())):
            raise ValueError(f"scatter_dim and gather_dim must differ, but both are {scatter_dim}")
        length, given = input_.shape[scatter_dim], scatter_sizes
        scattered = (
            near_equal_sizes(length, group.size()) if given is None else checked_sizes("scatter_sizes", given, group)
        )
        if scattered.sum() != length:
            raise ValueError(
                f"scatter_sizes add up to {scattered.sum()}, but input_ has {length} along dim {scatter_dim}"
            )
        metadata.same.update(scatter_dim=scatter_dim, gather_dim=gather_dim)
        metadata.same["scatter_sizes"] = None if given is None else scattered.tolist()
    gathered = _axis(gather_dim, _shard_sizes(metadata, gather_dim, gather_sizes, group), group)
    return scatter_gather.all_to_all(input_, _axis(scatter_dim, scattered.tolist(), group), gathered)


def _algorithm() -> str:
    return _host.argument("context_parallel_algo", "ulysses_cp_algo")


def cp_sharding(length: int, cu_seqlens: Integers | None = None) -> SequenceSharding:
    """Over the live context-parallel group, in the order that `args.context_parallel_algo` names.

    Ring shards are split by document: those of `cu_seqlens`, or else those that MindSpeed holds for this batch.
    """
    group, algorithm = _host.group("cp"), _algorithm()
    if group.size() > 1:
        check_choice("context_parallel_algo", algorithm, list(_ORDERS))
    if group.size() == 1 or _ORDERS[algorithm] == "contiguous":
        return SequenceSharding(length, group)
    ulysses_size = _host.argument("ulysses_degree_in_cp") if algorithm == "hybrid_cp_algo" else None
    bounds = packed_bounds(hosts_sequence_ends() if cu_seqlens is None else cu_seqlens)
    length = length if bounds is None else min(length, int(bounds[-1]))  # What follows the last document is padding.
    sharding = SequenceSharding(length, group, order=_ORDERS[algorithm], cu_seqlens=bounds, ulysses_size=ulysses_size)
    sharding.bounds = None  # They shape the shards. To MindSpeed-MM's losses a packed row is still one sample.
    return sharding


def split_forward_gather_backward_with_cp(input_: Tensor, dim: int, pad_val: float = 0) -> Tensor:
    """This rank's shard for Ulysses, ring or hybrid attention. Ring shards are padded with `pad_val` if need be."""
    is_packed = hosts_sequence_ends() is not None and _algorithm() != "ulysses_cp_algo"
    sharding = cp_sharding(_length(input_, dim))
    return sharding.split(input_.narrow(dim, 0, sharding.length), dim=dim, fill=pad_val, gather_gradient=not is_packed)
