"""Deciding whether a call that is not given its ranks' sizes has to exchange them.

The host's own functions take such sizes as equal. So, while they are replaced, a length is exchanged only if no
split or exchange has lately shown it to be equal on all ranks. Once a group has had unequal ones, all are exchanged.
All ranks learn the same lists of sizes, so they decide alike for as long as their lengths are equal.
"""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any
from weakref import WeakKeyDictionary

import torch.distributed as dist

from pymmperf.compat import _host

_REMEMBERED_LENGTHS = 64
_equal_lengths: WeakKeyDictionary[Any, list[int] | None] = WeakKeyDictionary()
"""None for a group that has had unequal sizes."""
_replacements: list[object] = []


def follow_the_host(_host_module: Any, _ours: Any, undo: ExitStack) -> None:
    """Until `undo`, the adapters stand in for the host's functions."""
    _replacements.append(None)
    undo.callback(_equal_lengths.clear)
    undo.callback(_replacements.pop)


def always_checks() -> bool:
    """Whether the ranks compare their sizes and options in every call, as they do without the switch."""
    return not _replacements if (chosen := _host.check_sizes()) is None else chosen


def needs_exchange(group: dist.ProcessGroup, length: int | None) -> bool:
    if _host.check_sizes() is not None or not _replacements:
        return always_checks()
    return length not in (_equal_lengths.get(group) or ())


def remember(group: dist.ProcessGroup, sizes: Sequence[int]) -> None:
    """Note the ranks' sizes, which every rank of the group has just learnt."""
    if not _replacements or group.size() == 1 or (known := _equal_lengths.setdefault(group, [])) is None:
        return
    if len(set(sizes)) > 1:
        _equal_lengths[group] = None
    elif sizes[0] not in known:
        known[:] = *known[1 - _REMEMBERED_LENGTHS :], sizes[0]
