"""Which tokens of a batch the stock decoder's result depends on, and which of them attend to each other."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from pymmperf.balance.tokens.attention import Kernel
from pymmperf.context_parallel.documents import BoolArray, Documents, find_documents, shift_rows
from pymmperf.integrations.transformers.batch import keeps_all_logits, text_name
from pymmperf.integrations.transformers.two_way import runs_of
from pymmperf.ops.checks import IntArray


class NeedsStockDecoder(Exception):
    """Running the batch as a list of causal documents would change its result. The message says why."""


class Tokens(NamedTuple):
    """The tokens that have to run. All arrays are on the host."""

    documents: Documents
    is_blind: BoolArray
    """[rows, tokens]: padding that predicts a label. It attends to nothing, and runs as a document of its own."""
    blocks: IntArray
    """[blocks, 2]: the start and the stop, among the flattened tokens, of each run that may attend both ways."""


def next_token_labels(batch: Mapping[str, Any]) -> Tensor | None:
    """Return the flat labels that the stock loss gives to each position."""
    if batch.get("labels") is None:
        return None
    if batch.get("shift_labels") is not None:
        return batch["shift_labels"].long().flatten()
    return shift_rows(batch["labels"].long(), batch.get("ignore_index", -100)).flatten()


def find_tokens(
    batch: Mapping[str, Any],
    kernel: Kernel,
    *,
    has_cache: bool,
    window: int | None,
    is_recurrent: bool,
    is_two_way: BoolArray,
) -> Tokens:
    """Follow the stock attention, even where it lets a packed row's documents see each other.

    Args:
        batch: with its small fields on the host. A 4-D mask is checked on its device, which is a host sync.
        window: the smallest sliding window of any layer.
        is_recurrent: whether some layers mix tokens outside attention.
        is_two_way: [rows, tokens], the tokens whose runs may attend both ways.

    Raises:
        NeedsStockDecoder: if no list of documents gives the stock result.
    """
    shape = batch[text_name(batch)].shape[:2]
    mask = batch.get("attention_mask")
    is_dense = isinstance(mask, Tensor) and mask.shape[:1] + mask.shape[2:] == (*shape, shape[1]) and kernel != "flash"
    if mask is not None and not is_dense and getattr(mask, "shape", None) != shape:
        raise NeedsStockDecoder("the attention_mask is neither [rows, tokens] nor [rows, heads, tokens, tokens]")
    documents = find_documents(batch, attention="flash" if kernel == "flash" else "sdpa", has_cache=has_cache)
    bounds, is_real = documents
    real = np.flatnonzero(is_real)
    edges = np.unique(np.searchsorted(real, bounds))
    lengths, spans = np.diff(edges), real[edges[1:] - 1] - real[edges[:-1]] + 1

    if is_dense and not _is_causal_by_document(mask, documents, kernel):
        raise NeedsStockDecoder("the 4-D attention_mask is not causal within documents")
    # A 4-D mask replaces the window. In a 2-D one, holes count towards it, except for FlashAttention.
    if window is not None and kernel != "flash" and ((spans > window) & (is_dense | (spans > lengths))).any():
        raise NeedsStockDecoder("the attention_mask changes the sliding window")
    is_packed = len(lengths) > is_real.any(1).sum()
    # A 4-D mask replaces the model's own, and FlashAttention takes none.
    blocks = _real_blocks(is_two_way & (not is_dense and kernel != "flash"), is_real)
    if len(blocks) and is_packed:
        raise NeedsStockDecoder("packed rows hold images whose tokens attend both ways")

    is_leading = ~np.logical_or.accumulate(is_real, axis=1)
    if is_recurrent:
        if is_dense or (spans > lengths).any():
            raise NeedsStockDecoder("the attention_mask is 4-D or has holes, and some layers carry a state across it")
        if len(is_real) == 1 and is_leading.any() and is_real.any():  # Releases differ in whether they mask this.
            raise NeedsStockDecoder("a single row is padded on the left, and some layers carry a state across that")
        if is_packed and not _has_bounds_for_kernels(batch, bounds):
            raise NeedsStockDecoder(
                "the rows are packed, and some layers carry their state from one document to the next; "
                "to keep them apart, pass cu_seq_lens_q and seq_idx, as DataCollatorWithFlattening can"
            )
    labels = next_token_labels(batch)
    if (
        labels is not None
        and isinstance(kept := batch.get("logits_to_keep"), int)
        and 0 < kept <= shape[1]
        and labels.numel() == shape[0] * kept
    ):
        ignored = batch.get("ignore_index", -100)  # The labels are those of each row's last positions.
        labels = torch.nn.functional.pad(labels.view(-1, kept), (shape[1] - kept, 0), value=ignored).flatten()
    elif labels is not None and not keeps_all_logits(batch) and not is_real.all():
        raise NeedsStockDecoder("logits_to_keep may match labels with padding")
    if labels is not None and labels.numel() == is_real.size:
        is_blind = (labels != batch.get("ignore_index", -100)).numpy().reshape(shape) & ~is_real
    else:  # The caller's own loss may predict the first real token.
        is_blind = is_leading & np.pad(is_real[:, 1:], ((0, 0), (0, 1)))
    # Where every key is masked, SDPA and FlashAttention give zeros, but eager attention averages the whole row.
    if kernel == "eager" or is_dense or is_recurrent:
        is_leading = np.zeros_like(is_leading)
    if (is_blind & ~is_leading).any():
        raise NeedsStockDecoder("a label is predicted from padding; pad on the right, and give padding the label -100")
    blind = np.flatnonzero(is_blind)
    return Tokens(Documents(np.union1d(bounds, np.append(blind, blind + 1)), is_real | is_blind), is_blind, blocks)


def _real_blocks(is_two_way: BoolArray, is_real: BoolArray) -> IntArray:
    """Some collators add a dummy image to a batch of text, and mask all of it."""
    blocks = runs_of(is_two_way)
    real = np.diff(np.searchsorted(np.flatnonzero(is_real), blocks))[:, 0]
    if ((real > 0) & (real < np.diff(blocks)[:, 0])).any():
        raise NeedsStockDecoder("the attention_mask hides a part of an image whose tokens attend both ways")
    return blocks[real > 0]


def _has_bounds_for_kernels(batch: Mapping[str, Any], bounds: Any) -> bool:
    """Whether the fast kernels of linear attention and of its convolution are told these documents."""
    given = batch.get("cu_seq_lens_q")
    return given is not None and batch.get("seq_idx") is not None and np.array_equal(np.unique(given), bounds)


def _is_causal_by_document(mask: Any, documents: Documents, kernel: Kernel) -> bool:
    if not mask.is_floating_point() and (mask.dtype != torch.bool or kernel == "eager"):  # Eager adds any mask.
        return False
    numbers = np.repeat(np.arange(1, len(documents.bounds)), np.diff(documents.bounds)).reshape(documents.is_real.shape)
    verdicts = []
    for row, own in zip(mask, torch.from_numpy(numbers * documents.is_real).to(mask.device), strict=True):
        sees = (own[:, None] == own).tril()
        is_right = torch.where(sees, row == 0, row <= -1e4) if row.is_floating_point() else row == sees
        verdicts.append((is_right | (own == 0)[:, None]).all())
    return not mask.requires_grad and bool(torch.stack(verdicts).all())
