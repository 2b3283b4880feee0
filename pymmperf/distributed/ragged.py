"""All-gather and split for tensors whose sizes differ between ranks."""

from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from pymmperf.distributed.collectives import all_gather_equal, all_to_all_flat
from pymmperf.distributed.groups import GroupLike, apart_from_ddp, resolve_group
from pymmperf.distributed.sizes import SizeExchange
from pymmperf.distributed.tensor_meta import TensorMeta, needing_gradient, resized, without_rows
from pymmperf.ops.checks import Integers, as_int_array, check_choice, check_tensor, checked_total, wrap_dim
from pymmperf.ops.lengths import near_equal_sizes
from pymmperf.ops.segments import as_fill, take_segments, unpad_segments


class Joined(NamedTuple):
    """The result of `ragged_all_gather`."""

    tensor: Tensor
    lengths: list[int]
    """Each rank's share of `dim`."""
    widths: list[int] | None
    """Each rank's size along `pad_dim` before padding."""


class _GatherForm(NamedTuple):
    """What one rank says of its call, beside the sizes."""

    gradient: str
    has_gradients: bool
    tensor: TensorMeta | None = None
    dims: tuple[int, int | None] | None = None


def ragged_all_gather(
    x: Tensor | None,
    *,
    group: GroupLike = None,
    dim: int = 0,
    pad_dim: int | None = None,
    fill: float = 0,
    side: str = "right",
    gradient: str = "sum",
) -> Joined:
    """Join every rank's `x` along `dim`, in rank order. A rank with nothing passes an empty tensor or None.

    Ranks may differ in size along `dim`, and along `pad_dim`, which is padded with `fill` to the longest. If the two
    are the same dim, the padding stays between the ranks' rows. A fault on one rank raises on all.

    Args:
        gradient: "sum" adds up every rank's gradient for these rows, so all ranks must run the backward pass.
            "slice" takes this rank's alone and does not communicate: right if all ranks do the same with the result.
    """
    if (joined := join_ragged(x, resolve_group(group), dim, pad_dim, fill, side, gradient)) is None:
        raise ValueError("x is None on every rank, so the result has no dtype or shape; pass an empty tensor")
    return joined


def join_ragged(
    x: Tensor | None, group: dist.ProcessGroup, dim: int, pad_dim: int | None, fill: float, side: str, gradient: str
) -> Joined | None:
    """None if `x` is None on every rank."""
    group = apart_from_ddp(group)

    def describe() -> tuple[_GatherForm, list[int]]:
        check_choice("gradient", gradient, ("sum", "slice"))
        check_choice("side", side, ("left", "right"))
        # torch.tensor([]) may lack the dims, and then means the same as None.
        if x is None or (getattr(x, "shape", None) == (0,) and not {dim, pad_dim} <= {0, -1, None}):
            return _GatherForm(gradient, torch.is_grad_enabled()), [0, 0, False]
        check_tensor("x", x)
        as_fill(fill, x.dtype)
        joined, padded = wrap_dim(dim, x.dim()), None if pad_dim is None else wrap_dim(pad_dim, x.dim())
        sizes = [x.shape[joined], 0 if padded is None else x.shape[padded], x.requires_grad]
        return _GatherForm(gradient, torch.is_grad_enabled(), TensorMeta.of(x, joined, padded), (joined, padded)), sizes

    gathered = SizeExchange(group).gather_with_form(describe)
    lengths, widths, needs_gradient = np.stack(gathered.values).T
    gathered.agreed(lambda form: form.gradient, "gradient")
    gathered.agreed(lambda form: form.has_gradients, "torch.is_grad_enabled()")
    has_tensor = np.array([form.tensor is not None for form in gathered.forms])[gathered.form_of]
    if not has_tensor.any():
        return None
    deciding = lengths > 0 if lengths.any() else np.arange(len(lengths)) == has_tensor.argmax()
    form = gathered.agreed(lambda form: form.tensor, "x", deciding)
    dim, pad_dim = gathered.agreed(lambda form: form.dims, "(dim, pad_dim)", deciding)

    mine = x if x is not None and lengths[group.rank()] else without_rows(x, form)
    if pad_dim is not None:
        mine = resized(mine, pad_dim, int(widths.max()), fill, side)
        lengths = np.full_like(lengths, widths.max()) if pad_dim == dim else lengths
    mine = needing_gradient(mine, needs_gradient.any())
    result = _Gather.apply(mine, dim, lengths.tolist(), group, gradient == "sum")
    return Joined(result, lengths.tolist(), None if pad_dim is None else widths.tolist())


