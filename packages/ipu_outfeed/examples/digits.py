"""Finds the mislabelled digits during one ordinary fit, and draws them."""

import argparse
import os
from pathlib import Path

os.environ.setdefault("KERAS_BACKEND", "jax")

import keras
import numpy as np
from matplotlib.figure import Figure
from sklearn.datasets import load_digits

from trainrig.ipu_outfeed import ExampleRanking, numbered

EPOCHS, SPOILT, SHOWN = 20, 90, 10


def draw(path, ranking, images):
    figure = Figure(figsize=(9, 5.6), layout="constrained")
    top, bottom = figure.subfigures(2, height_ratios=[2.6, 1])
    ranking.plot(top.subplots())
    bottom.suptitle("The most suspect examples")
    scores = ranking.scores()
    for axes, row in zip(bottom.subplots(1, SHOWN), ranking.suspects(SHOWN), strict=True):
        axes.imshow(images[row].reshape(8, 8), cmap="gray_r")
        axes.set(xticks=[], yticks=[])
        label, suggested = scores["label"][row], scores["suggested_label"][row]
        axes.set_xlabel(f"labelled {label}\nlooks like {suggested}", fontsize=8)
    figure.savefig(path, dpi=100)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path(), help="the folder for the picture")
    out = parser.parse_args().out
    out.mkdir(parents=True, exist_ok=True)

    images, truth = load_digits(return_X_y=True)
    rng = np.random.default_rng(0)
    spoilt = rng.choice(len(truth), SPOILT, replace=False)
    labels = truth.copy()
    labels[spoilt] = (labels[spoilt] + rng.integers(1, 10, SPOILT)) % 10

    keras.utils.set_random_seed(0)
    layers = [keras.layers.Dense(128, "relu"), keras.layers.Dense(10, "softmax")]
    model = keras.Sequential([keras.Input((64,)), *layers])
    optimizer = keras.optimizers.Adam(3e-3)
    model.compile(optimizer, "sparse_categorical_crossentropy", steps_per_execution=8)
    ranking = ExampleRanking()
    model.fit(numbered(images / 16), labels, epochs=EPOCHS, callbacks=[ranking], verbose=0)

    suspects = ranking.suspects()
    found = suspects[np.isin(suspects, spoilt)]
    corrected = ranking.scores()["suggested_label"][found] == truth[found]
    draw(path := out / "mislabelled.png", ranking, images)
    print(f"Spoilt {SPOILT} of the {len(labels):,} labels, and trained once, for {EPOCHS} epochs")
    print(f"The ranking has {len(suspects)} suspects, and {len(found)} of them were spoilt")
    print(f"For {corrected.sum()} of those, the suggested label is the true one")
    print(f"Wrote {path}")


if __name__ == "__main__":
    main()
