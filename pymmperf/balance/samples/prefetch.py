"""Reading ahead in a thread, which never communicates."""

import queue
import threading
import weakref
from collections.abc import Callable
from typing import Any, Generic, TypeVar

import torch

T = TypeVar("T")


class Prefetcher(Generic[T]):
    """Calling it is like calling `read`, errors included. A result of None is the last."""

    def __init__(self, read: Callable[[], T | None], depth: int) -> None:
        self._results: queue.SimpleQueue[tuple[T | None, BaseException | None]] = queue.SimpleQueue()
        self._room, self._is_over = threading.Semaphore(depth), False
        stop = threading.Event()
        # The thread holds no reference to this object, so it ends once nobody else does.
        self._stop = weakref.finalize(self, _stop, stop, self._room)
        arguments = (_on_this_device(read), self._results, self._room, stop)
        self._thread = threading.Thread(target=_read_ahead, args=arguments, name="pymmperf-prefetch", daemon=True)
        self._thread.start()

    def close(self) -> list[T | BaseException]:
        """Return the results and errors that were not taken yet.

        It waits for the thread, since a DataLoader with persistent workers has one iterator for all its epochs.
        """
        self._is_over = True
        self._stop()
        self._thread.join()
        left = [self._results.get() for _ in range(self._results.qsize())]
        return [each for pair in left for each in pair if each is not None]

    def __call__(self) -> T | None:
        if self._is_over:
            return None
        result, error = self._results.get()
        self._room.release()
        if error is not None:
            raise error
        self._is_over = result is None
        return result


def _on_this_device(read: Callable[[], T]) -> Callable[[], T]:
    """A new thread starts on device 0, whichever the rank has chosen."""
    module = torch.get_device_module(torch.accelerator.current_accelerator() or "cpu")
    if not getattr(module, "is_initialized", bool)() or module is torch.cpu:
        return read
    index = module.current_device()

    def read_there() -> T:
        with module.device(index):
            return read()

    return read_there


def _stop(stop: threading.Event, room: threading.Semaphore) -> None:
    stop.set()
    room.release()


def _read_ahead(read: Callable[[], Any], results: Any, room: threading.Semaphore, stop: threading.Event) -> None:
    while room.acquire() and not stop.is_set():
        try:
            result = read()
        except BaseException as error:
            results.put((None, error))
            continue
        results.put((result, None))
        if result is None:
            return
