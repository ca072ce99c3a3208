"""Writes what a user of the installed release might have stored, into the current folder.

Run it once for each release, in an empty folder named for the version. Never write a folder again:
its files stand for those that users still have. Use the oldest supported Keras, which cannot load
the models that later ones save.
"""

import pickle
from pathlib import Path

import keras
import numpy as np

from trainrig import ipu_outfeed as outfeed

X = np.ones((3, 1), np.float32)
Y = np.arange(3, dtype=np.float32)[:, None]
FIT = {"batch_size": 2, "shuffle": False, "verbose": 0, "validation_data": (X[:1], Y[2:])}


def zero_model(loss="mse", metrics=()):
    """Return a model that outputs 0 and never learns, so its squared error is the label squared."""
    dense = keras.layers.Dense(1, kernel_initializer="zeros")
    model = keras.Sequential([keras.Input((1,)), dense])
    model.compile(keras.optimizers.SGD(0.0), loss, metrics=list(metrics))
    return model


def store(name, value):
    Path(f"{name}.pickle").write_bytes(pickle.dumps(value))


def write_recorders():
    steps = []
    keeping = outfeed.Recorder("loss", "y_true")
    names = ("loss", "grad_norm", "y_true", "sample_weight")
    streaming = outfeed.Recorder(*names, csv="steps.csv", npz="shards")
    callbacks = [keeping, streaming, outfeed.Recorder("loss", "y_true", on_step=steps.append)]
    zero_model().fit(X, Y, callbacks=callbacks, **FIT)
    store("keeping_recorder", keeping)
    store("streaming_recorder", streaming)
    store("steps", steps)


def write_queue_types():
    store("modes", list(outfeed.OutfeedMode))
    try:
        outfeed.OutfeedQueue(max_bytes=1).enqueue(1.0)
    except outfeed.OutfeedFullError as error:
        store("full_error", error)


def write_model_with_wrapped_loss():
    queue = outfeed.OutfeedQueue()
    loss = outfeed.wrap_loss_in_enqueuer(keras.losses.MeanSquaredError, queue)
    metric = outfeed.wrap_metric_in_enqueuer(keras.metrics.MeanAbsoluteError, queue)
    model = zero_model(loss(reduction="sum"), [metric()])
    with outfeed.attach(model):
        model.fit(X, Y, **FIT)
        model.save("wrapped_loss.keras")


def write_ranking_and_stop():
    """These, and the quantities here, are new in 0.2.0."""
    ranking, stop = outfeed.ExampleRanking(), outfeed.StopOnNaN()
    recorder = outfeed.Recorder("row", "layers", "iteration", npz="numbered_shards")
    x, options = outfeed.numbered(X, ["a", "b", "c"]), FIT | {"validation_data": None}
    zero_model().fit(x, Y, callbacks=[ranking, recorder], **options)
    zero_model().fit(x, np.where(Y == 2, np.nan, Y), callbacks=[stop], **options)
    store("ranking", ranking)
    store("stop", stop)


if __name__ == "__main__":
    write_recorders()
    write_ranking_and_stop()
    write_queue_types()
    write_model_with_wrapped_loss()
    # Functions and classes pickle as the path of the module that defines them.
    store("public_names", {name: getattr(outfeed, name) for name in outfeed.__all__})
