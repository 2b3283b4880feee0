"""Keeping a context open for just an encoder's share of the backward pass."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack
from typing import Any

import torch
from torch import Tensor

from pymmperf._utils import versions


class BackwardScope:
    """Make it before the encoder's forward pass, and tie its `anchor` into the node that is given to `open_after`.

    Autograd runs the nodes of one device from the newest to the oldest, so the anchor's follows all of the encoder's.
    """

    def __init__(self, context: Callable[[], AbstractContextManager[Any]], device: torch.device) -> None:
        stack = self._stack = ExitStack()
        self._context = context
        self.anchor = torch.zeros(0, device=device, requires_grad=True).clone()
        if self.anchor.grad_fn is not None:
            self.anchor.grad_fn.register_prehook(lambda _: stack.close())

    def open_after(self, results: Sequence[Tensor]) -> None:
        stack, context = self._stack, self._context

        def enter(*_: Any) -> None:
            stack.enter_context(context())
            versions.call_after_backward(_Closer(stack))

        if nodes := [result.grad_fn for result in results if result.grad_fn is not None]:
            nodes[0].register_hook(enter)


class _Closer:
    """Autograd calls this when the backward pass ends. After an exception it only drops it, which has to close too."""

    def __init__(self, stack: ExitStack) -> None:
        self._stack: ExitStack | None = stack

    def __call__(self) -> None:
        if self._stack is not None:
            self._stack.close()
        self._stack = None

    __del__ = __call__
