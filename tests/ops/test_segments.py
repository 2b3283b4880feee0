import random

import numpy as np
import pytest
import torch

from pymmperf import pad_segments, take_segments, unpad_segments
from tests.support.helpers import assert_same_bits, assert_same_error

pytestmark = pytest.mark.filterwarnings("error")

DTYPES = [
    *(torch.bool, torch.uint8, torch.int16, torch.uint16, torch.int32, torch.int64, torch.float8_e4m3fn),
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64, torch.complex128),
]


def plain_take(x, starts, lengths, dim):
    return torch.cat([x.narrow(dim, 0, 0), *(x.narrow(dim, s, n) for s, n in zip(starts, lengths, strict=True))], dim)


def plain_pad(x, lengths, dim, length, side, fill):
    padded = torch.full((*x.shape[:dim], len(lengths), length, *x.shape[dim + 1 :]), fill, dtype=x.dtype)
    for index, part in enumerate(x.split(lengths, dim) if lengths else ()):
        start = length - lengths[index] if side == "left" else 0
        padded.select(dim, index).narrow(dim, start, lengths[index]).copy_(part)
    return padded


def oddly_strided(rng, shape, dtype):
    """Permuted, stepped, offset or expanded, at random."""
    order = rng.sample(range(len(shape)), len(shape)) if rng.random() < 0.5 else list(range(len(shape)))
    steps = [rng.choice([1, 1, 1, 2]) for _ in shape]
    stored = (torch.rand([shape[d] * steps[d] + 1 for d in order]) * 100).to(dtype)
    x = stored.permute(np.argsort(order).tolist())[tuple(slice(1, None, step) for step in steps)]
    if x.numel() and rng.random() < 0.2:
        x = x.narrow(rng.randrange(len(shape)), 0, 1).expand(shape)
    return x.contiguous() if rng.random() < 0.3 else x


def random_case(rng, dtype, rows):
    shape = [rng.choice([0, 1, 1, 2, 3, 3, 5, 5]) for _ in range(rng.randint(1, 4))]
    dim = rng.randrange(len(shape))
    shape[dim] = rows
    return oddly_strided(rng, shape, dtype), dim


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_take_equals_narrow_and_cat(backend, dtype):
    rng = random.Random(1)
    for _ in range(60):
        rows = rng.randint(0, 12)
        x, dim = random_case(rng, dtype, rows)
        starts = [rng.randint(0, rows) for _ in range(rng.randint(0, 9))]
        lengths = [rng.randint(0, rows - start) for start in starts]
        taken = take_segments(x, starts, lengths, dim=dim - rng.choice([0, x.dim()]))
        assert taken.is_contiguous()
        assert_same_bits(taken, plain_take(x, starts, lengths, dim))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_pad_equals_a_loop_and_unpad_undoes_it(backend, dtype):
    rng = random.Random(2)
    for _ in range(60):
        lengths = [rng.randint(0, 5) for _ in range(rng.randint(0, 8))]
        x, dim = random_case(rng, dtype, sum(lengths))
        length, side, fill = rng.choice([None, 5, 7]), rng.choice(["left", "right"]), rng.choice([0, 1])
        given_dim = dim - rng.choice([0, x.dim()])
        padded = pad_segments(x, lengths, dim=given_dim, length=length, side=side, fill=fill)
        assert_same_bits(padded, plain_pad(x, lengths, dim, length or max(lengths, default=0), side, fill))
        if rng.random() < 0.5:
            padded = padded.transpose(dim, dim + 1).contiguous().transpose(dim, dim + 1)
        assert_same_bits(unpad_segments(padded, lengths, dim=given_dim, side=side), x)


@pytest.mark.parametrize("shape, dim", [((3001, 777), 0), ((3, 3001, 211), 1), ((701, 3001), 1)])
@pytest.mark.parametrize("transposed", [False, True])
def test_large_copies_are_right_across_threads(backend, shape, dim, transposed):
    x = torch.randn(shape[::-1]).permute(*reversed(range(len(shape)))) if transposed else torch.randn(shape)
    starts, lengths = [2000, 0, 17, 1], [1001, 0, 1983, 17]
    assert_same_bits(take_segments(x, starts, lengths, dim=dim), plain_take(x, starts, lengths, dim))
    assert_same_bits(pad_segments(x, lengths, dim=dim, fill=-2.5), plain_pad(x, lengths, dim, 1983, "right", -2.5))


@pytest.mark.parametrize(
    "dtype, fill",
    [(torch.int64, 2**62 + 1), (torch.int8, -100), (torch.half, -torch.inf), (torch.float, -0.0), (torch.cfloat, 1j)],
)
def test_fill_is_exact(backend, dtype, fill):
    x = torch.ones(1, dtype=dtype)
    assert_same_bits(pad_segments(x, [1], length=2, fill=fill), torch.tensor([[1, fill]], dtype=dtype))


@pytest.mark.parametrize(
    "convert",
    [
        tuple,
        np.array,
        torch.tensor,
        lambda v: torch.tensor(v, dtype=torch.int32),
        lambda v: np.array(v, dtype=np.uint64),
        lambda v: torch.tensor(v).repeat_interleave(2)[::2],
        lambda v: list(torch.tensor(v)),
        lambda v: list(np.array(v)),
    ],
)
def test_runs_may_be_any_integer_sequence(backend, convert):
    assert take_segments(torch.arange(6), convert([4, 0]), convert([2, 1])).tolist() == [4, 5, 0]


def test_conjugate_views_are_resolved(backend):
    x = torch.randn(8, dtype=torch.cfloat)
    for count in (2, 8):
        assert_same_bits(take_segments(x.conj(), range(count), [1] * count), x[:count].conj())


