"""Where Triton's interpreter differs from a GPU, or checks less than a test should."""

import warnings
from contextlib import contextmanager

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter


@contextmanager
def like_a_gpu(monkeypatch):
    monkeypatch.setattr(interpreter, "_convert_float", _convert_bfloat16)
    _check_addresses(monkeypatch)
    with np.errstate(all="ignore"), warnings.catch_warnings():  # A GPU is silent about infinities and NaN.
        warnings.filterwarnings("ignore", "All-NaN")
        yield


def _convert_bfloat16(values, source, target, rounding):
    """The interpreter truncates. A GPU rounds to nearest, as test_compiled.py sees in the PTX."""
    if (source, target) == (tl.float32, tl.bfloat16):
        return torch.from_numpy(np.array(values)).bfloat16().view(torch.uint16).numpy()
    assert (source, target) == (tl.bfloat16, tl.float32)
    return np.asarray(values).astype(np.uint32) << 16


def _check_addresses(monkeypatch):
    """Every load and store must lie in the storage of one of the launch's tensors."""
    executor, builder = interpreter.GridExecutor, interpreter.InterpreterBuilder
    launch, storages = executor.__call__, []

    def launch_and_note(self, *arguments, **options):
        storages[:] = [x.untyped_storage() for x in arguments if isinstance(x, torch.Tensor)]
        return launch(self, *arguments, **options)

    def checked(access, mask_position):
        def access_inside(self, pointers, *rest, **options):
            addresses = pointers.data[np.broadcast_to(rest[mask_position].data, pointers.data.shape)]
            size, inside = pointers.get_element_ty().primitive_bitwidth // 8, np.zeros(addresses.shape, bool)
            for storage in storages:
                inside |= (addresses >= storage.data_ptr()) & (addresses + size <= storage.data_ptr() + len(storage))
            assert inside.all() and not (addresses % size).any(), "a stray or misaligned access"
            return access(self, pointers, *rest, **options)

        return access_inside

    monkeypatch.setattr(executor, "__call__", launch_and_note)
    # The interpreter would copy each storage onto itself afterwards, which touches gigabytes in the largest tests.
    monkeypatch.setattr(executor, "_restore_args_dev", lambda *_: None)
    monkeypatch.setattr(builder, "create_masked_load", checked(builder.create_masked_load, 0))
    monkeypatch.setattr(builder, "create_masked_store", checked(builder.create_masked_store, 1))
