"""`patch_tf2onnx`: make the code that people already have work."""

from contextlib import ExitStack
from types import TracebackType
from typing import Self

from .._core.internals import naming_tool
from .._core.swap import LOCK
from .fixes import FIXES

# The fixes are global, so all calls share one set. Both of these are guarded by LOCK.
_applied_fixes = ExitStack()
_open_handles: list["Patch"] = []


class Patch:
    """The patches in force, as `patch_tf2onnx` returns them.

    `close()`, or the end of a `with` block, removes them unless another call still relies on them.

    Attributes:
        applied: The names of the patches that the installed tf2onnx needed.
    """

    def __init__(self, applied: tuple[str, ...]) -> None:
        self.applied = applied

    def close(self) -> None:
        """Let go of the patches, and remove them if no other handle is open. Safe to repeat."""
        with LOCK:
            if _open_handles == [self]:
                self.undo()
            elif self in _open_handles:
                _open_handles.remove(self)

    def undo(self) -> None:
        """Restore tf2onnx and Keras, however often `patch_tf2onnx` was called."""
        with LOCK:
            # A handle that is closed already must not remove the patches of a later call.
            if self in _open_handles:
                _open_handles.clear()
                _applied_fixes.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"Patch(applied={self.applied})"


def patch_tf2onnx() -> Patch:
    """Fix the installed tf2onnx for this process, and give it this package's handlers.

    Afterward `tf2onnx.convert.from_keras`, its siblings and `model.export(format="onnx")` work on
    NumPy 2 and Keras 3. They raise `ExportError` for an op they cannot convert, but do not verify.
    Each patch is applied only if a check shows its fault, and NumPy itself is never changed.
    Calling this again, from any thread, changes nothing more. `export` needs none of this.

    Returns:
        A handle that names the patches, and removes them.

    Raises:
        ExportError: tf2onnx or Keras lacks a name that a patch relies on. None is then applied.

    >>> with patch_tf2onnx() as patch:
    ...     "handlers" in patch.applied
    True
    """
    with LOCK, naming_tool("patch_tf2onnx"):
        applied = _open_handles[0].applied if _open_handles else _apply_needed_fixes()
        handle = Patch(applied)
        _open_handles.append(handle)
        return handle


def _apply_needed_fixes() -> tuple[str, ...]:
    """Apply all of them or, if one raises, none. Return their names."""
    # Every check comes first, so that each sees tf2onnx as it was installed.
    needed = tuple(name for name, fix in FIXES.items() if fix.is_needed())
    with ExitStack() as stack:
        for name in needed:
            stack.enter_context(FIXES[name].apply())
        _applied_fixes.push(stack.pop_all())
    return needed
