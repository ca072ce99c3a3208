import re
import runpy
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

EXAMPLES = Path(__file__).parents[1] / "examples"


def test_most_spoilt_labels_are_found(capsys, monkeypatch, tmp_path):
    monkeypatch.setattr("sys.argv", ["digits.py", "--out", str(tmp_path)])
    runpy.run_path(str(EXAMPLES / "digits.py"), run_name="__main__")
    assert int(re.search(r"(\d+) of them were spoilt", capsys.readouterr().out)[1]) >= 80
    assert (tmp_path / "mislabelled.png").exists()


def test_the_spike_is_traced_to_its_row(capsys):
    runpy.run_path(str(EXAMPLES / "spike.py"))
    assert re.match(r"Epoch 0, batch 170:.*Row 2731 ", capsys.readouterr().out, re.DOTALL)
