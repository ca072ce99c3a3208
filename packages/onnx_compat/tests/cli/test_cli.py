import json
import os
import runpy
import subprocess
import sys
import zipfile

import keras
import numpy as np
import pytest
from keras import layers

from trainrig.onnx_compat._cli import main

from ..helpers import normal, run, sequential

pytestmark = pytest.mark.filterwarnings("ignore:__array__ implementation:DeprecationWarning")

CUSTOM = """
import keras

@keras.saving.register_keras_serializable("shop")
class Twice(keras.layers.Layer):
    def call(self, x):
        return 2 * x
"""
ON_JAX = f"""{CUSTOM}
import numpy as np

keras.utils.set_random_seed(0)
model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(2, "gelu"), Twice()])
model.save("jax.keras")
np.save("y.npy", model(np.ones((1, 3))))
"""

# A training script as people write them: nothing is registered, and some names are also Keras's.
SCRIPT = """
import argparse

import keras

argparse.ArgumentParser().parse_args()

def gelu(x):
    return -x

def squash(x):
    return x / (1 + abs(x))

class Attention(keras.layers.Layer):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.inner = keras.layers.Dense(3)

    def call(self, x):
        return x + self.inner(x)
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    sequential((3,), layers.Dense(2, "gelu", name="y")).save("my model.keras")
    return tmp_path


def test_export_then_verify(capsys):
    np.savez("x.npz", normal(4, 3))
    assert main(["export", "my model.keras", "m.onnx", "--inputs", "x.npz", "--json"]) == 0
    out, err = capsys.readouterr()
    report = json.loads(out)
    assert report["ok"] and report["verified"] and report["checked_shapes"][0] == [[4, 3]]
    assert report["outputs"] == [{"name": "y", "dtype": "float32", "shape": ["batch", 2]}]
    assert "converting" in err
    assert main(["verify", "my model.keras", "m.onnx", "-q"]) == 0
    out, err = capsys.readouterr()
    assert out.startswith("m.onnx: opset 18, verified") and not err

    sequential((3,), layers.Dense(2, name="other")).save("other.keras")
    assert main(["verify", "other.keras", "m.onnx", "--json"]) == 1
    assert json.loads(capsys.readouterr().out)["layer"] == "other"


@pytest.mark.parametrize(
    ("name", "kind", "policy"),
    [
        ("a.keras", "Sequential", "mixed_float16"),
        ("a.keras", "Functional", "mixed_float16"),
        ("a.h5", "Sequential", "float32"),
    ],
)
def test_unregistered_definitions_come_from_a_script(folder, monkeypatch, name, kind, policy):
    (folder / "train.py").write_text(SCRIPT)
    monkeypatch.setattr(sys, "argv", ["train.py"])
    own = runpy.run_path("train.py")
    keras.config.set_dtype_policy(policy)
    try:
        stack = layers.Dense(3, "gelu"), own["Attention"](), layers.Dense(2, own["squash"])
        model, x = sequential((3,), *stack), normal(4, 3)
        if kind == "Functional":  # With Keras's own Attention too, which must stay Keras's.
            y = keras.ops.expand_dims(model.outputs[0], 1)
            model = keras.Model(model.inputs[0], layers.Attention()([y, y]))
    finally:
        keras.config.set_dtype_policy("float32")
    model.save(name)
    monkeypatch.setattr(sys, "argv", ["trainrig-onnx", "export"])
    assert main(["export", name, "m.onnx", "--import", "train.py"]) == 0
    np.testing.assert_allclose(run("m.onnx", x)[0], model(x), atol=5e-3, strict=True)
    assert keras.config.dtype_policy().name == "float32"


@keras.saving.register_keras_serializable("tests")
class Halves(layers.Layer):
    def call(self, x):
        return keras.ops.stack([x[:, i] for i in range(0, x.shape[1], 2)], 1)

    def compute_output_shape(self, shape):
        return shape


def test_shape_fixes_the_axes_that_a_layer_needs(capsys):
    sequential((None,), Halves()).save("a.keras")
    np.save("x.npy", normal(9, 6))
    assert main(["export", "a.keras", "m.onnx", "-q"]) == 1
    assert "give them in --shape." in capsys.readouterr().err
    assert main(["export", "a.keras", "m.onnx", "--shape", "2,6", "--inputs", "x.npy"]) == 0
    assert "x: float32[2, 6]" in capsys.readouterr().out


def test_usage_error_is_one_line(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["export", "my model.keras"])
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("trainrig-onnx: error: ") and "OUT.onnx" in line


def test_doctor(capsys):
    assert main(["doctor", "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert result["versions"]["keras"] == keras.__version__
    assert "external_tensors" in result["needed_patches"]


def test_moved_private_name_is_blamed_on_neither_model_nor_arguments(capsys, monkeypatch):
    monkeypatch.delattr("keras.src.export.onnx.get_concrete_fn")
    assert main(["doctor"]) == 3
    (line,) = capsys.readouterr().err.splitlines()
    assert f"doctor cannot run: keras {keras.__version__} has no" in line


class Unregistered(layers.Layer):
    def call(self, x):
        return x


def bad_model(kind, folder):
    good = folder / "my model.keras"
    model, file = keras.saving.load_model(good), folder / f"bad.{kind.rpartition(' ')[2]}"
    if kind.startswith("truncated"):
        model.save(file)
        file.write_bytes(file.read_bytes()[:3000])
    elif kind.startswith("custom"):
        sequential((3,), Unregistered()).save(file)
    elif kind.startswith("lambda"):
        sequential((3,), layers.Lambda(lambda x: x + 1)).save(file)
    elif kind == "weights.h5":
        model.save_weights(file)
    elif kind == "zip":
        with zipfile.ZipFile(file, "w") as archive:
            archive.writestr("data.pkl", "")
    elif kind == "folder":
        file.mkdir()
        (file / "saved_model.pb").write_bytes(b"\x08\x01\x12\xff")
    elif kind == "empty keras":
        file.touch()
    return str(file)


@pytest.mark.parametrize(
    ("kind", "message"),
    [
        ("missing keras", "does not exist"),
        ("empty keras", "is empty"),
        ("truncated keras", "truncated"),
        ("truncated h5", "truncated"),
        ("weights.h5", "weights but no model"),
        ("zip", "not a Keras model"),
        ("folder", "cannot load"),
        ("custom keras", "custom object 'Unregistered'"),
        ("custom h5", "custom object 'Unregistered'"),
        ("lambda keras", "safe mode"),
        ("lambda h5", "safe mode"),
    ],
)
def test_bad_model_gets_one_line_and_no_file(folder, capsys, kind, message):
    model = bad_model(kind, folder)
    before = set(folder.iterdir())
    capsys.readouterr()
    assert main(["export", model, "m.onnx", "-q"]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("trainrig-onnx: error: ") and message in line
    assert set(folder.iterdir()) == before


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["m.onnx", "--opset", "99"], "opset must be"),
        (["my model.keras/m.onnx"], "cannot write"),
        (["my model.keras"], "is the model itself"),
        (["m.onnx", "--inputs", "my model.keras"], "cannot read"),
        (["m.onnx", "--import", "absent.py"], "cannot import"),
        (["m.onnx", "--inputs", "sample_inputs.npy"], "cannot read sample_inputs.npy"),
        (["m.onnx", "--shape", "1x3"], "expected sizes or None"),
        (["m.onnx", "--shape", "3"], "give every axis"),
        (["m.onnx", "--shape", "0,3"], "positive size"),
        (["m.onnx", "--shape", "z=1,3"], "the inputs are ['x']"),
        (["m.onnx", "--shape", "x=1,3", "--shape", "x=2,3"], "another input"),
    ],
)
def test_bad_arguments(capsys, arguments, message):
    assert main(["export", "my model.keras", *arguments, "-q"]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.slow
def test_model_from_the_jax_back_end(folder):
    def python(code, *arguments):
        command, env = (
            [sys.executable, "-c", code, *arguments],
            os.environ | {"KERAS_BACKEND": "jax"},
        )
        return subprocess.run(command, env=env, capture_output=True, text=True, check=True)

    python(ON_JAX)
    (folder / "shop.py").write_text(CUSTOM)
    command = "from trainrig.onnx_compat._cli import main; raise SystemExit(main())"
    assert not python(
        command, "export", "jax.keras", "jax.onnx", "--import", "shop.py", "-q"
    ).stderr
    np.testing.assert_allclose(
        run("jax.onnx", np.ones((1, 3), "float32"))[0], np.load("y.npy"), atol=1e-5
    )
