import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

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
        ("forward", ["fault", "forward", 1]),
        ("backward", ["fault", "backward", 1]),
        ("weight", ["fault", "backward", 1]),
    ],
)
def test_every_rank_names_the_rank_that_poisoned_the_others(results, wrapper, kind, want):
    assert [result[f"{wrapper} {kind}"] for result in results] == [want, want]


def test_one_rank_can_check_alone(results):
    assert results[0]["local"] is None
