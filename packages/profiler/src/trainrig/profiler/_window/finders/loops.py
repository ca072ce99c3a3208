"""What the finders of all frameworks share."""

import contextlib
import functools
import inspect
import re
import threading
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from ..._frameworks import patching, registry
from ..loop import Evidence, Loop
from ..window import Window

TOOL = "finding steps"


class Loops:
    """The loops that have been seen."""

    def __init__(self, window: Window, undo: contextlib.ExitStack) -> None:
        self.window = window
        self.undo = undo
        self._loops: dict[object, Loop] = {}
        self._this_thread = threading.local()

    def wrap(self, path: str, wrap: patching.Wrap) -> None:
        """Wrap a framework's function for as long as loops are looked for."""
        self.undo.enter_context(patching.wrapped(path, TOOL, wrap))

    def get(self, key: object, *fields: Any) -> Loop:
        """Return the loop of a key. If it is new, make it from `fields`: its first step begins."""
        if key not in self._loops:
            self._loops[key] = Loop(*fields)
            self.window.boundary(self._loops[key])
        return self._loops[key]

    def end_step(self, loop: Loop) -> None:
        """Count a step."""
        loop.done += 1
        self.window.boundary(loop)

    @property
    def current(self) -> Loop | None:
        """The loop whose call is under way on this thread."""
        return getattr(self._this_thread, "loop", None)

    @current.setter
    def current(self, loop: Loop | None) -> None:
        self._this_thread.loop = loop

    def is_nested(self) -> bool:
        """Whether the caller is part of another call, or of a program that is being staged."""
        registry.discover()
        return self.current is not None or registry.any_staging()

    def call(self, loop: Loop, function: Callable[[], Any]) -> Any:
        """Make the call that ends a step."""
        self.current = loop
        try:
            result = function()
        finally:
            self.current = None
        self.end_step(loop)
        return result

    @contextlib.contextmanager
    def around_annotation(self, name: str, metadata: Mapping[str, object]) -> Iterator[None]:
        """Follow the steps that the program marks itself."""
        if "step_num" not in metadata or self.window.is_marking():
            yield
            return
        stem = re.sub(r"\d+", "", name)  # a step's name may hold its number
        loop = self.get(stem, stem, f"a StepTraceContext `{name}`", None, Evidence.MARK)
        self.window.boundary(loop)
        yield
        loop.done += 1
        self.window.boundary(loop, next_begins=False)


def caller(depth: int) -> str:
    """Return the file and line of a call that led to the caller of this function."""
    frame: Any = inspect.currentframe()
    for _ in range(depth + 1):
        frame = frame.f_back
    return f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno}"


def name_of(function: Any) -> str:
    """Return what the program calls a function."""
    while isinstance(function, functools.partial):
        function = function.func
    return str(getattr(function, "__name__", type(function).__name__))
