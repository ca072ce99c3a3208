import pytest

from .helpers import command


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
