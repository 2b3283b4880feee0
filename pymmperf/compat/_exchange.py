"""Comparing tensors between ranks before an `ExchangePlan` moves them."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from pymmperf.balance.rows import Rows
from pymmperf.distributed.metadata import Metadata
from pymmperf.distributed.tensor_meta import TensorMeta, needing_gradient, without_rows


class TensorsInfo(NamedTuple):
    """A rank's `Metadata.info` for named tensors that join their items along dim 0."""

    metas: dict[str, TensorMeta]
    requires_grad: list[str]
    has_rows: bool

    @classmethod
    def of(cls, tensors: Mapping[str, Any], rows: int | None = None) -> "TensorsInfo":
        given = {name: x for name, x in tensors.items() if x is not None}
        metas = {name: Rows().checked_meta(name, x, rows) for name, x in given.items()}
        needed = [name for name, x in given.items() if x.requires_grad and torch.is_grad_enabled()]
        return cls(metas, needed, any(len(x) for x in given.values()))


def matched_tensors(metadata: Metadata, given: Mapping[str, Any]) -> dict[str, Tensor]:
    """Check that the ranks' tensors are alike, and return this rank's. A rank without rows gets empty ones."""
    infos: list[TensorsInfo] = metadata.infos
    deciding = np.array([info.has_rows for info in infos])[metadata.info_index]
    if not deciding.any():
        deciding = metadata.info_index == np.argmax([len(info.metas) for info in infos])
    tensors = {}
    for name in metadata.assert_same("the list of tensors", lambda info: list(info.metas), deciding):
        meta = metadata.assert_same(name, lambda info: info.metas[name], deciding)  # noqa: B023
        x = given[name] if metadata.info.has_rows else without_rows(given.get(name), meta)
        tensors[name] = needing_gradient(x, any(name in info.requires_grad for info in infos))
    return tensors
