import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from ..helpers import fsdp2_casts_in_backward
from .ranks import COLLECTIVES, WRAPPERS

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    """For each case, what rank 0 and rank 1 found."""
    store = tmp_path_factory.mktemp("ranks") / "store"
    options = {
        "stdout": subprocess.PIPE,
        "cwd": Path(__file__).parents[2],
        "env": {**os.environ, "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"},
    }
    command = [sys.executable, "-m", "tests.find_nan.ranks"]
    ranks = [subprocess.Popen([*command, rank, store], **options) for rank in "01"]
    try:
        printed = [rank.communicate(timeout=1800)[0] for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    assert [rank.returncode for rank in ranks] == [0, 0]
    first, second = (json.loads(text.splitlines()[-1]) for text in printed)
    return {name: (first[name], second[name]) for name in first}


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_a_healthy_step_leaves_training_as_it_would_have_been(results, wrapper):
    assert results[f"{wrapper} healthy"] == (None, None)


@pytest.mark.parametrize("phase", ["forward", "backward"])
@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_one_rank_names_its_op_and_the_other_the_collective(results, wrapper, phase):
    other, faulty = results[f"{wrapper} {phase}"]
    assert faulty == ["sqrt", phase, "switch"]
    if (wrapper, phase) == ("tensor parallel", "backward"):  # those gradients are not exchanged
        assert other is None
    else:
        assert other[1] == "communication"


@pytest.mark.parametrize("collective", COLLECTIVES)
def test_any_collective(results, collective):
    other, faulty = results[collective]
    assert faulty == ["sqrt", "forward", "own"]
    assert other[1:] == ["communication", "exchange"]


@pytest.mark.parametrize("case", ["sum overflows", "ddp cast"])
def test_values_that_go_bad_on_the_way(results, case):
    assert [found[1] for found in results[case]] == ["communication"] * 2


def test_a_gradient_that_overflows_the_type_in_which_fsdp2_reduces(results):
    if fsdp2_casts_in_backward():
        assert results["fsdp2 cast"] == (["addmm", "backward", "down"],) * 2
    else:
        assert [found[1] for found in results["fsdp2 cast"]] == ["communication"] * 2
