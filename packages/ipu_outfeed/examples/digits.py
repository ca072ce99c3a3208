"""The true loss of every step of a compiled Keras fit, and the digits it finds hardest."""

import argparse
import os
from pathlib import Path

os.environ["KERAS_BACKEND"] = "tensorflow"
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

import keras
import numpy as np
from matplotlib.figure import Figure
from sklearn.datasets import load_digits

from trainrig import ipu_outfeed as outfeed

EPOCHS, BATCH, STEPS_PER_EXECUTION, SHOWN_DIGITS = 10, 16, 32, 10


class ShownLoss(keras.callbacks.Callback):
    """Collects what Keras itself reports: one running mean per execution."""

    def __init__(self):
        super().__init__()
        self.steps, self.losses = [], []

    def on_epoch_begin(self, epoch, logs=None):
        self.epoch = epoch

    def on_train_batch_end(self, batch, logs=None):
        per_epoch = self.params["steps"]
        self.steps.append(self.epoch * per_epoch + min(batch, per_epoch - 1))
        self.losses.append(logs["loss"])


def draw(path, losses, shown, hardest):
    figure = Figure(figsize=(9, 5.8), layout="constrained")
    top, bottom = figure.subfigures(2, height_ratios=[2.2, 1])
    axes = top.subplots()
    axes.plot(losses, linewidth=0.7, label=f"true loss of each step ({len(losses)} values)")
    label = f"running mean that Keras shows ({len(shown.losses)} values)"
    axes.plot(shown.steps, shown.losses, "o-", markersize=4, label=label)
    axes.set(xlabel="training step", ylabel="loss", yscale="log")
    axes.set_title(f"One fit with jit_compile=True and steps_per_execution={STEPS_PER_EXECUTION}")
    axes.legend(frameon=False)
    axes.spines[["top", "right"]].set_visible(False)
    bottom.suptitle("The hardest digits of the last epoch")
    for axes, (image, label, guess, loss) in zip(
        bottom.subplots(1, len(hardest)), hardest, strict=True
    ):
        axes.imshow(image.reshape(8, 8), cmap="gray_r", aspect="auto")
        axes.set(xticks=[], yticks=[])
        axes.set_xlabel(f"label {label}\npredicted {guess}\nloss {loss:.1f}", fontsize=8)
    figure.savefig(path, dpi=100)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path(), help="the folder for the files")
    out = parser.parse_args().out
    out.mkdir(parents=True, exist_ok=True)

    x, y = load_digits(return_X_y=True)
    keras.utils.set_random_seed(0)
    hidden = keras.layers.Dense(64, activation="gelu")
    model = keras.Sequential([keras.Input((64,)), hidden, keras.layers.Dense(10)])
    accuracies = outfeed.OutfeedQueue()
    accuracy = outfeed.wrap_metric_in_enqueuer(keras.metrics.SparseCategoricalAccuracy, accuracies)
    model.compile(
        keras.optimizers.Adam(3e-3),
        keras.losses.SparseCategoricalCrossentropy(from_logits=True),
        metrics=[accuracy()],
        jit_compile=True,
        steps_per_execution=STEPS_PER_EXECUTION,
    )
    (table := out / "steps.csv").unlink(missing_ok=True)  # a recorder adds to what is there
    names = "loss", "grad_norm", "per_sample_loss", "x", "y_true", "y_pred"
    recorder, shown = outfeed.Recorder(*names, csv=table, keep=True), ShownLoss()
    with outfeed.attach(model):
        model.fit(
            x / 16, y, batch_size=BATCH, epochs=EPOCHS, callbacks=[recorder, shown], verbose=0
        )

    losses = np.array(recorder.train["loss"])
    per_epoch = len(losses) // EPOCHS
    images, labels, logits, errors = (
        np.concatenate(recorder.train[name][-per_epoch:])
        for name in ("x", "y_true", "y_pred", "per_sample_loss")
    )
    worst = np.argsort(-errors)[:SHOWN_DIGITS]
    hardest = [(images[i], labels[i], logits[i].argmax(), errors[i]) for i in worst]
    draw(path := out / "step_loss.png", losses, shown, hardest)

    last = losses[-per_epoch:]
    print(
        f"Keras on TensorFlow with XLA, {STEPS_PER_EXECUTION} steps per execution, {EPOCHS} epochs"
    )
    print(
        f"Keras showed {len(shown.losses)} running means; the recorder has all {len(losses)} steps"
    )
    print(f"Last epoch: Keras showed a loss of {shown.losses[-1]:.4f}")
    print(f"  the mean of its {len(errors)} recorded per-sample losses is {errors.mean():.4f}")
    print(f"  the steps' true losses ran from {last.min():.4f} to {last.max():.4f}")
    perfect = (accuracies.dequeue()[-per_epoch:] == 1).sum()
    print(
        f"  a queue on the accuracy metric shows {perfect} of {per_epoch} batches with no mistake"
    )
    norms = np.array(recorder.train["grad_norm"])
    print(f"Largest gradient norm: {norms.max():.2f}, at step {norms.argmax()}")
    print("Hardest digits: " + ", ".join(f"{a} read as {b}" for _, a, b, _ in hardest[:5]))
    print(f"Wrote {path} and {table}")


if __name__ == "__main__":
    main()
