"""`mindspeed_mm.models.common.communications`: contiguous split and gather, and the Ulysses exchange."""

from functools import lru_cache
from typing import Any

import numpy as np
import torch.distributed as dist
from torch import Tensor

from pymmperf._utils.eager import run_eagerly
from pymmperf.compat import _host
from pymmperf.compat.mindspeed._packed import hosts_sequence_ends, packed_bounds
from pymmperf.context_parallel import ulysses
from pymmperf.context_parallel.division import Division
from pymmperf.context_parallel.sharding import SequenceSharding
from pymmperf.distributed.groups import resolve_group
from pymmperf.distributed.sizes import SizeExchange
from pymmperf.distributed.tensor_meta import TensorMeta
from pymmperf.ops.checks import (
    IntArray,
    Integers,
    as_int,
    as_int_array,
    check_choice,
    check_tensor,
    checked_total,
    wrap_dim,
)
from pymmperf.ops.lengths import near_equal_sizes

_ORDERS = {"ulysses_cp_algo": "contiguous", "megatron_cp_algo": "zigzag", "hybrid_cp_algo": "hybrid"}


def cal_split_sizes(dim_size: int, world_size: int) -> list[int]:
    """Near-equal, with the longer ones first."""
    return near_equal_sizes(as_int("dim_size", dim_size, 0), as_int("world_size", world_size, 1)).tolist()


def _scale(grad_scale: str | None, ranks: int) -> float:
    scales = {"up": ranks, "down": 1 / ranks, "none": 1, None: 1}
    if grad_scale not in scales:
        raise ValueError(f"grad_scale must be 'up', 'down' or None, got {grad_scale!r}")
    return scales[grad_scale]


def _length(x: Tensor, dim: int) -> int:
    check_tensor("input_", x)
    return x.shape[wrap_dim(dim, x.dim())]


def _checked_sizes(name: str, sizes: Integers, group: dist.ProcessGroup) -> IntArray:
    checked_total(name, array := as_int_array(name, sizes))
    if len(array) != group.size():
        raise ValueError(f"{name} has {len(array)} entries, but the group has {group.size()} ranks")
    return array


def _shard_sizes(x: Tensor, dim: int, sizes: Integers | None, group: dist.ProcessGroup) -> IntArray:
    """Every rank's length along `dim`: given, exchanged, or if `configure` says so, taken as equal."""
    if sizes is not None:
        array = _checked_sizes("gather_sizes", sizes, group)
        if array[group.rank()] != _length(x, dim):
            raise ValueError(
                f"gather_sizes is {array.tolist()}, but rank {group.rank()} has {_length(x, dim)} along dim {dim}"
            )
        return array
    if not _host.settings.check_sizes or group.size() == 1:
        return np.full(group.size(), _length(x, dim))

    def describe() -> tuple[Any, list[int]]:
        length = _length(x, dim)
        return TensorMeta.of(x, *range(x.dim())), [length, *np.delete(x.shape, dim)]

    gathered = SizeExchange(group).gather_with_form(describe)
    gathered.agreed(str, "input_")
    shapes = np.stack(gathered.values)
    if (shapes[:, 1:] != shapes[0, 1:]).any():
        raise ValueError(
            f"the ranks' tensors may differ only along dim {dim}, but their other sizes are {shapes[:, 1:].tolist()}"
        )
    return shapes[:, 0]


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
    piece = sharding.split(input_, dim=dim, gather_gradient=True, gradient_scale=_scale(grad_scale, group.size()))
    start = sum(sharding.sizes[: group.rank()])
    return piece - input_.detach().narrow(dim, start - 1, 1) if shift and start else piece


@run_eagerly
def gather_forward_split_backward(
    input_: Tensor, process_group: Any, dim: int, grad_scale: str | None = None, gather_sizes: Integers | None = None
) -> Tensor:
    """All ranks' slices, joined. The gradient is this rank's part."""
    group = resolve_group(process_group)
    sizes = _shard_sizes(input_, dim, gather_sizes, group)
    sharding = SequenceSharding(int(sizes.sum()), group, sizes=sizes)
    return sharding.gather(input_, dim=dim, gradient_scale=_scale(grad_scale, group.size()))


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
    """Cut `scatter_dim` among the ranks, by default near-equally, and join what arrives on `gather_dim`."""
    group = resolve_group(process_group)
    gathered, length = _shard_sizes(input_, gather_dim, gather_sizes, group), _length(input_, scatter_dim)
    if (scatter_dim := scatter_dim % input_.dim()) == (gather_dim := gather_dim % input_.dim()):
        raise ValueError(f"scatter_dim and gather_dim must differ, but both are {scatter_dim}")
    scattered = (
        near_equal_sizes(length, group.size())
        if scatter_sizes is None
        else _checked_sizes("scatter_sizes", scatter_sizes, group)
    )
    if scattered.sum() != length:
        raise ValueError(f"scatter_sizes add up to {scattered.sum()}, but input_ has {length} along dim {scatter_dim}")
    scatter, gather = ulysses.Axis(scatter_dim, _division(*scattered)), ulysses.Axis(gather_dim, _division(*gathered))
    return ulysses.all_to_all(input_, scatter, gather, group)


@lru_cache(maxsize=64)
def _division(*sizes: int) -> Division:
    return Division.contiguous(np.array(sizes, dtype=np.int64))


def _algorithm() -> str:
    return _host.argument("context_parallel_algo", "ulysses_cp_algo")


def cp_sharding(length: int, cu_seqlens: Integers | None = None) -> SequenceSharding:
    """Over the live context-parallel group, in the order that `args.context_parallel_algo` names.

    Ring shards are cut by document: those of `cu_seqlens`, or else those that MindSpeed holds for this batch.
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
    sharding._bounds = None  # They shape the cut. To MindSpeed-MM's losses a packed row is still one sample.
    return sharding


def split_forward_gather_backward_with_cp(input_: Tensor, dim: int, pad_val: float = 0) -> Tensor:
    """This rank's shard for Ulysses, ring or hybrid attention. Ring shards are padded with `pad_val` if need be."""
    is_packed = hosts_sequence_ends() is not None and _algorithm() != "ulysses_cp_algo"
    sharding = cp_sharding(_length(input_, dim))
    return sharding.split(input_.narrow(dim, 0, sharding.length), dim=dim, fill=pad_val, gather_gradient=not is_packed)
