"""The segment copy and the zigzag reorder beside plain torch and beside a copy of the same bytes."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

import pymmperf
from bench.device_shapes import WORLD_SIZE, run_lengths
from bench.harness import Case, on_both_backends

_WIDTH, _ITEMS = 1024, 32

Calls = tuple[Callable[[], Tensor], Callable[[], Tensor]]  # ours, plain torch


def _take(x: Tensor, items: int = _ITEMS) -> Calls:
    lengths, order = run_lengths(len(x), items), np.random.default_rng(2).permutation(items)
    starts = torch.tensor(np.cumsum(lengths) - lengths)[order]
    positions = order.tolist()

    def split_and_cat() -> Tensor:
        parts = x.split(lengths)
        return torch.cat([parts[position] for position in positions])

    return partial(pymmperf.take_segments, x, starts, torch.tensor(lengths)[order]), split_and_cat


def _pad(x: Tensor, items: int = _ITEMS) -> Calls:
    lengths = run_lengths(len(x), items)
    ours = partial(pymmperf.pad_segments, x, torch.tensor(lengths))
    return ours, lambda: pad_sequence(list(x.split(lengths)), batch_first=True)


def _unpad(x: Tensor, items: int = _ITEMS) -> Calls:
    lengths, padded = run_lengths(len(x), items), _pad(x, items)[1]()
    ours = partial(pymmperf.unpad_segments, padded, torch.tensor(lengths))
    return ours, lambda: torch.cat([item[:length] for item, length in zip(padded, lengths, strict=True)])


def _shard(x: Tensor) -> Calls:
    whole = x.repeat(WORLD_SIZE, 1)

    def chunk_and_cat() -> Tensor:
        blocks = whole.chunk(2 * WORLD_SIZE)
        return torch.cat([blocks[1], blocks[-2]])

    return partial(pymmperf.zigzag_shard, whole, rank=1, world_size=WORLD_SIZE), chunk_and_cat


def _scaled_restore(x: Tensor) -> Calls:
    def chunk_cat_and_scale() -> Tensor:
        blocks = x.chunk(2 * WORLD_SIZE)
        return torch.cat(blocks[::2] + blocks[::-2]).mul_(0.25)

    return partial(pymmperf.zigzag_restore, x, world_size=WORLD_SIZE, scale=0.25), chunk_cat_and_scale


OPERATIONS: dict[str, Callable[..., Calls]] = {
    "take_segments": _take,
    "pad_segments": _pad,
    "unpad_segments": _unpad,
    "zigzag_shard": _shard,
    "zigzag_restore scaled": _scaled_restore,
}


def _case(make_calls: Callable[[Tensor], Calls], rows: int, width: int, baseline: str) -> Case:
    ours, plain = make_calls(torch.randn(rows, width).bfloat16())
    result = plain()
    assert torch.equal(ours(), result)
    contenders = on_both_backends(ours)
    contenders["plain torch"] = plain
    contenders["clone"] = result.clone
    return Case(contenders, baseline, rounds=25)


def _kernel_case(rows: int) -> Case:
    x = torch.randn(rows, _WIDTH).bfloat16()
    target, (_, starts, lengths) = torch.zeros_like(x), _take(x)[0].args
    table = torch.stack([starts, lengths.cumsum(0) - lengths, lengths], dim=1)
    kernel = partial(torch.ops.pymmperf_native.copy_segments_into.default, x, table, 0, target, 0)
    contenders = {"native": partial(kernel, 1.0), "native, scaled": partial(kernel, 0.25)}
    return Case({**contenders, "copy_": partial(target.copy_, x)}, "copy_", rounds=25)


def cases() -> Iterator[tuple[str, partial[Case]]]:
    for mebibytes in (4, 16, 64):
        rows = (mebibytes << 20) // (_WIDTH * torch.bfloat16.itemsize)
        for name, make_calls in OPERATIONS.items():
            yield f"{name} {mebibytes} MiB", partial(_case, make_calls, rows, _WIDTH, "clone")
        yield f"segment kernel into warm memory {mebibytes} MiB", partial(_kernel_case, rows)
    yield "take_segments 1024 short runs", partial(_case, partial(_take, items=1024), 4096, 64, "native")