@pytest.mark.parametrize(
    "function",
    [
        lambda x: take_segments(x, [4, 0, 2], [2, 1, 0], dim=1),
        lambda x: take_segments(x, [0, 1, 1, 5, 0], [3, 4, 0, 1, 6], dim=1),
        lambda x: take_segments(x, [], [], dim=1).sum() + x,
        lambda x: pad_segments(x, [1, 0, 2, 1, 2], dim=1, side="left", fill=3),
        lambda x: unpad_segments(x, [4, 0]),
    ],
)
def test_first_and_second_derivatives(backend, function):
    x = torch.randn(2, 6, 2, dtype=torch.double, requires_grad=True)
    assert torch.autograd.gradcheck(function, x)
    assert torch.autograd.gradgradcheck(function, x)


def test_overlapping_16_bit_gradients_add_up_in_fp32(backend):
    x = torch.zeros(2, 3, dtype=torch.bfloat16, requires_grad=True)
    take_segments(x, [0] * 1024, [1] * 1024).sum().backward()
    assert x.grad.tolist() == [[1024] * 3, [0] * 3]


def test_the_result_is_new_and_may_be_changed_in_place(backend):
    x, lengths = torch.ones(4, requires_grad=True), torch.tensor([4])
    result = pad_segments(x, lengths).mul_(2)
    lengths[0] = 1
    result.sum().backward()
    assert x.tolist() == [1] * 4 and x.grad.tolist() == [2] * 4


def test_offsets_beyond_32_bits(backend):
    x = torch.empty(2**31 + 8, dtype=torch.uint8)  # Untouched pages take no memory.
    x[-3:] = torch.tensor([1, 2, 3])
    assert take_segments(x, [2**31 + 5], [3]).tolist() == [1, 2, 3]


X = torch.zeros(6, 2)


@pytest.mark.parametrize(
    "call, kind, pattern",
    [
        (lambda: take_segments(X, [0, 5], [1, 2]), IndexError, r"starts\[1\] = 5 with lengths\[1\] = 2 .* 6 rows"),
        (lambda: take_segments(X, [-1], [1]), IndexError, r"starts\[0\] = -1"),
        (lambda: take_segments(X, [7], [0]), IndexError, r"starts\[0\] = 7"),
        (lambda: take_segments(X, [2**63 - 1], [2**63 - 1]), IndexError, r"starts\[0\]"),
        (lambda: take_segments(X, [0], [-2]), ValueError, r"lengths\[0\] .* -2"),
        (lambda: take_segments(X, [0, 0], [2**62, 2**62]), ValueError, "sum of lengths overflows"),
        (lambda: take_segments(X, [0], [2**70]), ValueError, rf"lengths\[0\] .* {2**70}"),
        (lambda: take_segments(X, [0, 1], [1]), ValueError, "starts has 2 entries, but lengths has 1"),
        (lambda: take_segments(X, [0, 0.5], [1, 1]), TypeError, r"starts\[1\] .* 0.5"),
        (lambda: take_segments(X, [0], torch.ones(1)), TypeError, "lengths .* torch.float32"),
        (lambda: take_segments(X, [0], torch.tensor([True])), TypeError, r"lengths\[0\] .* True"),
        (lambda: take_segments(X, [[0]], [1]), ValueError, r"starts .* shape \[1, 1\]"),
        (lambda: take_segments(X, None, [1]), TypeError, "starts .* None"),
        (lambda: take_segments(X, [0], [1], dim=2), IndexError, "dim 2"),
        (lambda: take_segments(X, [0], [1], dim=0.0), TypeError, "dim .* 0.0"),
        (lambda: take_segments([1.0], [0], [1]), TypeError, "x must be a tensor, got list"),
        (lambda: take_segments(X.to_sparse(), [0], [1]), TypeError, "x .*sparse"),
        (lambda: pad_segments(X, [2, 3]), ValueError, "lengths add up to 5, but x has 6"),
        (lambda: pad_segments(X, [7, -1]), ValueError, r"lengths\[1\] .* -1"),
        (lambda: pad_segments(X, [2, 4], length=3), ValueError, r"lengths\[1\] is 4.* 3"),
        (lambda: pad_segments(X, [6], length=-1), ValueError, "length .* -1"),
        (lambda: pad_segments(X, [3, 3], length=2**62), ValueError, "overflow"),
        (lambda: pad_segments(X, [6], side="top"), ValueError, "side .* 'top'"),
        (lambda: pad_segments(X.byte(), [6], fill=-100), ValueError, "fill=-100 .*uint8"),
        (lambda: pad_segments(X.long(), [6], fill=0.5), ValueError, "fill=0.5"),
        (lambda: pad_segments(X.half(), [6], fill=-1e9), ValueError, "fill=.*float16"),
        (lambda: pad_segments(X.to(torch.float8_e4m3fn), [6], fill=-torch.inf), ValueError, "fill=-inf"),
        (lambda: pad_segments(X.to(torch.uint64), [6], fill=2**63), ValueError, f"fill={2**63}"),
        (lambda: pad_segments(X, [6], fill="0"), TypeError, "fill .* '0'"),
        (lambda: unpad_segments(X, [1] * 5), ValueError, "lengths has 5 entries, but padded has 6"),
        (lambda: unpad_segments(X, [3] * 6), ValueError, r"lengths\[0\] is 3"),
        (lambda: unpad_segments(X[0], [1, 1]), ValueError, r"padded .* shape \[2\]"),
    ],
)
def test_bad_input(call, kind, pattern):
    assert_same_error(call, kind, pattern)
