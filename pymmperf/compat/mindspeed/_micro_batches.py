"""Handing out a step's micro-batches from the host's memory."""

from collections.abc import Iterable
from typing import Any

from pymmperf._utils.tree import map_tensors
from pymmperf.balance.samples.prefetch import Prefetcher


def move_to_cpu(obj: Any) -> Any:
    """Through dicts, lists and tuples."""
    return map_tensors(obj, lambda _, x: x.cpu(), plain=True)


class PrefetchMicroBatchIterator:
    """One pass over `mbs`. The first comes back as it is; a thread moves the others to the CPU, to free the device."""

    def __init__(self, mbs: Iterable[Any]) -> None:
        left = list(mbs)[::-1]
        self._first = left[-1:]
        del left[-1:]
        self._rest = Prefetcher(lambda: (move_to_cpu(left.pop()),) if left else None, len(left) + 1)

    def __iter__(self) -> "PrefetchMicroBatchIterator":
        return self

    def __next__(self) -> Any:
        if self._first:
            return self._first.pop()
        if (found := self._rest()) is None:
            raise StopIteration
        return found[0]

    def close(self) -> None:
        self._first.clear()
        self._rest.close()

    def __enter__(self) -> "PrefetchMicroBatchIterator":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
