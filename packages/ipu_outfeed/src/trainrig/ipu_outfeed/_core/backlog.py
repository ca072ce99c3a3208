"""Leaves results on the device until they are asked for, or enough of them have gathered.

Reading each execution's at once would keep the host from preparing the next one meanwhile.
"""

import collections
import threading
from collections.abc import Callable
from typing import Generic, TypeVar

T = TypeVar("T")

# How much may wait on the device before it is fetched unasked.
MAX_BYTES = 4 << 20
MAX_ITEMS = 64


class Backlog(Generic[T]):
    """Calls `fetch` on what is added, in order, but puts that off while there is little.

    >>> backlog = Backlog(print)
    >>> backlog.add("small", nbytes=8)
    >>> backlog.add("large", nbytes=1 << 30)
    small
    >>> backlog.flush()
    large
    """

    def __init__(self, fetch: Callable[[T], object]) -> None:
        self._fetch = fetch
        self._items: collections.deque[tuple[T, int]] = collections.deque()
        self._bytes = 0
        self._lock = threading.RLock()  # another thread may read while training adds

    def add(self, item: T, nbytes: int) -> None:
        """Add an item that holds `nbytes` on the device."""
        with self._lock:
            self._items.append((item, nbytes))
            self._bytes += nbytes
        if self._bytes > MAX_BYTES or len(self._items) > MAX_ITEMS:
            # The device is probably still computing the newest, so do not wait for that one.
            self.flush(keep=1)

    def flush(self, *, keep: int = 0) -> None:
        """Fetch all items but the newest `keep`."""
        with self._lock:
            while len(self._items) > keep:
                item, nbytes = self._items.popleft()
                self._bytes -= nbytes
                try:
                    self._fetch(item)
                except KeyboardInterrupt:
                    # Ctrl-C is likely to land here, where the host waits. Keep the item for later.
                    self._items.appendleft((item, nbytes))
                    self._bytes += nbytes
                    raise
