"""A rank's own batches: reading them, and keeping the place across loops and restarts. Nothing here communicates."""

import inspect
import zlib
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sized
from contextlib import suppress
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from pymmperf.balance.samples.batch import Batch
from pymmperf.balance.samples.options import IDS, Options
from pymmperf.balance.samples.prefetch import Prefetcher
from pymmperf.ops.checks import MAX_TOKENS

_END = object()
_SAVED = ("reads", "is_exhausted", "first_checksum", "last_ids", "is_mid_pass")


class _Reader:
    """All that the prefetching thread touches."""

    def __init__(self, batches: Any, options: Options) -> None:
        self.batches, self._options = batches, options
        self.iterator: Iterator[Any] | None = None
        self.backlog: deque[Any] = deque()
        """Batches and errors that were read earlier, and come first."""
        self.reads, self.is_exhausted = 0, False
        self.first_checksum: int | None = None
        self.last_ids: Any = None
        self.is_mid_pass: bool | None = None
        """Of the loader itself, whose pass we may have left. None until it is first used."""
        self.loaded: Any = None
        """The loader's saved state. It is applied at the first read, by when the user has set a sampler's epoch."""

    def __call__(self) -> Batch | None:
        if not self.backlog:
            given = self.read()
        elif isinstance(given := self.backlog.popleft(), BaseException):
            raise given
        return None if given is _END else Batch(given, self._options)

    def read(self) -> Any:
        if self.is_exhausted:
            return _END
        iterator = self.started()
        self.reads += 1
        given = next(iterator, _END)
        self.is_exhausted, self.is_mid_pass = given is _END, given is not _END
        if isinstance(given, Mapping):
            self.last_ids = given.get(IDS)
            if self.first_checksum is None:
                self.first_checksum = _checksum(given.values())
        return given

    def started(self) -> Iterator[Any]:
        """The loader starts only when it is needed, so that an error in starting reaches the other ranks."""
        if self.iterator is None:
            self.iterator = iter(())  # What is left after such an error.
            try:
                self.iterator = self._start()
            except StopIteration as error:  # It would pass for the end of the epoch.
                raise ValueError(
                    "cannot resume: the loader ran out while it looked for its saved place; "
                    "give an IterableDataset a state_dict and a load_state_dict of its own"
                ) from error
        return self.iterator

    def _start(self) -> Iterator[Any]:
        if self.loaded is not None:
            loaded, self.loaded = self.loaded, None
            self.batches.load_state_dict(loaded)
            if self.is_mid_pass and self.reads == 0:
                iter(self.batches)  # The loader resumes the pass that we have left, so that the next one is new.
            return iter(self.batches)
        iterator, last_ids = iter(self.batches), None
        for _ in range(self.reads):  # A loader without a state is resumed by reading it again.
            with suppress(Exception):  # It was raised when the batch was first read.
                for given in islice(iterator, 1):
                    last_ids = given.get(IDS)
        if self.reads and _checksum([last_ids]) != _checksum([self.last_ids]):
            raise ValueError(
                f"cannot resume: the loader has no state_dict, and its batch {self.reads} is not the saved one; "
                "seed it as before, or use torchdata's StatefulDataLoader"
            )
        return iterator


class Source:
    """Calling it gives the next batch, or None after the last."""

    def __init__(self, batches: Iterable[Any], options: Options, prefetch: int) -> None:
        self.batches, self._reader, self._depth = batches, _Reader(batches, options), prefetch
        self._prefetcher: Prefetcher[Batch] | None = None

    def __call__(self) -> Batch | None:
        if self._depth and self._prefetcher is None:
            self._prefetcher = Prefetcher(self._reader, self._depth)
        return (self._prefetcher or self._reader)()

    def stop(self) -> _Reader:
        """End the thread, and keep what it has read. The next call starts another."""
        if self._prefetcher is not None:
            unread, self._prefetcher = self._prefetcher.close(), None
            self._reader.backlog.extendleft(x.given if isinstance(x, Batch) else x for x in reversed(unread))
        return self._reader

    @property
    def has_length(self) -> bool:
        with suppress(TypeError):  # A DataLoader always has the method.
            return isinstance(self.batches, Sized) and len(self.batches) >= 0
        return False

    @property
    def may_rewind(self) -> bool:
        """Generators and built-in iterators never do."""
        return not isinstance(self.batches, Iterator) or inspect.isfunction(type(self.batches).__iter__)

    def restart(self) -> None:
        reader = self.stop()
        reader.backlog.clear()
        reader.iterator, reader.reads, reader.is_exhausted, reader.first_checksum = None, 0, False, None

    def iterate_again(self) -> bool:
        """Take a new iterator, and return whether it goes on as a stream does, rather than repeat its first batch."""
        reader = self.stop()
        if reader.iterator is None and reader.reads == 0:
            return False
        reader.started()  # After loading a state, this brings a stream back to its place.
        reader.iterator, reader.is_exhausted = iter(self.batches), False
        if (given := reader.read()) is _END:
            return reader.first_checksum is not None
        reader.backlog.append(given)
        return not isinstance(given, Mapping) or _checksum(given.values()) != reader.first_checksum

    def drop_earlier_pass(self) -> None:
        """For after `iterate_again`. Only the batch that it has read stays."""
        reader = self._reader
        reader.backlog = deque([] if reader.is_exhausted else list(reader.backlog)[-1:])
        reader.reads = len(reader.backlog)

    def state_dict(self) -> dict[str, Any]:
        reader = self.stop()
        loader = reader.loaded
        # An unused StatefulDataLoader would fix its order if asked, before the user has set the epoch.
        if loader is None and reader.is_mid_pass is not None and hasattr(self.batches, "load_state_dict"):
            loader = reader.batches.state_dict()
        # An exception's class may not survive pickling.
        backlog = [RuntimeError(repr(x)) if isinstance(x, BaseException) else x for x in reader.backlog]
        return {"loader": loader, "backlog": backlog, **{name: getattr(reader, name) for name in _SAVED}}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if state["loader"] is not None and not hasattr(self.batches, "load_state_dict"):
            raise ValueError(f"the state holds a loader's, but a {type(self.batches).__name__} has no load_state_dict")
        self._reader.loaded, self._reader.backlog = state["loader"], deque(state["backlog"])
        vars(self._reader).update({name: state[name] for name in _SAVED})


def _checksum(values: Iterable[Any]) -> int:
    """Of the tensors, arrays and lists of plain values among them."""
    checksum = 0
    for value in values:
        if isinstance(value, Tensor):
            value = value if value.numel() <= MAX_TOKENS else value.new_empty(0)  # The limits are checked later.
            checksum = zlib.crc32(value.detach().cpu().flatten().clone().view(torch.uint8).numpy().data, checksum)
        elif isinstance(plain := value.tolist() if hasattr(value, "tolist") else value, (list, tuple)):
            checksum = zlib.crc32(repr([x for x in plain if isinstance(x, (str, int, list))]).encode(), checksum)
    return checksum
