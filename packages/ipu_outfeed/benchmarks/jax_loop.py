"""The time of a training loop in plain JAX that enqueues each step's loss and predictions."""

import jax
import numpy as np

import benchlib
from trainrig.ipu_outfeed import OutfeedQueue, collect

STEPS, BATCH = 1024, 32


def training(enqueue):
    def objective(weights, x, y):
        logits = jax.nn.relu(x @ weights[0]) @ weights[1]
        loss = -(jax.nn.log_softmax(logits) * jax.nn.one_hot(y, 10)).sum(axis=1).mean()
        enqueue({"loss": loss, "logits": logits})
        return loss

    def step(weights, batch):
        gradients = jax.grad(objective)(weights, *batch)
        return jax.tree.map(lambda w, g: w - 0.01 * g, weights, gradients), None

    return lambda weights, batches: jax.lax.scan(step, weights, batches)[0]


def main():
    rng = np.random.default_rng(0)
    weights = [rng.standard_normal((64, width), np.float32) / 8 for width in (64, 10)]
    batches = rng.random((STEPS, BATCH, 64), np.float32), rng.integers(10, size=(STEPS, BATCH))
    arguments = jax.device_put((weights, batches))

    queue = OutfeedQueue()
    plain = jax.jit(training(lambda _: None))
    collected = jax.jit(collect(training(queue.enqueue)))
    with_callbacks = jax.jit(training(queue.enqueue))

    def by_collect():
        _, entries = jax.device_get(collected(*arguments))
        assert len(entries["logits"]) == STEPS

    def by_queue():
        jax.device_get(with_callbacks(*arguments))
        assert len(queue.dequeue()["logits"]) == STEPS

    variants = {
        "no entries": lambda: jax.device_get(plain(*arguments)),
        "collect": by_collect,
        "enqueue and dequeue": by_queue,
    }
    timings = benchlib.interleave(variants, rounds=21)
    rows = []
    for name, timing in timings.items():
        rows.append([name, timing, timing / timings["no entries"]])
    benchlib.print_setup("A loop in plain JAX", "jax")
    benchlib.print_table(["", "time", "against no entries"], rows)


if __name__ == "__main__":
    main()
