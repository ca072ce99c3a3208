"""Leaves results on the device until they are asked for, or enough of them have gathered.

Reading each execution's at once would keep the host from preparing the next one meanwhile.
"""

import collections
import threading
from collections.abc import Callable
from typing import Generic, TypeVar

T = TypeVar("T")
MAX_BYTES = 4 << 20
MAX_ITEMS = 64


class Backlog(Generic[T]):
    """Calls `fetch` on what is added, in order, but puts that off while there is little."""

    def __init__(self, fetch: Callable[[T], object]) -> None:
        self._fetch = fetch
        self._items: collections.deque[tuple[T, int]] = collections.deque()
        self._bytes = 0
        self._lock = threading.RLock()  # another thread may read while training adds

    def add(self, item: T, nbytes: int) -> None:
        with self._lock:
            self._items.append((item, nbytes))
            self._bytes += nbytes
        if self._bytes > MAX_BYTES or len(self._items) > MAX_ITEMS:
            self.clear(keep=1)

    def clear(self, keep: int = 0) -> None:
        with self._lock:
            while len(self._items) > keep:
                item, nbytes = self._items.popleft()
                self._bytes -= nbytes
                try:
                    self._fetch(item)
                except KeyboardInterrupt:  # likely to land here, where the host waits
                    self._items.appendleft((item, nbytes))
                    self._bytes += nbytes
                    raise
