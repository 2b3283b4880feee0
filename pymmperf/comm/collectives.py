"""The two collectives that move data. Back ends refuse some dtypes (gloo: int16 and float8), but all move bytes."""

import torch
import torch.distributed as dist
from torch import Tensor


def as_bytes(x: Tensor) -> Tensor:
    """Flat, and without a copy if `x` is contiguous."""
    dense = x.detach().resolve_conj().resolve_neg().contiguous()
    # A tensor of one element or none counts as contiguous with any stride, which a dtype view refuses.
    return dense.as_strided((dense.numel(),), (1,)).view(torch.uint8)


def all_gather_equal(x: Tensor, group: dist.ProcessGroup) -> Tensor:
    """[ranks, *x.shape], from tensors of one shape and dtype. Not differentiable."""
    gathered = x.new_empty(group.size(), *x.shape)
    if group.size() == 1:
        return gathered.copy_(x.detach())
    # torch 2.13 renamed this collective.
    getattr(dist, "all_gather_single", dist.all_gather_into_tensor)(as_bytes(gathered), as_bytes(x), group=group)
    return gathered


def all_to_all_flat(x: Tensor, sent: list[int], received: list[int], group: dist.ProcessGroup) -> Tensor:
    """Give each rank its run of the elements of `x`, and join the runs that arrive. Not differentiable."""
    result, size = x.new_empty(sum(received)), x.element_size()
    if group.size() == 1:
        return result.copy_(x.detach().reshape(-1))
    received_bytes, sent_bytes = [count * size for count in received], [count * size for count in sent]
    dist.all_to_all_single(as_bytes(result), as_bytes(x), received_bytes, sent_bytes, group=group)
    return result
