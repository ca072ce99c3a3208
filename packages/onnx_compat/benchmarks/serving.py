"""A transformer encoder at each precision and opset: nodes, size, latency and agreement.

A perceptron follows, whose int8 layers have more to do.
"""

import os
import tempfile
import warnings
from pathlib import Path

os.environ["KERAS_BACKEND"] = "tensorflow"
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

import keras
import numpy as np
import onnx
from against_stock import runner
from keras import layers

from benchlib import interleave, print_setup, print_table
from trainrig.onnx_compat import export

VOCABULARY, WIDTH, HEADS, DEPTH, LENGTH = 8000, 256, 4, 4, 128
VARIANTS = [(18, None), (18, "int8"), (23, None), (23, "int8"), (23, "float16"), (23, "int4")]


def encoder():
    def dense(units, activation=None):
        return layers.Dense(units, activation, bias_initializer="random_normal")

    tokens = keras.Input((None,), dtype="int32", name="tokens")
    x = layers.LayerNormalization()(layers.Embedding(VOCABULARY, WIDTH, mask_zero=True)(tokens))
    for _ in range(DEPTH):
        attention = layers.MultiHeadAttention(
            HEADS, WIDTH // HEADS, bias_initializer="random_normal"
        )
        x = layers.LayerNormalization()(layers.Add()([x, attention(x, x)]))
        x = layers.LayerNormalization()(
            layers.Add()([x, dense(WIDTH)(dense(4 * WIDTH, "gelu")(x))])
        )
    return keras.Model(tokens, x)


def perceptron_rows(folder, rng):
    """Float inputs reach every layer, so each scales its rows by themselves."""
    body = [layers.Dense(1024, "relu") for _ in range(3)]
    model = keras.Sequential([keras.Input((256,)), *body, layers.Dense(10)])
    x = rng.standard_normal((128, 256), "float32")
    paths = {precision: folder / f"{precision}.onnx" for precision in ("float32", "int8")}
    for precision, path in paths.items():
        assert not export(model, path, x, precision=precision).float_layers
    for rows in (1, 128):
        runs = {precision: runner(path, x[:rows]) for precision, path in paths.items()}
        took = interleave(runs, rounds=41, calls=5, warmup=3)
        yield [rows, took["float32"], took["int8"], took["int8"] / took["float32"]]


def main():
    warnings.simplefilter("ignore")
    print_setup("onnx_compat: an encoder, ready to serve", "keras", "onnxruntime")
    keras.utils.set_random_seed(0)
    model, rng = encoder(), np.random.default_rng(0)
    samples, unseen = rng.integers(1, VOCABULARY, (2, 4, LENGTH), "int32")
    expected = model(unseen).numpy().ravel().astype(float)

    with tempfile.TemporaryDirectory() as folder:
        paths = {key: Path(folder, f"{key[0]}-{key[1]}.onnx") for key in VARIANTS}
        for (opset, precision), path in paths.items():
            assert not export(model, path, samples, opset=opset, precision=precision).float_layers
        runs = {key: runner(path, unseen[:1]) for key, path in paths.items()}
        took = interleave(runs, rounds=41, warmup=3)

        rows = []
        for key, path in paths.items():
            plain = (key[0], None)
            actual = runner(path, unseen)()[0].ravel()
            cosine = (
                expected @ actual / np.linalg.norm(expected) / np.linalg.norm(actual.astype(float))
            )
            latency, size = (
                took[key] / took[plain],
                path.stat().st_size / paths[plain].stat().st_size,
            )
            nodes = len(onnx.load(path).graph.node)
            rows.append(
                [
                    key[0],
                    key[1] or "float32",
                    nodes,
                    f"{size:.3f}",
                    took[key],
                    latency,
                    f"{cosine:.5f}",
                ]
            )
        perceptron = list(perceptron_rows(Path(folder), rng))
    print_table(
        ["Opset", "Precision", "Nodes", "Size", "Latency", "Against float32", "Cosine"], rows
    )
    print_table(["Perceptron's batch", "float32", "int8", "Against float32"], perceptron)


if __name__ == "__main__":
    main()
