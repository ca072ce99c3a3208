import json
import random

import pytest

from trainrig.profiler import TraceError, diff

from ..helpers import Kineto, command, row, steady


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
    whole.kernel("gemm", 0, 100)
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
