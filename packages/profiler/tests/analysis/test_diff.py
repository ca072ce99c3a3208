import json
import random

import pytest

from trainrig.profiler import TraceError, diff
from trainrig.profiler._formats.planes import ENVIRONMENT, PlaneWriter

from ..helpers import Kineto, XlaCpu, command, row, steady


def noisy(path, seed, mean=10_000, count=20):
    draw = random.Random(seed)
    times = [draw.gauss(mean, mean / 12) * (9 if draw.random() < 0.05 else 1) for _ in range(count)]
    return steady(times).save(path)


def test_noise_never_fails_and_a_real_slowdown_always_does(tmp_path):
    before = noisy(tmp_path / "before.json", 100)
    for seed in range(20):
        after = noisy(tmp_path / "after.json", seed, count=20 + seed)
        assert not diff(before, after, fail_above=5).regression
        slower = diff(before, noisy(after, seed, mean=15_000), fail_above=10)
        assert slower.regression
        assert (slower.ops[0]["name"], slower.scopes[0]["name"]) == ("gemm", "forward")
        assert not row(slower.ops, "relu")["significant"]


@pytest.mark.parametrize(
    ("after_us", "options", "status"),
    [
        (12_000, ["--fail-above", "19"], 1),
        (12_000, ["--fail-above", "21%"], 0),
        (12_000, [], 0),
        (8_000, ["--fail-above", "0"], 0),
        (10_000, ["--fail-above", "0"], 0),
    ],
)
def test_exit_status(tmp_path, capsys, after_us, options, status):
    files = [steady([us] * 6).save(tmp_path / f"{i}") for i, us in enumerate((10_000, after_us))]
    got, text, _ = command(capsys, "diff", *files, *options)
    assert got == status == text.startswith("Regression")
    got, text, _ = command(capsys, "diff", *files, *options, "--json")
    result = json.loads(text)
    assert got == status == result["regression"]
    assert row(result["totals"], "step")["change_us"] == after_us - 10_000


def test_a_new_wait_shows_through_the_noise_of_the_ops(tmp_path):
    def job(wait, scale=1.0):
        built, now = Kineto(), 0
        for number in range(20):
            work = scale * (8_000 + 1_000 * (number % 5))
            built.step(number, now, work + wait)
            built.kernel("gemm", now, work)
            now += work + wait
        return built.save(tmp_path / f"{wait}-{scale}")

    result = diff(job(100), job(2_100), fail_above=10)
    assert [entry["name"] for entry in result.totals if entry["regression"]] == ["idle"]
    assert not diff(job(100), job(2_100, scale=0.8), fail_above=10).regression


def test_ops_that_come_and_go(tmp_path):
    files = [steady([1_000] * 6, name).save(tmp_path / name) for name in ("old", "new")]
    ops = diff(*files).ops
    assert (row(ops, "old")["change_percent"], row(ops, "new")["change_percent"]) == (-100, None)


def test_a_device_that_runs_behind_the_host_is_judged_by_its_ops(tmp_path):
    def job(kernel_us):
        built = Kineto()
        for number in range(10):
            built.step(number, number * 50, 50)
            built.kernel("gemm", 20 + number * kernel_us, kernel_us, launched=number * 50)
        return built.save(tmp_path / f"{kernel_us}.json")

    assert diff(job(5_000), job(7_000), fail_above=30).regression
    assert not diff(job(5_000), job(5_200), fail_above=30).regression


def test_a_new_recompile_is_a_regression_though_the_median_is_the_same(tmp_path):
    after = steady([1_000] * 5 + [50_000] + [1_000] * 4)
    after.host("_compile.compile_inner (dynamo_timed)", 6_100, 45_000, "cpu_op")
    after.host("Torch-Compiled Region: 0/1", 52_000, 100, "cpu_op")
    result = diff(
        steady([1_000] * 10).save(tmp_path / "a"), after.save(tmp_path / "b"), fail_above=9
    )
    assert [entry["name"] for entry in result.totals if entry["regression"]] == ["recompiling"]


def test_what_cannot_be_compared_is_said(tmp_path):
    whole = Kineto()
    whole.kernel("gemm", 5, 100, launched=0)
    stepless, short = whole.save(tmp_path / "a"), steady([1_000] * 2).save(tmp_path / "b")
    assert "no steps" in diff(stepless, stepless).warnings[0]
    assert "too few steps" in diff(short, short).warnings[0]
    with pytest.raises(TraceError, match="mark both runs"):
        diff(stepless, short)
    with pytest.raises(ValueError, match="percentage"):
        diff(short, short, fail_above=float("nan"))