def ragged_split(
    x: Tensor,
    lengths: Integers | None = None,
    *,
    group: GroupLike = None,
    dim: int = 0,
    pad_dim: int | None = None,
    widths: Integers | None = None,
    row_widths: Integers | None = None,
    side: str = "right",
    gradient: str = "zeros",
) -> Tensor:
    """This rank's piece of an `x` that every rank holds: the inverse of `ragged_all_gather`. It exchanges no data.

    Args:
        lengths: each rank's share of `dim`. By default they are near-equal, and the first ranks get the spare rows.
        widths: each rank's size along `pad_dim` before padding, to which its piece is cut.
        row_widths: instead, such a size for each row of `dim`. A piece is cut to its own longest row.
        gradient: "zeros" is the plain gradient of a slice. "gather" gives every rank the gradients of all pieces, so
            all ranks must run the backward pass.
    """
    group = resolve_group(group)
    check_tensor("x", x)
    check_choice("gradient", gradient, ("zeros", "gather"))
    check_choice("side", side, ("left", "right"))
    dim, ranks, rank = wrap_dim(dim, x.dim()), group.size(), group.rank()
    rows = x.shape[dim]
    shares = near_equal_sizes(rows, ranks) if lengths is None else as_int_array("lengths", lengths)
    if len(shares) != ranks:
        raise ValueError(f"lengths has {len(shares)} entries, but the group has {ranks} ranks")
    if (total := checked_total("lengths", shares)) != rows:
        raise ValueError(f"lengths sums to {total}, but x has {rows} rows along dim {dim}")
    if (pad_dim is not None) != (widths is not None) + (row_widths is not None):
        raise ValueError("pad_dim goes with exactly one of widths and row_widths")

    start, length = int(shares[:rank].sum()), int(shares[rank])
    if gradient == "gather":
        piece = _Slice.apply(x, dim, shares.tolist(), apart_from_ddp(group))
    else:
        piece = take_segments(x, [start], [length], dim=dim)
    if pad_dim is None:
        return piece
    pad_dim = wrap_dim(pad_dim, x.dim())
    name, given, count = ("widths", widths, ranks) if row_widths is None else ("row_widths", row_widths, rows)
    checked_total(name, sizes := as_int_array(name, given))
    if len(sizes) != count:
        raise ValueError(f"{name} must have {count} entries, got {len(sizes)}")
    if pad_dim == dim and row_widths is not None:
        raise ValueError(f"row_widths needs a pad_dim other than dim, got {dim} for both")
    if (sizes > (shares if pad_dim == dim else x.shape[pad_dim])).any():
        raise ValueError(f"{name} holds {sizes.max()}, which is more than there is along pad_dim {pad_dim}")
    own = sizes[rank] if row_widths is None else sizes[start : start + length].max(initial=0)
    return resized(piece, pad_dim, int(own), side=side)


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, dim: int, lengths: list[int], group: dist.ProcessGroup, sums: bool) -> Tensor:
        ctx.opposite, ctx.sums = (dim, lengths, group), sums
        if sums:
            ctx.save_for_backward(torch.empty(0))  # So that checkpointing repeats this on every rank or on none.
        pieces = all_gather_equal(resized(x, dim, max(lengths)), group)
        if dim == 0 and min(lengths) == max(lengths):
            return pieces.flatten(0, 1).detach()
        return unpad_segments(pieces.movedim(0, dim), lengths, dim=dim)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        _ = ctx.saved_tensors
        return (_SumAndSlice if ctx.sums else _Slice).apply(gradient, *ctx.opposite), None, None, None, None


class _Slice(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, dim: int, lengths: list[int], group: dist.ProcessGroup) -> Tensor:
        ctx.opposite = (dim, lengths, group, False)
        return take_segments(x, [sum(lengths[: group.rank()])], [lengths[group.rank()]], dim=dim)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return _Gather.apply(gradient, *ctx.opposite), None, None, None


class _SumAndSlice(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, dim: int, lengths: list[int], group: dist.ProcessGroup) -> Tensor:
        ctx.opposite = (dim, lengths, group, True)
        rows, own = x.movedim(dim, 0), lengths[group.rank()]
        row = rows.shape[1:].numel()
        pieces = all_to_all_flat(rows, [length * row for length in lengths], [own * row] * len(lengths), group)
        return pieces.view(len(lengths), own, *rows.shape[1:]).sum(0).movedim(0, dim)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return _Gather.apply(gradient, *ctx.opposite), None, None, None
