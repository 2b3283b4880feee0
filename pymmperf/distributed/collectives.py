"""The plain collectives. Back ends refuse some dtypes (gloo: int16 and float8), so all but the sum move bytes."""

from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor

from pymmperf._utils import versions
from pymmperf.distributed.groups import device_types, host_data_device


def as_bytes(x: Tensor) -> Tensor:
    """Return the flat bytes, without a copy if `x` is contiguous."""
    dense = x.detach().resolve_conj().resolve_neg().contiguous()
    # A tensor of one element or none counts as contiguous with any stride, which a dtype view refuses.
    return dense.as_strided((dense.numel(),), (1,)).view(torch.uint8)


def all_gather_equal(x: Tensor, group: dist.ProcessGroup) -> Tensor:
    """Return [ranks, *x.shape], from tensors of one shape and dtype. Not differentiable."""
    if group.size() == 1:
        return x.new_empty(1, *x.shape).copy_(x.detach())
    carried = _carried_by(group, x)
    gathered = carried.new_empty(group.size(), *x.shape)
    versions.all_gather_single(as_bytes(gathered), as_bytes(carried), group)
    return gathered.to(x.device)


def all_to_all_flat(
    x: Tensor, sent: list[int], received: list[int], group: dist.ProcessGroup, is_even: bool = False
) -> Tensor:
    """Give each rank its run of the elements of `x`, and join the runs that arrive. Not differentiable.

    Args:
        is_even: all runs of all ranks are equally long, so the library's plain all-to-all serves. All ranks must agree.
    """
    return start_all_to_all(x, sent, received, group, is_even)()


def start_all_to_all(
    x: Tensor, sent: list[int], received: list[int], group: dist.ProcessGroup, is_even: bool = False
) -> Callable[[], Tensor]:
    """Start `all_to_all_flat`, and return the function that waits for its result."""
    if group.size() == 1:
        return lambda: x.new_empty(sum(received)).copy_(x.detach().reshape(-1))
    carried, size, device = _carried_by(group, x), x.element_size(), x.device
    result = carried.new_empty(sum(received))
    incoming, outgoing = (None if is_even else [count * size for count in counts] for counts in (received, sent))
    work = dist.all_to_all_single(as_bytes(result), as_bytes(carried), incoming, outgoing, group=group, async_op=True)

    def wait() -> Tensor:
        work.wait()
        return result.to(device)

    return wait


def all_reduce_sum(x: Tensor, group: dist.ProcessGroup) -> None:
    """Add up every rank's `x` in place. Not differentiable."""
    dist.all_reduce(carried := _carried_by(group, x), group=group)
    if carried is not x:
        x.copy_(carried)


def _carried_by(group: dist.ProcessGroup, x: Tensor) -> Tensor:
    """NCCL and HCCL refuse CPU tensors, and gloo those of an NPU."""
    return x if x.device.type in device_types(group) else x.detach().to(host_data_device(group))
