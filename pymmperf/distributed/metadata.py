"""`all_gather_metadata`: the one collective by which ranks share sizes, compare options and learn of errors."""

import builtins
import hashlib
import pickle
import pkgutil
import zlib
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import numpy.typing as npt
import torch
import torch.distributed as dist

from pymmperf.distributed.collectives import all_gather_equal
from pymmperf.ops.checks import IntArray, first_true

# A rank's row holds the number of sizes, the number of pickled words after them, and the digest of its objects.
_HEADER = 3
_ERROR_DIGEST = -1
_MIN_CAPACITY = 128 - _HEADER
_REMEMBERED_CALLS, _MAX_OBJECTS = 16, 256


@dataclass
class _History:
    """A group's ranks all see the same gathers, so they keep the same history without talking about it."""

    longest: deque[int] = field(default_factory=lambda: deque([0], _REMEMBERED_CALLS))
    objects: dict[int, Any] = field(default_factory=dict)


_histories: WeakKeyDictionary[Any, _History] = WeakKeyDictionary()


class Metadata:
    """Set `same`, `same_data`, `sizes` and `info` inside the `with` block, and read the rest after it."""

    all_sizes: list[IntArray]
    """Each rank's `sizes`, flattened."""
    infos: list[Any]
    """The distinct values of `info`, in the order of the first rank that has each."""
    info_index: IntArray
    """Each rank's index into `infos`."""

    def __init__(self, group: dist.ProcessGroup, name: str | None, hint: str) -> None:
        self._group, self._name, self._hint = group, name, hint
        self.same: dict[str, Any] = {}
        """Options that must be equal on all ranks, by the name that an error gives them."""
        self.same_data: dict[str, npt.ArrayLike] = {}
        """Arrays that must be equal on all ranks. Only checksums travel."""
        self.sizes: npt.ArrayLike = ()
        """Any number of integers."""
        self.info: Any = None
        """A small object that seldom changes, such as dtypes. Its `repr` must tell it from others."""

    def __enter__(self) -> "Metadata":
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        if self._group.size() > 1 and (error is None or isinstance(error, Exception)):
            self._gather(error)
        elif error is None:
            self.all_sizes, self.infos = [np.asarray(self.sizes, dtype=np.int64).reshape(-1)], [self.info]
            self.info_index = np.zeros(1, dtype=np.int64)

    def info_of(self, rank: Any) -> Any:
        return self.infos[self.info_index[rank]]

    def first_rank_with(self, index: int) -> int:
        """Return the lowest rank whose `info` is `infos[index]`."""
        return int(np.argmax(self.info_index == index))

    def assert_same(self, name: str, part: Callable[[Any], Any], among: npt.NDArray[np.bool_] | None = None) -> Any:
        """Return `part(info)`, which must be equal on all ranks, or on those in the non-empty mask `among`."""
        if len(self.infos) == 1:
            return part(self.infos[0])
        ranks = np.arange(len(self.info_index)) if among is None else np.flatnonzero(among)
        first, *others = np.sort(ranks[np.unique(self.info_index[ranks], return_index=True)[1]])
        expected = part(self.info_of(first))
        for rank in others:
            _assert_equal(name, expected, first, part(self.info_of(rank)), rank)
        return expected

    def _gather(self, error: Exception | None) -> None:
        history = _histories.setdefault(self._group, _History())
        while len(history.objects) > _MAX_OBJECTS:  # The oldest is the same one on every rank.
            del history.objects[next(iter(history.objects))]
        try:
            row = self._row(history) if error is None else _error_row(error)
        except Exception as raised:
            share_error(self._group, raised)
            raise
        rows = _gather_rows(row, self._group)
        counts, _, digests = rows[:, :_HEADER].T

        def unpickle(rank: int) -> Any:
            return pickle.loads(rows[rank, _HEADER + counts[rank] :].tobytes())  # pickle ignores trailing bytes.

        if (failed := first_true(digests == _ERROR_DIGEST)) is not None:
            # No variable holds the new error, since that would keep this frame's callers alive until a collection.
            builtin, class_name, message = unpickle(failed)
            is_plain = error is not None and (type(error), len(error.args), class_name) == (builtin, 1, None)
            if error is None or is_plain or isinstance(error, StopIteration):
                raise _rebuild_error(failed, builtin, class_name, message) from error
            return
        distinct, first_ranks, index = np.unique(digests, return_index=True, return_inverse=True)
        for digest, rank in zip(distinct.tolist(), first_ranks.tolist(), strict=True):
            if digest not in history.objects:
                history.objects[digest] = unpickle(rank)
        order = np.argsort(first_ranks)
        objects = [history.objects[digest] for digest in distinct[order].tolist()]
        self.infos, self.info_index = [info for _, _, info in objects], np.argsort(order)[index]
        self._compare(objects, rows[:, _HEADER:])
        start = _HEADER + len(self.same_data)
        self.all_sizes = [row[start : _HEADER + count] for row, count in zip(rows, counts.tolist(), strict=True)]

    def _row(self, history: _History) -> IntArray:
        """Only the digest of the objects travels, unless they are new to the group."""
        objects = self.same, list(self.same_data), self.info
        digest = int.from_bytes(hashlib.blake2b(repr(objects).encode(), digest_size=7).digest(), "little")
        checksums = np.array([_checksum(data) for data in self.same_data.values()], dtype=np.int64)
        sizes = np.append(checksums, np.asarray(self.sizes, dtype=np.int64))
        return _make_row(sizes, b"" if digest in history.objects else pickle.dumps(objects), digest)

    def _compare(self, objects: list[Any], checksums: IntArray) -> None:
        (options, data_names, _), within = objects[0], "" if self._name is None else f"within {self._name}, "
        for index, (other_options, other_names, _) in enumerate(objects[1:], 1):
            rank = self.first_rank_with(index)
            for key in options | other_options:
                _assert_equal(within + key, options.get(key), 0, other_options.get(key), rank)
            _assert_equal(within + "the list of inputs", data_names, 0, other_names, rank)
        for name, column in zip(data_names, checksums.T, strict=False):
            if (other := first_true(column != column[0])) is not None:
                raise ValueError(
                    f"the ranks of {self._name or 'the group'} need the same {name}, "
                    f"but ranks 0 and {other} differ{self._hint}"
                )


