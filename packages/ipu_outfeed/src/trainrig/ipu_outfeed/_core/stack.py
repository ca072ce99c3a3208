"""Which functions are running, for what the frameworks tell in no other way.

`Functions` recognises a function by its code object. A comparison of names would turn false in
silence when a framework renames the function, whereas a code object must first be looked up, and
that can fail with an error. A caller that tests `frames` in another way needs a check of its own.
"""

import inspect
import threading
from collections.abc import Callable, Iterable, Iterator
from types import CodeType, FrameType
from typing import Any


def frames() -> Iterator[FrameType]:
    """Yield the frames of this thread's stack, innermost first."""
    frame = inspect.currentframe()
    while frame is not None and (frame := frame.f_back) is not None:
        yield frame


def in_a_frameworks_thread() -> bool:
    """Whether native code started this thread, as it does those that run host callbacks."""
    # Python makes up an object of this class for a thread that it did not start itself.
    return isinstance(threading.current_thread(), threading._DummyThread)  # noqa: SLF001


def code_of(function: Callable[..., Any]) -> CodeType | None:
    """Return the code of a function, beneath its decorators; None if it is not in Python."""
    return getattr(inspect.unwrap(function), "__code__", None)


def nested_code(code: CodeType) -> list[CodeType]:
    """Return the code of each function that is defined directly inside `code`."""
    return [constant for constant in code.co_consts if isinstance(constant, CodeType)]


class Functions:
    """A set of functions to look for on the stack. `frame in functions` tests one frame.

    >>> def outer():
    ...     return Functions.of(outer).running(), Functions.of(frames).running()
    >>> outer()
    (True, False)
    """

    def __init__(self, codes: Iterable[CodeType]) -> None:
        # By id, since code objects compare and hash by their contents, which is slow. Holding the
        # objects keeps their ids from being reused.
        self.codes = {id(code): code for code in codes}

    @classmethod
    def of(cls, *functions: Callable[..., Any] | None) -> "Functions":
        """Return the set of those among `functions` that exist and are written in Python."""
        codes = map(code_of, filter(None, functions))
        return cls(filter(None, codes))

    def __len__(self) -> int:
        return len(self.codes)

    def __contains__(self, frame: FrameType) -> bool:
        return id(frame.f_code) in self.codes

    def running(self) -> bool:
        """Whether any of these functions is on the stack."""
        return next(self.calls_with_callee(), None) is not None

    def calls_with_callee(self) -> Iterator[tuple[FrameType, FrameType]]:
        """Yield the frame of each call under way, innermost first, with the one that it called."""
        # This runs at every enqueue, so it walks the stack itself rather than through `frames`.
        codes = self.codes
        callee = inspect.currentframe()
        while callee is not None and (frame := callee.f_back) is not None:
            if id(frame.f_code) in codes:
                yield frame, callee
            callee = frame
