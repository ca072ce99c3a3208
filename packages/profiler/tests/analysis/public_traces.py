"""Public traces from GPUs and TPUs, against figures worked out independently.

The repository does not hold them, so these tests run only as `tools/nox -s profiler-traces`.
"""

import functools
import gzip
import json
from pathlib import Path

import pytest

from trainrig.profiler import diff, load, summarize
from trainrig.profiler._formats.from_kineto import from_kineto

from ..helpers import budget, command, kinds, notes, only, row, what_if

FOLDER = Path(__file__).resolve().parents[5] / "shared" / "traces"
assert FOLDER.is_dir(), f"these tests need the public traces in {FOLDER}"
close = functools.partial(pytest.approx, rel=1e-3)


def expected(name):
    return json.loads((FOLDER / "expected.json").read_text())["traces"][name]


@pytest.mark.parametrize("name", ["diff_control", "diff_test", "mi250_toy", "sampled_rank0"])
def test_kineto(name):
    want, summary = expected(name := f"kineto_{name}.json.gz"), summarize(FOLDER / name)
    (device,), whole = summary.devices, want["whole_trace_us"]
    assert device["events"] == sum(want["device_categories"].values())
    assert device["idle_us"] == close(whole["idle"])
    assert device["compute_us"] == close(whole["compute"])
    assert device["busy_us"] - device["compute_us"] == close(whole["non_compute"])
    assert device["span_us"] == close(whole["kernel"])
    if "comm_overlap_pct" in whole:
        overlap = 100 * device["overlap_us"] / device["communication_us"]
        assert overlap == close(whole["comm_overlap_pct"])
    steps = {f"{step['name']}#{step['number']}": step["duration_us"] for step in summary.steps}
    assert steps == close(want["steps_us"])


@pytest.mark.parametrize("name", ["jax_mi300_conv", "tf_gpu_multiworker", "tpu_inference_2"])
def test_xspace(name, tmp_path, capsys):
    want, path = expected(name := f"{name}.xplane.pb"), FOLDER / name
    assert command(capsys, "export", path, "-o", tmp_path / "exported.json")[0] == 0
    for summary in (summarize(path), summarize(tmp_path / "exported.json")):
        assert summary.traces[0]["events"] == want["events"]
        assert [device["name"] for device in summary.devices] == list(want["per_device"])
        for device, figures in zip(summary.devices, want["per_device"].values(), strict=True):
            assert device["events"] == figures["events"]
            assert device["busy_us"] == close(figures["busy_ps"] / 1e6)
            assert device["busy_us"] + device["idle_us"] == close(figures["span_ps"] / 1e6)
        assert [(op["name"], op["count"], op["total_us"]) for op in summary.ops[:5]] == [
            (op["name"], op["count"], close(op["total_ps"] / 1e6)) for op in want["top_ops"]
        ]
        assert summary.annotations == []


def test_a_tpu_ops_source_and_cost_come_from_its_event_type():
    trace = load(FOLDER / "tpu_inference_2.xplane.pb")
    fusion = summarize(trace).ops[4]
    assert fusion["source"].endswith("host_offload_stress_test.py:29")
    assert next(trace.events(fusion["name"])).metadata["flops"] > 0


def test_diff_of_a_faster_and_a_slower_gpu():
    control, test = (load(FOLDER / f"kineto_diff_{name}.json.gz") for name in ("control", "test"))
    result = diff(control, test, fail_above=10)
    assert result.regression
    assert row(result.ops, "Memcpy DtoD (Device -> Device)")["change_us"] > 10_000
    assert not diff(test, control, fail_above=10).regression
    assert kinds(summarize(control)) == ["exposed_communication"]


def test_a_gpu_trace_from_torch_survives_conversion_to_an_xspace(tmp_path):
    source = FOLDER / "kineto_sampled_rank0.json.gz"
    converted = tmp_path / "converted.xplane.pb"
    converted.write_bytes(from_kineto(gzip.decompress(source.read_bytes()), []))
    got, want = summarize(converted), summarize(source)
    assert (got.ops, got.scopes, got.findings) == (want.ops, want.scopes, want.findings)


@functools.cache
def summary_of(name):
    (path,) = FOLDER.glob(f"{name}.*")
    return summarize(path)


def test_python_frames_filed_under_process_0_are_not_kernels():
    summary = summary_of("h100_bert")
    assert summary.devices[0]["busy_us"] == close(309.4)
    assert kinds(summary) == ["launch_bound"]


def test_hardware_counters_with_no_kernels():
    summary = summary_of("a100_counters")
    assert (summary.devices, summary.steps) == ([], [])
    assert "launched 77 kernels, but the trace has no kernel events" in notes(summary)


def test_an_accelerator_of_an_unknown_kind():
    summary = summary_of("mtia_inference")
    assert [device["name"] for device in summary.devices] == ["/device:MTIA:17"]
    assert "`mtia_ccp_events`" in notes(summary)


def test_collectives_and_copies_whatever_their_names():
    assert summary_of("b200_vllm").devices[0]["communication_us"] == close(2141.5)
    assert row(summary_of("mi300_jax_copies").devices, "/device:GPU:0")["compute_us"] == 0


def test_a_loader_with_no_workers():
    summary = summary_of("v100_resnet_no_workers")
    assert "DataLoader" in only(summary, "input_stall").message
    assert sum(budget(summary).values()) == close(152_955)
    assert summary.what_if[0]["cause"] == "input"
    # The same program with four workers takes about 125 ms a step.
    assert what_if(summary)["input"] == pytest.approx(125_000, rel=0.1)


def test_five_slow_batches_within_one_step():
    assert "DataLoader" in only(summary_of("mi300_owlv2"), "input_stall").message


def test_a_host_that_runs_ahead_of_its_gpu():
    summary = summary_of("mi300_resnet_ddp")
    assert summary.steps[1]["period_us"] == pytest.approx(19_000, rel=0.01)
    assert sum(budget(summary).values()) == pytest.approx(19_000, rel=0.01)


def test_gpu_time_and_flops_by_torch_op():
    addmm = row(summary_of("mi300_bert").framework_ops, "aten::addmm")
    assert (addmm["count"], addmm["flops"]) == (26, 8_029_194_240)
    assert (addmm["self_us"], addmm["flops_per_second"]) == close((174.13, 46.11e12))


def test_peak_memory():
    assert summary_of("v100_compiled_memory").memory[0]["peak_bytes"] == 6_629_508_096
