"""Each what-if against a second run of the same imagined job, with the cause really taken out."""

import random

import pytest

from trainrig.profiler import summarize

from ..helpers import Kineto, budget, kinds, only, what_if
from .simulator import Job

ACTION_OF_CAUSE = {"input": "load", "other_host": "log", "compile": "compile", "host_sync": "sync"}
OP_OF_CAUSE = {"compute": "kernel", "copies": "copy", "communication": "all_reduce"}


def without(cause, program):
    """The host's actions go. The device's still have to be launched, and take no time."""

    def changed(step, rank):
        actions = program(step, 0 if cause == "waiting_for_ranks" else rank)
        actions = [action for action in actions if action[0] != ACTION_OF_CAUSE.get(cause)]
        gone = OP_OF_CAUSE.get(cause)
        return [(kind, 0 if kind == gone else us, *rest) for kind, us, *rest in actions]

    return changed


def random_program(seed):
    """A step with any mix of loading, copying, overlapped collectives, syncs and logging."""
    draw = random.Random(seed)

    def maybe(*actions):
        return list(actions) if draw.random() < 0.6 else []

    def layers():
        return [("kernel", draw.randint(50, 3000), draw.randint(10, 400)) for _ in range(4)]

    actions = [
        *maybe(("load", draw.randint(1000, 20_000))),
        *maybe(("copy", draw.randint(500, 5000))),
        *layers(),
        *maybe(("sync", 0)),
        *maybe(("all_reduce", draw.randint(1000, 10_000))),
        *layers(),
        *maybe(("all_reduce", draw.randint(1000, 10_000))),
        ("join", 0),
        ("kernel", 300),
        *maybe(("sync", 0)),
        *maybe(("log", draw.randint(1000, 10_000))),
    ]
    recompile = maybe(("compile", 100_000))
    every, slow_by = draw.choice([1, 1, 3]), draw.choice([1, 1.5, 3])

    def program(step, rank):
        slow = slow_by if rank == 2 and step % every == 0 else 1
        own = [(kind, us * slow if kind == "kernel" else us, *rest) for kind, us, *rest in actions]
        return recompile + own if step == 7 else own

    return program, 3 if any(action[0] == "all_reduce" for action in actions) else 1


@pytest.mark.parametrize("seed", range(16))
def test_every_cause_of_a_random_job(seed):
    program, world = random_program(seed)
    job = Job(program, 20, world)
    summary = job.summary()
    assert sum(budget(summary).values()) == pytest.approx(job.step_us, rel=0.05)
    gains = [entry["gain_us"] for entry in summary.what_if]
    assert gains == sorted(gains, reverse=True)
    for cause, predicted in what_if(summary).items():
        if cause != "launch":
            real = Job(without(cause, program), 20, world).step_us
            assert predicted == pytest.approx(real, rel=0.1), cause


def test_launches_that_starve_the_device():
    def program(host_us):
        return lambda *_: [("load", 3000), *[("kernel", 20, host_us)] * 100, ("sync", 0)]

    predicted = what_if(Job(program(80), 4).summary())["launch"]
    assert predicted == pytest.approx(Job(program(3), 4).step_us, rel=0.05)


def test_what_compute_hides_is_no_gain_and_shows_once_compute_is_gone():
    hidden = [("load", 6000), ("all_reduce", 3000), ("kernel", 10_000)]
    summary = Job(lambda *_: hidden, 50).summary()
    assert budget(summary)["compute"] == pytest.approx(10_000)
    assert what_if(summary)["input"] == pytest.approx(10_000, rel=0.02)
    assert what_if(summary)["communication"] == pytest.approx(10_000, rel=0.02)
    assert what_if(summary)["compute"] == pytest.approx(6000, rel=0.03)


def test_one_ranks_slow_loader_is_also_the_others_waiting():
    def program(_, rank):
        load = ("load", 20_000 if rank == 1 else 1000)
        return [load, ("kernel", 10_000), ("all_reduce", 1000), ("sync", 0)]

    summary = Job(program, world=4).summary()
    assert budget(summary)["input"] == pytest.approx(5750, rel=0.01)
    assert what_if(summary)["input"] == pytest.approx(11_000, rel=0.01)
    assert what_if(summary)["waiting_for_ranks"] == pytest.approx(12_000, rel=0.01)
    assert only(summary, "straggler").evidence["rank"] == "rank 1"


@pytest.mark.parametrize("ends_in_a_sync", [False, True])
def test_waits_that_the_trace_does_not_record(ends_in_a_sync):
    job = Kineto()
    for number in range(6):
        now = number * 15_000
        job.step(number, now, 15_000)
        job.host("load", now, 3000)
        job.kernel("copy", now + 3010, 2000, cat="gpu_memcpy", launched=now + 3000)
        job.kernel("gemm", now + 5010, 9980, launched=now + 5000)
        if ends_in_a_sync:
            job.host("cudaStreamSynchronize", now + 5010, 9985, "cuda_runtime")
    predicted = what_if(summarize(job.trace()))
    figures = [predicted[cause] for cause in ("input", "copies", "compute")]
    assert figures == pytest.approx([12_000, 13_000, 5000], rel=0.01)


def test_nothing_but_loading_helps_a_loop_that_waits_for_its_workers():
    job = Kineto()
    for number in range(6):
        now = number * 10_000
        job.step(number, now, 10_000)
        job.host("enumerate(DataLoader)#_MultiProcessingDataLoaderIter.__next__", now, 4000)
        job.kernel("gemm", now + 4000, 6000)
    summary = summarize(job.trace())
    assert kinds(summary) == ["input_stall"]
    assert (what_if(summary)["input"], what_if(summary)["compute"]) == (6000, 10_000)
