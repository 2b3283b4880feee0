"""Indices and masks whose values the host knows, so that the stock code's use of them becomes a segment copy.

They are real tensors too, so any other use gives the stock result.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from pymmperf._utils.eager import run_eagerly
from pymmperf.ops.checks import IntArray
from pymmperf.ops.segments import take_segments


def take_rows(x: Tensor, rows: IntArray) -> Tensor:
    firsts = np.flatnonzero(np.diff(rows, prepend=-2) != 1)
    return take_segments(x, rows[firsts], np.diff(firsts, append=len(rows)))


class Permutation(Tensor):
    """An index on the host. An NPU would sort it on its slow AI CPU, and a GPU sorts for the gradient of a gather."""

    order: IntArray

    @classmethod
    def of(cls, order: IntArray) -> "Permutation":
        index = torch.from_numpy(order).as_subclass(cls)
        index.order = order
        return index

    @classmethod
    @run_eagerly
    def __torch_function__(cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.argsort and len(args) == 1 and not kwargs:
            return cls.of(np.argsort(args[0].order))
        if func is Tensor.__getitem__ and not isinstance(args[0], cls):
            index, *others = args[1] if isinstance(args[1], tuple) else [args[1]]
            if isinstance(index, cls) and all(isinstance(each, slice) and each == slice(None) for each in others):
                return take_rows(args[0], index.order)
        return _plain_call(func, types, args, kwargs)


class Places(Tensor):
    """A mask [batch, tokens, 1 or width] of the tokens that features replace.

    `masked_scatter` goes value by value, and its backward pass is a host sync.
    """

    is_replaced: np.ndarray

    @classmethod
    def of(cls, mask: Tensor, is_replaced: np.ndarray) -> "Places":
        """`is_replaced` is [batch, tokens]."""
        places = mask.as_subclass(cls)
        places.is_replaced = is_replaced
        return places

    @classmethod
    @run_eagerly
    def __torch_function__(cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.masked_scatter and len(args) == 3 and isinstance(args[1], cls):
            text, is_replaced, features = args[0], args[1].is_replaced, args[2]
            width, count = text.shape[-1], int(is_replaced.sum())
            if text.shape[:-1] == is_replaced.shape and (features.numel(), features.dtype) == (
                count * width,
                text.dtype,
            ):
                rows = np.arange(is_replaced.size)
                rows[is_replaced.ravel()] = is_replaced.size + np.arange(count)
                joined = torch.cat([text.flatten(0, -2), features.reshape(count, width)])
                return take_rows(joined, rows).view(text.shape)
        return _plain_call(func, types, args, kwargs)


def _plain_call(func: Callable[..., Any], types: Any, args: Any, kwargs: Any) -> Any:
    """A parameter's handler is torch's own for subclasses whose results are plain tensors."""
    return nn.Parameter.__torch_function__(func, types, args, kwargs or {})
