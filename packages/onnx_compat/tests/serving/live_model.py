"""Exports live models on whichever back end Keras has, and prints what came of it as JSON."""

import json
import sys
import warnings

import keras
import numpy as np
import onnxruntime
from keras import layers, ops

from trainrig.onnx_compat import VerificationError, export

SHIFT = 0.5


class Scaled(layers.Layer):
    """Neither registered nor importable, as in a notebook."""

    def build(self, shape):
        self.factor = self.add_weight(shape=shape[-1:])

    def call(self, x):
        return x * self.factor


class TwoFaced(layers.Layer):
    def call(self, x):
        return x + float(keras.backend.backend() == "tensorflow")


def main():
    warnings.simplefilter("error", UserWarning)
    stack = [
        layers.GRU(4, stateful=True),
        Scaled(),
        layers.Lambda(lambda x: ops.sin(x) + SHIFT),
        layers.Dense(2),
    ]
    model = keras.Sequential([keras.Input(batch_shape=(2, 5, 3)), *stack])
    x = np.random.default_rng(0).standard_normal((2, 5, 3), "float32")
    report = export(model, "live.onnx", ops.convert_to_tensor(x))
    feeds = {report.inputs[0].name: x, report.state[0].input: np.zeros((2, 4), "float32")}
    y, _ = onnxruntime.InferenceSession("live.onnx").run(None, feeds)
    result = {
        "verified": report.verified,
        "error": float(np.abs(ops.convert_to_numpy(model(x)) - y).max()),
    }

    if "--two-faced" in sys.argv:
        try:
            export(keras.Sequential([keras.Input((3,)), TwoFaced(name="odd")]), "odd.onnx")
        except VerificationError as error:
            result |= {"layer": error.layer, "message": str(error)}
    print(json.dumps(result))


if __name__ == "__main__":
    main()
