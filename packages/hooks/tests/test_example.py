import re
import runpy
import sys
from pathlib import Path

import pytest


@pytest.mark.slow
def test_digits(capsys, monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "argv", ["digits.py", "--out", str(tmp_path)])
    runpy.run_path(str(Path(__file__).parents[1] / "examples/digits.py"), run_name="__main__")
    printed = capsys.readouterr().out
    assert "log_probabilities = logits.softmax(1).log()" in printed
    assert "on a new model: -Inf from log." in printed
    assert "with cross_entropy as the loss: healthy." in printed
    assert int(re.search(r"(\d+) of 297 held-out", printed)[1]) > 250
    assert len(list(tmp_path.glob("hooks-incidents/*-nonfinite-*.pt"))) == 1
