"""The exchange of sizes that comes before a plan, and that carries one rank's fault to all."""

import builtins
import hashlib
import pickle
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, NoReturn
from weakref import WeakKeyDictionary

import numpy as np
import numpy.typing as npt
import torch
import torch.distributed as dist

from pymmperf.distributed.collectives import all_gather_equal
from pymmperf.ops.checks import IntArray

_HEADER = 3  # count, whether the values are a fault, the digest of the form
_FIRST_CAPACITY = 128 - _HEADER
_MOST_FORMS = 256


@dataclass
class _Memory:
    """What a group's ranks have learnt together. They see the same exchanges, so it is the same on all of them."""

    capacity: int = _FIRST_CAPACITY
    forms: dict[int, Any] = field(default_factory=dict)


_memories: WeakKeyDictionary[Any, _Memory] = WeakKeyDictionary()


class Gathered(NamedTuple):
    values: list[IntArray]
    """By rank."""
    forms: list[Any]
    """The distinct forms, in the order of the first rank that has each."""
    form_of: IntArray
    """Each rank's index into `forms`."""

    def first_rank_with(self, form_index: int) -> int:
        return int(np.argmax(self.form_of == form_index))

    def agreed(self, part: Callable[[Any], Any], name: str, among: npt.NDArray[np.bool_] | None = None) -> Any:
        """The `part` of their forms that all ranks share, or the ranks in the mask `among`, which is not empty."""
        ranks = np.arange(len(self.form_of)) if among is None else np.flatnonzero(among)
        first, *others = np.sort(ranks[np.unique(self.form_of[ranks], return_index=True)[1]])
        expected = part(self.forms[self.form_of[first]])
        for rank in others:
            if (found := part(self.forms[self.form_of[rank]])) != expected:
                raise ValueError(f"{name} is {expected} on rank {first} of the group, but {found} on rank {rank}")
        return expected


class SizeExchange:
    """Gives every rank every rank's list of integers, in one collective.

    That waits for the device, unless the group also carries CPU tensors.

    Lists may differ in length. If one exceeds the capacity, all ranks see that, grow it, and repeat. The exchanges
    of one group share that capacity, so making one for a single use costs nothing.
    """

    def __init__(self, group: dist.ProcessGroup, capacity: int | None = None) -> None:
        self.group = group
        self._memory = _memories.setdefault(group, _Memory()) if capacity is None else _Memory(capacity)

    def __deepcopy__(self, memo: dict[int, object]) -> "SizeExchange":
        return self  # A process group cannot be copied; copies of a model share it.

    def __reduce__(self) -> NoReturn:
        raise TypeError("a model that is balanced across ranks cannot be pickled; save its state_dict() instead")

    def gather(self, describe: Callable[[], npt.ArrayLike]) -> list[IntArray]:
        """Each rank's result of `describe()`. If it raises on any rank, all raise the lowest such rank's error."""
        return self._gather(lambda: (0, describe()))[0]

    def gather_with_form(self, describe: Callable[[], tuple[Any, npt.ArrayLike]]) -> Gathered:
        """Like `gather`, for a (form, integers). A form is a small object that seldom changes, such as dtypes.

        Only a digest of its `repr` travels, unless it is new to the group: that takes one more exchange.
        """
        pickled = b""

        def digest_and_values() -> tuple[int, npt.ArrayLike]:
            nonlocal pickled
            form, values = describe()
            digest = int.from_bytes(hashlib.blake2b(repr(form).encode(), digest_size=7).digest(), "little")
            pickled = pickle.dumps(form)
            return digest, values

        values, digests = self._gather(digest_and_values)
        known = self._memory.forms
        while len(known) > _MOST_FORMS:  # The oldest first, which is the same one on every rank.
            del known[next(iter(known))]
        distinct, first_ranks, form_of = np.unique(digests, return_index=True, return_inverse=True)
        new = {
            int(rank): int(digest) for digest, rank in zip(distinct, first_ranks, strict=True) if digest not in known
        }
        if new:
            messages = self._gather_bytes(pickled if self.group.rank() in new else b"")
            known.update({digest: pickle.loads(messages[rank]) for rank, digest in new.items()})
        order = np.argsort(first_ranks)
        return Gathered(values, [known[digest] for digest in distinct[order]], np.argsort(order)[form_of])

    def _gather(self, describe: Callable[[], tuple[int, npt.ArrayLike]]) -> tuple[list[IntArray], IntArray]:
        fault: Exception | None = None
        try:
            digest, described = describe()
            values = np.asarray(described, dtype=np.int64).reshape(-1)
        except Exception as error:
            if self.group.size() == 1:
                raise
            fault, digest, values = error, 0, _as_integers(pickle.dumps(_portable(error)))

        header = len(values), fault is not None, digest
        rows = self._gather_rows(header, values, self._memory.capacity)
        longest, faults = int(rows[:, 0].max()), np.flatnonzero(rows[:, 1])
        if longest > self._memory.capacity:
            rows = self._gather_rows(header, values, longest)
            if len(faults) == 0:
                self._memory.capacity = 2 * longest
        lists = [row[_HEADER : _HEADER + count] for row, count in zip(rows, rows[:, 0].tolist(), strict=True)]
        if len(faults):
            kind, message = pickle.loads(lists[faults[0]].tobytes())
            raise kind(f"on rank {faults[0]} of the group: {message}") from fault
        return lists, rows[:, 2]

    def _gather_bytes(self, message: bytes) -> list[bytes]:
        """Without growing the capacity, which every later exchange would pay for."""
        own_exchange = SizeExchange(self.group, _FIRST_CAPACITY)
        return [values.tobytes() for values in own_exchange.gather(lambda: _as_integers(message))]

    def _gather_rows(self, header: tuple[int, int, int], values: IntArray, capacity: int) -> IntArray:
        row = np.zeros(_HEADER + capacity, dtype=np.int64)
        row[:_HEADER] = header
        row[_HEADER : _HEADER + len(values)] = values[:capacity]
        return all_gather_equal(torch.from_numpy(row), self.group).numpy()


def _as_integers(pickled: bytes) -> IntArray:
    return np.frombuffer(pickled + bytes(-len(pickled) % 8), dtype=np.int64)  # pickle ignores trailing bytes.


def _portable(error: Exception) -> tuple[type[Exception], str]:
    """The nearest built-in kind that takes a plain message, and that message."""
    kind = next(
        base
        for base in type(error).__mro__
        if getattr(builtins, base.__name__, None) is base
        and not base.__name__.startswith("Unicode")
        and not base.__name__.endswith("Group")
    )
    if kind in (Exception, StopIteration):  # The second would end the caller's loop in silence.
        kind = RuntimeError
    return kind, str(error) if kind is type(error) else f"{type(error).__name__}: {error}"
