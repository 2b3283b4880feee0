"""What the property tests share. They are seeded: a run tries the same examples as the last."""

import os

import torch
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st

import pymmperf
from tests.support.helpers import assert_same_bits

quick = settings(
    max_examples=int(os.environ.get("PROPERTY_EXAMPLES", "60")),
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)

FLOATS = [torch.float32, torch.bfloat16, torch.float16, torch.float64]
DTYPES = [*FLOATS, torch.complex64, torch.complex128, torch.bool, torch.uint8, torch.int16, torch.int32, torch.int64]


@st.composite
def tensors(draw, shape, dtype, spread=1.0):
    """Contiguous or not: with its dimensions stored in any order, with steps and margins, or expanded."""
    generator = torch.Generator().manual_seed(draw(st.integers(0, 2**16)))
    is_plain = draw(st.booleans())
    order = range(len(shape)) if is_plain else draw(st.permutations(range(len(shape))))
    steps = [1 if is_plain else draw(st.sampled_from([1, 1, 1, 2, 0])) for _ in shape]
    starts = [0 if is_plain else draw(st.integers(0, 1)) for _ in shape]
    stored = [starts[dim] + max(shape[dim] * steps[dim], 1) for dim in order]
    values = torch.randn(stored, generator=generator, dtype=dtype if dtype.is_complex else torch.float64) * spread
    if not (dtype.is_floating_point or dtype.is_complex):
        values = (values * 40).long() % (2 if dtype == torch.bool else 100)
    values = values.to(dtype).permute([list(order).index(dim) for dim in range(len(shape))])
    cuts = [slice(a, a + n * step, step) if step else slice(a, a + 1) for a, n, step in zip(starts, shape, steps)]  # noqa: B905
    return values[tuple(cuts)].expand(shape)


def on_every_setting(run):
    """The lists of tensors from `run()` on each back end with 1 and 2 threads. A second run must repeat their bits."""
    previous, results = torch.get_num_threads(), []
    try:
        for backend in ("native", "python"):
            for threads in (1, 2):
                torch.set_num_threads(threads)
                with pymmperf.use_backend(backend):
                    first, second = run(), run()
                for a, b in zip(first, second, strict=True):
                    assert_same_bits(a, b)
                results.append(first)
    finally:
        torch.set_num_threads(previous)
    return results
