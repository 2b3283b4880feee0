"""The five normalisations, each as a weight for every token and a share of a denominator."""

import math
from typing import Literal, NamedTuple, get_args

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from pymmperf.context_parallel.documents import DUMMY_MARK, document_bounds, shift_labels
from pymmperf.ops.checks import IntArray, Integers, as_int, check_choice, check_tensor, check_token_count
from pymmperf.ops.cross_entropy.arguments import check_label_dtype, is_dtensor

LossMode = Literal["micro_batch_mean", "sample_mean", "token_sum", "token_mean", "sqrt_weighted"]
MODES = get_args(LossMode)
GLOBAL_MODES = ("token_mean", "sqrt_weighted")
"""Those whose denominator spans the data-parallel ranks even when none is given."""


class Targets(NamedTuple):
    """One whole micro-batch's labels, on the host. Its loss is the sum of weight * cross-entropy, over a divisor."""

    labels: Tensor
    """Shifted, in int64."""
    weights: npt.NDArray[np.float64]
    """Shaped like the labels, and 0 exactly where they are ignored."""
    bounds: IntArray
    """Of the samples, in the flattened labels."""
    divisor_share: int | float
    """What this micro-batch adds to the denominator: an exact integer in every mode but "sqrt_weighted"."""
    is_packed: bool
    """Whether counting by rows would be wrong. It is right for one sample with unlabelled padding after it."""


def make_targets(labels: Tensor, mode: str, cu_seqlens: Integers | None, ignore_index: int, shifted: bool) -> Targets:
    """Shift the labels within their documents, and weigh them. It is one host sync if `labels` is on a device."""
    check_choice("mode", mode, MODES)
    check_tensor("labels", labels)
    check_label_dtype(labels)
    if is_dtensor(labels) or labels.dim() == 0:
        raise ValueError(f"labels must be a plain tensor of shape [..., tokens], got {labels!r}")
    check_token_count("labels", *labels.shape)
    is_dummy = getattr(labels, DUMMY_MARK, False)
    ignore_index, given = as_int("ignore_index", ignore_index), labels.cpu().long()
    # Empty documents, which pad cu_seqlens to a fixed size, are not samples.
    bounds = np.unique(document_bounds(cu_seqlens, given.shape[-1], math.prod(given.shape[:-1])))
    if shifted:
        # A row's last label may come from the text that follows, but not a document's inside a row.
        inner_ends = torch.from_numpy(bounds[bounds % max(given.shape[-1], 1) != 0] - 1)
        labels = given.reshape(-1).index_fill(0, inner_ends, ignore_index).view(given.shape)
    else:
        labels = shift_labels(given, bounds, ignore_index)

    def labels_by_sample(of: Tensor) -> IntArray:
        return np.add.reduceat(of.numpy().ravel() != ignore_index, bounds[:-1], dtype=np.int64)

    counts = labels_by_sample(labels)
    sample_weights, count = np.ones(len(counts)), int(counts.sum())
    # A document of one token predicts nothing. Padding and dummy samples consist of those, so they do not count.
    samples = int((((np.diff(bounds) > 1) & (not is_dummy)) | (counts > 0)).sum())
    total: int | float = count
    if mode == "micro_batch_mean":
        sample_weights, total = sample_weights / max(count, 1), min(samples, 1)
    elif mode == "sample_mean":
        sample_weights, total = 1 / np.maximum(counts, 1), samples
    elif mode == "sqrt_weighted":
        sample_weights = np.maximum(labels_by_sample(given), 1) ** -0.5
        total = math.fsum(sample_weights * counts)
    weights = np.repeat(sample_weights, np.diff(bounds)).reshape(labels.shape) * (labels.numpy() != ignore_index)
    width, lengths = max(given.shape[-1], 1), np.diff(bounds)
    starts = bounds[:-1][(lengths > 1) & (lengths < width)]
    labels_by_row = given if shifted else given[..., 1:]
    has_inner_samples = mode in ("sample_mean", "sqrt_weighted") and (starts % width).any()
    is_packed = len(starts) > 0 and bool(has_inner_samples or (labels_by_row != ignore_index).sum() != count)
    return Targets(labels, weights, bounds, total, is_packed)
