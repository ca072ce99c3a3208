import json
import os
import subprocess
import sys
import zipfile

import keras
import numpy as np
import pytest
from keras import layers

from trainrig.onnx_compat._cli import main

from .helpers import normal, run, sequential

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
from trainrig.onnx_compat import ExportError, export

model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(2, "gelu"), Twice()])
model.save("jax.keras")
np.save("y.npy", model(np.ones((1, 3))))
try:
    export(model, "jax.onnx")
except ExportError as error:
    print(error)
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


def test_doctor(capsys):
    assert main(["doctor", "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert result["versions"]["keras"] == keras.__version__
    assert "external_tensors" in result["needed_patches"]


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
    assert message in line
    assert set(folder.iterdir()) == before


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["m.onnx", "--opset", "99"], "opset must be"),
        (["my model.keras/m.onnx"], "cannot write"),
        (["my model.keras"], "is the model itself"),
        (["m.onnx", "--inputs", "my model.keras"], "cannot read"),
        (["m.onnx", "--import", "absent.py"], "cannot import"),
    ],
)
def test_bad_arguments(capsys, arguments, message):
    assert main(["export", "my model.keras", *arguments, "-q"]) == 2
    assert message in capsys.readouterr().err


def test_model_from_the_jax_back_end(folder):
    def python(code, *arguments):
        command, env = (
            [sys.executable, "-c", code, *arguments],
            os.environ | {"KERAS_BACKEND": "jax"},
        )
        return subprocess.run(command, env=env, capture_output=True, text=True, check=True)

    assert "jax back end in this process" in python(ON_JAX).stdout
    (folder / "shop.py").write_text(CUSTOM)
    command = "from trainrig.onnx_compat._cli import main; raise SystemExit(main())"
    assert not python(
        command, "export", "jax.keras", "jax.onnx", "--import", "shop.py", "-q"
    ).stderr
    np.testing.assert_allclose(
        run("jax.onnx", np.ones((1, 3), "float32"))[0], np.load("y.npy"), atol=1e-6
    )
