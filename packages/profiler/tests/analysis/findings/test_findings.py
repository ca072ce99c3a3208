"""The findings on built GPU traces, whose right figures are known."""

import random

import pytest

from trainrig.profiler import summarize

from ...helpers import Kineto, kinds, only, row, steady


@pytest.fixture
def summary_of(tmp_path):
    return lambda *jobs: summarize(*(j.save(tmp_path / f"{i}.json") for i, j in enumerate(jobs)))


def loop(body, period=10_000, count=10, **header):
    job = Kineto(**header)
    for number in range(count):
        job.step(number, number * period, period)
        body(job, number * period)
    return job


def test_twenty_noisy_healthy_runs_have_no_findings(summary_of):
    for seed in range(20):
        draw = random.Random(seed)
        assert kinds(summary_of(steady([draw.gauss(10_000, 800) for _ in range(20)]))) == []


def test_one_pause_is_an_outlier_and_no_finding(summary_of):
    job = Kineto()
    for number in range(10):
        start, pause = number * 10_000 + 900_000 * (number > 4), 900_000 * (number == 4)
        job.step(number, start, 10_000 + pause)
        job.host("load", start, 100 + pause)
        job.kernel("gemm", start + 100 + pause, 9_800)
    summary = summary_of(job)
    assert kinds(summary) == []
    assert [step["number"] for step in summary.steps if step["outlier"]] == [4]


def test_device_times(summary_of):
    job = Kineto()
    job.kernel("gemm", 0, 100)
    job.kernel("gemm", 50, 100, stream=8)
    job.kernel("ncclDevKernel_AllReduce", 120, 80, stream=9)
    job.kernel("Memcpy HtoD (Pinned -> Device)", 300, 10, cat="gpu_memcpy")
    job.kernel("forward", 0, 310, cat="gpu_user_annotation")
    (device,) = summary_of(job).devices
    times = [device[f"{key}_us"] for key in ("busy", "idle", "compute", "communication", "overlap")]
    assert times == [210, 100, 150, 80, 30]


@pytest.mark.parametrize("name", ["load", None])
def test_input_stall(summary_of, name):
    def body(job, now):
        if name:
            job.host(name, now, 6_000)
        job.kernel("gemm", now + 6_000, 4_000)

    summary = summary_of(loop(body))
    assert kinds(summary) == ["input_stall"]
    assert summary.findings[0].evidence["annotation"] == name
    assert summary.findings[0].cost_us == pytest.approx(60_000)


@pytest.mark.parametrize("scattered", [False, True])
def test_pauses_that_fall_anywhere_are_the_machines(summary_of, scattered):
    def body(job, now):
        paused_before = now // 10_000 if scattered else 3
        for index in range(10):
            job.host(
                f"aten::op{index}",
                now + index * 400 + 6_000 * (index >= paused_before),
                390,
                "cpu_op",
            )

    assert kinds(summary_of(loop(body))) == ["input_stall"] * (not scattered)


@pytest.mark.parametrize(("reads", "expected"), [(4, []), (5, ["host_sync"])])
def test_on_a_cpu_reads_are_counted_whatever_they_cost(summary_of, reads, expected):
    def body(job, now):
        for index in range(10):
            job.host("aten::mm", now + index * 1_000, 995, "cpu_op")
            if index < reads:
                job.host("aten::item", now + index * 1_000 + 996, 2, "cpu_op")

    assert kinds(summary_of(loop(body))) == expected


@pytest.mark.parametrize(("name", "stem"), [("step_{}", "step"), ("it{:03}", "it"), ("v2", "v2")])
def test_steps_with_their_number_in_their_name_are_one_loop(summary_of, name, stem):
    job = Kineto()
    for number in range(4):
        job.host(name.format(number), number * 100, 100, step_num=number)
    assert [step["name"] for step in summary_of(job).steps] == [stem] * 4


def test_loading_hidden_behind_compute_is_no_stall(summary_of):
    def body(job, now):
        job.host("load", now + 100, 9_000)
        job.kernel("gemm", now, 9_900)

    assert kinds(summary_of(loop(body))) == []


def test_a_stall_in_every_fourth_step(summary_of):
    job, now = Kineto(), 0
    for number in range(32):
        wait = 80_000 if number % 4 == 0 else 10
        job.step(number, now, wait + 10_000)
        job.host("enumerate(DataLoader)#_MultiProcessingDataLoaderIter.__next__", now, wait)
        job.kernel("gemm", now + wait, 10_000)
        now += wait + 10_000
    assert only(summary_of(job), "input_stall").evidence["steps_affected"] == 8


