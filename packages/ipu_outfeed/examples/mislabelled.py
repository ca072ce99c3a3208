"""Finds mislabelled digits by their loss, averaged over one ordinary training run."""

import keras
import numpy as np
from sklearn.datasets import load_digits

from trainrig.ipu_outfeed import Recorder

EPOCHS, PLANTED = 12, 40

rng = np.random.default_rng(0)
images, labels = load_digits(return_X_y=True)
wrong = rng.choice(len(labels), PLANTED, replace=False)
labels[wrong] = (labels[wrong] + rng.integers(1, 10, PLANTED)) % 10

# The model ignores the input "row", which tells the samples apart however they are shuffled.
keras.utils.set_random_seed(0)
image, row = keras.Input((64,), name="image"), keras.Input((), dtype="int32", name="row")
hidden = keras.layers.Lambda(lambda pair: pair[0], output_shape=(64,))([image, row])
hidden = keras.layers.Dense(64, activation="gelu")(hidden)
model = keras.Model({"image": image, "row": row}, keras.layers.Dense(10, "softmax")(hidden))
model.compile(
    keras.optimizers.Adam(3e-3), "sparse_categorical_crossentropy", steps_per_execution=32
)

total = np.zeros(len(labels))


def add(step):
    total[step.values["x"]["row"]] += step.values["per_sample_loss"]


recorder = Recorder("x", "per_sample_loss", on_step=add)
x = {"image": images / 16, "row": np.arange(len(labels))}
model.fit(x, labels, epochs=EPOCHS, callbacks=[recorder], verbose=0)

suspects = np.argsort(-total)[:PLANTED]
print(f"{PLANTED} of {len(labels)} labels were changed")
print(f"{np.isin(suspects, wrong).sum()} of the {PLANTED} highest mean losses are among them")
