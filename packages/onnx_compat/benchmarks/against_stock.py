"""Conversion time and onnxruntime latency, beside `model.export(format="onnx")`.

Name models on the command line to run only those.
"""

import logging
import os
import sys
import tempfile
import warnings
from functools import partial
from pathlib import Path

os.environ["KERAS_BACKEND"] = "tensorflow"
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

import keras
import numpy as np
import onnxruntime
from keras import layers

from benchlib import interleave, print_setup, print_table
from trainrig.onnx_compat import export


def transformer():
    x = inputs = keras.Input((128, 128))
    for _ in range(2):
        x = layers.LayerNormalization()(x + layers.MultiHeadAttention(4, 32)(x, x))
        x = layers.LayerNormalization()(x + layers.Dense(128)(layers.Dense(512, "relu")(x)))
    return keras.Model(inputs, x)


def stack(shape, *body):
    return keras.Sequential([keras.Input(shape), *body, layers.Dense(10)])


# Only models that stock Keras exports correctly can be compared.
MODELS = {
    "MobileNetV3Small": lambda: keras.applications.MobileNetV3Small((224, 224, 3), weights=None),
    "ResNet50V2": lambda: keras.applications.ResNet50V2(weights=None),
    "Transformer": transformer,
    "LSTM": lambda: stack((100, 64), layers.LSTM(128)),
    "GRU": lambda: stack((100, 64), layers.GRU(128)),
    "MaskedLSTM": lambda: stack((100, 64), layers.Masking(), layers.LSTM(128)),
    "TextCNN": lambda: stack((200, 64), layers.Conv1D(128, 5), layers.GlobalMaxPooling1D()),
}


def runner(path, x):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, options)
    return partial(session.run, None, {session.get_inputs()[0].name: x})


def exporters(model, folder):
    x = np.random.default_rng(0).standard_normal((1, *model.input_shape[1:]), "float32")
    model(x)
    return x, {
        "stock": partial(model.export, folder / "stock.onnx", format="onnx", verbose=False),
        "ours": partial(export, model, folder / "ours.onnx", verify=False),
    }


def measure(name, folder):
    x, variants = exporters(MODELS[name](), folder)
    took = interleave(variants, rounds=2 if name == "ResNet50V2" else 3, warmup=0)
    speedup = took["stock"] / took["ours"]
    runs = {key: runner(folder / f"{key}.onnx", x) for key in variants}
    np.testing.assert_allclose(runs["ours"]()[0], runs["stock"]()[0], rtol=1e-2, atol=1e-4)
    calls = max(1, round(0.02 / interleave(runs, rounds=3)["stock"].median))
    ran = interleave(runs, rounds=31, calls=calls, warmup=3)
    return (
        [name, took["stock"], took["ours"], speedup],
        [name, ran["stock"], ran["ours"], ran["ours"] / ran["stock"]],
    )


def main():
    logging.disable(logging.ERROR)
    warnings.simplefilter("ignore")
    print_setup("onnx_compat", "keras", "tensorflow", "tf2onnx", "onnxruntime")
    with tempfile.TemporaryDirectory() as folder:
        for warm_up in exporters(stack((4,)), Path(folder))[1].values():
            warm_up()
        rows = [measure(name, Path(folder)) for name in sys.argv[1:] or MODELS]
    print_table(["Conversion", "Stock", "Ours", "Stock / ours"], [row[0] for row in rows])
    print_table(["Latency", "Stock", "Ours", "Ours / stock"], [row[1] for row in rows])


if __name__ == "__main__":
    main()
