"""The main path of ipu_outfeed, on the JAX platform named by the argument.

Keras's `fit` is checked too, if Keras is installed.
"""

import importlib.util
import os
import sys

import jax
import numpy as np

from trainrig import ipu_outfeed

STEPS = 200


def compiled_loop():
    def step(count, _):
        queue.enqueue({"count": count, "row": count * jax.numpy.ones(1000)})
        return count + 1, None

    with ipu_outfeed.OutfeedQueue() as queue:
        jax.jit(lambda count: jax.lax.scan(step, count, length=STEPS))(0.0)
        got = queue.dequeue()
    np.testing.assert_array_equal(got["count"], np.arange(STEPS))
    np.testing.assert_array_equal(got["row"][:, -1], np.arange(STEPS))


def keras_fit():
    os.environ["KERAS_BACKEND"] = "jax"
    import keras

    targets = np.arange(STEPS, dtype="float32")
    model = keras.Sequential([keras.layers.Dense(1, kernel_initializer="zeros")])
    model.compile(keras.optimizers.SGD(0.0), "mse", jit_compile=True, steps_per_execution=16)
    recorder = ipu_outfeed.Recorder("loss")
    options = {"batch_size": 1, "shuffle": False, "verbose": 0, "callbacks": [recorder]}
    model.fit(np.ones((STEPS, 1)), targets, **options)
    np.testing.assert_array_equal(recorder.train["loss"], targets**2)


if __name__ == "__main__":
    jax.config.update("jax_default_device", jax.devices(sys.argv[1])[0])
    compiled_loop()
    if importlib.util.find_spec("keras"):
        keras_fit()
    else:
        print("Keras is not installed, so only the queue under jax.jit was checked.")
