"""Models that come from files, and what is said about those that do not load."""

import json
import zipfile
from concurrent.futures import ThreadPoolExecutor

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops

from trainrig.onnx_compat import ExportError, export
from trainrig.onnx_compat._errors import summary
from trainrig.onnx_compat._model import saved_config
from trainrig.onnx_compat._model.loading import load

from ..helpers import names, normal, run, sequential


@pytest.mark.filterwarnings("ignore:__array__ implementation:DeprecationWarning")
@pytest.mark.parametrize("name", ["a.keras", "a.h5", "renamed.bin", "saved"])
@pytest.mark.slow
def test_files(tmp_path, path, name):
    stack = (
        layers.Normalization(mean=[1, 2, 3], variance=[2, 2, 1]),
        layers.LSTM(20),
        layers.Dense(2, "gelu"),
    )
    model, file, x = sequential((None, 3), *stack), tmp_path / name, normal(3, 4, 3)
    if name == "saved":
        model(x)
        model.export(
            file, input_signature=[tf.TensorSpec([None, None, 3], name="x")], verbose=False
        )
    elif name == "renamed.bin":
        model.save(tmp_path / "a.keras")
        (tmp_path / "a.keras").rename(file)
    else:
        model.save(file)
    assert names(export(file, path).inputs) == ["x"]
    np.testing.assert_allclose(run(path, x)[0], model(x), atol=1e-5)


def test_saved_model_that_draws_random_numbers_is_refused_by_scope(tmp_path, path):
    noise = layers.GaussianNoise(1.0, name="jitter")
    archive = keras.export.ExportArchive()
    archive.track(noise)
    archive.add_endpoint("serve", lambda x: noise(x, training=True), [tf.TensorSpec([None, 2])])
    archive.write_out(str(tmp_path / "saved"), verbose=False)
    with pytest.raises(ExportError, match=r"jitter.*random seed"):
        export(tmp_path / "saved", path)


def squash(x):
    return x / (1 + abs(x))


class Tiny(keras.initializers.Zeros):
    pass


class Gate(layers.Layer):
    def call(self, x):
        return x


def own_loss(y_true, y_pred):
    return y_pred - y_true


@pytest.mark.filterwarnings("ignore:__array__ implementation:DeprecationWarning")
@pytest.mark.parametrize("name", ["a.keras", "a.h5"])
def test_every_unknown_object_is_named_but_no_loss(tmp_path, name):
    stack = layers.Dense(2, squash, kernel_initializer=Tiny()), Gate(), Gate(), layers.GRU(2)
    model = sequential((4, 3), *stack)
    model.compile("adam", own_loss)
    model.save(tmp_path / name)
    with pytest.raises(ValueError, match=r"custom object 'squash' \(and 'Tiny', 'Gate'\)"):
        load(tmp_path / name)
    with (
        keras.saving.custom_object_scope({"squash": squash, "Gate": Gate}),
        pytest.raises(ValueError, match="custom object 'Tiny';"),
    ):
        load(tmp_path / name)


def test_objects_as_older_versions_of_keras_saved_them():
    def function(name):
        return {"module": "builtins", "class_name": "function", "config": name}

    dense = {"kernel_initializer": {"class_name": "GlorotUniform", "config": {}}}
    config = [{"class_name": "Dense", "config": dense}, function("gelu"), function("squash")]
    assert saved_config.unknown_names(config) == ["squash"]
    assert not saved_config.holds_python_code(config)
    bytecode = {"function": ["4wEA", None, None], "function_type": "lambda"}
    assert saved_config.holds_python_code({"class_name": "Lambda", "config": bytecode})


@pytest.mark.filterwarnings("ignore:__array__ implementation:DeprecationWarning")
@pytest.mark.parametrize(
    ("member", "content"),
    [("model.weights.h5", b"junk"), ("config.json", b'{"class_na\xff'), ("config.json", b"[1]")],
)
def test_other_damage_is_told_in_the_words_of_keras(tmp_path, member, content):
    x = keras.Input((3,))
    keras.Model(x, ops.abs(layers.Dense(2, "gelu")(x))[:, :1]).save(tmp_path / "good.keras")
    with (
        zipfile.ZipFile(tmp_path / "good.keras") as good,
        zipfile.ZipFile(tmp_path / "bad.keras", "w") as bad,
    ):
        for name in good.namelist():
            bad.writestr(name, content if name == member else good.read(name))
    with pytest.raises(ValueError, match="cannot load") as caught:
        load(tmp_path / "bad.keras")
    assert str(caught.value).endswith(summary(caught.value.__cause__))


