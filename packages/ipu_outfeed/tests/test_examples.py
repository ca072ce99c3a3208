import re
import runpy
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

EXAMPLES = Path(__file__).parents[1] / "examples"


def test_most_planted_labels_are_found(capsys):
    runpy.run_path(str(EXAMPLES / "mislabelled.py"))
    assert int(re.search(r"(\d+) of the 40", capsys.readouterr().out)[1]) >= 35


def test_the_spike_is_traced_to_its_row(capsys):
    runpy.run_path(str(EXAMPLES / "spike.py"))
    assert re.match(r"Epoch 0, batch 170:.*Row 2731 ", capsys.readouterr().out, re.DOTALL)
