import runpy
import sys
from pathlib import Path

import pytest


@pytest.mark.slow
def test_digits(capsys, monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "argv", ["digits.py", "--out", str(tmp_path)])
    runpy.run_path(str(Path(__file__).parents[1] / "examples/digits.py"), run_name="__main__")
    printed = capsys.readouterr().out
    assert "is None, and with a weight 5% off, conv2" in printed
    assert "NaN in the output of norm" in printed
    assert "NaN from div in norm (forward)" in printed
    assert "return x / x.amax" in printed
    assert (tmp_path / "hooks-health.png").read_bytes().startswith(b"\x89PNG")
