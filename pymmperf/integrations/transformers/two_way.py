"""Blocks of tokens that attend to each other both ways inside a causal document, as Gemma's images do."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pymmperf.context_parallel.documents import BoolArray
from pymmperf.integrations.transformers.family import ModelFamily
from pymmperf.ops.checks import IntArray, check_tensor
from pymmperf.ops.lengths import starts_of

LAYER_TYPES = ("full_attention", "sliding_attention")


def two_way_tokens(family: ModelFamily, batch: Mapping[str, Any], shape: torch.Size) -> BoolArray:
    """[rows, tokens]: those that the batch's token types mark."""
    marked = np.zeros(shape, dtype=bool)
    for name, values in family.two_way_tokens.items():
        if (types := batch.get(name)) is not None:
            check_tensor(name, types)
            if types.shape != shape:
                raise ValueError(f"{name} must have the text's shape {list(shape)}, got {list(types.shape)}")
            marked |= np.isin(types.cpu().numpy(), values)
    return marked


def runs_of(marked: BoolArray) -> IntArray:
    """[runs, 2]: the start and the stop of each among the flattened tokens. None crosses the end of a row."""
    rows, columns = np.nonzero(np.diff(marked, axis=1, prepend=False, append=False))
    return (rows * marked.shape[1] + columns).reshape(-1, 2)


def read_reach(masks: Any, blocks: IntArray, shape: tuple[int, ...], device: torch.device) -> Tensor:
    """Return [rows, tokens, layer types, 2]: how many tokens of its block each one sees behind it and ahead of it.

    Models and releases differ in which layers attend both ways, and in whether a window limits that. So this asks
    the masks that the model has made whether a token sees the two ends of its block. It makes no host sync.
    """
    reach = torch.zeros(shape[0] * shape[1], len(LAYER_TYPES), 2, dtype=torch.int32, device=device)
    if len(blocks):
        lengths = blocks[:, 1] - blocks[:, 0]
        own = np.arange(lengths.sum()) + np.repeat(blocks[:, 0] - starts_of(lengths), lengths)
        table = np.column_stack([own, np.repeat(blocks - [0, 1], lengths, axis=0)])
        tokens, ends = torch.from_numpy(table).to(device, non_blocking=True).split([1, 2], dim=1)
        for index, kind in enumerate(LAYER_TYPES):
            if (mask := masks.get(kind) if isinstance(masks, Mapping) else masks) is not None:
                entries = mask[:, 0].expand(*shape, -1)[tokens // shape[1], tokens % shape[1], ends % shape[1]]
                sees = entries == 0 if entries.is_floating_point() else entries
                reach[tokens[:, 0], index] = ((ends - tokens).abs() * sees).int()
    return reach.unflatten(0, shape)