@pytest.mark.parametrize(
    ("syncs", "call", "expected"),
    [(10, "aten::item", True), (10, None, True), (1, None, False), (1, "aten::item", False)],
)
def test_host_sync(summary_of, syncs, call, expected):
    def body(job, now):
        for start in range(now, now + 10_000, 10_000 // syncs):
            work = 10_000 // syncs - 300
            job.kernel("gemm", start + 20, work, launched=start)
            if call:
                job.host(call, start + 10, work + 40, "cpu_op")
            job.host("cudaStreamSynchronize", start + 15, work + 20, "cuda_runtime")

    summary = summary_of(loop(body))
    assert kinds(summary) == ["host_sync"] * expected
    if expected:
        assert summary.findings[0].evidence["per_step"] == 10
        assert summary.findings[0].cost_us == pytest.approx(99 * 300)


def test_reading_a_host_tensor_is_no_sync(summary_of):
    def body(job, now):
        for start in range(now, now + 10_000, 1_000):
            job.kernel("adam", start, 900)
            job.host("aten::item", start + 950, 2, "cpu_op")

    assert kinds(summary_of(loop(body))) == []


@pytest.mark.parametrize(("kernel_us", "expected"), [(4, ["launch_bound"]), (24, [])])
def test_launch_bound(summary_of, kernel_us, expected):
    def body(job, now):
        for start in range(now, now + 10_000, 25):
            job.kernel("add", start + 1, kernel_us, launched=start)

    assert kinds(summary_of(loop(body, count=4))) == expected


def test_launch_bound_needs_no_steps(summary_of):
    job = Kineto()
    for start in range(0, 10_000, 25):
        job.kernel("add", start + 1, 4, launched=start)
    assert only(summary_of(job), "launch_bound").evidence["launches_per_step"] == 400


def rank(number, compute, hidden=False):
    def body(job, now):
        job.kernel("gemm", now, compute)
        start = 5_000 if hidden else compute
        job.kernel("ncclKernel_AllReduce", now + start, 10_000 - start, stream=9)

    return loop(body, distributedInfo={"rank": number})


def test_exposed_communication(summary_of):
    finding = only(summary_of(rank(0, 6_000)), "exposed_communication")
    assert (finding.cost_us, finding.evidence["share"]) == (40_000, 0.4)
    assert kinds(summary_of(rank(0, 9_800, hidden=True))) == []


def test_the_straggler_is_the_rank_that_waits_least(summary_of):
    summary = summary_of(*(rank(n, 9_500 if n == 2 else 5_000) for n in range(4)))
    finding = only(summary, "straggler")
    assert finding.message.startswith("rank 2 works for 9.5 ms")
    assert finding.cost_us == pytest.approx(45_000)
    assert [device["name"] for device in summary.devices][3] == "rank 3: /device:GPU:0"
    assert row(summary.ops, "gemm")["count"] == 40
    assert kinds(summary_of(*(rank(n, 9_500 + 50 * n) for n in range(4)))) == []


def test_backward_kernels_belong_to_the_scope_of_their_forward_op(summary_of):
    job = Kineto()
    job.host("encoder", 0, 100)
    job.host("aten::mm", 10, 50, "cpu_op", **{"Sequence number": 4})
    job.kernel("gemm", 500, 30, launched=20)
    node = "autograd::engine::evaluate_function: MmBackward0"
    job.host(node, 200, 50, "cpu_op", tid=2, **{"Sequence number": 4})
    job.kernel("gemm", 600, 70, launched=210, tid=2)
    assert summary_of(job).scopes == [
        {"name": "encoder", "total_us": 100, "forward_us": 30, "backward_us": 70}
    ]


def test_epochs_are_not_steps_and_each_loop_has_its_own_outliers(summary_of):
    job = Kineto()
    job.host("epoch", 0, 10_000, step_num=0)
    for number in range(5):
        job.host("train", number * 1_000, 1_000, step_num=number)
    for number in range(9):
        job.host("eval", 6_000 + number * 100, 100, step_num=number)
    steps = summary_of(job).steps
    assert [step["name"] for step in steps] == ["train"] * 5 + ["eval"] * 9
    assert not any(step["outlier"] for step in steps)


def test_dropped_events_come_first(summary_of):
    job = rank(0, 6_000)
    job.header["WARNING"] = ["Exceeded max GPU buffer count (33 > 32) - terminating tracing"]
    assert kinds(summary_of(job)) == ["truncated_trace", "exposed_communication"]


@pytest.mark.parametrize("launches", [False, True])
def test_a_loader_made_of_host_ops_is_a_stall_unless_it_launches_kernels(summary_of, launches):
    def body(job, now):
        job.host("load", now, 6_000)
        for start in range(now, now + 6_000, 300):
            job.host("aten::stack", start, 250, "cpu_op")
            job.host(
                "cudaLaunchKernel" if launches else "cudaMemcpyAsync", start, 9, "cuda_runtime"
            )
        job.kernel("gemm", now + 6_000, 4_000)

    summary = summary_of(loop(body))
    assert kinds(summary) == ["input_stall"] * (not launches)
    if not launches:
        assert summary.findings[0].evidence["annotation"] == "load"
        assert summary.findings[0].cost_us == pytest.approx(60_000)


@pytest.mark.parametrize(("op_us", "expected"), [(10, ["input_stall"]), (100, [])])
def test_on_a_cpu_a_loader_may_make_a_tensor_for_each_sample(summary_of, op_us, expected):
    def body(job, now):
        job.host("load", now, 6_000)
        for start in range(now, now + 6_000, 200):
            job.host("aten::zeros", start, op_us, "cpu_op")
        job.host("aten::mm", now + 6_000, 4_000, "cpu_op")

    assert kinds(summary_of(loop(body))) == expected


@pytest.mark.parametrize("period", [50, 5_000])
def test_steps_that_time_only_the_dispatch_are_pointed_out(summary_of, period):
    def body(job, now):
        job.host("PjitFunction(step)", now + 1, 30, "cpu_op")
        job.kernel("gemm", now // period * 5_000 + 40, 4_900)

    warnings = summary_of(loop(body, period)).warnings
    assert sum("only its dispatch" in warning for warning in warnings) == (period == 50)
