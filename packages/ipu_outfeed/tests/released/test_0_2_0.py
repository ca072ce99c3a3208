"""What release 0.2.0 was the first to store opens whole.

`write.py` made the files, from the rows "a", "b" and "c" with the labels 0, 1 and 2, in batches of
two, with a model that outputs 0. For the stop, the last label was NaN.
"""

import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

from trainrig import ipu_outfeed as outfeed

from ..keras_models import QUIET, zero_model

STORED = Path(__file__).with_name("0.2.0")


def load(name):
    return pickle.loads((STORED / f"{name}.pickle").read_bytes())


def test_a_ranking_has_its_scores_and_adds_to_them():
    ranking = load("ranking")
    assert ranking.scores()["mean_loss"].tolist() == [0, 1, 4]
    x = outfeed.numbered(np.ones((1, 1)), ["d"])
    zero_model().fit(x, np.full((1, 1), 3.0), callbacks=[ranking], **QUIET)
    scores = ranking.scores()
    assert (scores["row"].tolist(), scores["mean_loss"].tolist()) == (list("abcd"), [0, 1, 4, 9])


def test_a_stop_has_its_report():
    report = load("stop").report
    assert (report.step, report.stage, report.rows) == (1, "loss", ["c"])


def test_shards_have_rows_and_layers():
    steps = [step.values for step in outfeed.read_shards(STORED / "numbered_shards")]
    assert [step["row"].tolist() for step in steps] == [["a", "b"], ["c"]]
    assert [step["iteration"] for step in steps] == [0, 1]
    norms = [layer["grad_norm"] for step in steps for layer in step["layers"].values()]
    assert_allclose(norms, np.sqrt([2, 32]), rtol=1e-6)


def test_a_shard_says_that_another_followed_it(tmp_path):
    shutil.copy(STORED / "shards" / "steps-000000.npz", tmp_path)
    with pytest.warns(RuntimeWarning, match=r"lacks steps-000001\.npz"):
        assert len(list(outfeed.read_shards(tmp_path))) == 2
