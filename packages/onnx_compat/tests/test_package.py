"""The front door: what it shows, and that what it hands out can cross to another process."""

import importlib.metadata
import pickle
import subprocess
import sys

import pytest
from keras import layers

from trainrig import onnx_compat
from trainrig.onnx_compat import ExportError, ExportWarning, VerificationError, _errors

from .helpers import sequential

ECHO = "import pickle, sys; pickle.dump(pickle.load(sys.stdin.buffer), sys.stdout.buffer)"


def through_another_process(value):
    sent = pickle.dumps(value)
    return pickle.loads(subprocess.check_output([sys.executable, "-c", ECHO], input=sent))


def unknown_object():
    error = _errors.UnknownObject("it uses 'A' (and 'B')")
    error.name, error.names = "A", ("A", "B")
    return error


def test_version_and_dir():
    assert onnx_compat.__version__ == importlib.metadata.version("trainrig-onnx-compat")
    assert dir(onnx_compat) == sorted([*onnx_compat.__all__, "__version__"])


@pytest.mark.parametrize(
    "error",
    [
        ExportError("refused", layer="head", op="Svd"),
        VerificationError("wrong", layer="head"),
        ExportWarning("weak"),
        _errors.IncompatibleFramework("moved"),
        _errors.NodeError("head/Svd", "Svd", "has no ONNX handler"),
        unknown_object(),
    ],
    ids=lambda error: type(error).__name__,
)
def test_errors_and_warnings_pickle(error):
    copy = through_another_process(error)
    assert (type(copy), str(copy), vars(copy)) == (type(error), str(error), vars(error))
    assert type(error).__module__ == "trainrig.onnx_compat"


def test_report_pickles(path):
    report = onnx_compat.export(sequential((3,), layers.Dense(2)), path, external_data=True)
    copy = through_another_process(report)
    assert (copy, str(copy)) == (report, str(report))


@pytest.mark.slow
def test_copy_of_a_patch_tells_what_was_applied_and_holds_nothing():
    from tf2onnx import constants

    with onnx_compat.patch_tf2onnx() as patch:
        copy = through_another_process(patch)
        copy.undo()
        assert copy.applied == patch.applied
        assert constants.PREFERRED_OPSET == 18
