"""Finding a batch's padding from its attention mask."""

import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from pymmperf.balance.samples.options import IDS, LABELS, MASK
from pymmperf.ops.checks import IntArray


class Padding(NamedTuple):
    starts: IntArray
    stops: IntArray
    """Both by sample: its real tokens."""
    sides: tuple[str, ...] = ()
    values: tuple[tuple[str, int], ...] = ()
    """What pads the ids and any labels, if the batch shows it."""


def find_padding(ids: Tensor, fields: Mapping[str, Any]) -> Padding:
    (samples, tokens), mask = ids.shape[:2], fields.get(MASK)
    if samples and not tokens:
        raise ValueError(f"{IDS} has shape {list(ids.shape)}, but a sample needs at least one token")
    if mask is None or samples == 0:
        return Padding(np.zeros(samples, dtype=np.int64), np.full(samples, tokens))
    if not isinstance(mask, Tensor) or mask.shape != ids.shape[:2]:
        found = list(mask.shape) if isinstance(mask, Tensor) else f"a {type(mask).__name__}"
        raise ValueError(f"{MASK} must be a tensor of shape {[samples, tokens]}, as {IDS} is, got {found}")
    is_real = (mask != 0).numpy(force=True)
    starts = is_real.argmax(axis=1)
    stops = np.where(is_real.any(axis=1), tokens - is_real[:, ::-1].argmax(axis=1), 1)
    sides = ("left",) * bool(starts.any()) + ("right",) * bool((is_real.any(axis=1) & ~is_real[:, -1]).any())
    if len(padded := np.flatnonzero(stops - starts < tokens)) == 0:
        return Padding(starts, stops, sides)

    per_token = {name: x for name, x in fields.items() if getattr(x, "shape", None) == mask.shape}
    if LABELS in per_token:
        places = np.arange(tokens)
        from_padding = ((places <= starts[:, None]) & (starts[:, None] > 0)) | (places >= stops[:, None])
        if (per_token[LABELS] >= 0).numpy(force=True)[from_padding].any():
            warnings.warn(
                "some labels lie on padding, or are predicted from the padding before a sample; "
                "balance_samples pads anew, so those terms of the loss change",
                RuntimeWarning,
                stacklevel=2,
            )
    place = int(padded[0]), 0 if starts[padded[0]] else -1
    values = {name: int(x[place]) for name, x in per_token.items() if name == IDS or name.endswith(LABELS)}
    # A label that is not negative would be learnt from.
    return Padding(starts, stops, sides, tuple(pair for pair in values.items() if pair[0] == IDS or pair[1] < 0))
