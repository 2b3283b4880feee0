"""The loss in the form that Megatron's schedule takes when it normalises by tokens."""

from collections.abc import Mapping

import torch
from torch import Tensor

from pymmperf.compat import _host
from pymmperf.distributed.collectives import all_gather_equal


def compute_token_level_loss(loss_dict: Mapping[str, Tensor]) -> tuple[Tensor, Tensor, Tensor]:
    """([loss sum / cp, tokens], tokens in int32, [loss sum, tokens] summed over the data-parallel ranks, detached).

    Under context parallelism the loss must be whole on each rank: `TransformersModel`'s shares are not.
    """
    cp, loss = _host.argument("context_parallel_size", _host.group("cp").size()), loss_dict["loss"]
    if (needed := "token_nums" if cp > 1 else "loss_mask") not in loss_dict:
        raise ValueError(f"with context_parallel_size {cp}, loss_dict needs {needed!r}, but has {list(loss_dict)}")
    loss = loss.to(torch.promote_types(loss.dtype, torch.float32))
    if cp > 1:
        tokens = torch.as_tensor(loss_dict["token_nums"], device=loss.device).long().sum()
    else:
        mask = loss_dict["loss_mask"].reshape(-1)
        tokens = (mask != 0).sum()
        if loss.numel() == len(mask):
            loss = torch.where(mask != 0, loss.reshape(-1), 0) * mask
    total = loss.sum()
    reported = all_gather_equal(torch.stack([total.detach(), tokens.to(total)]), _host.group("dp")).sum(0)
    return torch.stack([total / cp, tokens.to(total)]), tokens.int(), reported
