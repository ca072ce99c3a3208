"""The table from TensorFlow op types to handlers."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

from .builder import Builder, Op, Value

Handler: TypeAlias = Callable[[Builder, Op], Value | Sequence[Value] | None]
"""Returns the op's outputs, or None to leave this node to tf2onnx's own handler."""

HANDLERS: dict[str, Handler] = {}


def handles(*types: str) -> Callable[[Handler], Handler]:
    def register(handler: Handler) -> Handler:
        HANDLERS.update(dict.fromkeys(types, handler))
        return handler

    return register
