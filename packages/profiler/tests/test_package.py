"""The package's front door, and what crosses a process boundary."""

import importlib.metadata
import pickle

import pytest

from trainrig import profiler

from .helpers import XlaCpu, python, steady


def test_importing_and_annotating_load_nothing_third_party():
    loaded = python("""
        import sys
        before = set(sys.modules)
        from trainrig.profiler import StepTraceContext, trace_function, wait
        with StepTraceContext("step", 1, size=3):
            assert wait(trace_function(len)("ab")) == 2
        print(*{name.partition(".")[0] for name in set(sys.modules) - before}
              - sys.stdlib_module_names)
    """)
    assert loaded.split() == ["trainrig"]


def test_every_public_name_resolves():
    assert all(getattr(profiler, name).__doc__ for name in profiler.__all__)
    with pytest.raises(AttributeError):
        profiler.nothing  # noqa: B018


def test_dir_shows_the_public_names_and_the_version():
    assert dir(profiler) == sorted([*profiler.__all__, "__version__"])
    assert profiler.__version__ == importlib.metadata.version("trainrig-profiler")


def through_another_process(value):
    """Return the copy that a fresh interpreter sends back."""
    code = "import pickle; print(pickle.dumps(pickle.loads(bytes.fromhex(input()))).hex())"
    return pickle.loads(bytes.fromhex(python(code, input=pickle.dumps(value).hex())))


def test_results_and_errors_cross_processes(tmp_path):
    path = steady([900] * 5, WARNING=["dropped 3 events"]).save(tmp_path / "t.json")
    summary, result = profiler.summarize(path), profiler.diff(path, path, fail_above=5)
    results = [summary, summary.findings[0], result, next(profiler.load(path).events())]
    with pytest.raises(profiler.TraceError) as raised:
        profiler.load(tmp_path / "missing")

    *copies, error = through_another_process([*results, raised.value])
    assert copies == results
    assert (type(error), str(error)) == (profiler.TraceError, str(raised.value))
    assert profiler.TraceError.__module__ == "trainrig.profiler"


def test_a_trace_of_either_format_crosses_processes_without_its_file(tmp_path):
    kineto = steady([900, 950], kernel="naïve", distributedInfo={"rank": 3})
    xla = XlaCpu()
    xla.program(8)
    xla.op("dot", 0, 7)
    xla.add("load%2C", 8, 2, shard="%3007")
    traces = [profiler.load(kineto.save(tmp_path / "t.json")), xla.trace()]
    traces[0].warnings.append("added after loading")
    (tmp_path / "t.json").unlink()

    for trace, copy in zip(traces, through_another_process(traces), strict=True):
        assert type(copy) is profiler.Trace
        assert vars(copy) == vars(trace)
        assert list(copy.events()) == list(trace.events())
        assert profiler.summarize(copy) == profiler.summarize(trace)


def test_old_module_paths_all_resolve_and_are_not_loaded_by_a_scan():
    printed = python("""
        import inspect, sys
        from trainrig.profiler import _old_paths
        inspect.getmodule(inspect.currentframe())  # asks every module for its __file__
        print("numpy" in sys.modules)
        for module, names in _old_paths._MOVED.items():
            for name in names:
                assert callable(getattr(sys.modules[f"trainrig.profiler.{module}"], name))
    """)
    assert printed == "False\n"
