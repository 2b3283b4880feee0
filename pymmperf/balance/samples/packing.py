"""Laying a padded micro-batch's samples end to end in one row, in the form that transformers reads."""

from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from pymmperf.balance.samples.batch import Path
from pymmperf.balance.samples.options import IDS, LABELS, MASK, POSITION, TOKEN
from pymmperf.context_parallel.documents import document_positions

Positions: TypeAlias = Callable[[Mapping[str, Any]], Tensor | None]
"""From a padded batch to its M-RoPE positions [3, samples, tokens], or None if they are those of plain text."""

POSITIONS = "position_ids"


def pack_row(
    flat: dict[Path, Any],
    kinds: Mapping[Path, str],
    lengths: list[int],
    first_label: int | None,
    positions: Positions | None,
) -> dict[Path, Any]:
    """`flat` is padded on the right. It stays so if it has holes or positions that a packed row cannot show.

    `first_label` replaces each sample's own, which the sample before would otherwise predict. None leaves them.
    """
    ids, bounds = flat[IDS,], np.append(0, np.cumsum(lengths))
    is_real = (torch.arange(ids.shape[1]) < torch.tensor(lengths)[:, None]).to(ids.device)
    if (MASK,) in flat and not torch.equal(flat[MASK,].long(), is_real.long()):
        return flat
    text, rope = torch.from_numpy(document_positions(bounds)).to(ids.device)[None], flat.get((POSITIONS,))
    if rope is not None and rope.dim() < 3:
        if not torch.equal(rope[is_real].long(), text[0]):
            return flat
        rope = None if positions is None else rope.expand(3, -1, -1)
    elif rope is None and positions is not None:
        rope = positions({path[0]: value for path, value in flat.items()} | {MASK: is_real.long()})
        rope = torch.arange(ids.shape[1], device=ids.device).expand(3, len(ids), -1) if rope is None else rope

    packed = {path: value for path, value in flat.items() if path != (MASK,)}
    for path in packed.keys() & kinds.keys():
        if kinds[path] == TOKEN:
            packed[path] = packed[path][is_real][None]
        elif kinds[path] == POSITION:
            packed[path] = packed[path][:, is_real][:, None]
    if kinds.get((LABELS,)) == TOKEN and first_label is not None:
        packed[LABELS,][0, bounds[1:-1]] = first_label
    # Attention separates documents by the first of four rows, and only if there is neither a mask nor a cache.
    packed[POSITIONS,] = text if rope is None else torch.cat([text, rope[-3:, is_real]])[:, None]
    return packed | {("use_cache",): False}
