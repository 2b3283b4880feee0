"""The patch embedding: a matrix product, which begins while other ranks' patches are still on their way."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from pymmperf._utils.eager import run_eagerly
from pymmperf._utils.overrides import Override


def use_products(stack: ExitStack, holders: Iterable[nn.Module]) -> None:
    for holder in holders:
        if any("checkpoint" in type(each).__module__ for each in holder.modules()):
            continue  # The backward pass would repeat the stock convolution, which saves other tensors.
        for each in holder.modules():
            if type(each) in (nn.Conv2d, nn.Conv3d) and "forward" not in vars(each):
                stack.enter_context(Override(each, "forward", partial(_convolve, each)))


def _convolve(conv: Any, x: Tensor) -> Tensor:
    """A kernel that covers its whole input makes one dot product for each channel of the output."""
    is_plain = conv.groups == 1 and set(conv.padding) == {0} and set(conv.dilation) == {1}
    if not is_plain or x.shape[1:] != (conv.in_channels, *conv.kernel_size) or type(conv.weight) not in _PLAIN:
        return type(conv).forward(conv, x)
    output = F.linear(x.flatten(1), conv.weight.flatten(1), conv.bias)
    return output.view(*output.shape, *[1] * len(conv.kernel_size))


_PLAIN = (Tensor, nn.Parameter)


def embed_in_two_parts(stack: ExitStack, embedding: nn.Module, arriving: Callable[[], Tensor] | None) -> None:
    """Every rank calls the inner modules twice, even for no patches, since those may gather their parameters."""
    if arriving is None:
        return
    stock, wait = embedding.forward, run_eagerly(arriving)

    def forward(kept: Tensor) -> Tensor:
        return torch.cat([stock(kept), stock(wait().to(kept))])

    stack.enter_context(Override(embedding, "forward", forward))
