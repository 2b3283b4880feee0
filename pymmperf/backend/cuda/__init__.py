"""The CUDA back end: Triton kernels, which compile on their first launch. Importing this does not import Triton."""

import hashlib
import re
from pathlib import Path

import torch

from pymmperf.backend.cuda.first_use import quick_check as quick_check
from pymmperf.backend.kernels import Kernels
from pymmperf.backend.library import NativeUnavailableError

_MIN_TRITON = (3, 3)
_MIN_CAPABILITY = (8, 0)


def fingerprint(device: torch.device) -> dict[str, str]:
    if torch.version.hip:
        raise NativeUnavailableError("The cuda kernels are for NVIDIA GPUs, and this torch is built for ROCm.")
    if not torch.cuda.is_available():
        raise NativeUnavailableError(f"torch {torch.__version__} finds no CUDA device.")
    name, capability = torch.cuda.get_device_name(device), torch.cuda.get_device_capability(device)
    architecture = "sm_{}{}".format(*capability)
    if capability < _MIN_CAPABILITY:
        raise NativeUnavailableError(f"The cuda kernels need sm_80 or newer, and the {name} is {architecture}.")
    facts = {
        "GPU": name,
        "architecture": architecture,
        "torch": str(torch.__version__),
        "Triton": _triton_version(),
        "sources": _source_digest(),
    }
    from pymmperf.backend.cuda.launch import IS_INTERPRETED

    return {**facts, "simulated": "Triton's interpreter"} if IS_INTERPRETED else facts


def load(device: torch.device) -> Kernels:
    fingerprint(device)
    try:
        from pymmperf.backend.cuda import launch

        kernels = triton_kernels()
        # Triton builds its launcher with a C compiler and Python's headers, which a container may lack.
        launch.launch(launch.empty_kernel, 1, torch.zeros(1, dtype=torch.int32, device=device))
    except torch.OutOfMemoryError:  # Not a lasting error, so it must not be remembered as one.
        raise
    except Exception as error:
        raise NativeUnavailableError(f"Triton cannot run a kernel: {type(error).__name__}: {error}") from error
    return kernels


def triton_kernels() -> Kernels:
    from pymmperf.backend.cuda import scale, segments, softmax

    return Kernels(
        segments.copy_segments,
        softmax.statistics,
        softmax.gradient_,
        scale_rows_=scale.scale_rows_,
        unnormalized_gradient_=softmax.unnormalized_gradient_,
    )


def _triton_version() -> str:
    try:
        import triton

        version = str(triton.__version__)
    except (ImportError, AttributeError, OSError) as error:  # Any folder named triton imports, as an empty package.
        raise NativeUnavailableError(f"The cuda kernels need Triton, which cannot be imported: {error}") from error
    if tuple(map(int, re.findall(r"\d+", version)[:2])) < _MIN_TRITON:
        raise NativeUnavailableError(f"The cuda kernels need Triton 3.3 or newer, and this is {version}.")
    return version


def _source_digest() -> str:
    sources = sorted(Path(__file__).parent.glob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()[:16]
