"""`ExchangePlan`: dispatch ragged items to other ranks and combine the results, differentiably."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, overload

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from pymmperf._utils.eager import profiled
from pymmperf.distributed.tensor_meta import main_device, row_bytes
from pymmperf.distributed.transfers import Ragged, Transfers
from pymmperf.ops.checks import IntArray, Integers, as_int_array, check_ranks, checked_total, wrap_dim


class Direction(NamedTuple):
    """The transfers of the values, and those of their gradients."""

    forward: Transfers
    backward: Transfers
    gradient_scale: float = 1.0


class ExchangePlan:
    """Item i goes from rank `owners[i]` of `group` to rank `destinations[i]`, and its results come back.

    Every rank builds the plan from the same lists, and makes the same calls with the same `lengths`. Each call is
    one `all_to_all_single` for all its tensors, or none if no item changes rank, and so is its backward pass.
    A plan exchanges no sizes, so callers compare their tensors earlier, with `all_gather_metadata`.

    Args:
        order: received items are sorted by these keys, last key first, then by index. The default is by owner.
    """

    bytes_moved = 0
    """By all ranks together, in the forward passes so far."""
    started = 0
    """The calls of `dispatch` and `combine` that got as far as their collective."""

    def __init__(
        self,
        owners: Integers,
        destinations: Integers,
        group: dist.ProcessGroup,
        order: Sequence[np.ndarray] | None = None,
    ) -> None:
        sources, targets = as_int_array("owners", owners).copy(), as_int_array("destinations", destinations).copy()
        if len(sources) != len(targets):
            raise ValueError(f"owners has {len(sources)} entries, but destinations has {len(targets)}")
        check_ranks("owners", sources, group.size())
        check_ranks("destinations", targets, group.size())
        owned, received = np.flatnonzero(sources == group.rank()), np.flatnonzero(targets == group.rank())
        received = received[np.lexsort([keys[received] for keys in order or [sources]])]
        there = Transfers(np.arange(len(sources)), sources, targets, owned, received, group)
        back = there.reversed()
        self._dispatch, self._combine, self._items = Direction(there, back), Direction(back, there), len(sources)
        self.is_identity = order is None and np.array_equal(sources, targets)

    @classmethod
    def from_directions(cls, items: int, dispatch: Direction, combine: Direction) -> "ExchangePlan":
        """For replicated ranks, whose gradients and results do not retrace the way of the items."""
        plan = cls.__new__(cls)
        plan._dispatch, plan._combine, plan._items, plan.is_identity = dispatch, combine, items, False
        return plan

    @classmethod
    def from_transfers(cls, items: int, transfers: Transfers) -> "ExchangePlan":
        """For items that go to several ranks or to none. `combine` and the gradient then give sums, or zeros."""
        back = transfers.reversed()
        return cls.from_directions(items, Direction(transfers, back), Direction(back, transfers))

    @property
    def owned(self) -> IntArray:
        """The items that this rank gives to `dispatch` and gets from `combine`, in order."""
        return self._dispatch.forward.held

    @property
    def received(self) -> IntArray:
        """The items that this rank gets from `dispatch` and gives to `combine`, in order."""
        return self._dispatch.forward.wanted

    @overload
    def dispatch(
        self,
        tensors: Sequence[Tensor],
        lengths: Sequence[Integers],
        *,
        dim: int | Sequence[int] = 0,
        async_op: Literal[False] = False,
    ) -> list[Tensor]: ...

    @overload
    def dispatch(
        self,
        tensors: Sequence[Tensor],
        lengths: Sequence[Integers],
        *,
        dim: int | Sequence[int] = 0,
        async_op: Literal[True],
    ) -> "ExchangeHandle": ...

    def dispatch(
        self,
        tensors: Sequence[Tensor],
        lengths: Sequence[Integers],
        *,
        dim: int | Sequence[int] = 0,
        async_op: bool = False,
    ) -> "list[Tensor] | ExchangeHandle":
        """From tensors that join the `owned` items along `dim`, return tensors that join the `received` ones.

        A rank with no items passes empty tensors. Each tensor requires a gradient on all ranks or on none, and
        every rank uses at least one result in its loss; the other results then get zero gradients.

        Args:
            lengths: for each tensor, the rows of every item on all ranks.
            dim: one for all tensors, or one for each.
            async_op: return a handle whose `wait()` gives the tensors. Work that is done before that call overlaps
                the collective, in the backward pass too.
        """
        handle = self._start(self._dispatch, tensors, lengths, dim, None)
        return handle if async_op else handle.wait()

    def combine(
        self,
        tensors: Sequence[Tensor],
        lengths: Sequence[Integers],
        *,
        dim: int | Sequence[int] = 0,
        anchors: Sequence[Tensor] | None = None,
    ) -> list[Tensor]:
        """Return results for the `received` items to their owners. `lengths` may differ from those of `dispatch`.

        Args:
            anchors: tensors that get a zero gradient whenever a result gets one. If this is not None, the results
                come from one autograd node even where nothing moves.
        """
        return self._start(self._combine, tensors, lengths, dim, anchors).wait()

    def _start(
        self,
        direction: Direction,
        tensors: Sequence[Tensor],
        lengths: Sequence[Integers],
        dim: int | Sequence[int],
        anchors: Sequence[Tensor] | None,
    ) -> "ExchangeHandle":
        layouts, dims = [], dim if isinstance(dim, Sequence) else [dim] * len(tensors)
        for x, given, own_dim in zip(tensors, lengths, dims, strict=True):
            rows, own_dim = as_int_array("lengths", given).copy(), wrap_dim(own_dim, x.dim())
            if len(rows) != self._items:
                raise ValueError(f"lengths has {len(rows)} entries, but the plan has {self._items} items")
            checked_total("lengths", rows)
            if x.shape[own_dim] != (held := rows[direction.forward.held].sum()):
                raise ValueError(f"x has {x.shape[own_dim]} rows along dim {own_dim}, but its items have {held}")
            self.bytes_moved += row_bytes(x, own_dim) * int(rows[direction.forward.moved].sum())
            layouts.append(Ragged(own_dim, rows))
        if not tensors or (self.is_identity and anchors is None):
            handle = ExchangeHandle(lambda: list(tensors))
        else:
            handle = _start(direction, tensors, layouts, anchors or ())
        self.started += 1
        return handle


class ExchangeHandle(NamedTuple):
    wait: Callable[[], list[Tensor]]
    """Call it once."""


@dataclass
class _State:
    """What the two autograd nodes of an exchange share."""

    direction: Direction
    layouts: list[Ragged]
    requires_grad: list[bool]
    pending: Any = None
    """The function that waits for the collective in flight, forward or backward."""

    def wait(self) -> list[Tensor]:
        pending, self.pending = self.pending, None  # This frees the buffers.
        return pending()


def _start(
    direction: Direction, tensors: Sequence[Tensor], layouts: list[Ragged], anchors: Sequence[Tensor]
) -> ExchangeHandle:
    state = _State(direction, layouts, [x.requires_grad for x in tensors])
    link = _Start.apply(state, *tensors, *anchors)
    return ExchangeHandle(lambda: list(_Wait.apply(state, link)))


class _Start(torch.autograd.Function):
    """The backward pass runs the two nodes in reverse, so there `_Wait` starts the collective and this one waits."""

    @staticmethod
    def forward(ctx: Any, state: _State, *inputs: Tensor) -> Tensor:
        tensors, anchors = inputs[: len(state.layouts)], inputs[len(state.layouts) :]
        with profiled("exchange.start"):
            state.pending = state.direction.forward.start([x.detach() for x in tensors], state.layouts)
        ctx.state, ctx.anchors = state, [(x.shape, x.new_zeros(())) for x in anchors]
        return torch.empty(0, dtype=torch.float32, device=main_device(tensors))

    @staticmethod
    def backward(ctx: Any, _link: Tensor) -> tuple[Tensor | None, ...]:
        scale = ctx.state.direction.gradient_scale
        arrived = (x if scale == 1 else x * scale for x in ctx.state.wait())
        gradients = [next(arrived) if is_needed else None for is_needed in ctx.state.requires_grad]
        return None, *gradients, *(zero.expand(shape) for shape, zero in ctx.anchors)


class _Wait(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, state: _State, link: Tensor) -> tuple[Tensor, ...]:
        with profiled("exchange.wait"):
            ctx.state, ctx.device, results = state, link.device, state.wait()
        ctx.mark_non_differentiable(*(x for x, needed in zip(results, state.requires_grad, strict=True) if not needed))
        # Activation checkpointing recomputes up to the last saved tensor, once the first is needed. Saving one here
        # makes every rank repeat this exchange, and before its backward one, whatever else the ranks have saved.
        ctx.save_for_backward(torch.empty(0))
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[None, Tensor]:
        _, state = ctx.saved_tensors, ctx.state
        needed = [index for index, is_needed in enumerate(state.requires_grad) if is_needed]
        opposite = Direction(state.direction.backward, state.direction.forward)
        state.pending = _start(opposite, [gradients[i] for i in needed], [state.layouts[i] for i in needed], ()).wait
        return None, torch.empty(0, dtype=torch.float32, device=ctx.device)
