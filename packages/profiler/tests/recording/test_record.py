import logging
import pickle
import pkgutil
import runpy
import sys
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest
import tensorflow as tf
import torch

from trainrig import profiler
from trainrig.profiler import StepTraceContext, TraceContext, TraceError, record
from trainrig.profiler._frameworks import jax_private

from ..helpers import python, row, what_if


def test_three_frameworks_share_one_file_one_clock_and_one_copy_of_each_span(tmp_path):
    work = {
        "in jax": jax.jit(lambda x=None: jnp.cos(jnp.arange(9.0) + x)),
        "in tensorflow": lambda x: tf.matmul([[x]], [[x]]),
        "in torch": lambda x: torch.tensor(x).erf(),
    }
    for function in work.values():
        function(1.0)
    began = time.time_ns()
    with record(tmp_path / "new" / "run.xplane.pb") as recording:
        for step in range(2):
            with StepTraceContext("train", step):
                for name, function in work.items():
                    with TraceContext(name):
                        time.sleep(0.01)
                        profiler.wait(function(1.0))
                        time.sleep(0.01)
    assert recording.frameworks == ("jax", "tensorflow", "torch")
    assert list(tmp_path.rglob("*.*")) == [recording.path]
    trace = profiler.load(recording.path)
    assert len(trace) == len(recording.trace)
    events = list(trace.events())
    for name, op in zip(
        work, ("PjitFunction", "EagerLocalExecute: MatMul", "aten::erf"), strict=True
    ):
        first, _ = trace.events(name)
        start = next(event.start_us for event in events if event.name.startswith(op))
        assert first.start_us < start < first.start_us + first.duration_us
        assert began < trace.origin_ns + start * 1000 < time.time_ns()
    summary = profiler.summarize(trace)
    assert [step["number"] for step in summary.steps] == [0, 1]
    assert {entry["name"] for entry in summary.annotations} == set(work)
    assert row(summary.ops, "aten::erf")["scope"] == "in torch"
    # XLA's own reader agrees.
    planes = jax.profiler.ProfileData.from_file(str(recording.path)).planes
    (host,) = (plane for plane in planes if plane.name == "/host:CPU")
    names = [event.name for line in host.lines for event in line.events]
    assert [names.count(name) for name in ("train", "aten::erf", "EagerLocalExecute: MatMul")] == [
        2,
        2,
        2,
    ]


@pytest.mark.parametrize("framework", ["jax", "tensorflow", "torch"])
def test_a_block_that_does_nothing_says_so(framework):
    with record(frameworks=[framework]) as recording:
        pass
    summary = profiler.summarize(recording.trace)
    assert "no ops were recorded" in summary.to_text()
    assert "no ops were recorded" in summary.to_html()


def test_an_exception_still_leaves_the_trace(tmp_path):
    with pytest.raises(KeyError), record(tmp_path / "t.pb") as recording, TraceContext("failing"):
        raise KeyError
    for trace in (recording.trace, profiler.load(tmp_path / "t.pb")):
        assert len(list(trace.events("failing"))) == 1


@pytest.mark.parametrize("framework", ["jax", "tensorflow", "torch"])
def test_the_python_tracer_is_off_unless_asked_for(framework):
    def needle():
        return torch.ones(1)

    for options, expected in (({}, False), ({"python_tracer": True}, True)):
        with record(frameworks=[framework], **options) as recording:
            needle()
        assert any("needle" in event.name for event in recording.trace.events()) == expected


def test_torchs_modules_are_named_when_the_python_tracer_is_jaxs():
    model = torch.nn.Sequential(torch.nn.Linear(4, 4))
    with record(python_tracer=True) as recording:
        model(torch.ones(4))
    summary = profiler.summarize(recording.trace)
    assert any(module["name"].endswith("Sequential.0") for module in summary.modules)
    assert any("frameworks=['torch']" in note for note in summary.warnings)


def test_a_url_is_not_taken_for_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(OSError, match="URL"), record("example-store://bucket/run.xplane.pb"):
        pytest.fail("the block ran")
    assert not list(tmp_path.iterdir())


def test_misuse_is_refused_and_leaves_nothing_running(tmp_path):
    with record() as recording:
        with pytest.raises(RuntimeError, match="already running"), record():
            pass
        with pytest.raises(RuntimeError, match="after the"):
            recording.trace  # noqa: B018
    with (
        jax.profiler.trace(tmp_path),
        pytest.raises(RuntimeError, match="jax's profiler"),
        record(),
    ):
        pass
    with pytest.raises(ValueError, match="unknown framework"), record(frameworks=["keras"]):
        pass
    (tmp_path / "file").touch()
    for path in (tmp_path, tmp_path / "file" / "run.pb"):
        with pytest.raises(OSError, match="cannot write"), record(path):
            pytest.fail("the block ran")
    with record() as recording, TraceContext("fine"):
        pass
    assert len(list(recording.trace.events("fine"))) == 1


