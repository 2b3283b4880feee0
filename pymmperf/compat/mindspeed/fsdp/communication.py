"""`mindspeed_mm.fsdp.distributed.context_parallel.communication`. None of these functions exchanges sizes."""

import sys
from functools import lru_cache
from typing import Any

import numpy as np
import torch.distributed as dist
from torch import Tensor

from pymmperf._utils.eager import run_eagerly
from pymmperf.compat import _host
from pymmperf.compat.mindspeed._context_parallel import reorder_output, zigzag_sharding
from pymmperf.compat.mindspeed.communications import checked_sizes, gradient_scale
from pymmperf.distributed import scatter_gather
from pymmperf.distributed.division import Division, contiguous_division
from pymmperf.distributed.groups import SOLO, resolve_group
from pymmperf.distributed.scatter_gather import Axis
from pymmperf.ops.checks import IntArray, Integers, as_int, as_int_array, check_choice, check_tensor, wrap_dim
from pymmperf.ops.lengths import near_equal_sizes, starts_of

__all__ = [
    "all_to_all",
    "gather_forward_split_backward",
    "gather_forward_split_backward_with_cp",
    "load_balanced_gather_forward_split_backward",
    "load_balanced_split_forward_gather_backward",
    "packed_data_gather_forward_split_backward",
    "packed_data_gather_forward_split_backward_with_cp",
    "packed_data_split_forward_gather_backward",
    "packed_data_split_forward_gather_backward_with_cp",
    "reorder_output",
    "split_forward_gather_backward",
    "split_forward_gather_backward_with_cp",
]


def ring_and_ulysses_groups() -> tuple[dist.ProcessGroup, dist.ProcessGroup]:
    """Return the host's groups. Without its state, `configure`'s `cp_group` is the one that its `args` name."""
    host = sys.modules.get("mindspeed_mm.fsdp.distributed.parallel_state")
    if host is not None and not _host.settings.has_groups and host.is_parallel_state_initialized():
        state = host.get_parallel_state()
        return state.get_ring_group(), state.get_ulysses_group()
    algorithm = _host.argument("context_parallel_algo", "ulysses_cp_algo")
    check_choice("without the host's state, context_parallel_algo", algorithm, ("ulysses_cp_algo", "megatron_cp_algo"))
    return (SOLO, _host.group("cp")) if algorithm == "ulysses_cp_algo" else (_host.group("cp"), SOLO)


@lru_cache(maxsize=64)
def _near_equal(length: int, ranks: int) -> Division:
    return contiguous_division(*near_equal_sizes(length, ranks).tolist())


def _dim_of(x: Tensor, dim: int) -> int:
    check_tensor("the input", x)
    return wrap_dim(dim, x.dim())


def _shard_axis(x: Tensor, dim: int, division: Division, group: dist.ProcessGroup, name: str) -> Axis:
    if x.shape[dim] != (size := division.sizes[group.rank()]):
        raise ValueError(f"the input has {x.shape[dim]} rows along dim {dim}, but {name} gives this rank {size}")
    return Axis(dim, division, group)


def _split(x: Tensor, dim: int, division: Division, group: dist.ProcessGroup, grad_scale: str | None) -> Tensor:
    scale = gradient_scale(grad_scale, group.size())
    if group.size() == 1:
        return x
    return scatter_gather.scatter(x, Axis(dim, division, group), gather_gradient=True, gradient_scale=scale)


def _gather(x: Tensor, axis: Axis, grad_scale: str | None) -> Tensor:
    scale = gradient_scale(grad_scale, axis.group.size())
    return x if axis.group.size() == 1 else scatter_gather.gather(x, axis, sum_gradient=False, gradient_scale=scale)


def _contiguous(name: str, sizes: Any, group: dist.ProcessGroup) -> Division:
    """The host's lists may hold tensors of one number."""
    numbers: list[Any] = [size.item() if isinstance(size, Tensor) else size for size in sizes]
    return contiguous_division(*checked_sizes(name, numbers, group).tolist())


