"""That the sanitized run can fail. sanitized.sh names this file; pytest does not find it by itself."""

from tests.support.helpers import run_python

# A tensor that claims twice the memory that it has, which no argument check can see.
LYING_TENSOR = """
import ctypes, torch, pymmperf
libc = ctypes.CDLL(None)
libc.malloc.restype = ctypes.c_void_p
logits = torch.frombuffer((ctypes.c_float * 512).from_address(libc.malloc(1024)), dtype=torch.float32)
pymmperf.active_backend()
torch.ops.pymmperf_native.softmax_statistics(logits[None], torch.tensor([0]), 0.0)
"""


def test_a_kernels_read_beyond_its_memory_is_reported():
    result = run_python("-c", LYING_TENSOR, check=False, PYMMPERF_BACKEND="native")
    assert result.returncode != 0 and "AddressSanitizer" in result.stderr and "row_loops" in result.stderr
