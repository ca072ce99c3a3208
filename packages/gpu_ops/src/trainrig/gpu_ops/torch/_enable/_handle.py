"""The handle that `enable` returns, and the counts behind it."""

import collections
import threading
from collections.abc import Callable
from typing import NoReturn, Self

# What follows an operator's name for a call that was counted as it was compiled.
TRACED = ", traced by torch.compile"


class Counts:
    """The calls made while one handle is open. Any thread may add to it or read it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._calls: collections.Counter[tuple[str, str | None]] = collections.Counter()
        # Compiled code may drop with nothing counted, if it was traced before the handle opened.
        self.has_met_compiled_code = False

    def add(self, operator: str, reason: str | None) -> None:
        """Count one call, which went to torch if there is a reason."""
        with self._lock:
            self._calls[operator, reason] += 1

    def read(self) -> list[tuple[tuple[str, str | None], int]]:
        with self._lock:
            return self._calls.most_common()


class EnableHandle:
    """Keeps `enable` in force until `close`, or the end of a `with` block.

    It counts the calls of torch's dropout while it is open, on all threads, and printing it gives a
    line for each count. Calls that drop nothing are not counted, nor are this package's own
    functions and modules. A call that checkpointing recomputes counts again.

    Compiled calls are counted as torch traces them, which it does several times, and not as they
    run. Their names end in `traced by torch.compile`.

    A closed handle cannot be entered again (`RuntimeError`), and no handle can be copied or pickled
    (`TypeError`).
    """

    def __init__(self, counts: Counts, on_close: Callable[[], None]) -> None:
        self._counts = counts
        self._on_close = on_close
        self._is_closed = False

    @property
    def served(self) -> dict[str, int]:
        """How many calls were ours, by torch's name for the operator, such as "dropout"."""
        return {name: count for (name, reason), count in self._counts.read() if reason is None}

    @property
    def declined(self) -> dict[str, int]:
        """How many calls went to torch, by "operator: reason"."""
        calls = self._counts.read()
        return {f"{name}: {reason}": count for (name, reason), count in calls if reason is not None}

    def close(self) -> None:
        """Give dropout back to torch, once no other handle is open. The counts stay readable.

        The kernels stay registered if the process has other threads, or has compiled, checkpointed
        or dropped under `no_grad` with the switch on. They then pass every call on to torch, for a
        few microseconds each.
        """
        self._is_closed = True
        self._on_close()

    def __enter__(self) -> Self:
        if self._is_closed:
            raise RuntimeError(
                "this handle is closed, so the block would run torch's dropout; call enable() again"
            )
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "the handle of enable() belongs to this process, and cannot be copied or pickled; keep "
            "it outside the model, and call enable() in each process"
        )

    def __repr__(self) -> str:
        lines = [f"ours: {count} x {name}" for name, count in self.served.items()]
        lines += [f"torch's: {count} x {name}" for name, count in self.declined.items()]
        if self._counts.has_met_compiled_code and not any(TRACED in line for line in lines):
            lines.append("not counted: code that torch.compile traced before this handle opened")
        return "\n".join(lines) or "no dropout seen in training mode, on the CPU or CUDA"
