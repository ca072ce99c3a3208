"""The few things that are done differently in Keras 3 and in `tf.keras` 2."""

import sys
from types import ModuleType
from typing import Any, Literal

from . import replicas

# The module of Keras that has each base class.
_MODULE_OF = {"Loss": "losses", "Metric": "metrics"}


class Keras3:
    """Operations on the tensors and metrics of Keras 3, on any back end."""

    def __init__(self, keras: ModuleType) -> None:
        self.keras = keras
        self.backend: str = keras.backend.backend()

    def mean(self, values: Any) -> Any:
        """Return the mean of all replicas' elements, whatever the sizes of their shards."""
        total, count = replicas.total(self.backend, self.sum_and_count(values))
        return total / count

    def sum_and_count(self, values: Any) -> list[Any]:
        """Return the sum and the number of this replica's elements, with no gradient."""
        ops = self.keras.ops
        # Half precision cannot count past 256 or 2048.
        dtype = "float64" if "float64" in str(values.dtype) else "float32"
        values = ops.cast(ops.stop_gradient(values), dtype)
        return [ops.sum(values), ops.cast(ops.size(values), dtype)]

    def copy(self, tensor: Any) -> Any:
        """Return the present value of a tensor or variable, which later writes do not change."""
        ops = self.keras.ops
        return ops.copy(ops.convert_to_tensor(tensor))

    def reset(self, metric: Any) -> None:
        """Make a metric forget all batches. This works inside a compiled step."""
        metric.reset_state()


class Keras2(Keras3):
    """The same operations for `tf.keras` 2, which has no `keras.ops` and only one back end."""

    def __init__(self, keras: ModuleType) -> None:
        self.keras = keras
        self.backend = "tensorflow"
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


def keras_of(obj_class: Any, base_name: Literal["Loss", "Metric"]) -> Keras3:
    """Return the operations of the Keras whose `Loss` or `Metric` is a base of `obj_class`.

    Both versions may be loaded at once. Anything but such a subclass is a `TypeError`.
    """
    module_name = _MODULE_OF[base_name]
    for package in ("keras", "tf_keras"):
        keras = sys.modules.get(package)
        if keras is None or not isinstance(obj_class, type):
            continue
        base = getattr(getattr(keras, module_name), base_name)
        if not issubclass(obj_class, base):
            continue
        if hasattr(keras, "ops"):
            return Keras3(keras)
        return Keras2(keras)
    raise TypeError(
        f"expected a Keras {base_name} class, got {obj_class!r}; pass the class itself, such as "
        f"keras.{module_name}.MeanSquaredError, and make an instance of the result"
    )