@run_eagerly
def all_to_all(
    input_: Tensor, process_group: Any, scatter_dim: int = 2, gather_dim: int = 1, gather_size: Any = None
) -> Tensor:
    """Split `scatter_dim` near-equally among the ranks, and join what arrives on `gather_dim`.

    `gather_size` is the joined length, of which the first ranks hold the longer parts. Without it they are equal.
    """
    group = resolve_group(process_group)
    if (ranks := group.size()) == 1:
        return input_
    if (scatter_dim := _dim_of(input_, scatter_dim)) == (gather_dim := wrap_dim(gather_dim, input_.dim())):
        raise ValueError(f"scatter_dim and gather_dim must differ, but both are {scatter_dim}")
    if gather_size is None or (length := as_int("gather_size", gather_size, minimum=0)) % ranks == 0:
        # The host's encoders pass a stale size when they are recomputed, which it ignores if the ranks divide it.
        length = input_.shape[gather_dim] * ranks
    gathered = _shard_axis(input_, gather_dim, _near_equal(length, ranks), group, "gather_size")
    scattered = Axis(scatter_dim, _near_equal(input_.shape[scatter_dim], ranks), group)
    return scatter_gather.all_to_all(input_, scattered, gathered)


@run_eagerly
def split_forward_gather_backward(
    input_: Tensor, process_group: Any, dim: int, split_sizes: Integers | None = None, grad_scale: str | None = "down"
) -> Tensor:
    """This rank's slice, by default a near-equal one. The gradient is all-gathered."""
    group, dim = resolve_group(process_group), _dim_of(input_, dim)
    length = input_.shape[dim]
    if split_sizes is None or group.size() == 1:
        return _split(input_, dim, _near_equal(length, group.size()), group, grad_scale)
    if (division := _contiguous("split_sizes", split_sizes, group)).length != length:
        raise ValueError(f"split_sizes add up to {division.length}, but the input has {length} rows along dim {dim}")
    return _split(input_, dim, division, group, grad_scale)


@run_eagerly
def gather_forward_split_backward(
    input_: Tensor, process_group: Any, dim: int, gather_sizes: Integers | None = None, grad_scale: str | None = "up"
) -> Tensor:
    """All ranks' slices, joined. Without `gather_sizes` they are equal. The gradient is this rank's part."""
    group, dim = resolve_group(process_group), _dim_of(input_, dim)
    if gather_sizes is None or len(gather_sizes) == 0 or group.size() == 1:
        division = _near_equal(input_.shape[dim] * group.size(), group.size())
    else:
        division = _contiguous("gather_sizes", gather_sizes, group)
    return _gather(input_, _shard_axis(input_, dim, division, group, "gather_sizes"), grad_scale)


def load_balanced_split_forward_gather_backward(input_: Tensor, process_group: Any, dim: int = 0) -> Tensor:
    """Of 2·ranks blocks, this rank's and its mirror image. The gradient is gathered and divided by the ranks."""
    return zigzag_sharding(input_, process_group, dim, is_shard=False).split(input_, dim=dim, gather_gradient=True)


def load_balanced_gather_forward_split_backward(input_: Tensor, process_group: Any, dim: int = 0) -> Tensor:
    """The inverse. The gradient is this rank's blocks, times the ranks."""
    return zigzag_sharding(input_, process_group, dim, is_shard=True).gather(input_, dim=dim)


def split_forward_gather_backward_with_cp(input_: Tensor, dim: int) -> Tensor:
    """The zigzag shard of this rank's ring, and of that its Ulysses slice."""
    ring, ulysses = ring_and_ulysses_groups()
    if ring.size() > 1:
        input_ = load_balanced_split_forward_gather_backward(input_, ring, dim)
    return _split_near_equal(input_, ulysses, dim)


