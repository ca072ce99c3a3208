"""Two replicas on each framework's own engine. Labels are fed to a model that outputs 0."""

import contextlib
import importlib.metadata
import itertools
import os
import pickle
import socket
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

pytestmark = pytest.mark.slow

# The back end, and the number of processes.
ENGINES = {
    "mirrored": ("tensorflow", 1),
    "multi_worker": ("tensorflow", 2),
    "data_parallel": ("jax", 1),
}
if importlib.metadata.version("keras") >= "3.16":  # the first to distribute on torch
    ENGINES["ddp"] = ("torch", 2)


class Run(NamedTuple):
    engine: str
    folder: Path
    workers: list


def reserve_address(stack):
    """Hold a port, so that the system gives it to nobody else, in a way that lets a worker bind."""
    holder = stack.enter_context(socket.socket())
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind(("127.0.0.1", 0))
    return f"127.0.0.1:{holder.getsockname()[1]}"


@pytest.fixture(
    scope="module",
    params=[pytest.param(name, marks=pytest.mark.xdist_group(name)) for name in ENGINES],
)
def run(request, tmp_path_factory):
    engine, folder = request.param, tmp_path_factory.mktemp("replicas")
    backend, count = ENGINES[engine]
    env = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
    env.pop("TF_CONFIG", None)
    env |= {"KERAS_BACKEND": backend, "GLOO_SOCKET_IFNAME": socket.if_indextoname(1)}
    worker = Path(__file__).with_name("replica_worker.py")
    script = [sys.executable, str(worker), engine, str(folder)]
    with contextlib.ExitStack() as stack:
        log = stack.enter_context((folder / "log").open("w"))
        addresses = [reserve_address(stack) for _ in range(2)] if engine == "multi_worker" else []
        running = []
        for rank in range(count):
            command = [*script, str(rank), *addresses]
            running.append(subprocess.Popen(command, env=env, stdout=log, stderr=log))
            stack.enter_context(running[-1])
            stack.callback(running[-1].kill)
        # One worker's failure would leave the other waiting for it.
        for _ in range(900):
            codes = [process.poll() for process in running]
            if any(codes) or None not in codes:
                break
            with contextlib.suppress(subprocess.TimeoutExpired):
                running[codes.index(None)].wait(1)
    assert codes == [0] * count, (folder / "log").read_text()[-4000:]
    results = [pickle.loads((folder / f"{rank}.pickle").read_bytes()) for rank in range(count)]
    return Run(engine, folder, results)


def per_step(entries):
    """Return each step's number, which must be the same on every replica."""
    return [np.unique(entry).item() for entry in entries]


def test_graphcores_mean_is_3_5(run):
    splits = ["whole", "halves", "bare"] + ["accumulated"] * (
        ENGINES[run.engine][0] != "tensorflow"
    )
    for worker, split in itertools.product(run.workers, splits):
        means = per_step(worker[split]["mean"])
        assert means == ([3.5] if split == "whole" else [0.5, 6.5])


@pytest.mark.parametrize("split", ["halves", "bare"])
def test_each_label_arrives_once_with_a_replica_axis_where_replicas_are_local(run, split):
    got = [np.array(worker[split]["labels"])[..., 0].tolist() for worker in run.workers]
    expected = {"mirrored": [[[[0], [1]], [[2], [3]]]], "data_parallel": [[[0, 1], [2, 3]]]}
    assert got == expected.get(run.engine, [[[0], [2]], [[1], [3]]])


def test_the_recorder_and_the_metric_see_the_whole_batch(run):
    for worker in run.workers:
        assert worker["halves"]["loss"] == [0.5, 6.5]
        assert_allclose(worker["halves"]["grad_norm"], [1, 5], rtol=1e-6)
        assert per_step(worker["halves"]["error"]) == [0.5, 2.5]
    labels = np.concatenate([worker["whole"]["y_true"][0] for worker in run.workers])
    assert_array_equal(labels[:, 0], range(4))


def test_uneven_and_empty_shards_give_sum_over_count(run):
    possible = {"data_parallel": [], "ddp": ["uneven"]}.get(run.engine, ["uneven", "empty"])
    for worker in run.workers:
        assert [split for split in ("uneven", "empty") if split in worker] == possible
        for split in possible:
            assert per_step(worker[split]["mean"]) == worker[split]["loss"] == [3.5, 9]
    if run.engine == "mirrored":
        shards = run.workers[0]["uneven"]["labels"][1]
        assert [shard[:, 0].tolist() for shard in shards] == [[1, 1], [5]]


def test_weights_are_those_of_a_run_without_capture(run):
    for worker in run.workers:
        assert np.all(worker["plain"]["weights"])
        assert_array_equal(worker["learning"]["weights"], worker["plain"]["weights"])


def test_each_process_writes_its_own_file(run):
    names = sorted(path.name for path in run.folder.glob("whole*.csv"))
    assert names == ["whole.csv", "whole.worker1.csv"][: len(run.workers)]


def test_rows_layers_metrics_ranking_and_the_stop_cover_all_replicas(run):
    results = [worker["callbacks"] for worker in run.workers]
    assert np.hstack([each["row"] for each in results]).tolist() == [[10, 30], [40, 60], [70, 990]]
    losses = {}
    for each in results:
        assert each["mean_absolute_error"][:2] == [2, 4]
        (figures,) = each["layers"][1].values()
        assert figures == {"grad_norm": 8, "weight_norm": 1, "update_ratio": 2}
        assert (each["report"].step, each["weights"]) == (2, [3])
        losses |= dict(zip(each["scores"]["row"], each["scores"]["mean_loss"], strict=True))
    assert [losses[row] for row in (10, 30, 40, 60)] == [1, 9, 9, 25]
    assert (results[-1]["report"].stage, results[-1]["report"].rows) == ("loss", [990])
