"""An export costs nobody a file, or a file its permissions."""

import os
import shutil

import numpy as np
import pytest
from keras import layers

from trainrig.onnx_compat import export, verify
from trainrig.onnx_compat._cli import main

from .helpers import normal, run, sequential

X = normal(2, 64)


def dense():
    return sequential((64,), layers.Dense(64))


def assert_computes(path, model):
    np.testing.assert_allclose(run(path, X)[0], model(X), atol=1e-5)


def test_link_that_moves_from_version_to_version(tmp_path):
    (tmp_path / "store").mkdir()
    link, models = tmp_path / "latest.onnx", [dense(), dense()]
    for number, model in enumerate(models):
        link.unlink(missing_ok=True)
        link.symlink_to(f"store/v{number}.onnx")
        written = export(model, link, external_data=True)
        assert verify(model, link).external_data == written.external_data
    for number, model in enumerate(models):
        assert_computes(tmp_path / f"store/v{number}.onnx", model)


@pytest.mark.parametrize("keep", [shutil.copy, os.rename, os.link])
def test_earlier_version_keeps_its_weights(path, keep):
    old, new = dense(), dense()
    export(old, path, external_data=True)
    keep(path, path.with_name("v1.onnx"))
    assert export(new, path, external_data=True).external_data.name == "model.onnx.2.data"
    assert_computes(path.with_name("v1.onnx"), old)
    assert_computes(path, new)


def test_file_replaces_its_own_weights(path):
    for model in (dense(), dense()):
        export(model, path, external_data=True)
        assert_computes(path, model)
    assert sorted(file.name for file in path.parent.iterdir()) == ["model.onnx", "model.onnx.data"]


@pytest.mark.parametrize("mode", [0o600, 0o664])
def test_permissions_stay(path, mode):
    path.touch()
    path.chmod(mode)
    os.utime(path, (0, 0))
    data = export(dense(), path, external_data=True).external_data
    assert [file.stat().st_mode & 0o777 for file in (path, data)] == [mode, mode]
    assert path.stat().st_mtime > 0


@pytest.mark.parametrize("victim", ["x.npy", "alias", "layers.py", "model/config.json"])
def test_command_does_not_overwrite_its_inputs(tmp_path, monkeypatch, capsys, victim):
    monkeypatch.chdir(tmp_path)
    dense().save("model", zipped=False)
    np.save("x.npy", X)
    (tmp_path / "alias").symlink_to("x.npy")
    (tmp_path / "layers.py").write_text("size = 1\n")
    before = (tmp_path / victim).read_bytes()
    assert main(["export", "model", victim, "--inputs", "x.npy", "--import", "layers.py"]) == 2
    assert "name another file" in capsys.readouterr().err
    assert (tmp_path / victim).read_bytes() == before


def test_samples_with_a_damaged_header(tmp_path, capsys):
    np.save(file := tmp_path / "x.npy", X)
    file.write_bytes(file.read_bytes().replace(b"(2, 64)", b"(2, 64,"))
    assert main(["export", "m.keras", "m.onnx", "--inputs", str(file)]) == 2
    assert "x.npy" in capsys.readouterr().err
