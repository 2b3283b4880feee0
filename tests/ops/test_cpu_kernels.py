"""The raw CPU kernels. The last test runs the others, and the property tests, again on each other instruction set."""

import os
import platform

import pytest
import torch

import pymmperf
from tests.support.helpers import assert_same_bits, run_python

FLOATS = pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.float16], ids=str)


@pytest.fixture
def kernels():
    assert pymmperf.active_backend() == "native"
    return torch.ops.pymmperf_native


def test_the_instruction_set_follows_torch(kernels):
    baseline = "neon" if platform.machine() == "aarch64" else "baseline"
    expected = {"AVX2": "avx2", "AVX512": "avx512"}.get(torch.backends.cpu.get_cpu_capability(), baseline)
    assert kernels.instruction_set() == os.environ.get("EXPECTED_INSTRUCTION_SET", expected)


@FLOATS
@pytest.mark.parametrize("softcap", [0.0, 7.0, 3000.0])
@pytest.mark.parametrize("columns", [1, 3, 16, 17, 1024, 2049, 9001])
def test_the_softmax_pair(kernels, dtype, softcap, columns):
    spreads = torch.tensor([0.01, 1, 5, 30, 3])[:, None]
    stored = (torch.randn(5, columns + 3) * spreads + torch.tensor([0, -90, 0, 90, 0])[:, None]).to(dtype)
    logits, margin = stored[:, :columns], stored[:, columns:].clone()
    labels = torch.tensor([0, columns - 1, columns // 2, -1, columns])
    z = softcap * torch.tanh(logits.double() / softcap) if softcap else logits.double().clone()
    is_label = torch.arange(columns) == labels[:, None]
    largest = z.amax(1, keepdim=True)
    exps = (z - largest).exp()
    wide = torch.float64 if dtype == torch.float64 else torch.float32
    # A rounding error in z is an error of the same absolute size in its exponential.
    tolerance = torch.finfo(wide).eps * (8 + (4 * float(z.abs().max()) if softcap else 0))

    statistics = kernels.softmax_statistics(logits, labels, softcap)
    expected = torch.stack([largest[:, 0], exps.sum(1), (z * is_label).sum(1)], dim=1)
    torch.testing.assert_close(statistics[:, :3].double(), expected, rtol=tolerance, atol=0)
    assert ((statistics[:, 3] - z.sum(1)).abs() <= tolerance * z.abs().sum(1)).all()

    factors = torch.cat([statistics[:, :1], torch.tensor([[0.5, 0.125, 2.0]]).expand(5, 3)], dim=1)
    kernels.softmax_gradient_(logits, labels, factors, softcap)
    expected = (0.5 * exps - 0.125 - 2.0 * is_label) * (1 - (z / softcap) ** 2 if softcap else 1)
    torch.testing.assert_close(logits.double(), expected, rtol=torch.finfo(dtype).eps, atol=tolerance)
    assert_same_bits(stored[:, columns:], margin)


@pytest.mark.parametrize("dtype, floor", [(torch.float32, -55), (torch.float64, -623)], ids=str)
def test_exp_is_accurate_down_to_its_floor_and_never_denormal(kernels, dtype, floor):
    x = torch.linspace(2 * floor, 0, 100_001, dtype=dtype)
    result = x[None].clone()
    kernels.softmax_gradient_(result, torch.tensor([-1]), torch.tensor([[0, 1, 0, 0]], dtype=dtype), 0.0)
    torch.testing.assert_close(result[0, x >= floor], x[x >= floor].exp(), rtol=2 * torch.finfo(dtype).eps, atol=0)
    assert not result[0, x < floor - 1].any()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("scale", [-1.0, 0.5, 1 / 3, 1e-4, 300.0, 0.0])
@pytest.mark.parametrize("width", [1024, 4])
def test_scaling_rounds_every_16_bit_value_as_torch_does(kernels, dtype, scale, width):
    values = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype).view(-1, width)
    values = torch.cat([values, values], dim=1)[:, :width]  # Rows apart, so that short ones take the tail loop.
    actual, expected = pymmperf.zigzag_restore(values, world_size=1, scale=scale), (values.float() * scale).to(dtype)
    assert torch.equal(actual.isnan(), expected.isnan())
    assert_same_bits(actual[~actual.isnan()], expected[~actual.isnan()])


def test_long_copies_at_odd_alignments(kernels):
    source = torch.randint(256, (5_000_000,), dtype=torch.uint8)
    target = torch.empty(4_500_000, dtype=torch.uint8)
    kernels.copy_segments_into(source, torch.tensor([[3, 1, 70_001], [11, 70_003, 4_400_000]]), 0, target, 9, 1.0)
    nines = torch.full((29_997,), 9, dtype=torch.uint8)
    assert torch.equal(target, torch.cat([nines[:1], source[3:70_004], nines[:1], source[11:4_400_011], nines]))


def test_rows_beyond_32_bit_offsets(kernels):
    logits = torch.empty(2**31 + 2, dtype=torch.bfloat16).as_strided((2, 2), (2**31, 1)).copy_(torch.eye(2) * 3)
    assert kernels.softmax_statistics(logits, torch.tensor([1, 1]), 0.0)[:, 2].tolist() == [0, 3]


@pytest.mark.parametrize(
    "table",
    [[[3, 0, 2]], [[0, 3, 2]], [[-1, 0, 1]], [[0, 0, -1]], [[0, 1, 2], [0, 2, 1]], [[1, 1, 2**63 - 1]], [[0, 0]]],
)
def test_the_copy_refuses_bad_tables(kernels, table):
    with pytest.raises((IndexError, ValueError), match=r"run \d|table"):
        kernels.copy_segments(torch.zeros(4), torch.tensor(table), 0, [4], 0, 1.0)


@pytest.mark.parametrize(
    "changes",
    [
        {0: torch.zeros(3, 2).T},
        {0: torch.zeros(3).expand(2, 3)},
        {0: torch.zeros(2, 3).long()},
        {1: torch.tensor([0])},
        {1: torch.zeros(2)},
        {2: torch.zeros(1, 4)},
        {2: torch.zeros(2, 4).half()},
    ],
)
def test_the_softmax_refuses_bad_layouts(kernels, changes):
    arguments = {0: torch.zeros(2, 3), 1: torch.tensor([0, 1]), 2: torch.zeros(2, 4), **changes}
    with pytest.raises((TypeError, ValueError), match="got"):
        kernels.softmax_gradient_(*arguments.values(), 0.0)


@pytest.mark.parametrize("capability, name", [("default", "baseline"), ("avx2", "avx2")])
def test_on_other_instruction_sets(capability, name):
    if torch.backends.cpu.get_cpu_capability() not in {"default": ("AVX2", "AVX512"), "avx2": ("AVX512",)}[capability]:
        pytest.skip("this CPU lacks it, or runs it already")
    files = __file__, "tests/ops/properties/test_copies.py", "tests/ops/properties/test_loss.py"
    arguments = "-m", "pytest", "-q", "-p", "no:cacheprovider", *files, "-k", "not other_instruction_sets"
    environment = {"ATEN_CPU_CAPABILITY": capability, "EXPECTED_INSTRUCTION_SET": name, "PROPERTY_EXAMPLES": 30}
    assert " passed" in run_python(*arguments, **environment).stdout
