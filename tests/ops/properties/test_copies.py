"""The segment and zigzag ops against slicing and `cat`, bit for bit."""

import torch
from hypothesis import given
from hypothesis import strategies as st

import pymmperf
from tests.support.helpers import assert_same_bits
from tests.support.strategies import DTYPES, FLOATS, on_every_setting, quick, tensors

LENGTHS = st.lists(st.integers(0, 9), max_size=7)
SIDES = st.sampled_from(["left", "right"])


@st.composite
def around(draw, rows, dtypes=DTYPES):
    """A tensor with `rows`, a list of sizes, among other dimensions, and where they start."""
    sizes = st.lists(st.sampled_from([0, 1, 1, 2, 3, 5, 17]), max_size=2)
    before, after = draw(sizes), draw(st.one_of(sizes, st.just([4099])))  # The last is enough for two threads.
    before = before[:1] if after == [4099] else before
    return draw(tensors([*before, *rows, *after], draw(st.sampled_from(dtypes)))), len(before)


def check(ours, plain, x):
    """With whole numbers as the upstream gradient, so that its sums are exact in any order."""
    x = x.detach().requires_grad_(x.dtype in FLOATS)

    def results(function):
        result = function(x)
        if not x.requires_grad:
            return [result]
        upstream = (torch.arange(result.numel()) % 7 + 1).view(result.shape).to(x.dtype)
        return [result, *torch.autograd.grad(result, x, upstream)]

    expected, *expected_gradient = results(plain)
    for result, *gradient in on_every_setting(lambda: results(ours)):
        assert result.is_contiguous() and all(map(torch.equal, gradient, expected_gradient))
        assert_same_bits(result, expected)


def joined(x, dim, runs):
    return torch.cat([x.narrow(dim, start, length) for start, length in [(0, 0), *runs]], dim)


@quick
@given(st.data(), st.integers(0, 20), st.sampled_from([list, torch.tensor]))
def test_take_segments(data, rows, container):
    x, dim = data.draw(around([rows]))
    ends = data.draw(st.lists(st.tuples(st.integers(0, rows), st.integers(0, rows)).map(sorted), max_size=7))
    runs = [(start, stop - start) for start, stop in ends]
    starts, lengths = (container([run[i] for run in runs]) for i in range(2))
    check(lambda x: pymmperf.take_segments(x, starts, lengths, dim=dim - x.dim()), lambda x: joined(x, dim, runs), x)


@quick
@given(st.data(), LENGTHS, SIDES, st.integers(0, 3), st.integers(0, 1))
def test_pad_segments(data, lengths, side, extra, fill):
    x, dim = data.draw(around([sum(lengths)]))
    length = max(lengths, default=0) + extra

    def plain(x):
        parts = [x.narrow(dim, 0, 0)]
        for item in x.split(lengths, dim) if lengths else []:
            padding = x.new_full([*x.shape[:dim], length - item.shape[dim], *x.shape[dim + 1 :]], fill)
            parts += [padding, item] if side == "left" else [item, padding]
        return torch.cat(parts, dim).unflatten(dim, (len(lengths), length))

    options = {"dim": dim, "length": length if extra else None, "side": side, "fill": fill}
    check(lambda x: pymmperf.pad_segments(x, lengths, **options), plain, x)


@quick
@given(st.data(), LENGTHS, SIDES, st.integers(0, 3))
def test_unpad_segments(data, lengths, side, extra):
    length = max(lengths, default=0) + extra
    x, dim = data.draw(around([len(lengths), length]))
    runs = [(i * length + (length - n if side == "left" else 0), n) for i, n in enumerate(lengths)]
    ours = lambda x: pymmperf.unpad_segments(x, lengths, dim=dim, side=side)  # noqa: E731
    check(ours, lambda x: joined(x.flatten(dim, dim + 1), dim, runs), x)


@quick
@given(st.data(), st.integers(1, 5), st.integers(0, 4), st.sampled_from([1, 1, 0.25, -1 / 3]))
def test_zigzag(data, world_size, block, scale):
    x, dim = data.draw(around([2 * world_size * block], DTYPES if scale == 1 else FLOATS))
    held = [index for rank in range(world_size) for index in (rank, 2 * world_size - 1 - rank)]
    rank, options = data.draw(st.integers(0, world_size - 1)), {"world_size": world_size, "dim": dim, "scale": scale}

    def blocks(indices):
        return lambda x: (lambda y: y if scale == 1 else y * scale)(
            joined(x, dim, [(i * block, block) for i in indices])
        )

    check(lambda x: pymmperf.zigzag_shard(x, rank=rank, **options), blocks(held[2 * rank : 2 * rank + 2]), x)
    check(lambda x: pymmperf.zigzag_restore(x, **options), blocks([held.index(i) for i in sorted(held)]), x)
