"""What XLA's CPU runtime records, on built traces whose right figures are known."""

import pytest

from trainrig.profiler import diff, summarize

from ..helpers import XlaCpu, kinds, only, row

TASK = "ThreadpoolListener::StartRegion"


def times(job):
    return {op["name"]: op["total_us"] for op in summarize(job.trace()).ops}


def inline(job, name, start, duration, thread):
    job.op(name, start, duration, thread)
    job.add(f"end: {name}", start + duration - 1, 0.5, thread)


def test_a_pooled_op_lasts_until_its_mark():
    job = XlaCpu()
    job.op("conv", 0, 10)
    job.add(TASK, 5, thread="pool/2")
    job.add("end: conv", 900, 1, "pool/2")
    assert times(job) == {"conv": 900}


def test_a_pooled_op_is_not_given_the_ops_that_ran_before_its_mark_was_written():
    job = XlaCpu()
    job.op("broadcast", 0, 10)
    job.add(TASK, 1, thread="pool/2")
    inline(job, "unrelated", 12, 5, "pool/2")
    job.add(TASK, 20, thread="pool/2")
    inline(job, "sort", 100, 90_000, "pool/2")
    job.add("end: broadcast", 90_200, 1, "pool/2")
    assert times(job) == {"sort": 90_000, "broadcast": 100, "unrelated": 5}


def test_a_mark_may_follow_the_next_turn_of_a_loop():
    job = XlaCpu()
    job.op("while", 0, 20)
    job.op("dot", 5, 10)
    job.add(TASK, 10, thread="pool/2")
    inline(job, "dot", 505, 400, "pool/2")
    job.add("end: while", 910, 1, "pool/2")
    job.add("end: dot", 912, 1, "pool/2")
    assert times(job) == {"dot": 900, "while": 20}


def test_the_last_op_ends_with_its_program():
    job = XlaCpu()
    job.op("dot", 0, 10)
    job.add("ThunkExecutor::Execute (wait for completion)", 11, 489, "pool/1")
    job.add(TASK, 5, thread="pool/2")
    job.add("end: dot", 4_000, 1, "pool/2")
    assert times(job) == {"dot": 500}


@pytest.mark.parametrize(
    ("around", "marked", "gap", "call"),
    [
        (None, True, 300, "np.asarray"),
        (None, True, 100, None),
        (None, False, 300, None),
        ("trainrig.block", True, 300, None),
        ("trainrig.read .item()", True, 300, ".item()"),
        ("np.asarray(jax.Array)", False, 300, "np.asarray(jax.Array)"),
    ],
)
def test_one_read_a_step_is_a_sync_and_one_plain_wait_is_not(around, marked, gap, call):
    job = XlaCpu()
    if marked:
        job.add("trainrig.block", 0, 1)
    for number in range(8):
        now = 10 + number * 10_000
        job.add("train", now, 10_000, step_num=number)
        job.add("PjitFunction(step)", now + 1, 20)
        job.op("dot", now + 15, 10_000 - gap)
        if around:
            job.add(around, now + 30, 10_000 - gap)
        job.add("CommonPjRtBuffer::Await", now + 31, 1)
        job.add("CommonPjRtBuffer::Await", now + 10_020 - gap, 1)
    summary = summarize(job.trace())
    assert kinds(summary) == ["host_sync"] * bool(call)
    if call:
        assert only(summary, "host_sync").evidence["call"] == call


def job(machine=1.0, *, rows=256, sort=1.0, pause=0):
    """Four small ops and one that takes most of the step."""
    built, now = XlaCpu(), 0.0
    built.program(rows, 64)
    for number in range(12):
        start = now
        for name, us in (*((f"dot.{i}", 500) for i in range(4)), ("sort", 8_000 * sort)):
            built.op(name, now, us * machine)
            now += us * machine + 5
        now += pause
        built.add("train", start, now - start, step_num=number)
    return built.trace()


def test_the_same_work_slowed_alike_is_the_machine_and_diff_says_so():
    result = diff(job(), job(1.8), fail_above=10)
    assert (result.regression, result.same_work) == (False, True)
    assert result.drift_percent == pytest.approx(80)
    assert "about 80% slower" in result.to_text()
    assert not row(result.ops, "sort")["significant"]


@pytest.mark.parametrize(
    "change",
    [
        {"machine": 1.2, "rows": 300},
        {"sort": 1.2},
        {"machine": 1.5, "sort": 1.2},
        {"machine": 1.5, "pause": 1_200},
        {"machine": 2.2},
    ],
)
def test_what_the_machine_cannot_explain_is_a_regression(change):
    result = diff(job(), job(**change), fail_above=10)
    assert result.regression
    assert result.same_work == ("rows" not in change) == ("work changed" not in result.to_text())


@pytest.mark.parametrize(("extra", "same"), [(0, True), (1, None), (12, False)])
def test_a_program_that_runs_more_often_is_other_work(extra, same):
    def calls(count):
        built = XlaCpu()
        built.program(8)
        for number in range(12):
            built.add("train", number * 100, 100, step_num=number)
        for index in range(count):
            built.op("dot", index * 50, 40)
        return built.trace()

    assert diff(calls(12), calls(12 + extra)).same_work is same
