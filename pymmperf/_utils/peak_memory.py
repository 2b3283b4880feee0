"""Peak resident memory of a block of code, for the benchmarks, the example and the tests. Needs Linux and glibc."""

import ctypes
import gc
from pathlib import Path


def _status_bytes(field: str) -> int:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) * 1024


class PeakMemory:
    """After the block, `rise` is how many bytes the process's resident set grew at its highest.

    Unlike an allocator's own count, this includes the buffers of the matrix library.
    """

    rise = 0

    def __enter__(self) -> "PeakMemory":
        gc.collect()
        ctypes.CDLL(None).malloc_trim(0)  # Freed memory that stays resident could be reused unseen.
        Path("/proc/self/clear_refs").write_text("5")  # Resets the high-water mark.
        self._start = _status_bytes("VmRSS")
        return self

    def __exit__(self, *exception: object) -> None:
        self.rise = _status_bytes("VmHWM") - self._start
