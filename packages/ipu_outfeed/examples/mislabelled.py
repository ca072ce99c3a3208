"""Finds mislabelled digits during one ordinary training run."""

import keras
import numpy as np
from sklearn.datasets import load_digits

from trainrig.ipu_outfeed import ExampleRanking, numbered

EPOCHS, PLANTED = 12, 40

rng = np.random.default_rng(0)
images, labels = load_digits(return_X_y=True)
wrong = rng.choice(len(labels), PLANTED, replace=False)
labels[wrong] = (labels[wrong] + rng.integers(1, 10, PLANTED)) % 10

keras.utils.set_random_seed(0)
model = keras.Sequential([keras.layers.Dense(64, "gelu"), keras.layers.Dense(10, "softmax")])
model.compile(
    keras.optimizers.Adam(3e-3), "sparse_categorical_crossentropy", steps_per_execution=32
)
ranking = ExampleRanking()
model.fit(numbered(images / 16), labels, epochs=EPOCHS, callbacks=[ranking], verbose=0)

suspects = ranking.suspects()
print(f"{len(suspects)} of {len(labels)} labels are suspect")
print(f"{np.isin(suspects, wrong).sum()} of the {PLANTED} that were changed are among them")
