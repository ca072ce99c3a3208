"""Budget a training step on the handwritten digits, remove its largest cause, and measure again."""

import argparse
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from scipy import ndimage
from sklearn.datasets import load_digits

from trainrig import profiler

BATCH, STEPS = 128, 30


def loss_of(params, images, labels):
    x = jax.nn.relu(images @ params["input"])
    x = jax.nn.relu(x @ params["hidden"])
    scores = jax.nn.log_softmax(x @ params["output"])
    return -jnp.take_along_axis(scores, labels[:, None], axis=1).mean()


@jax.jit
def train_step(params, images, labels):
    gradients = jax.grad(loss_of)(params, images, labels)
    return jax.tree.map(lambda p, g: p - 0.1 * g, params, gradients)


def rotated_batches(digits):
    """Yield batches in which each digit is turned by its own small angle."""
    random = np.random.default_rng(0)
    for _ in range(STEPS):
        chosen = random.choice(len(digits.images), BATCH)
        images = [
            ndimage.rotate(image / 16, random.uniform(-15, 15), reshape=False)
            for image in digits.images[chosen]
        ]
        yield np.array(images, np.float32).reshape(BATCH, 64), digits.target[chosen]


def profile(params, batches, path):
    """Train on an iterator of batches, and return the summary of those steps."""
    with profiler.record(path) as recording:
        for step in range(STEPS):
            with profiler.StepTraceContext("train", step):
                with profiler.TraceContext("load"):
                    batch = next(batches)
                params = profiler.wait(train_step(params, *batch))
    return profiler.summarize(recording.trace)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path(), help="the folder for the files")
    out = parser.parse_args().out

    digits = load_digits()
    random = np.random.default_rng(0)
    shapes = {"input": (64, 1024), "hidden": (1024, 1024), "output": (1024, 10)}
    params = {k: jnp.asarray(random.normal(0, s[0] ** -0.5, s)) for k, s in shapes.items()}
    prepared = list(rotated_batches(digits))
    params = train_step(params, *prepared[0])  # compile before recording

    before = profile(params, rotated_batches(digits), out / "digits.xplane.pb")
    (out / "profile.html").write_text(before.to_html(), encoding="utf-8")
    budget, findings, *_ = before.to_text().split("\n\n")
    print("A JAX loop that rotates each digit as it loads it.", budget, findings, sep="\n\n")

    after = profile(params, iter(prepared), out / "digits-prepared.xplane.pb")
    predicted_us = next(row["step_us"] for row in before.what_if if row["cause"] == "input")
    measured_us = sum(row["us"] for row in after.budget)
    print("\nWaiting for each step keeps the next load from overlapping it: see `host_sync`.")
    print(f"The budget predicts {predicted_us / 1000:.1f} ms a step without `input`.")
    print(f"With the digits rotated beforehand, a step takes {measured_us / 1000:.1f} ms.")
    print("Every table is in profile.html.")


if __name__ == "__main__":
    main()
