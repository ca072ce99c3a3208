import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from ..helpers import fsdp2_casts_in_backward

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    script, store = Path(__file__).with_name("ranks.py"), tmp_path_factory.mktemp("ranks") / "store"
    env = {**os.environ, "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    ranks = [
        subprocess.Popen([sys.executable, script, rank, store], stdout=subprocess.PIPE, env=env)
        for rank in "01"
    ]
    try:
        printed = [rank.communicate(timeout=1800)[0] for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    assert [rank.returncode for rank in ranks] == [0, 0]
    return [json.loads(text.splitlines()[-1]) for text in printed]


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp2"])
@pytest.mark.parametrize(
    ("kind", "want"),
    [
        (None, None),
        ("data", [None, "data", 1, 1]),
        ("forward", ["fault", "forward", 1, 1]),
        ("backward", ["fault", "backward", 1, 1]),
        ("weight", ["fault", "backward", 1, 1]),
        ("wrapped later", ["fault", "backward", 1, 1]),
        ("skipped", ["fault", "backward", 1, 3]),
    ],
)
def test_every_rank_names_the_rank_that_poisoned_the_others(results, wrapper, kind, want):
    assert [result[f"{wrapper} {kind}"] for result in results] == [want, want]


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp2"])
@pytest.mark.parametrize("later_steps", [0, 2])
def test_gradients_that_overflow_in_communication(results, wrapper, later_steps):
    outcomes = [result[f"{wrapper} communication {later_steps}"] for result in results]
    phase = "backward" if wrapper == "fsdp2" and fsdp2_casts_in_backward() else "communication"
    assert outcomes == [[phase, 1]] * 2


def test_gradients_that_overflow_in_an_all_reduce_by_hand(results):
    assert [result["by hand"] for result in results] == [["last", "communication", 0, 0]] * 2


def test_nan_that_spreads_to_the_other_rank_in_the_forward_pass(results):
    assert [result["tensor parallel"] for result in results] == [["fault", "forward", 1, 2]] * 2


def test_one_rank_can_check_alone(results):
    assert results[0]["local"] is None
