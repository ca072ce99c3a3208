"""The step budget, against an oracle that looks at each microsecond in turn."""

import collections
import pickle
import random

import pytest

from trainrig.profiler import summarize

from ..helpers import Kineto, XlaCpu, budget, notes, steady, what_if
from .simulator import LOADER, Job

CAUSES = "compute communication waiting_for_ranks copies input launch host_sync compile other_host"
LONG_GAP = 500
STEP, STEPS = 2500, 4

# What the generator can put in a trace: its name, its category, and its thread or stream.
ON_HOST = {
    "compile": ("backend_compile", "cpu_op", 2),
    "input": (LOADER, "user_annotation", 1),
    "copy call": ("cudaMemcpyAsync", "cuda_runtime", 1),
    "dispatch": ("PjitFunction(step)", "cpu_op", 3),
    "sync": ("cudaStreamSynchronize", "cuda_runtime", 1),
    "log": ("log", "user_annotation", 1),
}
ON_DEVICE = {"compute": ("gemm", "kernel"), "copies": ("Memcpy HtoD", "gpu_memcpy")}


def random_job(seed):
    """Return each rank's spans, as (what, start, end). They overlap in any way that they like."""
    draw = random.Random(seed)
    # Each step has two collectives. The ranks join them at their own times, and leave together.
    ends = [step * STEP + at for step in range(STEPS) for at in (1200, 2400)]
    ranks = []
    for _ in range(draw.choice([1, 2, 3])):
        spans = [("collective", end - draw.randint(1, 300), end) for end in ends]
        spans.append(("compute", 0, 5))
        for what in (*ON_HOST, *ON_DEVICE, "compute", "sync"):
            for _ in range(draw.randint(0, 4)):
                start = draw.randrange(STEP * STEPS - 700)
                spans.append((what, start, start + draw.randint(1, draw.choice([30, 700]))))
        ranks.append(spans)
    return ranks


def written(spans, rank):
    job = Kineto(distributedInfo={"rank": rank})
    for number in range(STEPS):
        job.step(number, number * STEP, STEP - 100 * (number < STEPS - 1))
    for index, (what, start, end) in enumerate(spans):
        if what in ON_HOST:
            name, category, thread = ON_HOST[what]
            job.host(name, start, end - start, category, thread)
        else:
            name, category = ON_DEVICE.get(what, ("ncclKernel_AllReduce", "kernel"))
            job.kernel(name, start, end - start, index % 3, category)
    return job.trace()


def oracle(spans, ranks):
    """Return the cause of each microsecond of one rank."""
    doing = [set() for _ in range(STEP * STEPS + 1)]
    for what, start, end in spans:
        if what == "collective":  # the transfer starts when the last rank has joined
            joined = max(s for rank in ranks for w, s, e in rank if (w, e) == (what, end))
        for now in range(start, end):
            doing[now].add("waiting" if what == "collective" and now < joined else what)
    busy = [bool(each & {"compute", "copies", "collective", "waiting"}) for each in doing]
    sync_ends = {now + 1 for now in range(STEP * STEPS) if "sync" in doing[now] - doing[now + 1]}

    causes = []
    for now in range(STEP * STEPS):
        if busy[now]:
            causes.append(cause_while_busy(doing[now]))
            continue
        if not now or busy[now - 1]:
            gap_start, gap_end = now, [*busy[:-1], True].index(True, now)
            ends_in_gap = [end for end in sync_ends if gap_start <= end <= gap_end]
        waking = "sync" in doing[now] and any(end > now for end in ends_in_gap)
        causes.append(cause_while_idle(doing[now], gap_end - gap_start, ends_in_gap, waking))
    return causes


def cause_while_busy(doing):
    if "compute" in doing:
        return "compute"
    if "collective" in doing:
        return "communication"
    return "waiting_for_ranks" if "waiting" in doing else "copies"