def test_a_slower_cpu_is_noise_but_slower_code_on_it_is_not(tmp_path):
    def job(machine, mm=1.0, pause=0):
        built, now = Kineto(), 0.0
        for number in range(12):
            start = now
            for name, us in (*((f"aten::view{i}", 2) for i in range(9)), ("aten::mm", 5_000 * mm)):
                built.host(name, now, us * machine, "cpu_op")
                now += (us + 1) * machine
            now += pause
            built.step(number, start, now - start)
        return built.save(tmp_path / f"{machine}-{mm}-{pause}")

    busy = diff(job(1), job(1.4), fail_above=10)
    assert not busy.regression
    assert "about 40% slower" in busy.warnings[0]
    for slower in (job(1, mm=1.2), job(1.4, mm=1.2), job(1.4, pause=1_500), job(2)):
        assert diff(job(1), slower, fail_above=10).regression


def gpu_loop(path, kernels, pauses=None, **header):
    """One step for each list of kernel times, each followed by its pause."""
    built, now = Kineto(**header), 1000
    for number, times in enumerate(kernels):
        pause = pauses[number] if pauses else 0
        built.step(number, now, sum(times) + 20 + pause)
        now += 20
        for time in times:
            built.kernel("gemm", now, time, launched=now - 8)
            now += time
        now += pause
    return built.save(path)


@pytest.mark.parametrize("steps", [20, 40])
def test_a_cause_in_every_fourth_step_is_a_regression(tmp_path, steps):
    slow = [number % 4 == 1 for number in range(steps)]
    before = gpu_loop(tmp_path / "a", [[1000] * 10] * steps)
    more_kernels = gpu_loop(tmp_path / "b", [[1000] * (50 if each else 10) for each in slow])
    waits = gpu_loop(tmp_path / "c", [[1000] * 10] * steps, [40_000 * each for each in slow])
    for after in (more_kernels, waits):
        result = diff(before, after, fail_above=10)
        assert (result.verdict, result.mean_step["regression"]) == ("regression", True)
        assert "in the mean step" in result.to_text()
        assert diff(after, before, fail_above=10).verdict == "ok"


def test_one_long_pause_is_neither_a_regression_nor_passed(tmp_path, capsys):
    before = gpu_loop(tmp_path / "a", [[1000]] * 20)
    after = gpu_loop(tmp_path / "b", [[1000]] * 20, [20_000 * (i == 7) for i in range(20)])
    result = diff(before, after, fail_above=10)
    assert (result.verdict, result.regression) == ("inconclusive", False)
    assert result.warnings[0].startswith("inconclusive: the mean step may be up to")

    limit = ["--fail-above", 10]
    assert command(capsys, "diff", before, after, *limit)[0] == 0
    status, out, _ = command(capsys, "diff", before, after, *limit, "--strict", "--json")
    assert (status, json.loads(out)["verdict"]) == (3, "inconclusive")
    assert command(capsys, "diff", before, before, *limit, "--strict")[0] == 0
    assert command(capsys, "diff", before, after, "--strict")[0] == 3


@pytest.mark.parametrize(("after_us", "verdict"), [(10_500, "ok"), (12_000, "regression")])
def test_with_no_limit_the_verdict_is_about_a_tenth(tmp_path, capsys, after_us, verdict):
    files = [steady([us] * 8).save(tmp_path / f"{us}") for us in (10_000, after_us)]
    result = diff(*files)
    assert (result.verdict, result.regression) == (verdict, False)
    assert command(capsys, "diff", *files)[0] == 0
    assert command(capsys, "diff", *files, "--strict")[0] == (verdict == "regression")


def test_counted_work_shows_through_any_noise(tmp_path):
    def run(name, kernels, seed):
        speed = random.Random(seed)
        return gpu_loop(tmp_path / name, [[speed.randint(300, 1700)] * kernels for _ in range(24)])

    for seed in range(15):
        before = run("a", 10, seed)
        result = diff(before, run("b", 12, 100 + seed), fail_above=10)
        assert result.verdict != "ok"
        assert result.work["change_percent"] == pytest.approx(20)
        assert not diff(before, run("b", 10, 100 + seed), fail_above=10).regression
    assert result.work["regression"]
    assert row(result.work["ops"], "gemm")["after_calls"] == 12


def test_more_kernels_that_take_less_time_on_a_gpu_are_no_regression(tmp_path):
    before = gpu_loop(tmp_path / "a", [[1000] * 10] * 20)
    after = gpu_loop(tmp_path / "b", [[400] * 20] * 20)
    assert diff(before, after, fail_above=10).verdict == "ok"


def cpu_loop(path, rows, seed, extra=(), *, with_shapes=True):
    """A product of `rows[step]` rows in each step, at a speed that changes from step to step."""
    built, now, speed = Kineto(), 0.0, random.Random(seed)
    for number, count in enumerate(rows):
        start, us = now, count * speed.uniform(5, 15)
        shapes = {"Input Dims": [[count, 64], [64, 64]], "Input type": ["float", "float"]}
        built.host("aten::mm", now, us, "cpu_op", **(shapes if with_shapes else {}))
        now += us + 1
        for name in extra:
            built.host(name, now, 1, "cpu_op")
            now += 2
        built.step(number, start, now - start)
    return built.save(path)


