"""The zigzag order for packed sequences, whose documents MindSpeed gives by their cumulative lengths."""

import sys
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pymmperf.backend.flag import requested_backend
from pymmperf.context_parallel.orders import divide_sequence
from pymmperf.context_parallel.sharding import SequenceSharding
from pymmperf.distributed.groups import resolve_group
from pymmperf.ops.checks import (
    IntArray,
    Integers,
    as_int,
    as_int_array,
    as_world_size,
    check_tensor,
    check_token_count,
    checked_total,
    wrap_dim,
)
from pymmperf.ops.lengths import starts_of
from pymmperf.ops.segments import as_fill, take_segments


def hosts_sequence_ends() -> Any:
    """What MindSpeed holds for the current batch; None if it is not packed."""
    getter = getattr(sys.modules.get("mindspeed.utils"), "get_actual_seq_len", None)
    return None if getter is None else getter()


def packed_bounds(actual_seq_len: Integers | None) -> IntArray | None:
    return None if actual_seq_len is None else np.append(0, as_int_array("actual_seq_len", actual_seq_len))


def packed_sharding(actual_seq_len: Integers | None, group: Any, pad_multiple: int | None) -> SequenceSharding:
    if (bounds := packed_bounds(actual_seq_len)) is None:
        raise ValueError("actual_seq_len, the documents' cumulative lengths, must be given")
    return SequenceSharding(
        int(bounds[-1]), resolve_group(group), order="zigzag", cu_seqlens=bounds, pad_multiple=pad_multiple or 2
    )


def _without_tail(x: Tensor, dim: int, length: int) -> Tensor:
    """What follows the last document is padding."""
    check_tensor("the input", x)
    if x.shape[wrap_dim(dim, x.dim())] < length:
        raise ValueError(f"the input has {x.shape[dim]} rows along dim {dim}, but the documents have {length}")
    return x.narrow(dim, 0, length)


def split_forward_gather_backward_with_megatron_cp_tnd(
    input_: Tensor,
    process_group: Any,
    dim: int = 0,
    actual_seq_len: Integers | None = None,
    pad_multiple: int | None = None,
    pad_val: float = 0,
) -> Tensor:
    """This rank's zigzag blocks of every padded document. The gradient is not scaled, and does not communicate."""
    sharding = packed_sharding(actual_seq_len, process_group, pad_multiple)
    return sharding.split(_without_tail(input_, dim, sharding.length), dim=dim, fill=pad_val)


def build_padded_lens_from_cu_seqlens(
    actual_seq_len: Tensor, cp_size: int, pad_multiple: int | None = None
) -> tuple[Tensor, Tensor]:
    """The documents' lengths, and those rounded up to `pad_multiple` (default: 2·cp_size)."""
    cp_size = as_world_size("cp_size", cp_size)
    multiple = as_int("pad_multiple", pad_multiple or 2 * cp_size, minimum=1)
    lengths = torch.as_tensor(actual_seq_len).long()
    lengths = lengths.diff(prepend=lengths.new_zeros(1))
    return lengths, -(-lengths // multiple) * multiple


def get_packed_seq_len(actual_seq_len: Tensor, cp_size: int) -> Tensor:
    """The whole length after padding."""
    return build_padded_lens_from_cu_seqlens(actual_seq_len, cp_size)[1].sum()


def get_packed_seq_params(
    actual_seq_len: Tensor, cp_size: int, pad_multiple: int | None = None
) -> tuple[Any, list[int]]:
    """Megatron's `PackedSeqParams` for ring attention, or a plain object like it, and each rank's length."""
    lengths, padded = build_padded_lens_from_cu_seqlens(actual_seq_len, cp_size, pad_multiple)
    params = getattr(sys.modules.get("megatron.core.packed_seq_params"), "PackedSeqParams", SimpleNamespace)(
        qkv_format="thd"
    )
    for side in ("q", "kv"):
        vars(params)[f"cu_seqlens_{side}"], vars(params)[f"cu_seqlens_{side}_padded"] = actual_seq_len, padded.cumsum(0)
        vars(params)[f"max_seqlen_{side}"], vars(params)[f"{side}_index"] = int(lengths.max()), None
    return params, [int(padded.sum()) // cp_size] * cp_size


def get_index(actual_seq_len_cpu: Integers, cp_rank: int, cp_size: int) -> Tensor:
    """On the CPU: the positions of a rank's shard, in documents that are padded already."""
    bounds = np.append(0, as_int_array("actual_seq_len_cpu", actual_seq_len_cpu))
    check_token_count("actual_seq_len_cpu", int(bounds.max()))
    if (np.diff(bounds) % (2 * as_world_size("cp_size", cp_size))).any():
        raise ValueError(f"the documents' lengths {np.diff(bounds).tolist()} must be multiples of {2 * cp_size}")
    runs = divide_sequence(bounds, bounds, cp_size, np.full(cp_size, bounds[-1] // cp_size)).runs
    return take_segments(torch.arange(bounds[-1], device="cpu"), *runs[runs[:, 0] == cp_rank, 2:].T)


def _lengths(raw_lens: Integers, padded_lens: Integers) -> tuple[IntArray, IntArray]:
    raw, padded = as_int_array("raw_lens", raw_lens), as_int_array("padded_lens", padded_lens)
    checked_total("raw_lens", raw)
    if len(raw) != len(padded) or (raw > padded).any():
        raise ValueError(f"padded_lens {padded.tolist()} do not hold raw_lens {raw.tolist()}")
    return raw, padded


def pad_input(input: Tensor, raw_lens: Integers, padded_lens: Integers, dim: int = 0, pad_val: float = 0) -> Tensor:
    raw, padded = _lengths(raw_lens, padded_lens)
    input, dim = _without_tail(input, dim, int(raw.sum())), wrap_dim(dim, input.dim())
    division = divide_sequence(np.append(0, raw.cumsum()), np.append(0, padded.cumsum()), 1, padded.sum(keepdims=True))
    return division.shard(input, 0, dim, as_fill(pad_val, input.dtype), 1.0, requested_backend())


def unpad_input(input: Tensor, raw_lens: Integers, padded_lens: Integers, dim: int = 0) -> Tensor:
    raw, padded = _lengths(raw_lens, padded_lens)
    return take_segments(input, starts_of(padded), raw, dim=dim)
