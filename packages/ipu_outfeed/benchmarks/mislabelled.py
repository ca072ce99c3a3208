"""How well, and at what cost, `ExampleRanking` finds planted label errors, beside cleanlab.

Both get the same model and the same number of epochs. cleanlab needs predictions for examples that
a model has not seen, so it fits five, each on four fifths of the data.

`mislabelled.py quality` or `mislabelled.py cost` runs one half alone. The back end is JAX unless
KERAS_BACKEND names another.
"""

import os
import sys

os.environ.setdefault("KERAS_BACKEND", "jax")

import keras
import numpy as np
from cleanlab.filter import find_label_issues
from cleanlab.rank import get_label_quality_scores
from sklearn import datasets
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import StratifiedKFold
from sklearn.preprocessing import scale

import benchlib
from trainrig.ipu_outfeed import ExampleRanking, numbered

EPOCHS, FOLDS = 20, 5


def digits():
    x, y = datasets.load_digits(return_X_y=True)
    return x / 16, y


def breast_cancer():
    x, y = datasets.load_breast_cancer(return_X_y=True)
    return scale(x), y


def overlapping():
    """Six classes of unequal size that no model separates fully."""
    weights = [0.35, 0.25, 0.15, 0.1, 0.1, 0.05]
    x, y = datasets.make_classification(
        2000, 24, n_informative=12, n_classes=6, n_clusters_per_class=1, class_sep=1.5,
        weights=weights, flip_y=0, random_state=7,
    )  # fmt: skip
    return scale(x), y


def uniform(x, y, rows, rng):
    classes = y.max() + 1
    return (y[rows] + rng.integers(1, classes, len(rows))) % classes


def next_class(x, y, rows, rng):
    return (y[rows] + 1) % (y.max() + 1)


def look_alike(x, y, rows, rng):
    """The other class whose mean is nearest to the example, as a hasty labeller might pick."""
    means = np.stack([x[y == label].mean(axis=0) for label in range(y.max() + 1)])
    distances = np.linalg.norm(x[rows, None] - means, axis=-1)
    distances[np.arange(len(rows)), y[rows]] = np.inf
    return distances.argmin(axis=1)


# The data, the noise, its share, and the number of seeds.
CASES = [
    (digits, uniform, 0.05, 10),
    (digits, uniform, 0.0, 3),
    (digits, uniform, 0.2, 3),
    (digits, next_class, 0.1, 3),
    (digits, look_alike, 0.05, 3),
    (breast_cancer, uniform, 0.05, 3),
    (breast_cancer, uniform, 0.0, 3),
    (overlapping, uniform, 0.1, 3),
    (overlapping, uniform, 0.0, 3),
]


class Trainer:
    """One compiled model that each fit starts afresh, so that compiling is never timed."""

    def __init__(self, x, y):
        hidden, head = (
            keras.layers.Dense(128, "relu"),
            keras.layers.Dense(int(y.max() + 1), "softmax"),
        )
        self.model = keras.Sequential([keras.Input(x.shape[1:]), hidden, head])
        optimizer = keras.optimizers.Adam(3e-3)
        self.model.compile(optimizer, "sparse_categorical_crossentropy", steps_per_execution=8)
        optimizer.build(self.model.trainable_variables)
        self.optimizer_start = [variable.numpy() for variable in optimizer.variables]

    def fit(self, x, y, seed, callbacks=()):
        for number, layer in enumerate(self.model.layers):
            kernel = keras.initializers.GlorotUniform(2 * seed + number)(layer.kernel.shape)
            layer.set_weights([kernel, np.zeros(layer.bias.shape)])
        self.model.optimizer.set_weights(self.optimizer_start)
        self.model.fit(x, y, epochs=EPOCHS, callbacks=list(callbacks), verbose=0)

    def by_ranking(self, x, y, seed):
        """Return a score that is low for suspects, and whether each example is flagged."""
        ranking = ExampleRanking()
        self.fit(numbered(x), y, seed, [ranking])
        return ranking.scores()["aum"], np.isin(np.arange(len(y)), ranking.suspects())

    def by_cleanlab(self, x, y, seed):
        probabilities = np.zeros((len(y), y.max() + 1))
        for train, held_out in StratifiedKFold(FOLDS, shuffle=True, random_state=seed).split(x, y):
            self.fit(x[train], y[train], seed)
            probabilities[held_out] = self.model.predict(x[held_out], batch_size=512, verbose=0)
        flagged = find_label_issues(y, probabilities, n_jobs=1)
        return get_label_quality_scores(y, probabilities), flagged


def plant(x, truth, noise, share, seed):
    rng = np.random.default_rng(seed)
    rows = rng.choice(len(truth), round(share * len(truth)), replace=False)
    y = truth.copy()
    y[rows] = noise(x, truth, rows, rng)
    return y


def figures(scores, flagged, wrong):
    if not wrong.any():
        return [np.nan] * 4 + [flagged.mean()]
    top = wrong[np.argsort(scores)[: wrong.sum()]].mean()
    found = (flagged & wrong).sum()
    precision, recall = found / max(1, flagged.sum()), found / wrong.sum()
    return [roc_auc_score(wrong, -scores), top, precision, recall, flagged.mean()]


def quality():
    rows, trainers = [], {}
    for load, noise, share, seeds in CASES:
        x, truth = load()
        trainer = trainers[load] = trainers.get(load) or Trainer(x, truth)
        case = f"{load.__name__}, " + (f"{share:.0%} {noise.__name__}" if share else "clean")
        for name, find in (("ranking", trainer.by_ranking), ("cleanlab", trainer.by_cleanlab)):
            results = []
            for seed in range(seeds):
                y = plant(x, truth, noise, share, seed)
                results.append(figures(*find(x, y, seed), y != truth))
            means = zip(np.mean(results, axis=0), [".4f", ".3f", ".3f", ".3f", ".2%"], strict=True)
            cells = ["" if np.isnan(mean) else format(mean, style) for mean, style in means]
            rows.append([case.replace("_", " "), name, *cells])
    benchlib.print_setup("Planted label errors", "keras", keras.backend.backend(), "cleanlab")
    header = ["", "", "AUROC", "precision of the top n", "precision", "recall", "flagged"]
    benchlib.print_table(header, rows)


def cost():
    x, truth = digits()
    y, trainer = plant(x, truth, uniform, 0.05, seed=0), Trainer(x, truth)
    variants = {
        "plain fit": lambda: trainer.fit(x, y, 0),
        "ranking": lambda: trainer.by_ranking(x, y, 0),
        "cleanlab": lambda: trainer.by_cleanlab(x, y, 0),
    }
    timings = benchlib.interleave(variants, rounds=21)
    rows = []
    for name, timing in timings.items():
        rows.append([name, timing, timing / timings["plain fit"]])
    benchlib.print_setup("The cost of finding them", "keras", keras.backend.backend(), "cleanlab")
    benchlib.print_table(["", "time", "in plain fits"], rows)


if __name__ == "__main__":
    for part in (quality, cost):
        if part.__name__ in sys.argv[1:] or not sys.argv[1:]:
            part()
