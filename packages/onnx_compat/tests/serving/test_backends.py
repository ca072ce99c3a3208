"""Models on Keras's torch and JAX back ends, each of which needs a process of its own."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from keras import layers

from trainrig.onnx_compat import ExportWarning, export

from ..helpers import sequential


@pytest.mark.slow
@pytest.mark.parametrize(("backend", "options"), [("torch", ["--two-faced"]), ("jax", [])])
def test_live_model_is_verified_against_itself(tmp_path, backend, options):
    done = subprocess.run(
        [sys.executable, Path(__file__).with_name("live_model.py"), *options],
        cwd=tmp_path,
        env=os.environ | {"KERAS_BACKEND": backend},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-2000:]
    result = json.loads(done.stdout)
    assert result["verified"] and result["error"] < 1e-5
    if options:
        assert result["layer"] == "odd"
        assert "otherwise on its torch back end than on TensorFlow" in result["message"]
    assert [file.name for file in tmp_path.iterdir()] == ["live.onnx"]


def test_saved_model_with_a_layer_in_which_the_back_ends_differ(path):
    model = sequential((9, 9, 1), layers.Resizing(4, 4, "bicubic", name="shrink"))
    assert export(model, path).warnings == ()
    model.save(saved := path.with_name("model.keras"))
    with pytest.warns(ExportWarning, match="'shrink' .* other results on Keras's other back ends"):
        export(saved, path)
