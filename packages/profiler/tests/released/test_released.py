"""What users stored with an earlier release still opens, and still works. See write.py."""

import json
import pickle
from pathlib import Path

import pytest

from trainrig import profiler

RUNS = "torch.xplane.pb", "torch_slower.xplane.pb"


@pytest.fixture(autouse=True, params=["0.1.0", "0.2.0"])
def release(request, monkeypatch):
    """Runs each test in the folder of each release."""
    monkeypatch.chdir(Path(__file__).with_name(request.param))
    return request.param


def only_of(version):
    return pytest.mark.parametrize("release", [version], indirect=True)


def unpickled(name):
    return pickle.loads(Path(f"{name}.pickle").read_bytes())


def assert_holds(now, stored):
    """Within a version of the JSON, fields may be added and none may change."""
    if isinstance(stored, dict):
        for key in stored:
            assert_holds(now[key], stored[key])
    elif isinstance(stored, list):
        for pair in zip(now, stored, strict=True):
            assert_holds(*pair)
    else:
        assert now == (pytest.approx(stored) if isinstance(stored, float) else stored)


@pytest.mark.parametrize("framework", ["jax", "torch"])
def test_a_recorded_trace_gives_the_summary_that_it_gave(framework):
    stored = json.loads(Path(f"{framework}.summary.json").read_text())
    assert stored["version"] == 1
    assert_holds(profiler.summarize(f"{framework}.xplane.pb").to_dict(), stored)


def test_two_recorded_traces_give_the_diff_that_they_gave():
    stored = json.loads(Path("torch.diff.json").read_text())
    assert stored["version"] == 1
    assert_holds(profiler.diff(*RUNS).to_dict(), stored)


def test_an_export_holds_the_events_of_its_trace():
    exported, recorded = profiler.load("torch.export.json"), profiler.load("torch.xplane.pb")
    assert len(exported) == len(recorded)
    assert [event.metadata for event in exported.events("forward")] == [{"shard": "007"}] * 3


def test_a_summary_and_its_finding():
    summary, finding = unpickled("summary"), unpickled("finding")
    assert (type(summary), type(finding)) == (profiler.Summary, profiler.Finding)
    assert summary.findings[0] == finding
    assert finding.evidence["causes"] == ["argument `x` went from f32[8,4] to f32[5,4]"]
    assert_holds(summary.to_dict(), json.loads(Path("jax.summary.json").read_text()))
    assert "[recompile] step 2 took" in summary.to_text()
    assert "<code>train_step</code> recompiled" in summary.to_html()


@only_of("0.2.0")
def test_a_diff():
    result = unpickled("diff")
    assert type(result) is profiler.Diff
    assert_holds(profiler.diff(*RUNS, fail_above=10).to_dict(), result.to_dict())


@only_of("0.2.0")
def test_a_trace_with_modules_shapes_and_memory():
    stored = json.loads(Path("model.summary.json").read_text())
    assert [module["name"] for module in stored["modules"]] == ["Linear"]
    assert stored["flops"][0]["flops_per_step"] == 2 * 2 * 4 * 3
    assert stored["memory"][0]["peak_bytes"] == 4 * (2 * 4 + 2 * 3)
    for trace in ("model.xplane.pb", unpickled("trace")):
        assert_holds(profiler.summarize(trace).to_dict(), stored)


@only_of("0.2.0")
def test_a_callback(tmp_path, monkeypatch):
    callback = unpickled("callback")
    assert_holds(callback.summary.to_dict(), json.loads(Path("model.summary.json").read_text()))
    monkeypatch.chdir(tmp_path)
    callback.on_train_start()
    for _ in range(4):
        callback.on_train_batch_start()
    callback.on_train_end()
    assert callback.path.name == "fit.xplane.pb"
    assert [step["number"] for step in callback.summary.steps] == [1, 2]


@only_of("0.1.0")
def test_a_diff_from_before_verdicts():
    result = unpickled("diff")
    assert type(result) is profiler.Diff
    stored = {key: value for key, value in result.to_dict().items() if key != "doubts"}
    assert_holds(profiler.diff(*RUNS, fail_above=10).to_dict(), stored)
    assert "an earlier release" in result.doubts[0]
    assert "egression above 10%" in result.to_text()
    assert (result.verdict, result.regression) == ("inconclusive", False)


def test_an_event():
    event = unpickled("event")
    assert type(event) is profiler.Event
    assert event == next(profiler.load("jax.xplane.pb").events("load"))
    assert event.metadata == {"shard": "007", "rows": 8}


def test_a_recording():
    recording = unpickled("recording")
    assert type(recording) is profiler.Recording
    assert (recording.path, recording.frameworks) == (None, ("torch",))
    assert [step["number"] for step in profiler.summarize(recording.trace).steps] == [0, 1, 2]


def test_an_error():
    error = unpickled("error")
    assert type(error) is profiler.TraceError
    assert str(error).startswith("cannot read missing.xplane.pb")


def test_functions(release):
    functions = unpickled("functions")
    assert len(functions) == {"0.1.0": 9, "0.2.0": 11}[release]
    assert functions == {name: getattr(profiler, name) for name in functions}


def test_spans_still_record():
    step, span, shared = map(unpickled, ["step_span", "span", "shared_span"])
    with profiler.record(frameworks=["jax"]) as recording, step, span, shared:
        pass
    trace = recording.trace
    assert [event.metadata for event in trace.events("load")] == [{"shard": "007"}]
    assert [event.metadata for event in trace.events("shared")] == [{}]
    assert [event.metadata for event in trace.events("train")] == [{"step_num": 7, "epoch": 2}]
    assert [step["number"] for step in profiler.summarize(trace).steps] == [7]


@only_of("0.1.0")
def test_a_trace_of_json_as_cloudpickle_stored_it():
    """Such a pickle holds one Python version's bytecode, so its state is built here instead."""

    def unpickle_empty(module, name):
        cls = pickle.loads(f"ctrainrig.profiler.{module}\n{name}\n.".encode())
        return cls.__new__(cls)

    stream = unpickle_empty("_json_stream", "Stream")
    stream.text = Path("torch.export.json").read_text()
    raw = unpickle_empty("_raw", "Raw")
    raw.metadata = lambda row: stream.event_at(row)
    trace = unpickle_empty("_trace", "Trace")
    trace.__setstate__({"path": "stored.json", "origin_ns": 5, "warnings": [], "_raw": raw})
    assert (trace.path, trace.origin_ns) == ("stored.json", 5)
    assert list(trace.events()) == list(profiler.load("torch.export.json").events())
