"""What a survey case is, and how its model is built and run."""

import dataclasses
from collections.abc import Callable, Iterator

import keras
import numpy as np
from keras import layers, ops

CALIBRATION_BATCH = 16
RTOL = 1e-3
ATOL = 1e-4


@dataclasses.dataclass(frozen=True)
class Spec:
    """One model input. ``shape`` leaves out the batch axis."""

    shape: tuple[int | None, ...]
    dtype: str = "float32"
    low: float = -2.0
    high: float = 2.0
    edit: Callable[[np.ndarray], np.ndarray] | None = None

    def draw(self, batch: int, rng: np.random.Generator) -> np.ndarray:
        shape = (batch, *(7 + batch if n is None else n for n in self.shape))
        values = rng.uniform(self.low, self.high, shape)
        if self.edit is not None:
            values = self.edit(values)
        if self.dtype == "bool":
            return values > 0
        if self.dtype == "string":
            words = np.array(["ant", "bee", "cat", "dog"], dtype=object)
            return words[np.floor(values).astype(int) % len(words)]
        if "int" in self.dtype:
            values = np.floor(values)
        return values.astype(self.dtype)


@dataclasses.dataclass(frozen=True)
class Case:
    """``connect`` maps symbolic inputs to outputs, creating its own layers."""

    name: str
    connect: Callable
    inputs: tuple[Spec, ...]
    rtol: float = RTOL
    atol: float = ATOL
    url: str = ""


class Apply(layers.Layer):
    """A custom layer whose ``call`` is the given function."""

    def __init__(self, function: Callable):
        super().__init__(autocast=False)
        self.function = function

    def call(self, inputs):
        return self.function(*inputs)


def in_layer(function: Callable) -> Callable:
    """Make a ``connect`` that runs ``function`` inside a custom layer."""
    return lambda *inputs: Apply(function)(list(inputs))


def randomize(model: keras.Model, rng: np.random.Generator) -> None:
    """Replace the initial weights, whose zeros and ones would hide mistakes."""
    for weight in model.weights:
        shape = tuple(weight.shape)
        if "float" not in weight.dtype:
            continue
        if any(word in weight.name for word in ("variance", "gamma", "scale")):
            values = rng.uniform(0.8, 1.2, shape)
        elif len(shape) > 1:
            depthwise = len(shape) == 4 and shape[-1] == 1
            fan_in = np.prod(shape[:2] if depthwise else shape[:-1])
            values = rng.standard_normal(shape, "float32") / fan_in**0.5
        else:
            values = rng.normal(0, 0.1, shape)
        weight.assign(np.asarray(values, "float32"))


def calibrate(model: keras.Model, arrays: list[np.ndarray]) -> None:
    """Fit batch-norm statistics; with random ones a deep model ignores its input."""
    norms = [x for x in sublayers(model) if isinstance(x, layers.BatchNormalization)]
    for norm in norms:
        norm.momentum = 0.0
    if norms:
        model(unwrap(arrays), training=True)


def sublayers(model: keras.Model) -> Iterator[layers.Layer]:
    for child in model.layers:
        yield from sublayers(child) if isinstance(child, keras.Model) else [child]


def build(case: Case, rng: np.random.Generator) -> keras.Model:
    inputs = [
        keras.Input(spec.shape, dtype=spec.dtype, name=f"x{i}")
        for i, spec in enumerate(case.inputs)
    ]
    model = keras.Model(unwrap(inputs), case.connect(*inputs))
    randomize(model, rng)
    calibrate(model, [spec.draw(CALIBRATION_BATCH, rng) for spec in case.inputs])
    return model


def unwrap(items: list):
    return items[0] if len(items) == 1 else items


def predict(model: keras.Model, arrays: list[np.ndarray]) -> list[np.ndarray]:
    tensors = [
        ops.convert_to_tensor(array, symbol.dtype)
        for array, symbol in zip(arrays, model.inputs, strict=True)
    ]
    outputs = model(unwrap(tensors), training=False)
    # onnxruntime cannot hand bfloat16 to NumPy, so a file has to widen it.
    widened = [
        ops.cast(y, "float32") if y.dtype == "bfloat16" else y for y in keras.tree.flatten(outputs)
    ]
    return [np.asarray(ops.convert_to_numpy(y)) for y in widened]