def all_gather_metadata(group: dist.ProcessGroup, name: str | None = None, hint: str = "") -> Metadata:
    """Return a context manager that all-gathers what its block has set. If the block raises on one rank, all raise.

    A rank's own exception keeps its class. Other ranks raise that of the lowest failing rank, with its message.
    Blocks for several groups can be nested, and an error then reaches the whole grid of ranks.

    It takes one all-gather, and a second if a rank has far more to send than in the group's recent calls. Reading
    the result is a host sync unless the group carries CPU tensors.

    Args:
        name: what errors call the group.
        hint: added to the error for unequal `same_data`.

    Example:
        >>> from pymmperf.distributed.groups import SOLO
        >>> with all_gather_metadata(SOLO) as metadata:
        ...     metadata.same["mode"], metadata.sizes = "token_mean", [3, 5]
        >>> metadata.all_sizes
        [array([3, 5])]
    """
    return Metadata(group, name, hint)


def comparable(option: object) -> object:
    """Return the name of a function or of an object's class, since the objects themselves differ between ranks."""
    is_plain = option is None or isinstance(option, (int, float, str, list, tuple))
    return option if is_plain else getattr(option, "__name__", type(option).__name__)


def share_error(group: dist.ProcessGroup, error: Exception) -> None:
    """Join the `all_gather_metadata` in which the other ranks wait, and make them raise `error`. This rank returns."""
    _gather_rows(_error_row(error), group)


def _assert_equal(name: str, expected: Any, first: int, found: Any, rank: int) -> None:
    if found != expected:
        raise ValueError(f"{name} is {expected} on rank {first} of the group, but {found} on rank {rank}")


def _checksum(data: npt.ArrayLike) -> int:
    array = np.asarray(data)
    return zlib.crc32(array.tobytes(), zlib.crc32(repr(array.shape).encode()))


def _make_row(sizes: IntArray, pickled: bytes, digest: int) -> IntArray:
    words = np.frombuffer(pickled + bytes(-len(pickled) % 8), dtype=np.int64)
    return np.concatenate([[len(sizes), len(words), digest], sizes, words])


def _error_row(error: Exception) -> IntArray:
    return _make_row(np.zeros(0, dtype=np.int64), pickle.dumps(_describe_error(error)), _ERROR_DIGEST)


def _gather_rows(row: IntArray, group: dist.ProcessGroup) -> IntArray:
    """Return [ranks, width]. If some row does not fit the usual width, all ranks see that and gather again."""
    recent = _histories.setdefault(group, _History()).longest
    needed = _HEADER + max(_MIN_CAPACITY, 2 * max(recent))
    while True:
        padded = np.zeros(needed, dtype=np.int64)
        padded[: len(row)] = row[:needed]
        rows = all_gather_equal(torch.from_numpy(padded), group).numpy()
        if (needed := _HEADER + int(rows[:, :2].sum(axis=1).max())) <= len(padded):
            recent.append(int(rows[:, 0].max()))
            return rows


def _describe_error(error: Exception) -> tuple[type[Exception], str | None, str]:
    """Return the nearest built-in class that takes a plain message, the name of any other class, and the message."""
    own = type(error)
    builtin = next(
        base
        for base in own.__mro__
        if getattr(builtins, base.__name__, None) is base
        and not base.__name__.startswith("Unicode")
        and not base.__name__.endswith("Group")
    )
    if builtin in (Exception, StopIteration):  # StopIteration would end the caller's loop in silence.
        builtin = RuntimeError
    if own is builtin:
        return builtin, None, str(error)
    is_plain = own is Exception or isinstance(error, StopIteration)
    return builtin, None if is_plain else f"{own.__module__}:{own.__qualname__}", f"{own.__name__}: {error}"


def _rebuild_error(rank: int, builtin: type[Exception], class_name: str | None, message: str) -> Exception:
    """Make an error that one `except` clause catches on the failing rank and on its peers."""
    message = f"on rank {rank} of the group: {message}"
    if class_name is not None:
        with suppress(Exception):  # A class that was defined inside a function cannot be found.
            own = pkgutil.resolve_name(class_name)
            names = {"__module__": own.__module__, "__qualname__": own.__qualname__}
            plain = {"__init__": BaseException.__init__, "__str__": BaseException.__str__}
            return type(own.__name__, (own,) if issubclass(own, builtin) else (own, builtin), names | plain)(message)
    return builtin(message)
