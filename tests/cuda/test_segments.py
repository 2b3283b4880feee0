"""The Triton segment copy, against copying one row at a time on the host."""

import random

import pytest
import torch

import pymmperf
from pymmperf.backend.cuda import segments
from pymmperf.ops.segments.copy import is_short_cat
from tests.support.helpers import assert_same_bits

DTYPES = [
    *(torch.bool, torch.uint8, torch.float8_e4m3fn, torch.int16, torch.bfloat16, torch.float16, torch.float32),
    *(torch.int64, torch.float64, torch.complex64, torch.complex128),
]


def row_by_row(x, runs, dim, rows, fill):
    x = x.cpu().resolve_conj().resolve_neg()
    result = torch.full((*x.shape[:dim], rows, *x.shape[dim + 1 :]), fill, dtype=x.dtype)
    for source, target, length in runs:
        for row in range(length):
            result.select(dim, target + row).copy_(x.select(dim, source + row))
    return result


def random_view(rng, dtype, device):
    shape = [rng.choice([1, 2, 3, 4, 8, 16, 24]) for _ in range(rng.randint(1, 3))]
    steps, margins = [[rng.choice(choices) for _ in shape] for choices in ([1, 1, 1, 2], [0, 0, 0, 1, 4])]
    stored = torch.randn([size * step + margin for size, step, margin in zip(shape, steps, margins, strict=True)])
    stored = stored > 0 if dtype == torch.bool else torch.complex(stored, -2 * stored) if dtype.is_complex else stored
    x = (stored.abs() * 30 if dtype in (torch.uint8, torch.int16, torch.int64) else stored).to(dtype).to(device)
    x = x[tuple(slice(margin, None, step) for step, margin in zip(steps, margins, strict=True))]
    x = x.permute(rng.sample(range(x.dim()), x.dim())) if rng.random() < 0.3 else x
    return x.conj() if rng.random() < 0.3 else x


def random_runs(rng, source_rows):
    """Often all on a multiple, which lets the kernel join narrow rows."""
    multiple, runs, end = rng.choice([1, 1, 2, 4, 8]), [], 0
    blocks = source_rows // multiple
    for _ in range(rng.randint(0, 6)):
        length, gap = rng.randint(0, blocks), rng.choice([0, 0, 1, 2])
        runs.append([multiple * rng.randint(0, blocks - length), end + multiple * gap, multiple * length])
        end += multiple * (gap + length)
    return runs, end + rng.choice([0, 0, 1, multiple])


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_random_views_and_tables(kernels, device, dtype):
    rng = random.Random(str(dtype))
    for _ in range(30):
        x, fill = random_view(rng, dtype, device), rng.choice([0, 1])
        dim = rng.randrange(x.dim())
        runs, rows = random_runs(rng, x.shape[dim])
        result = kernels.copy_segments(x, torch.tensor(runs, dtype=torch.int64).view(-1, 3), dim, 1, [rows], fill, 1.0)
        assert result.is_contiguous() and result.device == x.device
        assert_same_bits(result.cpu(), row_by_row(x, runs, dim, rows, fill))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64, torch.complex128])
@pytest.mark.parametrize("width", [3, 64])
def test_a_scale_is_applied_with_one_rounding(device, dtype, width):
    x = torch.randn(2, 8, width, dtype=dtype)
    wide = x.to(torch.promote_types(dtype, torch.float32))
    restored = pymmperf.zigzag_restore(x.to(device), world_size=2, dim=1, scale=1 / 3)
    assert_same_bits(restored.cpu(), (wide[:, [0, 1, 4, 5, 6, 7, 2, 3]] * (1 / 3)).to(dtype))


def test_the_public_ops_and_their_gradients(device):
    def chain(x):
        padded = pymmperf.pad_segments(x, [1, 0, 3], side="left", fill=2)
        rows = pymmperf.take_segments(pymmperf.unpad_segments(padded.sin(), [2, 1, 3]), [4, 0], [2, 2])
        return pymmperf.zigzag_shard(rows, rank=1, world_size=2, scale=0.3)

    x = torch.randn(4, 5, dtype=torch.float64, device=device, requires_grad=True)
    torch.testing.assert_close(chain(x), torch.stack([x[3], x.new_full((5,), 2)]).sin() * 0.3, rtol=1e-14, atol=0)
    expected = torch.zeros_like(x).index_copy(0, torch.tensor([3], device=device), 0.3 * x[3:].cos())
    torch.testing.assert_close(torch.autograd.grad(chain(x).sum(), x)[0], expected, rtol=1e-14, atol=0)


@pytest.mark.parametrize("scale", [1.0, 0.5])
@pytest.mark.parametrize("view", [lambda x: x, lambda x: x[:, :, :40], lambda x: x[1]], ids=["dense", "sliced", "2d"])
def test_runs_that_span_whole_programs(kernels, device, view, scale):
    x, runs = view(torch.randn(2, 400, 64, device=device)), [[150, 3, 250], [0, 400, 129], [20, 529, 64]]
    result = kernels.copy_segments(x, torch.tensor(runs), x.dim() - 2, 1, [600], 2.0, scale)
    assert_same_bits(result.cpu(), row_by_row(x * scale, runs, x.dim() - 2, 600, 2.0))