def cause_while_idle(doing, gap, after_sync, waking):
    if "compile" in doing:
        return "compile"
    if "input" in doing:
        return "input"
    if gap >= LONG_GAP and "copy call" in doing:
        return "copies"
    launching = gap < LONG_GAP or "dispatch" in doing
    if waking or (after_sync and launching):
        return "host_sync"
    return "launch" if launching or "sync" in doing else "other_host"


@pytest.mark.parametrize("seed", range(30))
def test_every_microsecond_goes_to_the_oracles_cause(seed):
    ranks = random_job(seed)
    summary = summarize(*(written(spans, rank) for rank, spans in enumerate(ranks)))
    expected, overall = [], collections.Counter()
    for spans in ranks:
        causes = oracle(spans, ranks)
        overall.update(causes)
        expected += [collections.Counter(causes[n * STEP : (n + 1) * STEP]) for n in range(STEPS)]

    for step, counts in zip(summary.step_budgets, expected, strict=True):
        got = {cause: step[f"{cause}_us"] for cause in CAUSES.split()}
        assert got == pytest.approx({cause: counts[cause] for cause in got}, abs=1e-6)
    mean = {cause: overall[cause] / len(expected) for cause in CAUSES.split()}
    assert budget(summary) == pytest.approx(mean, abs=1e-6)
    assert list(budget(summary)) == CAUSES.split()
    assert sum(entry["share"] for entry in summary.budget) == pytest.approx(1)
    assert all(0 <= step_us <= STEP + 1e-6 for step_us in what_if(summary).values())


def test_the_generated_jobs_have_every_cause():
    jobs = map(random_job, range(10))
    assert {cause for ranks in jobs for cause in oracle(ranks[0], ranks)} == set(CAUSES.split())


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("load", "input"),
        ("get_next_batch", "input"),
        ("[_TrainingEpochLoop].train_dataloader_next", "input"),
        ("save_checkpoint", "other_host"),
        ("train_batch", "other_host"),
        ("DistributedDataParallel.forward", "other_host"),
    ],
)
def test_an_annotation_is_input_by_its_name_and_is_named_either_way(name, cause):
    job = Kineto()
    for number in range(3):
        job.step(number, number * 10_000, 10_000)
        job.host("outer", number * 10_000, 10_000)
        job.host(name, number * 10_000, 4000)
        job.kernel("gemm", number * 10_000 + 4000, 6000)
    (entry,) = (entry for entry in summarize(job.trace()).budget if entry["cause"] == cause)
    assert (entry["us"], entry["annotation"]) == (4000, name)


def test_on_a_cpu_a_loaders_own_ops_are_input():
    job = Kineto()
    for number in range(3):
        job.step(number, number * 10_000, 10_000)
        job.host("load", number * 10_000, 4000)
        job.host("aten::stack", number * 10_000 + 100, 3000, "cpu_op")
        job.host("aten::mm", number * 10_000 + 4000, 6000, "cpu_op")
    figures = budget(summarize(job.trace()))
    assert (figures["input"], figures["compute"]) == (4000, 6000)


def test_the_step_is_the_devices_when_the_host_runs_ahead():
    summary = Job(lambda *_: [("log", 1000), ("kernel", 5000)], 20).summary()
    assert [step["duration_us"] for step in summary.steps] == [1010] * 20
    assert [step["period_us"] for step in summary.steps[1:]] == [5000] * 19
    assert budget(summary)["compute"] == 5000
    assert "the host runs ahead" in notes(summary)


@pytest.mark.parametrize("marked", [True, False])
def test_xla_has_no_launch_links_and_is_paced_by_what_repeats(marked):
    job = XlaCpu()
    for number in range(6):
        if marked:
            job.add("train", number * 50, 50, step_num=number)
        job.add("PjitFunction(step)", number * 50 + 1, 30)
        for index, name in enumerate(["dot", "tanh", "dot", "tanh"]):
            job.op(name, 20 + number * 4000 + index * 1000, 1000)
    summary = summarize(job.trace())
    assert [step["period_us"] for step in summary.steps[1:]] == [4000] * 5
    assert budget(summary)["compute"] == 4000


