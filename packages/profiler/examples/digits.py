"""Record a JAX training loop on the handwritten digits, and say why one step is slow."""

import argparse
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from sklearn.datasets import load_digits

from trainrig import profiler

BATCH = 128


def loss_of(params, images, labels):
    with jax.named_scope("hidden"):
        x = jax.nn.relu(images @ params["input"])
        x = jax.nn.relu(x @ params["hidden"])
    with jax.named_scope("head"):
        scores = jax.nn.log_softmax(x @ params["output"])
        return -jnp.take_along_axis(scores, labels[:, None], axis=1).mean()


@jax.jit
def train_step(params, images, labels):
    gradients = jax.grad(loss_of)(params, images, labels)
    with jax.named_scope("update"):
        return jax.tree.map(lambda p, g: p - 0.1 * g, params, gradients)


@profiler.trace_function
def batches(images, labels):
    # 1,797 digits leave a last batch of 5, whose new shape makes JAX compile again.
    for first in range(0, len(images), BATCH):
        yield images[first : first + BATCH], labels[first : first + BATCH]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path(), help="the folder for the files")
    out = parser.parse_args().out

    images, labels = load_digits(return_X_y=True)
    images = (images / 16).astype(np.float32)
    random = np.random.default_rng(0)
    shapes = {"input": (64, 512), "hidden": (512, 512), "output": (512, 10)}
    params = {k: jnp.asarray(random.normal(0, s[0] ** -0.5, s)) for k, s in shapes.items()}
    params = jax.block_until_ready(train_step(params, images[:BATCH], labels[:BATCH]))

    with profiler.record(out / "digits.xplane.pb") as recording:
        epochs = (batch for _ in range(2) for batch in batches(images, labels))
        for step, batch in enumerate(epochs):
            with profiler.StepTraceContext("train", step):
                params = profiler.wait(train_step(params, *batch))

    summary = profiler.summarize(recording.trace)
    (out / "profile.html").write_text(summary.to_html(), encoding="utf-8")
    findings, steps, *tables = summary.to_text(top=4).split("\n\n")
    print(findings, steps, *(table for table in tables if table.startswith("Scope")), sep="\n")
    print("All tables: profile.html, or `trainrig-profile summary digits.xplane.pb`")


if __name__ == "__main__":
    main()
