"""Catches the exact step and batch of a loss spike, inside an execution of 32 steps."""

import collections

import keras
import numpy as np

from trainrig.ipu_outfeed import Recorder

BATCH, CORRUPT_ROW = 16, 2731

rng = np.random.default_rng(0)
x = rng.standard_normal((4096, 8), np.float32)
y = x.sum(axis=1) + rng.standard_normal(len(x), np.float32)
x[CORRUPT_ROW] *= 1000  # a reading in the wrong unit

keras.utils.set_random_seed(0)
model = keras.Sequential([keras.Input((8,)), keras.layers.Dense(1)])
model.compile(keras.optimizers.Adam(0.05), "mse", steps_per_execution=32)
recent = collections.deque(maxlen=20)


def watch(step):
    loss = step.values["loss"]
    if len(recent) == recent.maxlen and not loss < 20 * np.median(recent):
        position = step.values["per_sample_loss"].argmax()
        print(f"Epoch {step.epoch}, batch {step.batch}: loss {loss:.0f}")
        print(f"Usual loss {np.median(recent):.1f}, gradient norm {step.values['grad_norm']:.0f}")
        print(f"Row {step.batch * BATCH + position} is {step.values['x'][position].round()}")
        model.stop_training = True  # takes effect at the end of this execution
    recent.append(loss)


recorder = Recorder("loss", "grad_norm", "per_sample_loss", "x", on_step=watch)
model.fit(x, y, batch_size=BATCH, shuffle=False, callbacks=[recorder], verbose=0)
