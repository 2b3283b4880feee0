"""The documents of a packed sequence: their bounds, their labels and their positions."""

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from pymmperf.ops.checks import IntArray, Integers, as_int_array, check_choice, check_token_count, first_true

BoolArray = npt.NDArray[np.bool_]

DOCUMENT_FIELDS = ("attention_mask", "position_ids", "cu_seq_lens_q", "cu_seqlens")
"""The fields whose values `find_documents` reads. Leave a 4-D mask on its device, where it is reduced first."""

DUMMY_MARK = "is_dummy_sample"
"""An attribute of a dummy sample's labels. Once padded, their values look like those of a sample without labels."""

_FLASH_FIELDS = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k")


class Documents(NamedTuple):
    """Where a batch's documents begin, on the host.

    Example:
        >>> pymmperf.find_documents({"input_ids": torch.ones(1, 3), "attention_mask": torch.tensor([[1, 1, 0]])})
        Documents(bounds=array([0, 3]), is_real=array([[ True,  True, False]]))
    """

    bounds: IntArray
    """Increasing, from 0 to rows * tokens, with every row's end. Padding lies in the document before it, or else in
    its row's first."""
    is_real: BoolArray
    """[rows, tokens], and False where the attention mask hides a token."""


def find_documents(
    batch: Mapping[str, Any], *, attention: Literal["sdpa", "flash"] | None = None, has_cache: bool = False
) -> Documents:
    """Find the documents of a padded or packed batch. Makes no collective, and a host sync for each field on a device.

    By default these are the documents that the collator meant, which the loss counts as samples. transformers'
    attention reads fewer signs, so it may let two of them attend to each other:

        Sign                          Default                 "sdpa" (eager, flex)    "flash"
        cu_seq_lens_q                 overrides the others    ignored                 with its 3 companions, no padding
        cu_seqlens                    overrides the others    ignored                 ignored
        positions, with no mask       any step but +1         the same, if no cache   the lowest position, in one row
        positions, with a mask        any step that is <= 0   ignored                 as with none, if it is all ones
        numbers in a 2-D mask         any change              ignored                 ignored
        a 4-D mask                    no earlier key          no earlier key          (not supported there)

    Padding that only has positions of 0 is a run of one-token documents, which never count as samples. By default,
    a document with fewer than two real tokens is split likewise.

    Args:
        batch: has `input_ids` [rows, tokens], `inputs_embeds` or labels, and any of `DOCUMENT_FIELDS`. Positions
            are [rows or 1, tokens], or M-RoPE's [4, rows, tokens]; three rows of M-RoPE do not show documents.
        attention: follow this implementation. Pass the positions that reach it: Qwen's VL models withhold 2-D ones.
        has_cache: whether the decoder has a key-value cache, as it does with `use_cache=True`.

    Returns:
        The bounds over the flattened tokens, and which tokens are real.

    Raises:
        ValueError: if the bounds do not fit the tokens, or `attention` is given with a mask that cannot be read.

    Example:
        >>> batch = {"input_ids": torch.ones(1, 6), "position_ids": torch.tensor([[0, 1, 2, 0, 1, 0]])}
        >>> batch["attention_mask"] = torch.tensor([[1, 1, 1, 1, 1, 0]])
        >>> pymmperf.find_documents(batch).bounds.tolist()
        [0, 3, 6]
        >>> pymmperf.find_documents(batch, attention="sdpa").bounds.tolist()
        [0, 6]
    """
    if attention is not None:
        check_choice("attention", attention, ("sdpa", "flash"))
    rows, tokens = shape = _token_shape(batch)
    check_token_count("the batch", rows, tokens)
    mask, cu_seqlens = batch.get("attention_mask"), batch.get("cu_seq_lens_q")
    positions = _text_positions(batch.get("position_ids"), shape)
    numbers = _mask_numbers(mask, shape)
    if numbers is None:
        if attention is not None and mask is not None:
            raise ValueError(f"attention_mask must be a 2-D or 4-D tensor over {rows} rows of {tokens} tokens")
        numbers = np.ones(shape, dtype=np.int64)
    is_real = numbers != 0
    if attention is None:
        cu_seqlens = batch.get("cu_seqlens") if cu_seqlens is None else cu_seqlens
    else:
        numbers = numbers if mask is not None and mask.ndim == 4 else is_real
        is_varlen = attention == "flash" and is_real.all()
        if not is_varlen or any(batch.get(name) is None for name in _FLASH_FIELDS):
            cu_seqlens = None
        if not (is_varlen and rows == 1 if attention == "flash" else mask is None and not has_cache):
            positions = None

    # From here on, each real token is compared with the real token before it.
    real = np.flatnonzero(is_real)
    if cu_seqlens is not None:
        given = as_int_array("cu_seqlens", cu_seqlens)
        if len(given) and given[-1] == len(real) and len(real) not in (tokens, rows * tokens):  # They skip padding.
            given = np.append(real, rows * tokens)[document_bounds(given, len(real))]
        else:
            given = document_bounds(given, tokens, rows)
        begins = np.diff(np.searchsorted(given, real, side="right")) != 0
    else:
        begins = np.diff(numbers[is_real]) != 0
        if positions is not None and len(real) > 1:
            own = positions[is_real]
            if attention == "flash":
                begins |= own[1:] == own.min()
            else:
                begins |= np.diff(own) != 1 if mask is None else np.diff(own) <= 0
    begins &= np.diff(real // max(tokens, 1)) == 0
    bounds = np.union1d(real[1:][begins], np.arange(rows + 1) * tokens)
    if attention is None:
        is_short = np.diff(np.searchsorted(real, bounds)) < 2
        bounds = np.union1d(bounds, np.flatnonzero(np.repeat(is_short, np.diff(bounds))))
    return Documents(bounds, is_real)


def _token_shape(batch: Mapping[str, Any]) -> tuple[int, int]:
    for name in ("inputs_embeds", "input_ids", "shift_labels", "labels"):
        if (value := batch.get(name)) is not None:
            return (1, len(value)) if value.ndim == 1 else (value.shape[0], value.shape[1])
    raise ValueError(f"a batch needs input_ids, inputs_embeds or labels, but it has {list(batch)}")


def _text_positions(given: Any, shape: tuple[int, int]) -> IntArray | None:
    if given is None:
        return None
    positions = torch.as_tensor(given[0] if np.ndim(given) == 3 and len(given) == 4 else given, device="cpu")
    if positions.shape not in (shape, (1, shape[1]), shape[1:]):
        return None
    return np.broadcast_to(positions.long().numpy(), shape)


def _mask_numbers(mask: Any, shape: tuple[int, int]) -> IntArray | None:
    """Return [rows, tokens] with 0 for padding, and a number that changes with the document. None if unreadable."""
    rows, tokens = shape
    if not isinstance(mask, (Tensor, np.ndarray)) or mask.ndim not in (2, 4) or not tokens:
        return None
    if len(mask) not in (1, rows) or mask.shape[-1] < tokens or (mask.ndim == 4 and mask.shape[2] != tokens):
        return None
    mask = (mask if isinstance(mask, Tensor) else torch.from_numpy(mask))[..., -tokens:]  # A prefix may come first.
    if mask.ndim == 4:
        attends = mask[:, 0] > -1e3 if mask.is_floating_point() else mask[:, 0] != 0  # A float mask is added.
        is_first = attends.view(torch.uint8).argmax(-1) == torch.arange(tokens, device=mask.device)
        mask = (is_first.cumsum(-1, dtype=torch.int32) + 1) * attends.diagonal(dim1=1, dim2=2)
    return np.broadcast_to(mask.detach().cpu().long().numpy(), shape)


def document_bounds(cu_seqlens: Integers | None, length: int, rows: int = 1) -> IntArray:
    """Checked bounds over `rows` sequences of that `length`, laid end to end.

    `cu_seqlens` runs either over one sequence, and holds for each, or over all of them.
    """
    check_token_count("the batch", rows, length)
    row_bounds = np.arange(rows + 1) * length
    if cu_seqlens is None:
        return row_bounds
    bounds = as_int_array("cu_seqlens", cu_seqlens)
    if len(bounds) == 0 or bounds[0] != 0:
        raise ValueError(f"cu_seqlens must start at 0, got {bounds[:4].tolist()}")
    if (index := first_true(bounds[1:] < bounds[:-1])) is not None:
        raise ValueError(
            f"cu_seqlens must not decrease, but cu_seqlens[{index + 1}] = {bounds[index + 1]} follows {bounds[index]}"
        )
    if bounds[-1] == length:
        return np.append(0, row_bounds[:-1, None] + bounds[1:])
    if bounds[-1] != rows * length:
        in_all = f", and the {rows} sequences have {rows * length}" if rows != 1 else ""
        raise ValueError(f"cu_seqlens ends at {bounds[-1]}, but the sequence has {length} tokens{in_all}")
    if (row := first_true(~np.isin(row_bounds, bounds))) is not None:
        raise ValueError(f"cu_seqlens has a document that crosses the end of row {row - 1}, at {row_bounds[row]}")
    return bounds.copy()


def shift_rows(labels: Tensor, ignore_index: int) -> Tensor:
    """Return each token's next label within its row. An NPU would run `pad` of int64 on its slow AI CPU."""
    return torch.cat([labels[..., 1:], labels.new_full(labels[..., :1].shape, ignore_index)], -1)


def shift_labels(labels: Tensor, bounds: IntArray, ignore_index: int) -> Tensor:
    """In int64, each token's next label within its document. `bounds` runs over the flattened `labels`."""
    is_last = np.zeros(labels.numel(), dtype=np.bool_)  # An NPU's `index_fill_` may sync once for each index.
    is_last[bounds[1:][np.diff(bounds) > 0] - 1] = True
    following = labels.reshape(-1).long().roll(-1)
    return torch.where(torch.from_numpy(is_last).to(labels.device), ignore_index, following).view(labels.shape)


def document_positions(bounds: IntArray) -> IntArray:
    """Each token's position in its document."""
    return np.arange(bounds[-1]) - np.repeat(bounds[:-1], np.diff(bounds))
