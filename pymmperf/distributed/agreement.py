"""Making sure, before any data moves, that the ranks of a group are making the same call."""

import zlib
from collections.abc import Callable, Mapping, Sequence
from operator import methodcaller
from typing import Any, NamedTuple, TypeVar

import numpy as np
import numpy.typing as npt
import torch.distributed as dist

from pymmperf.distributed.sizes import SizeExchange

_Result = TypeVar("_Result")


class Claim(NamedTuple):
    """What one rank tells the others. The keys name things in error messages."""

    options: Mapping[str, Any]
    """Must be equal on all ranks, and seldom change."""
    data: Mapping[str, npt.ArrayLike] = {}
    """Must be equal on all ranks. Only checksums travel."""
    counts: Sequence[int] = ()
    """May differ."""


def agree(
    group: dist.ProcessGroup, name: str, describe: Callable[[], tuple[_Result, Claim]], hint: str = ""
) -> tuple[_Result, npt.NDArray[np.int64]]:
    """This rank's result of `describe()`, and [ranks, counts], in one exchange of sizes.

    If `describe` raises on one rank, or the claims differ, all ranks raise. Calls for several groups can be
    nested: a fault then reaches the whole grid of ranks.
    """
    if group.size() == 1:
        result, claim = describe()
        return result, np.array([claim.counts], dtype=np.int64)
    described: list[tuple[_Result, Claim]] = []

    def form_and_values() -> tuple[dict[str, Any], list[int]]:
        described.append(describe())
        options, data, counts = described[0][1]
        return dict(options), [*map(_checksum, data.values()), *counts]

    gathered = SizeExchange(group).gather_with_form(form_and_values)
    result, claim = described[0]
    if len(gathered.forms) > 1:
        # Ranks may have different keys, so all go through them in the order of the forms.
        for key in dict.fromkeys(key for form in gathered.forms for key in form):
            gathered.agreed(methodcaller("get", key), f"within {name}, {key}")
    values = np.stack(gathered.values)
    for key, checksums in zip(claim.data, values.T, strict=False):
        if len(others := np.flatnonzero(checksums != checksums[0])):
            raise ValueError(f"the ranks of {name} need the same {key}, but ranks 0 and {others[0]} differ{hint}")
    return result, values[:, len(claim.data) :]


def _checksum(data: npt.ArrayLike) -> int:
    array = np.asarray(data)
    return zlib.crc32(array.tobytes(), zlib.crc32(repr(array.shape).encode()))
