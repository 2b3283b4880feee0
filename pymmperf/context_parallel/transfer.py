"""Autograd for a move of data between ranks, whose gradient is another move."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

Move = Callable[[Tensor], Tensor]


def transfer(x: Tensor, forward: Move, backward: Move) -> Tensor:
    """`forward(x)`, whose gradient goes through `backward`."""
    return _Transfer.apply(x, forward, backward)


class _Transfer(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, forward: Move, backward: Move) -> Tensor:
        ctx.move_back = backward
        # Makes activation checkpointing repeat the collective on every rank, whatever else the ranks have saved.
        ctx.save_for_backward(torch.empty(0))
        return forward(x.detach()).detach()  # A view made in here could not be modified in place.

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        _ = ctx.saved_tensors
        return ctx.move_back(gradient.detach()), None, None
