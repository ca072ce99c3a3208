"""Measures how far rounding errors move the model's own results."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from .._core.types import Array
from .._model.source import Source
from .._model.tracing import observing_layers
from .tolerance import errors

# Each seed is run with its errors, and with their opposites. A value near a tie crosses it in one.
_SEEDS = (0, 1)

# The largest error that a layer's result gets, relative to its size.
_LAYER_ERRORS = {tf.float64: 2**-50, tf.float32: 2**-21, tf.float16: 2**-11, tf.bfloat16: 2**-8}


@dataclass(frozen=True)
class Noise:
    """What reruns of the model on one set of inputs showed."""

    plain: list[Array]
    """The outputs of a rerun without any errors."""
    movements: list[Array]
    """For each element of each output, how far it moved."""
    is_degenerate: bool
    """Whether some layer's result was empty or not finite, whatever became of that later."""


def measure_noise(source: Source, inputs: Sequence[Array], epsilon: float) -> Noise:
    """Rerun the model with an error of `epsilon` in its inputs, and one after each layer."""
    degenerate = []

    def inspect(tensor: Any) -> Any:
        values = np.asarray(tensor)
        degenerate.append(not values.size or not np.isfinite(values).all())
        return tensor

    plain = _run(source, inputs, inspect)
    movements = [np.zeros(output.shape) for output in plain]
    for seed in _SEEDS:
        for sign in (1, -1):
            rounding = _Rounding(np.random.default_rng(seed), sign)
            moved_inputs = [rounding.of_input(array, epsilon) for array in inputs]
            try:
                outputs = _run(source, moved_inputs, rounding.of_layer)
            except Exception:  # The error took a value out of the range that the model accepts.
                continue
            for position, output in enumerate(outputs):
                if output.shape == plain[position].shape:
                    moved = errors(plain[position], output)
                    movements[position] = np.maximum(movements[position], moved)
    return Noise(plain, movements, any(degenerate))


@dataclass(frozen=True)
class _Rounding:
    """Adds random errors. Whole numbers, which may be ids or masks, stay as they are."""

    rng: np.random.Generator
    sign: int

    def of_input(self, array: Array, epsilon: float) -> Array:
        if array.dtype.kind != "f":
            return array
        moved = array * (1 + self.sign * self.rng.choice([-epsilon, epsilon], array.shape))
        return np.asarray(np.where(array == array.round(), array, moved), array.dtype)

    def of_layer(self, tensor: Any) -> Any:
        values = np.asarray(tensor).astype(np.float64)
        # A sum that cancels has an error at the scale of its terms, for which the median stands.
        sizes = np.abs(values)
        scale = sizes + (np.median(sizes) if sizes.size else 0)
        error = self.sign * _LAYER_ERRORS[tensor.dtype] * self.rng.uniform(-1, 1, values.shape)
        is_kept = (values == values.round()) | ~np.isfinite(scale)
        moved = tf.cast(np.where(is_kept, values, values + error * scale), tensor.dtype)
        vars(moved).update(vars(tensor))  # Keras keeps a tensor's mask there.
        return moved


def _run(source: Source, inputs: Sequence[Array], change: Callable[[Any], Any]) -> list[Array]:
    """Run the model with `change` applied to each float tensor that a layer returns."""

    def changed(leaf: Any) -> Any:
        is_float = isinstance(leaf, tf.Tensor) and leaf.dtype in _LAYER_ERRORS
        return change(leaf) if is_float else leaf

    def around(layer: Any, arguments: Any, call: Callable[[], Any]) -> Any:
        if not tf.executing_eagerly():
            return call()
        return keras.tree.map_structure(changed, call())

    with observing_layers(around), np.errstate(all="ignore"):
        return source.run_here(inputs)
