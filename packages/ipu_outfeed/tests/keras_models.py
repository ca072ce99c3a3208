"""Small models for the tests that run once for each value of KERAS_BACKEND."""

import keras
import numpy as np
from numpy.testing import assert_array_equal

BACKEND = keras.backend.backend()
MSE = keras.losses.MeanSquaredError
# Before 3.16, Keras on torch takes one step per execution only.
MANY = 1 if BACKEND == "torch" and keras.__version__ < "3.16" else 32
# The usual way to run on each back end; torch.compile takes several seconds for each model.
FAST = {"jit_compile": BACKEND != "torch", "steps_per_execution": MANY}
QUIET = {"verbose": 0, "shuffle": False}


def zero_model(loss="mse", layers=(), model_class=keras.Sequential, **options):
    """Return a model that outputs 0 and never learns, so its squared error is the label squared."""
    dense = keras.layers.Dense(1, kernel_initializer="zeros")
    model = model_class([keras.Input((1,)), *layers, dense])
    model.compile(keras.optimizers.SGD(0.0), loss, **(FAST | options))
    return model


def counting(samples):
    """Return inputs and labels that are both 0, 1, 2 and so on."""
    column = np.arange(samples, dtype=np.float32)[:, None]
    return column, column.copy()


def noise(samples, *shape, seed=0):
    return np.random.default_rng(seed).standard_normal((samples, *shape), np.float32)


def assert_same_weights(model, reference):
    for got, expected in zip(model.get_weights(), reference.get_weights(), strict=True):
        assert_array_equal(got, expected, strict=True)


class Spy(keras.layers.Layer):
    """Enqueues its input."""

    def __init__(self, queue):
        super().__init__()
        self.send = queue.enqueue

    def call(self, x):
        self.send(x)
        return x


class SpyCell(keras.layers.SimpleRNNCell):
    """Enqueues its input through `send`, which the test sets."""

    def call(self, x, states, training=False):
        self.send(x)
        return super().call(x, states, training)
