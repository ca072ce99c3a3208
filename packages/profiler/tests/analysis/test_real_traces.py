"""Public traces from GPUs and TPUs, against figures worked out independently."""

import functools
import gzip
import json
from pathlib import Path

import pytest

from trainrig.profiler import diff, load, summarize
from trainrig.profiler._formats.from_kineto import from_kineto

from ..helpers import command, kinds, row

FOLDER = Path(__file__).resolve().parents[5] / "shared" / "traces"
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not FOLDER.is_dir(), reason="../shared/traces is absent"),
]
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
