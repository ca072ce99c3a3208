"""Findings for causes that come in some steps only, or while the host runs ahead."""

import random

import pytest

from trainrig.profiler import summarize

from ...helpers import Kineto, kinds, only
from ..simulator import LOADER, Job

WORK = [("kernel", 10_000), ("sync", 0)]


def deliberate(job):
    """Make the reads plain waits, one of which a step is how a loop is paced."""
    for rank in job.ranks:
        rank.trace.events = [event for event in rank.trace.events if event["name"] != "aten::item"]
    return job.summary()


@pytest.mark.parametrize(
    ("action", "every", "us"),
    [("load", 1, 1500), ("load", 7, 15_000), ("log", 1, 2500), ("log", 8, 40_000)],
)
def test_a_stall_that_idles_the_gpu_for_a_fifth_or_less(action, every, us):
    job = Job(lambda step, _: [(action, us)] * (step % every == 0) + WORK, 32)
    finding = only(deliberate(job), "input_stall")
    assert finding.evidence["annotation"] == {"load": LOADER, "log": "log"}[action]
    assert finding.cost_us == pytest.approx(us * len(range(0, 32, every)), rel=0.02)


def test_host_code_with_no_annotation_that_idles_the_gpu_for_a_fifth():
    job = Job(lambda *_: [("log", 2500), *WORK])
    job.ranks[0].trace.events = [e for e in job.ranks[0].trace.events if e["name"] != "log"]
    assert only(deliberate(job), "input_stall").evidence["annotation"] is None


def test_a_loader_that_is_slow_once_is_no_finding():
    job = Job(lambda step, _: [("load", 500_000 if step == 0 else 50), *WORK])
    assert kinds(deliberate(job)) == []


@pytest.mark.parametrize("marked", [True, False])
def test_slow_batches_within_one_step_or_none(marked):
    job = Job(lambda *_: [("load", 10_000), *WORK] * 5, steps=1)
    if not marked:
        job.ranks[0].trace.events.pop()
    assert only(deliberate(job), "input_stall").evidence["annotation"] == LOADER


def test_a_stall_that_outlasts_the_queue_of_a_host_that_runs_ahead():
    job = Job(lambda step, _: [("load", 80_000 if step % 5 == 4 else 20), ("kernel", 10_000)], 30)
    assert only(job.summary(), "input_stall").evidence["steps_affected"] == 6


def test_many_syncs_in_every_fourth_step():
    reads = [("kernel", 100, 200), ("sync", 0)] * 20
    job = Job(lambda step, _: [("kernel", 10_000), *(reads if step % 4 == 0 else [])], 24)
    finding = only(job.summary(), "host_sync")
    assert " times in 6 of 24 steps (`aten::item`)" in finding.message


def test_many_launches_in_every_third_step():
    def program(step, _):
        return [("kernel", 5, 40)] * (400 * (step % 3 == 0)) + WORK

    finding = only(deliberate(Job(program)), "launch_bound")
    assert finding.message.startswith("the host launches 401 ops in 4 of 12 steps")


def job_of(work, *, syncs):
    ending = [("all_reduce", 300), ("join", 0), *[("sync", 0)] * syncs]
    return Job(lambda step, rank: [("kernel", work(step, rank)), *ending], 24, world=4).summary()


@pytest.mark.parametrize("syncs", [True, False])
@pytest.mark.parametrize("every", [1, 3, 6])
def test_a_rank_that_is_slow_in_some_steps(every, syncs):
    def work(step, rank):
        return 40_000 if rank == 2 and step % every == 0 else 10_000

    summary = job_of(work, syncs=syncs)
    assert "exposed_communication" not in kinds(summary)  # the others wait, and send little
    finding = only(summary, "straggler")
    assert (finding.evidence["rank"], finding.evidence["steps_affected"]) == ("rank 2", 24 // every)
    assert finding.cost_us == pytest.approx(30_000 * 24 / every, rel=0.01)


def test_noise_and_one_pause_make_no_straggler():
    for seed in range(10):
        draw = random.Random(seed)

        def work(step, rank, draw=draw):
            return round(draw.gauss(10_000, 1500)) + 200_000 * ((step, rank) == (5, 1))

        assert "straggler" not in kinds(job_of(work, syncs=True))


@pytest.mark.parametrize(
    ("marker", "at", "count"),
    [("Optimizer.step#AdamW.step", 9600, 6), ("PjitFunction(step)", 4000, 5), ("batch", 0, 6)],
)
def test_no_inferred_step_is_a_fragment(marker, at, count):
    job = Kineto()
    for start in range(0, 60_000, 10_000):
        job.kernel("gemm", start + 10, 9800)
        job.host(marker, start + at, 300)
    durations = [step["duration_us"] for step in summarize(job.trace()).steps]
    assert durations == pytest.approx([10_000] * count, rel=0.02)


def test_what_comes_before_the_loop_is_no_inferred_step():
    job = Kineto()
    job.kernel("initialise", -500_000, 100)
    for start in range(0, 60_000, 10_000):
        job.kernel("gemm", start, 9800)
        job.host("Optimizer.step#SGD.step", start + 9600, 300)
    assert [step["duration_us"] for step in summarize(job.trace()).steps] == [10_000] * 5


@pytest.mark.parametrize("first", [0, 1])
def test_steps_with_their_number_anywhere_in_their_name_are_one_loop(first):
    job = Kineto()
    for number in range(4):
        job.host(f"train {number + first}/4", number * 100, 100, step_num=number)
    assert {step["name"] for step in summarize(job.trace()).steps} == {"train/4"}
