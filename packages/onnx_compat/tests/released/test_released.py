"""What users stored with an earlier release still opens, and still works."""

import pickle
from pathlib import Path

import numpy as np
import pytest

from trainrig import onnx_compat
from trainrig.onnx_compat import ExportError, ExportWarning, TensorInfo, VerificationError
from trainrig.onnx_compat._check.reduced import streams

from ..helpers import normal, run
from .write import dense, stream

FOLDER = Path(__file__).with_name("0.1.0")


def load(name):
    return pickle.loads((FOLDER / f"{name}.pickle").read_bytes())


def test_report():
    report = load("report")
    assert type(report) is onnx_compat.Report
    assert report.inputs == (load("tensor_info"),) == (TensorInfo("x", "float32", ("batch", 200)),)
    assert (report.path, report.external_data.name) == (Path("dense.onnx"), "dense.onnx.data")
    assert report.verified
    assert (report.state, report.covered, report.precision) == ((), (), None)
    assert str(report).startswith("dense.onnx: opset 18, verified on")
    assert "output  y: float32[batch, 8]" in str(report)


def test_refusal():
    with pytest.raises(ExportError, match="hashes bytes") as caught:
        raise load("export_error")
    assert (caught.value.layer, caught.value.op) == ("bucket", "StringToHashBucketFast")


def test_failed_verification():
    with pytest.raises(VerificationError, match=r"dense\.onnx fails verification"):
        raise load("verification_error")


def test_warning():
    warning = load("export_warning")
    assert (type(warning), str(warning)) == (ExportWarning, "the check is weak")


def test_errors_without_a_public_name():
    node_error = load("node_error")
    assert isinstance(node_error, ExportError)
    assert str(node_error) == "cannot export node 'dense/Svd': its op Svd has no ONNX handler"
    assert (node_error.node, node_error.op) == ("dense/Svd", "Svd")
    unknown = load("unknown_object")
    assert isinstance(unknown, ValueError)
    assert (unknown.name, str(unknown)) == ("Mine", "the model uses 'Mine'")
    assert str(load("unsupported")) == "has a dynamic kernel"


def test_patch():
    with load("patch") as patch:
        assert type(patch) is onnx_compat.Patch
        assert "handlers" in patch.applied
    patch.undo()


def test_functions():
    assert load("functions") == [onnx_compat.export, onnx_compat.verify, onnx_compat.patch_tf2onnx]


def test_exported_file_with_external_weights():
    model, x = dense(1), normal(3, 200)
    assert onnx_compat.verify(model, FOLDER / "dense.onnx").verified
    np.testing.assert_allclose(run(FOLDER / "dense.onnx", x)[0], model(x), rtol=1e-4, atol=1e-4)


def test_reduced_file_with_state_and_its_report(monkeypatch):
    monkeypatch.setattr(streams, "_STEPS", 1)  # The shortest stream is enough here.
    folder = FOLDER.with_name("0.2.0")
    stored = pickle.loads((folder / "stream_report.pickle").read_bytes())
    assert stored.state == (onnx_compat.State("memory_state_0", "memory_state_0_next"),)
    assert (stored.precision, stored.float_layers) == ("int8", ())
    assert f"cosine {stored.cosine:.5f}" in str(stored)
    assert stored.covered and stored.not_covered

    report = onnx_compat.verify(stream(), folder / "stream.onnx", normal(4, 4, 4, 3))
    assert (report.precision, report.inputs) == ("int8", stored.inputs)
