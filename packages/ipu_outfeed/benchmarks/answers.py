"""Steps per second of `fit` with each callback that does more than keep a few arrays.

Runs every back end in a process of its own, or only the one that KERAS_BACKEND names.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import benchlib

BATCH, MANY = 32, 32
# Steps in one timed fit, and rounds.
BACKENDS = {"jax": (4096, 9), "tensorflow": (1024, 9), "torch": (128, 7)}


def measure(backend, folder):
    import keras
    import numpy as np

    from trainrig import ipu_outfeed as outfeed

    steps, rounds = BACKENDS[backend]
    rng = np.random.default_rng(0)
    x, y = rng.random((steps * BATCH, 64), np.float32), rng.integers(10, size=steps * BATCH)

    def fitting(make_callbacks, data=(x, y)):
        layers = [keras.layers.Dense(64, "relu"), keras.layers.Dense(10, "softmax")]
        model = keras.Sequential([keras.Input((64,)), *layers])
        options = {"jit_compile": backend != "torch", "steps_per_execution": MANY}
        model.compile("adam", "sparse_categorical_crossentropy", **options)
        options = {"batch_size": BATCH, "shuffle": False, "verbose": 0}
        return lambda: model.fit(*data, callbacks=make_callbacks(), **options)

    def streaming(data=(x, y), **target):
        return fitting(lambda: [outfeed.Recorder("loss", "y_pred", **target)], data)

    def compare(source, runs):
        timings = benchlib.interleave(runs, rounds=rounds)
        rows = []
        for name, timing in timings.items():
            rows.append([name, f"{steps / timing.median:,.0f}", timings["plain"] / timing])
        benchlib.print_setup(f"Callbacks on {backend}, from {source}", "keras", backend)
        benchlib.print_table(["", "steps/s", "against a plain fit"], rows)

    on_arrays = {
        "plain": fitting(list),
        'Recorder("layers")': fitting(lambda: [outfeed.Recorder("layers")]),
        "StopOnNaN": fitting(lambda: [outfeed.StopOnNaN()]),
        "streaming to on_step": streaming(on_step=lambda step: None),
        "streaming to CSV": streaming(csv=folder / "steps.csv"),
        "streaming to shards": streaming(npz=folder / "shards"),
        "ExampleRanking": fitting(lambda: [outfeed.ExampleRanking()], (outfeed.numbered(x), y)),
    }
    compare("arrays", on_arrays)

    # Only on JAX does the kind of data change how the steps are captured.
    if backend == "jax":
        for source, data in data_sets(x, y).items():
            runs = {
                "plain": fitting(list, [data]),
                "StopOnNaN": fitting(lambda: [outfeed.StopOnNaN()], [data]),
                "streaming to on_step": streaming([data], on_step=lambda step: None),
                "streaming to shards": streaming([data], npz=folder / "shards"),
            }
            compare(source, runs)


def data_sets(x, y):
    import keras
    import tensorflow as tf

    class Batches(keras.utils.PyDataset):
        def __len__(self):
            return len(x) // BATCH

        def __getitem__(self, index):
            rows = slice(index * BATCH, (index + 1) * BATCH)
            return x[rows], y[rows]

    batches = x.reshape(-1, BATCH, x.shape[1]), y.reshape(-1, BATCH)
    return {"tf.data": tf.data.Dataset.from_tensor_slices(batches), "a PyDataset": Batches()}


if __name__ == "__main__":
    if "KERAS_BACKEND" in os.environ:
        with tempfile.TemporaryDirectory() as scratch:
            measure(os.environ["KERAS_BACKEND"], Path(scratch))
    else:
        for name in BACKENDS:
            env = os.environ | {"KERAS_BACKEND": name, "TF_CPP_MIN_LOG_LEVEL": "3"}
            subprocess.run([sys.executable, __file__], env=env, check=True)
