import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from trainrig.hooks import load_incident

from .planted import EXPECTED, Net, step_function
from .ranks import AT

pytestmark = pytest.mark.slow
wrappers = pytest.mark.parametrize("wrapper", ["ddp", "fsdp2"])


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    """Each case's result, which must be the same on both ranks."""
    folder = tmp_path_factory.mktemp("ranks")
    env = {**os.environ, "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    command = [sys.executable, "-m", "tests.recorder.ranks"]
    ranks = [
        subprocess.Popen([*command, rank, folder], env=env, cwd=Path(__file__).parents[2])
        for rank in "01"
    ]
    try:
        assert [rank.wait(timeout=1800) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    first, second = ((folder / f"results-{rank}.json").read_text() for rank in "01")
    assert first == second
    return json.loads(first)


def only_incident(result):
    (incident,) = result["incidents"]
    assert all(np.isfinite(weight).all() for weight in result["weights"])
    return incident


@wrappers
@pytest.mark.parametrize("fault", EXPECTED)
def test_every_rank_learns_the_cause_and_one_process_replays_it(results, wrapper, fault):
    incident = only_incident(results[f"{wrapper} {fault}"])
    kind, module, _, phase, rows = EXPECTED[fault]
    assert (incident["kind"], incident["phase"]) == (kind, phase), incident["text"]
    assert incident["module"] == module or fault == "data"
    assert incident["rank"] == (None if fault == "optimizer" else 1)
    assert incident["rows"] == (rows and list(rows))
    assert incident["step"] == AT or fault == "drift"

    stored, model = load_incident(incident["path"]), Net(fault, AT)
    found = stored.replay(model, step_function(model))
    assert (found.module, found.op) == (stored.finding.module, stored.finding.op)


@wrappers
def test_every_rank_raises(results, wrapper):
    assert "rank 1" in only_incident(results[f"{wrapper} raised"])["text"]


@wrappers
def test_the_replay_of_a_spike_changes_nothing(results, wrapper):
    assert (
        results[f"{wrapper} spike"]["weights"] == results[f"{wrapper} unrecorded spike"]["weights"]
    )


@wrappers
@pytest.mark.parametrize("fault", ["forward", "backward"])
def test_a_fault_in_a_step_that_does_not_communicate(results, wrapper, fault):
    incident = only_incident(results[f"{wrapper} accumulated {fault}"])
    assert (incident["module"], incident["rank"]) == (EXPECTED[fault][1], 1), incident["text"]


def test_the_norm_of_shards_is_that_of_the_whole(results):
    assert results["fsdp2 data"]["norms"] == pytest.approx(results["ddp data"]["norms"], rel=1e-5)


def test_an_overflow_in_compression_is_communication(results):
    assert (results["compressed"]["phase"], results["compressed"]["rank"]) == (
        "communication",
        None,
    )
