"""Reading ahead in a thread, which never communicates."""

import queue
import threading
import weakref
from collections.abc import Callable
from typing import Any, Generic, TypeVar

T = TypeVar("T")


class Prefetcher(Generic[T]):
    """Calling it is like calling `read`, errors included. A result of None is the last."""

    def __init__(self, read: Callable[[], T | None], depth: int) -> None:
        self._results: queue.SimpleQueue[tuple[T | None, BaseException | None]] = queue.SimpleQueue()
        self._room, self._is_over = threading.Semaphore(depth), False
        stop = threading.Event()
        # The thread holds no reference to this object, so it ends once nobody else does.
        weakref.finalize(self, _stop, stop, self._room)
        arguments = (read, self._results, self._room, stop)
        threading.Thread(target=_read_ahead, args=arguments, name="pymmperf-prefetch", daemon=True).start()

    def __call__(self) -> T | None:
        if self._is_over:
            return None
        result, error = self._results.get()
        self._room.release()
        if error is not None:
            raise error
        self._is_over = result is None
        return result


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