def gather_forward_split_backward_with_cp(input_: Tensor, dim: int, gather_size: int) -> Tensor:
    """The inverse, for a whole sequence of `gather_size` tokens."""
    ring, ulysses = ring_and_ulysses_groups()
    length = as_int("gather_size", gather_size, minimum=0)
    if ring.size() > 1 and length % (2 * ring.size()):
        raise ValueError(f"ring attention needs a gather_size that is a multiple of {2 * ring.size()}, got {length}")
    input_ = _gather_near_equal(input_, ulysses, dim, length // ring.size())
    return load_balanced_gather_forward_split_backward(input_, ring, dim) if ring.size() > 1 else input_


@run_eagerly
def _split_near_equal(x: Tensor, group: dist.ProcessGroup, dim: int) -> Tensor:
    dim = _dim_of(x, dim)
    return _split(x, dim, _near_equal(x.shape[dim], group.size()), group, "down")


@run_eagerly
def _gather_near_equal(x: Tensor, group: dist.ProcessGroup, dim: int, length: int) -> Tensor:
    if group.size() == 1:
        return x
    return _gather(x, _shard_axis(x, _dim_of(x, dim), _near_equal(length, group.size()), group, "the length"), "up")


def _pieces(lengths: Any, ranks: int) -> IntArray:
    """Return [ranks, sequences]: the sizes of every sequence's near-equal split."""
    if not isinstance(lengths, Tensor):
        lengths = [length.item() if isinstance(length, Tensor) else length for length in lengths]
    whole = _sizes("the sequences' lengths", lengths)
    return whole // ranks + (np.arange(ranks)[:, None] < whole % ranks)


def _sizes(name: str, sizes: Integers) -> IntArray:
    if ((array := as_int_array(name, sizes)) < 0).any():
        raise ValueError(f"{name} must not be negative, got {array.tolist()}")
    return array


@lru_cache(maxsize=16)
def _packed_division(ranks: int, flat_pieces: bytes) -> Division:
    """Every rank holds its piece of each sequence, in the order of the sequences."""
    pieces = np.frombuffer(flat_pieces, dtype=np.int64).reshape(ranks, -1)
    starts = starts_of(pieces.T.ravel()).reshape(-1, ranks).T
    owners = np.broadcast_to(np.arange(ranks)[:, None], pieces.shape)
    runs = np.stack([owners, pieces.cumsum(1) - pieces, starts, pieces], axis=2)
    return Division(int(pieces.sum()), pieces.sum(1), runs[pieces > 0])


@run_eagerly
def packed_data_split_forward_gather_backward(
    hidden_states: Tensor, process_group: Any, sequence_lengths: Integers, dim: int = 0
) -> Tensor:
    """This rank's near-equal piece of every sequence. The gradient takes one all-gather, not one for each sequence."""
    group, dim = resolve_group(process_group), _dim_of(hidden_states, dim)
    division = _packed_division(group.size(), _pieces(sequence_lengths, group.size()).tobytes())
    if (rows := hidden_states.shape[dim]) < division.length:
        raise ValueError(f"the input has {rows} rows along dim {dim}, but the sequences have {division.length}")
    whole = hidden_states if rows == division.length else hidden_states.narrow(dim, 0, division.length)
    return _split(whole, dim, division, group, "down")


@run_eagerly
def packed_data_gather_forward_split_backward(
    local_hidden_states: Tensor, all_split_sizes: Any, process_group: Any, dim: int = 0
) -> Tensor:
    """The inverse. `all_split_sizes` is [ranks, sequences]."""
    group, dim = resolve_group(process_group), _dim_of(local_hidden_states, dim)
    if all_split_sizes.ndim != 2 or len(all_split_sizes) != group.size():
        raise ValueError(
            f"all_split_sizes must be [{group.size()} ranks, sequences], got {list(all_split_sizes.shape)}"
        )
    division = _packed_division(group.size(), _sizes("all_split_sizes", all_split_sizes.reshape(-1)).tobytes())
    return _gather(local_hidden_states, _shard_axis(local_hidden_states, dim, division, group, "all_split_sizes"), "up")


def packed_data_split_forward_gather_backward_with_cp(x: Tensor, dim: int, seq_lens: Integers) -> Tensor:
    """The ring's piece of every sequence, and of those this rank's Ulysses slice."""
    ring, ulysses = ring_and_ulysses_groups()
    if ring.size() > 1:
        x = packed_data_split_forward_gather_backward(x, ring, seq_lens, dim)
    return _split_near_equal(x, ulysses, dim)


def packed_data_gather_forward_split_backward_with_cp(x: Tensor, dim: int, seq_lens: Integers) -> Tensor:
    """The inverse."""
    ring, ulysses = ring_and_ulysses_groups()
    pieces = _pieces(seq_lens, ring.size())
    x = _gather_near_equal(x, ulysses, dim, int(pieces[ring.rank()].sum()))
    return packed_data_gather_forward_split_backward(x, pieces, ring, dim) if ring.size() > 1 else x