def test_larger_shapes_are_more_work_and_cheap_calls_are_not(tmp_path):
    before = cpu_loop(tmp_path / "a", [100] * 20, 0)
    result = diff(before, cpu_loop(tmp_path / "b", [120] * 20, 1), fail_above=10)
    assert result.work["regression"]
    assert row(result.work["totals"], "FLOPs")["after"] == 2 * 120 * 64 * 64
    (op,) = result.work["ops"]
    assert "120" in op["after_shapes"][0]
    assert "Op whose work changed" in result.to_text()
    views = cpu_loop(tmp_path / "b", [100] * 20, 1, extra=["aten::view"] * 5)
    assert not diff(before, views, fail_above=10).regression


@pytest.mark.parametrize(
    ("shapes", "which"),
    [
        ((False, False), "neither run has shapes"),
        ((False, True), "the first run has no shapes"),
        ((True, False), "the second run has no shapes"),
    ],
)
def test_a_larger_batch_that_cannot_be_counted_names_the_option(tmp_path, shapes, which):
    before = cpu_loop(tmp_path / "a", [100] * 20, 0, with_shapes=shapes[0])
    after = cpu_loop(tmp_path / "b", [120] * 20, 1, with_shapes=shapes[1])
    result = diff(before, after, fail_above=10)
    assert result.verdict == "inconclusive"
    assert result.doubts[-1].startswith(which)
    assert "shapes=True to record(), or record_shapes=True" in result.doubts[-1]
    assert ("recorded shapes, which lengthens" in " ".join(result.warnings)) == any(shapes)


def test_an_op_that_is_slow_at_regular_steps_is_not_taken_for_a_busy_machine(tmp_path):
    def run(name, slow_steps):
        built, now = Kineto(), 0
        for number in range(24):
            us = 5000 if number in slow_steps else 1000
            built.step(number, now, us)
            built.host("aten::mm", now, us - 1, "cpu_op")
            now += us
        return built.save(tmp_path / name)

    before = run("a", ())
    assert diff(before, run("b", range(1, 24, 4)), fail_above=10).verdict == "regression"
    scattered = diff(before, run("b", (0, 5, 7, 13, 16, 22)), fail_above=10)
    assert scattered.verdict == "inconclusive"
    assert "signs of a busy machine" in scattered.warnings[0]


def test_batches_of_random_sizes_are_not_more_work(tmp_path):
    def run(seed):
        draw = random.Random(seed)
        return cpu_loop(tmp_path / str(seed), [draw.randint(20, 180) for _ in range(20)], seed)

    results = [diff(run(seed), run(50 + seed), fail_above=10) for seed in range(20)]
    assert max(result.work["change_percent"] for result in results) > 10
    assert not any(result.regression for result in results)


def test_different_hardware_and_lost_events_are_never_ok(tmp_path):
    def run(name, model, **header):
        devices = [{"id": 0, "name": model}]
        return gpu_loop(tmp_path / name, [[1000]] * 20, deviceProperties=devices, **header)

    before = run("a", "NVIDIA A100")
    assert diff(before, run("b", "NVIDIA A100"), fail_above=10).verdict == "ok"
    result = diff(before, run("b", "NVIDIA H100"), fail_above=10)
    assert result.verdict == "inconclusive"
    assert result.hardware == {"before": ["NVIDIA A100"], "after": ["NVIDIA H100"]}
    assert "different hardware: NVIDIA A100, and then NVIDIA H100" in result.warnings[0]
    lossy = run("b", "NVIDIA A100", WARNING=["dropped 3 events"])
    for other in (lossy, cpu_loop(tmp_path / "c", [10] * 20, 0)):
        assert diff(before, other, fail_above=10).verdict == "inconclusive"


def test_time_spent_waiting_for_a_core_neither_fails_nor_passes_a_run():
    def run(us, cpu_wait):
        built = XlaCpu()
        environment = PlaneWriter(built.space, ENVIRONMENT)
        environment.add_stats(environment.plane.stats, {"cpu_wait": cpu_wait})
        for number in range(20):
            built.add("train", number * us, us, step_num=number)
            built.op("dot", number * us, us - 1)
        return built.trace()

    def verdict(before, after):
        return diff(run(*before), run(*after), fail_above=10).verdict

    assert verdict((1000, 0.0), (3000, 0.0)) == "regression"
    assert verdict((1000, 0.0), (3000, 2.0)) == "inconclusive"
    assert verdict((1000, 0.0), (3000, 1.0)) == "regression"
    assert verdict((3000, 2.0), (2000, 0.0)) == "inconclusive"
    assert verdict((3000, 2.0), (1000, 0.0)) == "ok"
