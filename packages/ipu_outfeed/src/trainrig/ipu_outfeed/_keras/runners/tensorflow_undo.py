"""Undoes a bad step on TensorFlow, as the last part of that step's own graph.

The plain way gives each variable either its new value or its old. In XLA on a CPU, that is many
small kernels that can all start at once, and handing them to other threads takes longer than a
small model's whole step. So there, the small variables are saved in one vector, from which they
are put back only if the step was bad.
"""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from ..._backends.tensorflow import private
from ..guard import Backup

# Above this, the plain way is quicker, and costs nothing at all for a frozen weight.
_MAX_PACKED_ELEMENTS = 1 << 14


class Undo:
    """Make one just before a step, and call `apply` just after it."""

    def __init__(self, backup: Backup) -> None:
        self._backup = backup
        self._packed: list[Any] = []  # the variables whose values are in `_vector`
        self._vector: Any = None
        if not tf.executing_eagerly() and private.in_xla():
            self._pack([(variable, old) for variable, old in backup.items() if _is_small(old)])

    def _pack(self, saved: Sequence[tuple[Any, Any]]) -> None:
        if not saved:
            return
        self._packed = [variable for variable, _ in saved]
        values = [old for _, old in saved]
        vector = tf.concat([tf.reshape(value, [-1]) for value in values], axis=0)
        # Unless the step must wait for the vector, XLA copies each variable before it updates it.
        self._vector, *values = private.barrier([vector, *values])
        for variable, value in zip(self._packed, values, strict=True):
            _assign(variable, value)

    def apply(self, *, is_bad: Any) -> None:
        """Give the variables their saved values if `is_bad`, which may be a tensor."""
        packed = set(map(id, self._packed))
        for variable, old in self._backup.items():
            if id(variable) not in packed:
                _assign(variable, tf.where(is_bad, old, variable.value))
        if self._packed:
            # A loop that runs at most once. Unlike a branch, it copies nothing when it is skipped.
            tf.while_loop(lambda is_due: is_due, self._unpack, [is_bad])

    @private.no_autograph
    def _unpack(self, _is_due: Any) -> list[Any]:
        shapes = [variable.value.shape for variable in self._packed]
        parts = tf.split(self._vector, [shape.num_elements() for shape in shapes])
        for variable, shape, part in zip(self._packed, shapes, parts, strict=True):
            _assign(variable, tf.reshape(part, shape))
        return [tf.constant(value=False)]


def _is_small(value: Any) -> bool:
    size = value.shape.num_elements()
    return value.dtype == tf.float32 and size is not None and size <= _MAX_PACKED_ELEMENTS


def _assign(variable: Any, value: Any) -> None:
    # By its handle, so that each replica writes its own copy, with no reduction among them.
    tf.raw_ops.AssignVariableOp(resource=variable.value.handle, value=value)