def test_a_table_is_uploaded_once_and_serves_only_the_same_copy(kernels, device, monkeypatch):
    uploads, upload = [], segments._upload
    monkeypatch.setattr(segments, "_upload", lambda *arguments: uploads.append(1) or upload(*arguments))
    segments._plan.cache_clear()
    stored, table = torch.randn(6 * 8 + 1, device=device), torch.tensor([[1, 0, 2]])

    def copy(offset=0, fill=0.0):
        x = stored.normal_()[offset : offset + 48].view(6, 8)
        result = kernels.copy_segments(x, table, 0, 1, [4], fill, 1.0)
        assert_same_bits(result.cpu(), row_by_row(x, table.tolist(), 0, 4, fill))
        return len(uploads)

    assert [copy(), copy(), copy(fill=-0.0), copy(offset=1), copy()] == [1, 1, 2, 3, 3]
    table[0, 0] = 3
    assert copy() == 4


def test_only_a_few_dense_runs_without_padding_or_scale_are_left_to_cat():
    x, table = torch.zeros(20, 4), torch.tensor([[10 - row, row, 1] for row in range(9)])
    few = {"x": x, "table": table[:8], "dim": 0, "row_shape": [8], "scale": 1.0}
    changes = [{"table": table, "row_shape": [9]}, {"row_shape": [9]}, {"scale": 2.0}, {"dim": 1}, {"x": x[:, :2]}]
    assert is_short_cat(**few) and not any(is_short_cat(**few | change) for change in changes)


def test_a_relaunch_passes_what_the_first_launch_did(kernels, device, monkeypatch):
    calls, x = [], torch.zeros(4, 8, dtype=torch.int16, device=device)
    monkeypatch.setattr(segments, "_compiled", {})
    monkeypatch.setattr(segments, "launch", lambda _, *rest, **constants: calls.append((rest, constants)) or "compiled")
    monkeypatch.setattr(segments, "relaunch", lambda *arguments: calls.append(arguments))
    targets = [kernels.copy_segments(x, torch.tensor([[1, 0, 2]]), 0, 1, [3], 0, 1.0) for _ in range(2)]
    ((programs, _, _, uploaded, *scalars), constants), again = calls
    in_order = [constants[name] for name in segments.copy_kernel.arg_names[3 + len(scalars) :]]
    assert again[:3] == ("compiled", programs, x.device)
    assert again[4:] == (x.data_ptr(), targets[1].data_ptr(), uploaded.data_ptr(), *scalars, *in_order)


def test_64_bit_indices_give_the_same(kernels, device, monkeypatch):
    monkeypatch.setattr(segments, "_MAX_UNITS_IN_32_BITS", 0)
    x, runs = torch.randn(3, 50, 9, device=device), [[30, 2, 20], [0, 25, 31]]
    result = kernels.copy_segments(x, torch.tensor(runs), 1, 1, [60], -1.0, 1.0)
    assert_same_bits(result.cpu(), row_by_row(x, runs, 1, 60, -1.0))


@pytest.mark.parametrize(
    ("make", "dim", "run", "unit_bytes"),
    [
        (lambda x: x, 0, 1, 16),
        (lambda x: x[:, 4:36], 0, 1, 8),
        (lambda x: x[:, :63], 0, 1, 2),
        (lambda x: x, 1, 8, 16),
        (lambda x: x.view(-1)[:192].view(64, 3), 0, 8, 16),
        (lambda x: x.T, 0, 8, 2),
    ],
)
def test_the_widest_unit_is_chosen_and_views_are_not_copied(kernels, device, make, dim, run, unit_bytes, monkeypatch):
    seen, x = [], make(torch.zeros(16, 64, dtype=torch.bfloat16, device=device))

    def note(kernel, programs, source, *_, WORDS, **__):
        seen.append((source.data_ptr(), WORDS * source.element_size()))

    monkeypatch.setattr(segments, "launch", note)
    monkeypatch.setattr(segments, "_compiled", {})
    kernels.copy_segments(x, torch.tensor([[run, 0, run]]), dim, 1, [run], 0, 1.0)
    assert seen == [(x.data_ptr(), unit_bytes)]


@pytest.mark.parametrize(
    ("changes", "kind", "message"),
    [
        ({"table": torch.tensor([[3, 0, 2]])}, IndexError, "run 0 reads 2 rows from row 3 of 4"),
        ({"table": torch.tensor([[-1, 0, 1]])}, IndexError, "from row -1"),
        ({"table": torch.tensor([[0, 0, -1]])}, IndexError, "reads -1 rows"),
        ({"table": torch.tensor([[2**63 - 1, 0, 2**63 - 1]])}, IndexError, "run 0 reads"),
        ({"table": torch.tensor([[0, 0, 1], [0, 5, 2]])}, IndexError, "run 1 writes 2 rows from row 5 of 6"),
        ({"table": torch.tensor([[0, 0, 2], [0, 1, 1]])}, ValueError, "before the previous run's end at 2"),
        ({"table": torch.tensor([[0, 0, 1]]).int()}, TypeError, "int32"),
        ({"table": torch.tensor([0, 0, 1])}, ValueError, r"got \[3\]"),
        ({"dim": 1, "span": 2}, IndexError, "outside shape"),
        ({"row_shape": [-2, -3]}, ValueError, "invalid row_shape"),
        ({"scale": 2.0}, TypeError, "floating-point"),
        ({"x": torch.empty(4, 2, device="meta")}, ValueError, "got meta"),
    ],
)
def test_bad_arguments_are_refused_before_any_launch(kernels, device, changes, kind, message, monkeypatch):
    monkeypatch.setattr(segments, "launch", None)
    x, table = torch.zeros(4, 2, dtype=torch.int32, device=device), torch.tensor([[0, 0, 1]])
    with pytest.raises(kind, match=message):
        kernels.copy_segments(**dict(x=x, table=table, dim=0, span=1, row_shape=[6], fill=0, scale=1.0) | changes)
