"""The few things that the wrappers do differently in Keras 3 and in `tf.keras` 2."""

import sys
from types import ModuleType
from typing import Any

from . import _replicas


class Keras3:
    def __init__(self, keras: ModuleType) -> None:
        self.keras = keras
        self.backend: str = keras.backend.backend()

    def sum_and_count(self, values: Any) -> list[Any]:
        ops = self.keras.ops
        # Half precision cannot count past 256 or 2048.
        dtype = "float64" if "float64" in str(values.dtype) else "float32"
        values = ops.cast(ops.stop_gradient(values), dtype)
        return [ops.sum(values), ops.cast(ops.size(values), dtype)]

    def copy(self, tensor: Any) -> Any:
        ops = self.keras.ops
        return ops.copy(ops.convert_to_tensor(tensor))

    def reset(self, metric: Any) -> None:
        metric.reset_state()

    def mean(self, values: Any) -> Any:
        """Return the mean of all replicas' elements, whatever the sizes of their shards."""
        total, count = _replicas.total(self.backend, self.sum_and_count(values))
        return total / count


class Keras2(Keras3):
    def __init__(self, keras: ModuleType) -> None:
        self.keras, self.backend = keras, "tensorflow"
        self._tf = sys.modules["tensorflow"]

    def sum_and_count(self, values: Any) -> list[Any]:
        tf = self._tf
        dtype = tf.float64 if values.dtype == tf.float64 else tf.float32
        values = tf.cast(tf.stop_gradient(values), dtype)
        return [tf.reduce_sum(values), tf.cast(tf.size(values), dtype)]

    def copy(self, tensor: Any) -> Any:
        return self._tf.identity(tensor)

    def reset(self, metric: Any) -> None:
        # reset_state() cannot be traced in Keras 2.
        for variable in metric.variables:
            variable.assign(self._tf.zeros_like(variable))


def of(obj_class: Any, kind: str) -> Keras3:
    """Return the dialect of a subclass of some Keras's `Loss` or `Metric`, as `kind` says."""
    for name in ("keras", "tf_keras"):
        keras = sys.modules.get(name)
        if keras is None or not isinstance(obj_class, type):
            continue
        if issubclass(obj_class, keras.losses.Loss if kind == "Loss" else keras.metrics.Metric):
            return Keras3(keras) if hasattr(keras, "ops") else Keras2(keras)
    example = "losses" if kind == "Loss" else "metrics"
    raise TypeError(
        f"expected a Keras {kind} class, got {obj_class!r}; pass the class itself, such as "
        f"keras.{example}.MeanSquaredError, and make an instance of the result"
    )
