"""Finding the tokens that count towards the loss, in memory that does not grow with their number."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from pymmperf.ops.checks import IntArray, first_true

# Indices, labels, weights and masks, with their temporaries.
_BYTES_PER_TOKEN = 64
_MIN_BLOCK, _MAX_BLOCK = 256, 1 << 30


def _block_size(budget_bytes: int) -> int:
    return min(_MAX_BLOCK, max(_MIN_BLOCK, budget_bytes // _BYTES_PER_TOKEN))


def counting_bytes(tokens: int, budget_bytes: int) -> int:
    """What `CountedTokens` uses for that many."""
    return min(tokens, _block_size(budget_bytes)) * _BYTES_PER_TOKEN


def label_error(position: list[int], label: int, vocabulary: int, ignore_index: int) -> IndexError:
    return IndexError(
        f"labels{position} = {label} is outside the vocabulary [0, {vocabulary}) and is not ignore_index={ignore_index}"
    )


def check_labels_on_host(labels: IntArray, vocabulary: int, ignore_index: int, shift: int = 0) -> None:
    """For labels that ranks will share out: the chunk loop would find a bad one only on the rank that gets it.

    The error gives its place before the `shift`.
    """
    if (index := first_true((labels != ignore_index) & ((labels < 0) | (labels >= vocabulary)))) is not None:
        position = [int(i) for i in np.unravel_index(index + shift, labels.shape)]
        raise label_error(position, int(labels.flat[index]), vocabulary, ignore_index)


class CountedTokens:
    """Those with a label and a weight other than 0, by flat index. The labels are read a block at a time.

    Only the constructor makes a host sync, once for each block.
    """

    def __init__(
        self,
        labels: Tensor,
        token_weights: Tensor | None,
        ignore_index: int,
        vocabulary: int,
        dtype: torch.dtype,
        budget_bytes: int,
        class_weights: Tensor | None = None,
    ) -> None:
        self._labels, self._weights, self._ignore_index, self._dtype = labels, token_weights, ignore_index, dtype
        self._block = _block_size(budget_bytes)
        self.total_weight = labels.new_zeros((), dtype=dtype)
        self._block_counts: list[int] = []
        self._first_block = labels.new_empty(0, dtype=torch.int64)
        for indices, block_labels, counts in self._blocks():
            # The device is idle from the sync to the first product, so everything possible is queued before it.
            weights = self.weights(indices)
            if class_weights is not None:
                weights = weights * class_weights.index_select(0, block_labels.clamp(0, vocabulary - 1))
            self.total_weight += torch.where(counts, weights, 0).sum()
            if not self._block_counts:
                self._first_block = _chosen_first(indices, counts)
            outside = (block_labels != ignore_index) & ((block_labels < 0) | (block_labels >= vocabulary))
            errors, count = torch.stack([outside.sum(), counts.sum()]).tolist()
            if errors:
                position = [int(i) for i in unravel(indices[outside][0], labels.shape)]
                raise label_error(position, int(block_labels[outside][0]), vocabulary, ignore_index)
            self._block_counts.append(count)
        self.count = sum(self._block_counts)

    def labels(self, indices: Tensor) -> Tensor:
        return self._labels.take(indices).long()

    def weights(self, indices: Tensor) -> Tensor:
        if self._weights is None:
            return torch.ones_like(indices, dtype=self._dtype)
        return self._weights.take(indices).to(self._dtype)

    def shares(self, indices: Tensor, reduction: str) -> Tensor:
        """Return what these tokens' losses are multiplied by."""
        weights = self.weights(indices)
        return torch.where(self.total_weight == 0, 0, weights / self.total_weight) if reduction == "mean" else weights

    def _blocks(self, first: int = 0) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """Each block's indices, its labels, and which of its tokens count."""
        tokens = self._labels.numel()
        for start in range(first * self._block, tokens, self._block):
            indices = torch.arange(start, min(start + self._block, tokens), device=self._labels.device)
            labels = self.labels(indices)
            counts = labels != self._ignore_index
            yield indices, labels, counts if self._weights is None else counts & (self.weights(indices) != 0)

    def chunks(self, size: int) -> Iterator[Tensor]:
        """The indices, `size` at a time; only the last chunk may be shorter."""
        waiting = self._first_block[: sum(self._block_counts[:1])]
        for (indices, _, counts), count in zip(self._blocks(first=1), self._block_counts[1:], strict=True):
            while len(waiting) >= size:
                yield waiting[:size]
                waiting = waiting[size:]
            waiting = torch.cat([waiting, _chosen_first(indices, counts)[:count]])
        for start in range(0, len(waiting), size):
            yield waiting[start : start + size]


def _chosen_first(values: Tensor, mask: Tensor) -> Tensor:
    """For consecutive `values`, begins with `values[mask]`, which on an accelerator would be a host sync."""
    if values.is_cpu:
        return values[mask]
    # In int32, because an NPU leaves int64 sums and scatters to its slow AI CPU.
    places = torch.where(mask, mask.cumsum(0, dtype=torch.int32), 0).long()  # All that is left out lands in place 0.
    offsets = torch.arange(len(values), dtype=torch.int32, device=values.device)
    return offsets.new_zeros(len(values) + 1).scatter_(0, places, offsets)[1:] + values[:1]


def unravel(indices: Tensor, shape: torch.Size) -> list[Tensor]:
    coordinates: list[Tensor] = []
    for size in reversed(shape):
        coordinates.insert(0, indices % size)
        indices = indices // size
    return coordinates
