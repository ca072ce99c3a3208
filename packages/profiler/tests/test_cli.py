import gzip

import pytest

from trainrig import profiler

from .helpers import command, python


def test_a_bad_argument_gets_one_line(capsys):
    with pytest.raises(SystemExit, match="2"):
        command(capsys, "diff", "a", "b", "--fail-above", "ten")
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("trainrig-profile: error: argument --fail-above: expected a percentage")


@pytest.mark.parametrize("name", ["export", "report"])
def test_output_never_replaces_the_trace_or_a_folder(stalled, capsys, name):
    before = stalled.read_bytes()
    for target in (stalled, stalled.parent):
        status, _, err = command(capsys, name, stalled, "-o", target)
        assert (status, err.count("\n")) == (2, 1)
    assert stalled.read_bytes() == before


def test_export_is_also_a_function(stalled, tmp_path):
    trace = profiler.load(stalled)
    path = profiler.export(trace, output=tmp_path / "out.json.gz")
    assert gzip.decompress(path.read_bytes()).startswith(b"{")
    assert len(profiler.load(path)) == len(trace)
    with pytest.raises(profiler.TraceError, match="being read"):
        profiler.export(stalled, output=stalled)


def test_a_failed_write_names_the_file_and_leaves_nothing(stalled, tmp_path):
    printed = python(
        """
        import resource, sys
        from trainrig.profiler import _cli
        sys.stderr, sys.dont_write_bytecode = sys.stdout, True
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
        print(_cli.main(["export", sys.argv[1], "-o", "out.json"]))
        """,
        stalled,
        cwd=tmp_path,
    )
    assert printed.endswith("'out.json'\n2\n")
    assert list(tmp_path.iterdir()) == [stalled]


@pytest.mark.parametrize(
    ("error", "cause"), [(MemoryError(), "out of memory"), (KeyError("x"), "KeyError")]
)
def test_no_error_exits_as_a_regression_does(stalled, capsys, monkeypatch, error, cause):
    def fail(*args):
        raise error

    monkeypatch.setattr("trainrig.profiler._analysis.diff.load_all", fail)
    status, _, err = command(capsys, "diff", stalled, stalled, "--fail-above", 10)
    assert (status, err.count("\n")) == (2, 1)
    assert cause in err
