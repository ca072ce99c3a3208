"""Runs a model on two replicas, and pickles what each queue and a recorder received.

Usage: replica_worker.py ENGINE FOLDER RANK [ADDRESS ADDRESS]
"""

import contextlib
import gc
import json
import os
import pickle
import sys
import warnings
from pathlib import Path

import numpy as np

from trainrig import ipu_outfeed as outfeed

# This process is short-lived, and spends most of its time on imports and tracing.
gc.disable()
for unused in {"tensorflow", "jax"} - {os.environ["KERAS_BACKEND"]}:
    sys.modules[unused] = None

import keras  # noqa: E402


def start(engine, folder, rank, addresses):
    """Return a function that gives the scope to build models in."""
    if engine == "data_parallel":
        keras.distribution.set_distribution(keras.distribution.DataParallel())
        return contextlib.nullcontext
    if engine == "ddp":
        import torch.distributed as dist

        dist.init_process_group("gloo", (folder / "store").as_uri(), rank=rank, world_size=2)
        return contextlib.nullcontext
    import tensorflow as tf

    if engine == "mirrored":
        cpus = [tf.config.LogicalDeviceConfiguration()] * 2
        tf.config.set_logical_device_configuration(tf.config.list_physical_devices("CPU")[0], cpus)
        return tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]).scope
    task = {"type": "worker", "index": rank}
    os.environ["TF_CONFIG"] = json.dumps({"cluster": {"worker": addresses}, "task": task})
    return tf.distribute.MultiWorkerMirroredStrategy().scope


def batches(engine, rank, *labels, numbered=False):
    """Return a dataset with one global batch for each list of labels."""
    columns = [np.array(batch, np.float32)[:, None] for batch in labels]
    if engine == "ddp":
        columns = [np.array_split(column, 2)[rank] for column in columns]
    pairs = [(np.ones_like(column), column) for column in columns]
    if numbered:  # the row is ten times the label, or 990 for a NaN
        ids = [10 * np.nan_to_num(y[:, 0], nan=99).astype(int) for _, y in pairs]
        pairs = [(outfeed.numbered(x, rows), y) for (x, y), rows in zip(pairs, ids, strict=True)]
    if keras.backend.backend() != "tensorflow":
        return (pair for pair in pairs)
    import tensorflow as tf

    options = tf.data.Options()
    options.experimental_distribute.auto_shard_policy = tf.data.experimental.AutoShardPolicy.DATA
    signature = tf.nest.map_structure(
        lambda x: tf.TensorSpec((None, x.shape[1]), x.dtype), pairs[0]
    )
    dataset = tf.data.Dataset.from_generator(lambda: pairs, output_signature=signature)
    return dataset.with_options(options)


class MultiWorkerModel(keras.Sequential):
    """Gets round two faults of Keras 3.16's own, without which no multi-worker fit runs."""

    def _maybe_symbolic_build(self, **_):  # Keras cannot reduce a tuple of distributed values
        with self.distribute_strategy.scope():
            self._symbolic_build(data_batch=(np.zeros((1, 1), np.float32),) * 2)

    def train_step(self, data):  # Keras averages each log over an axis that scalars lack
        return {name: value[None] for name, value in super().train_step(data).items()}


def build(scope, loss, metrics=(), rate=0.0, accumulation=None):
    with scope():
        dense = keras.layers.Dense(1, kernel_initializer="zeros", use_bias=False)
        model_class = MultiWorkerModel if "TF_CONFIG" in os.environ else keras.Sequential
        model = model_class([keras.Input((1,)), dense])
        optimizer = keras.optimizers.SGD(rate, gradient_accumulation_steps=accumulation)
        # Keras itself fails with more steps per execution under a TensorFlow strategy.
        steps = 1 if keras.backend.backend() == "tensorflow" else 2
        metrics = [metric() for metric in metrics]
        model.compile(optimizer, loss(), metrics=metrics, steps_per_execution=steps)
    return model


def run_callbacks(engine, rank, scope):
    """Rank, record and guard at once. The NaN is in the second replica's part of the third step."""
    model = build(scope, keras.losses.MeanSquaredError, [keras.metrics.MeanAbsoluteError], 0.25)
    model.fit(batches(engine, rank, [0, 0], [0, 0]), shuffle=False, verbose=0)  # to build it
    recorder = outfeed.Recorder("row", "layers", "mean_absolute_error")
    ranking, stop = outfeed.ExampleRanking(), outfeed.StopOnNaN()
    data = batches(engine, rank, [1, 3], [4, 6], [7, np.nan], [8, 9], numbered=True)
    model.fit(data, shuffle=False, verbose=0, callbacks=[recorder, ranking, stop])
    with warnings.catch_warnings(action="ignore"):  # of the NaN
        found = {"scores": ranking.scores(), "report": stop.report}
    return dict(recorder.train) | found | {"weights": model.get_weights()}


def main(engine, folder, rank, *addresses):
    folder, rank = Path(folder), int(rank)
    scope = start(engine, folder, rank, addresses)
    queues = {name: outfeed.OutfeedQueue() for name in ("mean", "labels", "error")}
    mse, mae = keras.losses.MeanSquaredError, keras.metrics.MeanAbsoluteError
    loss = outfeed.wrap_loss_in_allreduce_enqueuer(mse, queues["mean"], 2)
    loss = outfeed.wrap_loss_in_label_enqueuer(loss, queues["labels"])
    metric = outfeed.wrap_metric_in_allreduce_enqueuer(mae, queues["error"], 2)
    results = {}

    def run(name, model, *labels):
        recorder = outfeed.Recorder(
            "loss", "y_true", "grad_norm", csv=folder / f"{name}.csv", keep=True
        )
        callbacks = [] if name in ("bare", "plain") else [recorder]
        model.fit(batches(engine, rank, *labels), shuffle=False, verbose=0, callbacks=callbacks)
        results[name] = {key: list(queue) for key, queue in queues.items()}
        results[name] |= dict(recorder.train) | {"weights": model.get_weights()}

    model = build(scope, loss, [metric])
    run("bare", model, [0, 1], [2, 3])
    outfeed.attach(model)
    run("whole", model, [0, 1, 2, 3])
    run("halves", model, [0, 1], [2, 3])
    if engine != "data_parallel":  # Keras refuses a batch that its devices cannot split
        run("uneven", model, [0, 1, 2, 3], [1, 1, 5])
    if engine in ("mirrored", "multi_worker"):
        run("empty", model, [0, 1, 2, 3], [3])
    else:  # Keras cannot accumulate gradients under a TensorFlow strategy
        run("accumulated", build(scope, loss, accumulation=2), [0, 1], [2, 3])
    run("plain", build(scope, mse, rate=0.1), [0, 1], [2, 3])
    run("learning", build(scope, loss, rate=0.1), [0, 1], [2, 3])
    results["callbacks"] = run_callbacks(engine, rank, scope)
    (folder / f"{rank}.pickle").write_bytes(pickle.dumps(results))


if __name__ == "__main__":
    main(*sys.argv[1:])
