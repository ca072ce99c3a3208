"""Steps per second of `fit` while capturing each step's loss and predictions.

Runs every back end in a process of its own, or only the one that KERAS_BACKEND names.
"""

import os
import subprocess
import sys

import benchlib

BATCH, MANY = 32, 32
# Steps in one timed fit, and rounds.
BACKENDS = {"jax": (4096, 15), "tensorflow": (1024, 9), "torch": (128, 25)}


def measure(backend):
    import keras
    import numpy as np

    from trainrig import ipu_outfeed as outfeed

    steps, rounds = BACKENDS[backend]
    rng = np.random.default_rng(0)
    x, y = rng.random((steps * BATCH, 64), np.float32), rng.integers(10, size=steps * BATCH)
    crossentropy = keras.losses.SparseCategoricalCrossentropy

    class Exposing(keras.Sequential):
        """The usual workaround: put the predictions in the logs, and read them at every step."""

        def compute_metrics(self, x, y, y_pred, sample_weight=None):
            return super().compute_metrics(x, y, y_pred, sample_weight) | {"y_pred": y_pred}

    def build(loss=crossentropy, steps_per_execution=MANY, model_class=keras.Sequential):
        layers = [keras.layers.Dense(64, "relu"), keras.layers.Dense(10, "softmax")]
        model = model_class([keras.Input((64,)), *layers])
        compiled = backend != "torch"
        model.compile("adam", loss(), jit_compile=compiled, steps_per_execution=steps_per_execution)
        return model

    def fit(model, *callbacks):
        model.fit(x, y, batch_size=BATCH, shuffle=False, verbose=0, callbacks=list(callbacks))

    losses, preds = outfeed.OutfeedQueue(), outfeed.OutfeedQueue()
    loss = outfeed.wrap_loss_in_enqueuer(crossentropy, losses)
    wrapped = build(outfeed.wrap_loss_in_pred_enqueuer(loss, preds))
    outfeed.attach(wrapped)
    plain, recorded, stepwise = build(), build(), build(crossentropy, 1, Exposing)

    def with_recorder():
        fit(recorded, recorder := outfeed.Recorder("loss", "y_pred"))
        assert len(recorder.train["y_pred"]) == steps

    def with_queues():
        fit(wrapped)
        assert len(losses.dequeue()) == len(preds.dequeue()) == steps

    def with_callback():
        seen = []

        def keep(batch, logs):
            seen.append((logs["loss"], keras.ops.convert_to_numpy(logs["y_pred"])))

        fit(stepwise, keras.callbacks.LambdaCallback(on_train_batch_end=keep))
        assert len(seen) == steps

    base, callback = "no capture", "one step per execution, callback"
    variants = {
        base: lambda: fit(plain),
        "Recorder": with_recorder,
        "wrappers and attach": with_queues,
        callback: with_callback,
    }
    timings = benchlib.interleave(variants, rounds=rounds)
    rows = []
    for name, timing in timings.items():
        free, faster = timings[base] / timing, timings[callback] / timing
        rows.append([name, f"{steps / timing.median:,.0f}", free, faster])
    benchlib.print_setup(f"Outfeed on {backend}", "keras", backend)
    benchlib.print_table(["", "steps/s", "against no capture", "against the callback"], rows)


if __name__ == "__main__":
    if "KERAS_BACKEND" in os.environ:
        measure(os.environ["KERAS_BACKEND"])
    else:
        for name in BACKENDS:
            env = os.environ | {"KERAS_BACKEND": name, "TF_CPP_MIN_LOG_LEVEL": "3"}
            subprocess.run([sys.executable, __file__], env=env, check=True)
