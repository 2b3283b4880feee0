"""Runs torch_npu's built-in operators, which need CANN, on CPU views of the mock's memory.

Python imports this at start-up, so that child processes get it too. Allocation, views, copies from pinned memory
and pymmperf's kernels are left to the real torch_npu.
"""

import ctypes
import os

import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

aten, _Key = torch.ops.aten, torch._C.DispatchKey
_REAL = {
    *(aten.empty, aten.empty_strided, aten.empty_like, aten.new_empty, aten.new_empty_strided, aten.set_),
    *(aten._unsafe_view, aten.record_stream, aten.is_pinned, aten._pin_memory, aten.is_same_size),
}
_CASTS = ("npu._npu_dtype_cast", "npu._npu_dtype_cast_backward")
_KEYS_THAT_SERVE_AN_NPU = [
    *(_Key.PrivateUse1, _Key.CompositeImplicitAutograd),
    *(_Key.CompositeExplicitAutograd, _Key.CompositeExplicitAutogradNonFunctional),
]


def is_npu(value):
    return isinstance(value, torch.Tensor) and value.device.type == "npu"


def host_view(tensor):
    """The same memory, whatever the task queue still has to do with it."""
    storage = tensor.untyped_storage()
    if not tensor.numel():
        return torch.empty(tensor.shape, dtype=tensor.dtype)
    memory = torch.frombuffer((ctypes.c_char * storage.nbytes()).from_address(storage.data_ptr()), dtype=torch.uint8)
    view = torch.empty(0, dtype=tensor.dtype).set_(
        memory.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride()
    )
    return view.conj() if tensor.is_conj() else view


def _matmul_backward(gradient, left, right, wanted):
    return (gradient @ right.mT).sum_to_size(left.shape), (left.mT @ gradient).sum_to_size(right.shape)


def _wide_addmm(total, left, right, out_dtype, *, out, **factors):
    return torch.addmm(total, left.to(out_dtype), right.to(out_dtype), out=out, **factors)


_WITHOUT_A_CPU_KERNEL = {aten.matmul_backward.default: _matmul_backward, aten.addmm.dtype_out: _wide_addmm}


class BuiltInOperators(TorchDispatchMode):
    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        tensors = [value for value in pytree.tree_leaves((args, kwargs)) if is_npu(value)]
        device = kwargs.get("device") or (tensors[0].device if tensors else torch.device("cpu"))
        if not tensors and device.type != "npu":
            return operator(*args, **kwargs)
        if operator.namespace.startswith("pymmperf"):
            return self._with_operators_inside(operator, args, kwargs)
        if operator.is_view and operator.has_kernel_for_dispatch_key(_Key.CompositeImplicitAutograd):
            with self:  # Such as contiguous, which may have to copy.
                return operator.decompose(*args, **kwargs)
        if operator.is_view or operator.overloadpacket in _REAL or self._is_upload(operator, args, kwargs):
            return operator(*args, **kwargs)
        if str(operator.overloadpacket) in _CASTS:
            with self:
                return aten._to_copy.default(args[0], dtype=args[1])
        if operator.namespace != "aten":
            raise NotImplementedError(f"{operator} needs CANN")
        if not any(map(operator.has_kernel_for_dispatch_key, _KEYS_THAT_SERVE_AN_NPU)):
            raise NotImplementedError(f"torch_npu has no {operator}: it would copy to the host and wait")
        return self._on_host(operator, args, kwargs, device, tensors)

    def _with_operators_inside(self, operator, args, kwargs):
        is_kernel = operator.namespace == "pymmperf_native"
        key = _Key.PrivateUse1 if is_kernel else _Key.CompositeExplicitAutograd
        with self:
            return operator._op_dk(key, *args, **kwargs)

    @staticmethod
    def _is_upload(operator, args, kwargs):
        if operator is aten._to_copy.default:
            return kwargs.get("non_blocking") and args[0].is_cpu and args[0].is_pinned()
        return operator is aten.copy_.default and args[2:] == (True,) and args[1].is_cpu and args[1].is_pinned()

    @staticmethod
    def _on_host(operator, args, kwargs, device, tensors):
        for index in {tensor.device.index for tensor in tensors} | {device.index if device.type == "npu" else None}:
            torch.npu.synchronize(index)
        views = {id(tensor): host_view(tensor) for tensor in tensors}
        originals = {id(views[id(tensor)]): tensor for tensor in tensors}
        args, kwargs = pytree.tree_map(lambda value: views.get(id(value), value), (args, kwargs))
        if "device" in kwargs:
            kwargs["device"] = torch.device("cpu")
        if operator is aten.copy_.default and id(args[0]) not in originals:
            device = args[0].device

        def to_device(result):
            if id(result) in originals:
                return originals[id(result)]
            if not isinstance(result, torch.Tensor) or device.type != "npu":
                return result
            moved = torch.empty_strided(result.shape, result.stride(), dtype=result.dtype, device=device)
            host_view(moved).copy_(result)
            return moved

        run = _WITHOUT_A_CPU_KERNEL.get(operator, operator)
        return pytree.tree_map(to_device, run(*args, **kwargs))


if os.environ.get("TORCH_DEVICE_BACKEND_AUTOLOAD") != "0":
    BuiltInOperators().__enter__()
