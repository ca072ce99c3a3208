"""The table from TensorFlow op types to our handlers."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

from .builder import Builder, Op, Value

Handler: TypeAlias = Callable[[Builder, Op], Value | Sequence[Value] | None]
"""Returns the op's outputs, or None to leave this node to tf2onnx's own handler."""

HANDLERS: dict[str, Handler] = {}
"""The handler of each op type, such as "FloorMod". Importing a handler's module fills it."""


def handles(*op_types: str) -> Callable[[Handler], Handler]:
    """Register the decorated function as the handler of these TensorFlow op types.

    Raises:
        ValueError: One of them has a handler already. Which of the two ran would otherwise
            depend on the order of imports.
    """

    def register(handler: Handler) -> Handler:
        for op_type in op_types:
            if op_type in HANDLERS:
                raise ValueError(
                    f"{op_type} is handled by {HANDLERS[op_type].__name__} already; "
                    "extend that handler"
                )
            HANDLERS[op_type] = handler
        return handler

    return register