@pytest.mark.slow
def test_no_framework_a_missing_one_and_a_late_one():
    printed = python("""
        import sys, warnings
        from trainrig.profiler import record
        sys.modules["tensorflow"] = None
        for frameworks in (None, ["tensorflow"]):
            try:
                record(frameworks=frameworks).__enter__()
            except (RuntimeError, ImportError) as error:
                print(error)
        with warnings.catch_warnings(record=True) as caught, record(frameworks="jax"):
            pass
        with warnings.catch_warnings(record=True) as caught, record():
            import torch
        print(caught[-1].message)
    """)
    none, missing, late = printed.splitlines()
    assert "import jax, tensorflow or torch first" in none
    assert "trainrig-profiler[tensorflow]" in missing
    assert late.startswith("torch was imported inside the block")


def test_an_oversized_trace_is_an_error_and_not_an_empty_file(tmp_path, monkeypatch):
    stop = jax_private._Recorder.stop
    monkeypatch.setattr(jax_private._Recorder, "stop", lambda self: stop(self)[:0])  # as past 2 GB
    with pytest.raises(TraceError, match="2 GB"), record(tmp_path / "run.xplane.pb"):
        pass
    assert not list(tmp_path.iterdir())


def test_explaining_cache_misses_is_silent_and_undone(caplog):
    function = jax.jit(lambda x: x + 1)
    with caplog.at_level(logging.WARNING), record(frameworks=["jax"]):
        function(jnp.ones(2))
        function(jnp.ones(3))
    assert caplog.messages == []
    assert not jax.config.jax_explain_cache_misses


def test_the_functions_that_a_recording_marks_are_put_back():
    def functions():
        return list(map(pkgutil.resolve_name, jax_private._MARKED)), type(tf.ones(1))._numpy

    before = functions()
    with pytest.raises(KeyError), record():
        assert functions() != before
        assert (jnp.arange(3).item(2), tf.constant(5).numpy()) == (2, 5)
        raise KeyError
    assert functions() == before


def test_a_profiler_that_fails_to_start_leaves_nothing_behind(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("jax._src.lib._profiler.ProfilerSession", lambda options: {}["refused"])
        with pytest.raises(KeyError), record():
            pass
    assert not jax.config.jax_explain_cache_misses
    with record() as recording:
        assert len(recording.frameworks) == 3


def test_close_ends_a_recording_early_and_only_once(tmp_path):
    with record(tmp_path / "run.xplane.pb", frameworks=["jax"]) as recording:
        with TraceContext("kept"):
            result = jax.jit(lambda x: x @ x)(jnp.ones((300, 300)))
        recording.close()
        assert result.is_ready()
        assert not jax.profiler.TraceAnnotation.is_enabled()
        assert len(list(profiler.load(recording.path).events("kept"))) == 1
        recording.path.unlink()
        recording.close()
        with record(frameworks=["jax"]) as second, second as entered, TraceContext("later"):
            assert entered is second
    assert not recording.path.exists()
    assert not list(recording.trace.events("later"))
    assert len(list(second.trace.events("later"))) == 1


def test_a_recording_pickles_while_it_runs_and_after_its_trace_was_read():
    with record(frameworks=["jax"]) as recording, TraceContext("work"):
        pickle.loads(pickle.dumps(recording)).close()
        assert jax.profiler.TraceAnnotation.is_enabled()
    events = len(recording.trace)
    code = "import pickle; print(len(pickle.loads(bytes.fromhex(input())).trace))"
    assert int(python(code, input=pickle.dumps(recording).hex())) == events


def test_record_also_decorates_a_function(tmp_path):
    @record(tmp_path / "run.xplane.pb", frameworks=["jax"])
    def work(name):
        with TraceContext(name):
            pass

    for name in ("first", "second"):
        work(name)
        assert len(list(profiler.load(tmp_path / "run.xplane.pb").events(name))) == 1


@pytest.mark.slow
def test_the_demo(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["digits.py", "--out", str(tmp_path)])
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / "digits.py"), run_name="__main__")
    lines = capsys.readouterr().out.splitlines()
    assert lines[2].startswith("Budget of the mean step")
    assert max(map(len, lines)) <= 100
    before = profiler.summarize(tmp_path / "digits.xplane.pb")
    (loading,) = (cause for cause in before.budget if cause["cause"] == "input")
    assert loading["annotation"] == "load"
    predicted_ms = what_if(before)["input"] / 1000
    assert f"The budget predicts {predicted_ms:.1f} ms a step without `input`." in lines
