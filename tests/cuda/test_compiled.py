"""What Triton's compiler and NVIDIA's assembler make of the kernels, for A100 and H100."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.helpers import run_python

CAPABILITIES = (80, 90)


@pytest.fixture(scope="module")
def compilations():
    with ThreadPoolExecutor() as pool:
        command = run_python, "-m", "tests.cuda.compile_ahead"
        return {capability: pool.submit(*command, capability, TRITON_INTERPRET=0) for capability in CAPABILITIES}


@pytest.fixture(params=CAPABILITIES, ids="sm_{}".format)
def compiled(request, compilations):
    kernels = json.loads(compilations[request.param].result().stdout)
    assert len(kernels) == 34 and all(f".target sm_{request.param}" in kernel["ptx"] for kernel in kernels.values())
    return kernels


def wide_accesses(kind, ptx):
    return len(re.findall(rf"\b{kind}\.global[\w.:]*\.(?:v4\.[bfu]32|v2\.[bfu]64)", ptx))


def test_no_kernel_spills_and_half_a_multiprocessor_can_be_filled(compiled):
    assert {(kernel["STACK"], kernel["LOCAL"]) for kernel in compiled.values()} == {(0, 0)}
    assert not [name for name, kernel in compiled.items() if kernel["REG"] > 64 and "fp64" not in name]


def test_rows_move_16_bytes_at_a_time(compiled):
    least = {"statistics": (2, 0), "gradient": (2, 2), "unnormalized": (6, 4), "copy": (8, 8), "scale": (4, 4)}
    for name, kernel in compiled.items():
        if "odd" not in name:
            loads, stores = least[name.split()[0]]
            assert wide_accesses("ld", kernel["ptx"]) >= loads and wide_accesses("st", kernel["ptx"]) == stores, name


def test_threads_exchange_nothing_while_they_stream(compiled):
    for name, kernel in compiled.items():
        if name.startswith("statistics"):
            label, ptx = r"\$L__BB\w+", kernel["ptx"]
            loop = re.search(rf"^({label}):.*bra(?:\.uni)?\s+\1;", ptx, re.DOTALL | re.MULTILINE)[0]
            assert wide_accesses("ld", loop) and not re.search(r"bar\.sync|shfl|\.shared", loop), name
        elif "odd" not in name and "unnormalized" not in name:
            assert kernel["shared"] == 0, name


def test_16_bit_results_are_rounded_to_nearest(compiled):
    for name, kernel in compiled.items():
        if "f16" in name.replace("fp", "f") and not name.startswith("statistics"):
            assert set(re.findall(r"cvt\.(\w+)\.b?f16(?:x2)?\.f32", kernel["ptx"])) == {"rn"}, name
