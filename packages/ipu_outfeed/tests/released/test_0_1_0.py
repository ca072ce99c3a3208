"""What users stored with release 0.1.0 opens, and can be used as it could then.

`write.py` made the files: one epoch on the labels 0, 1 and 2 in batches of two, validated on the
label 2, with a model that outputs 0.
"""

import copy
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
import pytest
from numpy.testing import assert_equal

from trainrig import ipu_outfeed as outfeed
from trainrig.ipu_outfeed import Step

STORED = Path(__file__).with_name("0.1.0")
STREAMED = [
    Step("train", 0, 0, 0, {"loss": 0.5, "y_true": [[0], [1]], "sample_weight": None}),
    Step("train", 0, 1, 1, {"loss": 4.0, "y_true": [[2]], "sample_weight": None}),
    Step("validation", 0, 0, 0, {"loss": 4.0, "y_true": [[2]], "sample_weight": None}),
]


def load(name):
    return pickle.loads((STORED / f"{name}.pickle").read_bytes())


def fit_on_label_3(recorder):
    dense = keras.layers.Dense(1, kernel_initializer="zeros")
    model = keras.Sequential([keras.Input((1,)), dense])
    model.compile(keras.optimizers.SGD(0.0), "mse")
    model.fit(np.zeros((1, 1)), np.full((1, 1), 3.0), callbacks=[recorder], verbose=0)


@pytest.fixture
def earlier_run(tmp_path, monkeypatch):
    """Work in a folder that has the CSV file and the shards of the stored run."""
    shutil.copy(STORED / "steps.csv", tmp_path)
    shutil.copytree(STORED / "shards", tmp_path / "shards")
    monkeypatch.chdir(tmp_path)


def test_functions_and_classes_are_todays():
    stored = load("public_names")
    assert len(stored) == 14
    for name, value in stored.items():
        assert value is getattr(outfeed, name)


def test_a_mode_configures_a_queue():
    assert load("modes") == [outfeed.OutfeedMode.ALL, outfeed.OutfeedMode.LAST]
    queue = outfeed.OutfeedQueue(load("modes")[1])
    queue.enqueue(1)
    queue.enqueue(2)
    assert queue.dequeue() == 2


def test_an_error_can_be_raised_and_caught():
    with pytest.raises(outfeed.OutfeedFullError, match="needs 264 bytes, over its limit of 1;"):
        raise load("full_error")


def test_steps_have_their_fields():
    steps = load("steps")
    assert {type(step) for step in steps} == {Step}
    for step, expected in zip(steps, STREAMED, strict=True):
        assert step[:4] == expected[:4]
        assert_equal(step.values | {"sample_weight": None}, expected.values)


@pytest.mark.parametrize("duplicate", [lambda recorder: recorder, copy.deepcopy])
def test_a_recorder_has_its_steps_and_records_more(duplicate):
    recorder = duplicate(load("keeping_recorder"))
    assert_equal(dict(recorder.validation), {"loss": [4], "y_true": [[[2]]]})
    fit_on_label_3(recorder)
    assert recorder.train["loss"] == [0.5, 4, 9]
    assert_equal(recorder.train["y_true"], [[[0], [1]], [[2]], [[3]]])
    with pytest.raises(KeyError, match="not recorded in this phase"):
        recorder.train["y_pred"]


def test_shards_read_back():
    steps = list(outfeed.read_shards(STORED / "shards"))
    norms = [step.values.pop("grad_norm") for step in steps[:2]]
    np.testing.assert_allclose(norms, np.sqrt([2, 32]), rtol=1e-6)
    assert_equal(steps, STREAMED)
    assert {step.values["y_true"].dtype.name for step in steps} == {"float32"}


@pytest.mark.usefixtures("earlier_run")
@pytest.mark.parametrize("unpickled", [False, True], ids=["new recorder", "stored recorder"])
def test_a_later_run_adds_to_the_csv_file_and_the_shards(unpickled):
    recorder = outfeed.Recorder("loss", "grad_norm", csv="steps.csv", npz="shards")
    if unpickled:
        recorder = load("streaming_recorder")
    number = 2 if unpickled else 0  # a stored recorder counts on
    fit_on_label_3(recorder)

    before = (STORED / "steps.csv").read_text().splitlines()
    assert Path("steps.csv").read_text().splitlines() == [*before, f"train,0,0,{number},9.0,6.0"]
    steps = list(outfeed.read_shards("shards"))
    assert [step.values["loss"] for step in steps] == [0.5, 4, 4, 9]
    assert steps[-1][:4] == ("train", 0, 0, number)


def test_a_model_saved_with_a_wrapped_loss_has_the_plain_one_and_runs():
    model = keras.models.load_model(STORED / "wrapped_loss.keras")
    assert type(model.loss) is keras.losses.MeanSquaredError
    recorder = outfeed.Recorder()
    labels = np.arange(3.0)[:, None]
    logs = model.evaluate(labels, labels, callbacks=[recorder], verbose=0, return_dict=True)
    assert logs == {"loss": 5, "mean_absolute_error": 1}
    assert recorder.validation["loss"] == [5]


def test_a_process_that_has_imported_nothing_finds_a_moved_module():
    code = "import pickle, sys; print(pickle.load(sys.stdin.buffer)[1].values['loss'])"
    stored = (STORED / "steps.pickle").read_bytes()
    done = subprocess.run([sys.executable, "-c", code], input=stored, capture_output=True)
    assert done.stdout.strip() == b"4.0", done.stderr