def test_another_loop_between_the_steps_is_not_in_the_budget():
    job = Kineto()
    for start, name in enumerate(["train", "train", "eval", "train"]):
        job.host(name, start * 1000, 1000, step_num=start)
        job.kernel("gemm" if name == "train" else "nccl_Kernel", start * 1000, 1000)
    assert {cause: us for cause, us in budget(summarize(job.trace())).items() if us} == {
        "compute": 1000
    }


def test_each_device_of_one_process_is_a_rank_unless_it_only_assists():
    job = Kineto()
    for number in range(3):
        job.step(number, number * 10_000, 10_000)
        for device, start, us in ((0, 0, 6000), (1, 6000, 4000), (2, 0, 10)):
            job.kernel("gemm", number * 10_000 + start, us, device=device)
            job.events[-1]["pid"] = device
    ranks = summarize(job.trace()).rank_budgets
    assert [(rank["name"], rank["waiting_for_ranks_us"]) for rank in ranks] == [
        ("/device:GPU:0", 4000),
        ("/device:GPU:1", 6000),
    ]


def test_collectives_are_matched_without_a_common_clock():
    def program(_, rank):
        return [("kernel", 9000 if rank else 5000), ("all_reduce", 1000), ("sync", 0)]

    job = Job(program, world=2)
    job.ranks[1].trace.header["baseTimeNanoseconds"] = 7_000_000
    ranks = job.summary().rank_budgets
    assert [rank["waiting_for_ranks_us"] for rank in ranks] == [4000, 0]
    assert [rank["communication_us"] for rank in ranks] == [1000, 1000]


def test_collectives_that_match_no_others_and_missing_ranks_are_noted():
    job = Job(lambda *_: [("kernel", 5000), ("all_reduce", 1000), ("sync", 0)], world=3)
    assert "matches none" not in notes(job.summary())
    del job.ranks[2]
    for event in job.ranks[1].trace.events:
        event["name"] = event["name"].replace("AllReduce", "SendRecv")
    assert "100% of the collectives' time matches none" in notes(job.summary())
    assert "only 2 of the job's 3 ranks" in notes(job.summary())


def test_a_large_cause_that_no_finding_covers_is_noted():
    summary = Job(lambda *_: [("copy", 4000), ("kernel", 6000), ("sync", 0)]).summary()
    assert not summary.findings
    assert "`copies` takes 40% of the mean step" in notes(summary)
    assert "but the step would be 40% shorter without `copies`" in summary.to_text()
    assert "shorter without <code>copies</code>" in summary.to_html()


def test_a_few_long_steps_that_make_much_of_the_mean_are_named():
    trace = steady([1000, 1000, 9000, 1000, 1000, 9000, 1000, 1000]).trace()
    for page in (summarize(trace).to_text(), summarize(trace).to_html()):
        assert "Without steps 2, 5, the mean is 1 ms." in page
    assert "Without step" not in summarize(steady([1000] * 19 + [2500]).trace()).to_text()


@pytest.mark.parametrize(("host_us", "is_noted"), [(100, True), (10, False)])
def test_compute_that_gains_little_is_explained(host_us, is_noted):
    summary = Job(lambda *_: [("kernel", 90, host_us)] * 10).summary()
    assert ("of the mean step and gains little" in notes(summary)) == is_noted


def test_a_trace_with_no_steps_is_budgeted_whole_and_the_result_pickles():
    job = Kineto()
    job.kernel("gemm", 0, 100)
    job.kernel("gemm", 1100, 100)
    summary = pickle.loads(pickle.dumps(summarize(job.trace())))
    assert (budget(summary)["compute"], budget(summary)["other_host"]) == (200, 1000)
    assert summary.to_text().startswith("Budget of the whole trace, which has no steps: 1.2 ms")
