"""All-gather and split for tensors whose sizes differ between ranks."""

from operator import itemgetter
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from pymmperf.distributed.division import contiguous_division
from pymmperf.distributed.groups import GroupLike, apart_from_ddp, resolve_group
from pymmperf.distributed.metadata import all_gather_metadata
from pymmperf.distributed.scatter_gather import Axis, gather, scatter
from pymmperf.distributed.tensor_meta import TensorMeta, needing_gradient, resized, without_rows
from pymmperf.ops.checks import (
    Integers,
    as_int_array,
    check_choice,
    check_element_count,
    check_tensor,
    checked_total,
    wrap_dim,
)
from pymmperf.ops.lengths import near_equal_sizes
from pymmperf.ops.segments import as_fill, take_segments


class Joined(NamedTuple):
    """The result of `ragged_all_gather`.

    Example:
        >>> tensor, lengths, widths = pymmperf.ragged_all_gather(torch.ones(3, 2))
        >>> tensor.shape, lengths, widths
        (torch.Size([3, 2]), [3], None)
    """

    tensor: Tensor
    lengths: list[int]
    """Each rank's share of `dim`."""
    widths: list[int] | None
    """Each rank's size along `pad_dim` before padding."""


def ragged_all_gather(
    x: Tensor | None,
    *,
    group: GroupLike = None,
    dim: int = 0,
    pad_dim: int | None = None,
    fill: float = 0,
    side: Literal["left", "right"] = "right",
    gradient: Literal["sum", "slice"] = "sum",
) -> Joined:
    """Join every rank's `x` along `dim`, in rank order. It takes a metadata all-gather, and one for the data.

    Args:
        x: ranks may differ in size along `dim` and `pad_dim`. A rank with nothing passes an empty tensor or None.
        pad_dim: is padded with `fill` on `side` to the longest. If it is `dim`, padding stays between the ranks' rows.
        gradient: "sum" adds up every rank's gradient for these rows in an all-to-all, so all ranks must run the
            backward pass. "slice" takes this rank's alone, which is right if all ranks do the same with the result.

    Returns:
        The joined tensor, with the `lengths` and `widths` that `ragged_split` needs to undo it.

    Raises:
        ValueError: if the ranks' options, dtypes or other sizes differ. Any rank's error is raised on all.

    Example:
        >>> pymmperf.ragged_all_gather(torch.ones(1, 2), pad_dim=1)
        Joined(tensor=tensor([[1., 1.]]), lengths=[1], widths=[2])
    """
    if (joined := join_ragged(x, resolve_group(group), dim, pad_dim, fill, side, gradient)) is None:
        raise ValueError("x is None on every rank, so the result has no dtype or shape; pass an empty tensor")
    return joined


def join_ragged(
    x: Tensor | None,
    group: dist.ProcessGroup,
    dim: int,
    pad_dim: int | None,
    fill: float,
    side: str,
    gradient: str,
    **same: Any,
) -> Joined | None:
    """Return None if `x` is None on every rank. The ranks also compare the caller's options in `same`."""
    with all_gather_metadata(group := apart_from_ddp(group)) as metadata:
        check_choice("gradient", gradient, ("sum", "slice"))
        check_choice("side", side, ("left", "right"))
        metadata.same.update({"gradient": gradient, "torch.is_grad_enabled()": torch.is_grad_enabled(), **same})
        metadata.info, metadata.sizes = {"side": side, "fill": fill if fill == fill else "nan"}, [0, 0, False, False]
        # torch.tensor([]) may lack the dims, and then means the same as None.
        if x is not None and (getattr(x, "shape", None) != (0,) or {dim, pad_dim} <= {0, -1, None}):
            check_tensor("x", x)
            check_element_count(x.numel())
            as_fill(fill, x.dtype)
            dim, pad_dim = wrap_dim(dim, x.dim()), None if pad_dim is None else wrap_dim(pad_dim, x.dim())
            metadata.info |= {"x": TensorMeta.of(x, dim, pad_dim), "(dim, pad_dim)": (dim, pad_dim)}
            metadata.sizes = [x.shape[dim], 0 if pad_dim is None else x.shape[pad_dim], x.requires_grad, True]
    lengths, widths, needs_gradient, has_tensor = np.stack(metadata.all_sizes).T
    if not has_tensor.any():
        return None
    deciding = lengths > 0 if lengths.any() else np.arange(len(lengths)) == has_tensor.argmax()
    meta, (dim, pad_dim) = (metadata.assert_same(name, itemgetter(name), deciding) for name in ("x", "(dim, pad_dim)"))
    for name in ("side", "fill"):  # A rank without rows pads only along `dim`.
        metadata.assert_same(name, itemgetter(name), None if pad_dim == dim else deciding)

    mine = x if x is not None and lengths[group.rank()] else without_rows(x, meta)
    if pad_dim is not None:
        mine = resized(mine, pad_dim, int(widths.max()), fill, side)
        lengths = np.full_like(lengths, widths.max()) if pad_dim == dim else lengths
    axis, sums = Axis(dim, contiguous_division(*lengths.tolist()), group), gradient == "sum"
    result = gather(needing_gradient(mine, needs_gradient.any()), axis, sum_gradient=sums, recompute=sums)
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
    side: Literal["left", "right"] = "right",
    gradient: Literal["zeros", "gather"] = "zeros",
) -> Tensor:
    """Take this rank's piece of an `x` that every rank holds: the inverse of `ragged_all_gather`. It exchanges no data.

    Args:
        lengths: each rank's share of `dim`. By default they are near-equal, and the first ranks get the spare rows.
        widths: each rank's size along `pad_dim` before padding, to which its piece is trimmed.
        row_widths: instead, such a size for each row of `dim`. A piece is trimmed to its own longest row.
        gradient: "zeros" is the plain gradient of a slice. "gather" all-gathers the gradients of all pieces, so
            all ranks must run the backward pass.

    Returns:
        A new tensor with `lengths[rank]` rows along `dim`.

    Raises:
        ValueError: on this rank alone, if the lengths or widths do not fit `x` or the group.

    Example:
        >>> pymmperf.ragged_split(torch.ones(2, 5), pad_dim=1, row_widths=[1, 3]).shape
        torch.Size([2, 3])
    """
    group = apart_from_ddp(resolve_group(group)) if gradient == "gather" else resolve_group(group)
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
        piece = scatter(x, Axis(dim, contiguous_division(*shares.tolist()), group), gather_gradient=True)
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