def rewrite(file, member, change):
    with zipfile.ZipFile(file) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    members[member] = change(members[member])
    with zipfile.ZipFile(file, "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)


class Block(layers.Layer):
    """Rebuilds its own part, so Keras never has to know `Gate`."""

    def __init__(self, class_name="cat", gate=None, **options):
        super().__init__(**options)
        self.gate = Gate()

    def build(self, shape):
        self.gate.build(shape)

    def call(self, x):
        return self.gate(x)

    def get_config(self):
        gate = keras.saving.serialize_keras_object(self.gate)
        return {**super().get_config(), "class_name": "cat", "gate": gate}


@pytest.mark.filterwarnings("ignore:__array__ implementation:DeprecationWarning")
def test_an_object_that_keras_never_needs_is_not_blamed(tmp_path):
    file = tmp_path / "a.keras"
    sequential((3,), Block()).save(file)
    with pytest.raises(ValueError, match=r"custom object 'Block' \(and 'Gate'\);"):
        load(file)
    with keras.saving.custom_object_scope({"Block": Block}):
        load(file)
        rewrite(file, "model.weights.h5", lambda _: b"junk")
        with pytest.raises(ValueError, match="cannot load") as caught:
            load(file)
    assert str(caught.value).endswith(summary(caught.value.__cause__))


@pytest.mark.filterwarnings("ignore:__array__ implementation:DeprecationWarning")
def test_unknown_object_is_named_while_the_caller_handles_another_error(tmp_path):
    sequential((3,), Gate()).save(tmp_path / "a.keras")
    try:
        raise KeyError("unrelated")
    except KeyError:
        with pytest.raises(ValueError, match="custom object 'Gate';"):
            load(tmp_path / "a.keras")


@pytest.mark.filterwarnings("ignore:__array__ implementation:DeprecationWarning")
@pytest.mark.filterwarnings("ignore:The object being serialized includes a `lambda`")
def test_lambda_is_blamed_only_in_safe_mode(tmp_path):
    file = tmp_path / "a.keras"
    sequential((3,), layers.Lambda(lambda x: x * 2), layers.Dense(2, squash)).save(file)
    with pytest.raises(ValueError, match="holds Python code"):
        load(file)

    # The switch is per thread, and has no public way back.
    with ThreadPoolExecutor(1, initializer=keras.config.enable_unsafe_deserialization) as thread:
        assert "custom object 'squash'" in str(thread.submit(load, file).exception())
        rewrite(file, "config.json", lambda text: text.replace(b'"units"', b'"unknown"'))
        rewrite(file, "config.json", lambda text: text.replace(b'"squash"', b"null"))
        error = thread.submit(load, file).exception()
    assert str(error).endswith(summary(error.__cause__))


def test_own_function_with_the_name_of_a_merging_layer_is_unknown():
    saved = {"module": "builtins", "class_name": "function", "config": "multiply"}
    assert saved_config.unknown_names(saved) == ["multiply"]


@pytest.mark.filterwarnings("ignore:__array__ implementation:DeprecationWarning")
@pytest.mark.parametrize("package", ["tf_keras.src", "keras.src", "keras"])
def test_functional_model_of_keras_2_is_no_custom_object(tmp_path, package):
    def as_keras_2(text):
        return json.dumps({**json.loads(text), "module": f"{package}.engine.functional"})

    x = keras.Input((3,))
    keras.Model(x, layers.Dense(2)(x)).save(tmp_path / "a.keras")
    rewrite(tmp_path / "a.keras", "config.json", as_keras_2)
    with pytest.raises(ValueError, match=r"saved by Keras 2.*write a SavedModel"):
        load(tmp_path / "a.keras")


def test_lambda_layer_of_keras_2_loads_from_h5_only():
    in_h5 = {"class_name": "Lambda", "config": {"function_type": "lambda"}}
    assert not saved_config.needs_keras_2(in_h5)
    assert saved_config.needs_keras_2({**in_h5, "module": "keras.layers"})


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "empty or damaged"),
        (b"\x12\x00" * 2, "several graphs"),  # Two empty entries in the field `meta_graphs`.
        (b"junk" * 9, "Cannot parse"),
    ],
)
def test_saved_model_without_exactly_one_graph(tmp_path, content, message):
    (tmp_path / "saved_model.pb").write_bytes(content)
    with pytest.raises(ValueError, match=message):
        load(tmp_path)
