"""The documents of a packed sequence: their bounds, their labels and their positions."""

import numpy as np
import torch
from torch import Tensor

from pymmperf.ops.checks import IntArray, Integers, as_int_array, first_true


def document_bounds(cu_seqlens: Integers | None, length: int, rows: int = 1) -> IntArray:
    """Checked bounds over `rows` sequences of that `length`, laid end to end.

    `cu_seqlens` runs either over one sequence, and holds for each, or over all of them.
    """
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


def shift_labels(labels: Tensor, bounds: IntArray, ignore_index: int) -> Tensor:
    """In int64, each token's next label within its document. `bounds` runs over the flattened `labels`."""
    last_tokens = torch.from_numpy(bounds[1:][np.diff(bounds) > 0] - 1).to(labels.device)
    return labels.reshape(-1).long().roll(-1).index_fill_(0, last_tokens, ignore_index).view(labels.shape)


def document_positions(bounds: IntArray) -> IntArray:
    """Each token's position in its document."""
    return np.arange(bounds[-1]) - np.repeat(bounds[:-1], np.diff(bounds))
