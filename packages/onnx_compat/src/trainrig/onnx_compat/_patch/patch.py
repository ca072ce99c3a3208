"""`patch_tf2onnx`: make the code that people already have work."""

from contextlib import ExitStack
from types import TracebackType
from typing import Self

from .._core.swap import LOCK
from .fixes import FIXES

_undo = ExitStack()
_holders: list["Patch"] = []


class Patch:
    """The patches in force, as `patch_tf2onnx` returns them. `applied` names them.

    As a context manager it removes them on exit, unless another call still relies on them.
    """

    def __init__(self, applied: tuple[str, ...]) -> None:
        self.applied = applied

    def undo(self) -> None:
        """Restore tf2onnx and Keras, however often `patch_tf2onnx` was called."""
        with LOCK:
            if self in _holders:
                _holders.clear()
                _undo.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        with LOCK:
            if _holders == [self]:
                self.undo()
            elif self in _holders:
                _holders.remove(self)

    def __repr__(self) -> str:
        return f"Patch(applied={self.applied})"


def patch_tf2onnx() -> Patch:
    """Fix the installed tf2onnx for this process, and give it this package's handlers.

    Afterward `tf2onnx.convert.from_keras`, its siblings and `model.export(format="onnx")` work on
    NumPy 2 and Keras 3. They raise ExportError for an op they cannot convert, but do not verify.
    Each patch is applied only if a probe shows its fault. Calling this again, from any thread,
    changes nothing more.

    >>> with patch_tf2onnx() as patch:
    ...     "handlers" in patch.applied
    True
    """
    with LOCK:
        if _holders:
            applied = _holders[0].applied
        else:
            applied = tuple(name for name, fix in FIXES.items() if fix.is_needed())
            with ExitStack() as stack:
                for name in applied:
                    stack.enter_context(FIXES[name].apply())
                _undo.push(stack.pop_all())
        _holders.append(Patch(applied))
        return _holders[-1]
