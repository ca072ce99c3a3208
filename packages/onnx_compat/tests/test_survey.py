"""Every survey case that stock Keras fails, a sample of the rest, and the reported failures."""

import pytest

from trainrig.onnx_compat import ExportError, export

from .survey import cases, reported
from .survey.expectations import REFUSED, STOCK_FAILURES
from .survey.runner import run_case

# Weak checks are expected here: some cases are constant by design.
pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore::trainrig.onnx_compat.ExportWarning"),
]

CHOSEN = [
    case
    for i, case in enumerate(cases.CASES)
    if case.name in STOCK_FAILURES or (i % 8 == 0 and not case.name.startswith("applications"))
]


def export_with_every_pass(model, path, samples):
    assert not export(model, path, samples).skipped_optimizers


@pytest.mark.parametrize("case", [*CHOSEN[::-1], *reported.CASES], ids=lambda case: case.name)
def test_case(case, path):
    outcome, error = run_case(case, export_with_every_pass, str(path))
    if case.name in REFUSED:
        assert isinstance(error, ExportError)
        assert f"layer {error.layer!r}" in str(error)
        assert REFUSED[case.name] in str(error)
        assert not path.exists()
    else:
        assert (outcome, error) == ("ok", "")
