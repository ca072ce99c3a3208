"""Data whose label is its row, so that a row that has gone astray shows."""

import numpy as np
from numpy.testing import assert_array_equal

from trainrig.ipu_outfeed import Recorder

from ..keras_models import MANY, counting, zero_model

COUNT = 22
X, Y = counting(COUNT)
NAMES = np.array([f"photos/№ {row}.png" for row in range(COUNT)])


def fit(data, *labels, ids=None, each_once=True, model=None, **options):
    """Train for two epochs, check each row against its label, and return the labels in order."""
    recorder = Recorder("row", "y_true")
    model = model or zero_model(steps_per_execution=min(MANY, 2))
    options = {"shuffle": False, "epochs": 2, "verbose": 0} | options
    model.fit(data, *labels, callbacks=[recorder], **options)
    order = np.concatenate(recorder.train["y_true"]).ravel().astype(int)
    assert_array_equal(np.concatenate(recorder.train["row"]), order if ids is None else ids[order])
    if each_once:
        assert sorted(order) == sorted(2 * list(range(COUNT)))
    return order
