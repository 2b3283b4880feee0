"""Finding a batch's padding from its attention mask."""

import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from pymmperf.balance.samples.options import IDS, LABELS, MASK
from pymmperf.context_parallel.documents import BoolArray
from pymmperf.ops.checks import IntArray


class Padding(NamedTuple):
    starts: IntArray
    stops: IntArray
    """Both by sample: the tokens that it keeps."""
    has_masked_media: BoolArray
    """By sample: whether it keeps placeholders under a mask of 0, as those of a collator's dummy image are."""
    sides: tuple[str, ...] = ()
    values: tuple[tuple[str, int], ...] = ()
    """What pads the ids and any labels, if the batch shows it."""
    has_labels: bool = False
    """Whether some label lies on padding, or is predicted from it."""


def find_padding(ids: Tensor, fields: Mapping[str, Any], placeholders: list[BoolArray | None], pad_id: int) -> Padding:
    """`placeholders` marks the tokens of each kind of media in the batch, or is None where they are unknown."""
    (samples, tokens), mask = ids.shape[:2], fields.get(MASK)
    if samples and not tokens:
        raise ValueError(f"{IDS} has shape {list(ids.shape)}, but a sample needs at least one token")
    if mask is None or samples == 0:
        return Padding(np.zeros(samples, dtype=np.int64), np.full(samples, tokens), np.zeros(samples, dtype=bool))
    if not isinstance(mask, Tensor) or mask.shape != ids.shape[:2]:
        found = list(mask.shape) if isinstance(mask, Tensor) else f"a {type(mask).__name__}"
        raise ValueError(f"{MASK} must be a tensor of shape {[samples, tokens]}, as {IDS} is, got {found}")
    is_kept, has_masked_media = (mask != 0).numpy(force=True), np.zeros(samples, dtype=bool)
    for marks in placeholders:
        if not is_kept.all():
            masked = ~is_kept & (_may_be_placeholder(ids, is_kept, pad_id) if marks is None else marks)
            is_kept, has_masked_media = is_kept | masked, has_masked_media | masked.any(axis=1)
    starts = is_kept.argmax(axis=1)
    stops = np.where(is_kept.any(axis=1), tokens - is_kept[:, ::-1].argmax(axis=1), 1)
    is_padded = (stops - starts < tokens) & ~has_masked_media  # Marks such as <|vision_end|> may follow masked media.
    shows_side = is_padded & is_kept.any(axis=1)
    sides = ("left",) * bool(starts[shows_side].any()) + ("right",) * bool((stops[shows_side] < tokens).any())

    per_token, has_labels = {name: x for name, x in fields.items() if getattr(x, "shape", None) == mask.shape}, False
    if LABELS in per_token and (stops - starts < tokens).any():
        places = np.arange(tokens)
        from_padding = ((places <= starts[:, None]) & (starts[:, None] > 0)) | (places >= stops[:, None])
        if has_labels := bool((per_token[LABELS] >= 0).numpy(force=True)[from_padding].any()):
            warnings.warn(
                "some labels lie on padding, or are predicted from the padding before a sample; "
                "balance_samples pads anew, so those terms of the loss change",
                RuntimeWarning,
                stacklevel=2,
            )
    values = {}
    for row in np.flatnonzero(is_padded)[:1].tolist():
        column = 0 if starts[row] else -1
        values = {name: int(x[row, column]) for name, x in per_token.items() if name == IDS or name.endswith(LABELS)}
    # A label that is not negative would be learnt from.
    pairs = tuple((name, value) for name, value in values.items() if name == IDS or value < 0)
    return Padding(starts, stops, has_masked_media, sides, pairs, has_labels)


def _may_be_placeholder(ids: Tensor, is_real: BoolArray, pad_id: int) -> BoolArray:
    """Without the placeholder's id, only tokens that are evidently padding may go."""
    values = ids.reshape(*is_real.shape, -1)[..., 0].numpy(force=True)
    if len(values) > 1 and len(np.unique(values[~is_real])) == 1:
        return np.zeros_like(is_real)
    return values != pad_id
