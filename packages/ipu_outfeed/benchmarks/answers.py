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

    def fitting(make_callbacks, data=x):
        layers = [keras.layers.Dense(64, "relu"), keras.layers.Dense(10, "softmax")]
        model = keras.Sequential([keras.Input((64,)), *layers])
        options = {"jit_compile": backend != "torch", "steps_per_execution": MANY}
        model.compile("adam", "sparse_categorical_crossentropy", **options)
        options = {"batch_size": BATCH, "shuffle": False, "verbose": 0}
        return lambda: model.fit(data, y, callbacks=make_callbacks(), **options)

    def streaming(**target):
        return fitting(lambda: [outfeed.Recorder("loss", "y_pred", **target)])

    # Each with its target against a plain fit.
    variants = {
        'Recorder("layers")': (fitting(lambda: [outfeed.Recorder("layers")]), 0.9),
        "StopOnNaN": (fitting(lambda: [outfeed.StopOnNaN()]), 0.95),
        "streaming to on_step": (streaming(on_step=lambda step: None), 0.85),
        "streaming to CSV": (streaming(csv=folder / "steps.csv"), 0.85),
        "streaming to shards": (streaming(npz=folder / "shards"), 0.85),
        "ExampleRanking": (fitting(lambda: [outfeed.ExampleRanking()], outfeed.numbered(x)), 0.77),
    }
    runs = {"plain": fitting(list)} | {name: run for name, (run, _) in variants.items()}
    timings = benchlib.interleave(runs, rounds=rounds)

    rows = [["plain", f"{steps / timings['plain'].median:,.0f}", ""]]
    for name, (_, target) in variants.items():
        ratio = timings["plain"] / timings[name]
        rows.append([name, f"{steps / timings[name].median:,.0f}", ratio.at_least(target)])
    benchlib.print_setup(f"Callbacks on {backend}", "keras", backend)
    benchlib.print_table(["", "steps/s", "against a plain fit"], rows)


if __name__ == "__main__":
    if "KERAS_BACKEND" in os.environ:
        with tempfile.TemporaryDirectory() as scratch:
            measure(os.environ["KERAS_BACKEND"], Path(scratch))
    else:
        for name in BACKENDS:
            env = os.environ | {"KERAS_BACKEND": name, "TF_CPP_MIN_LOG_LEVEL": "3"}
            subprocess.run([sys.executable, __file__], env=env, check=True)
