import importlib.metadata
import pickle
import subprocess
import sys

import numpy as np
import pytest
from numpy.testing import assert_equal

from trainrig import ipu_outfeed as outfeed


def through_another_process(value):
    """Pickle `value`, and have a process that has imported nothing load it and pickle it again."""
    code = "import pickle, sys; pickle.dump(pickle.load(sys.stdin.buffer), sys.stdout.buffer)"
    command = [sys.executable, "-c", code]
    done = subprocess.run(command, input=pickle.dumps(value), capture_output=True, check=True)
    return pickle.loads(done.stdout)


def test_dir_shows_the_public_names_and_the_version():
    assert dir(outfeed) == sorted([*outfeed.__all__, "__version__"])
    assert outfeed.__version__ == importlib.metadata.version("trainrig-ipu-outfeed")


def test_the_error_crosses_processes_under_its_public_name():
    with pytest.raises(outfeed.OutfeedFullError) as caught:
        outfeed.OutfeedQueue(max_bytes=1).enqueue(1)
    caught.value.add_note("in epoch 3")
    error = through_another_process(caught.value)
    assert type(error) is outfeed.OutfeedFullError
    assert (str(error), error.__notes__) == (str(caught.value), ["in epoch 3"])
    assert type(error).__module__ == "trainrig.ipu_outfeed"


def test_a_step_and_a_mode_cross_processes():
    step = outfeed.Step("train", None, 1, 2, {"x": {"a": np.arange(3)}})
    got, mode = through_another_process((step, outfeed.OutfeedMode.LAST))
    assert type(got) is outfeed.Step
    assert_equal(got, step)
    assert mode is outfeed.OutfeedMode.LAST
