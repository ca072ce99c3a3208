import warnings

import keras
import numpy as np
import onnx
import onnxruntime
import tensorflow as tf

from trainrig.onnx_compat import ExportWarning, export

SPECIALS = np.float32([[np.nan, np.inf, -np.inf, 0.0, -0.0, 1.0, -1.0, 2.5]])


def normal(*shape, dtype="float32", seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def integers(low, high, *shape, dtype="int32"):
    return np.random.default_rng([high - low, *shape]).integers(low, high, shape).astype(dtype)


def sequential(shape, *layers, dtype=None):
    return keras.Sequential([keras.Input(shape, dtype=dtype, name="x"), *layers])


def function(body, *shapes, dtype="float32"):
    specs = [tf.TensorSpec(shape, dtype, f"x{i}") for i, shape in enumerate(shapes)]
    return tf.function(lambda *xs: body(*xs), input_signature=specs, autograph=False)


def run(model, *arrays):
    """Run a file, or a ModelProto, on inputs in the order of its own."""
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else str(model)
    session = onnxruntime.InferenceSession(source)
    names = [entry.name for entry in session.get_inputs()]
    return session.run(None, dict(zip(names, arrays, strict=True)))


def op_types(model):
    model = model if isinstance(model, onnx.ModelProto) else onnx.load(model)
    return [node.op_type for node in model.graph.node]


def assert_converts(path, function, *arrays, dynamic=(0,), rtol=1e-4, atol=1e-5, opset=18):
    """Export a function of tensors, and compare the file with TensorFlow independently."""
    specs = [
        tf.TensorSpec([None if i in dynamic else n for i, n in enumerate(x.shape)], x.dtype)
        for x in arrays
    ]
    traced = tf.function(lambda *xs: function(*xs), autograph=False)
    with warnings.catch_warnings(action="ignore", category=ExportWarning):
        report = export(traced, path, list(arrays), input_signature=specs, opset=opset)
    assert not report.skipped_optimizers
    expected = tf.nest.flatten(traced(*map(tf.constant, arrays)))
    for got, want in zip(run(path, *arrays), expected, strict=True):
        want = np.asarray(want)
        if want.dtype.kind == "f":
            np.testing.assert_allclose(got, want, rtol=rtol, atol=atol, strict=True)
        else:
            np.testing.assert_array_equal(got, want, strict=True)


class Apply(keras.layers.Layer):
    def __init__(self, function, **kwargs):
        super().__init__(**kwargs)
        self.function = function

    def call(self, x):
        return self.function(x)


def names(tensors):
    return [tensor.name for tensor in tensors]
