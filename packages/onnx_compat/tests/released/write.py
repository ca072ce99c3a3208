"""Write the files of one release: run it, with that release installed, in an empty folder.

Commit only the kinds that are new in it. Those are never written again.
Each later release must open them.
"""

import dataclasses
import pickle
import warnings
from pathlib import Path

import keras
import numpy as np

from trainrig import onnx_compat
from trainrig.onnx_compat import _errors


def raised_by(function, *args):
    try:
        function(*args)
    except onnx_compat.ExportError as error:
        return error
    raise AssertionError("expected a refusal")


def dense(scale):
    layer = keras.layers.Dense(8, "gelu", name="y")
    model = keras.Sequential([keras.Input((200,), name="x"), layer], name="dense")
    kernel = scale * np.linspace(-1, 1, 1600, dtype="float32").reshape(200, 8)
    layer.set_weights([kernel, np.ones(8, "float32")])
    return model


def stream():
    memory = keras.layers.SimpleRNN(2, stateful=True, name="memory")
    image = keras.Input(batch_shape=(1, 4, 4, 3), name="x")
    pixels = keras.layers.Dense(2, name="mix")(keras.layers.Reshape((16, 3))(image))
    model = keras.Model(image, memory(pixels), name="stream")
    for weight in model.weights:
        weight.assign(np.linspace(-0.5, 0.4, np.prod(weight.shape)).reshape(weight.shape))
    return model


def write_since_0_2():
    """A file with both entries of metadata and a state, and the report with their fields."""
    samples = np.random.default_rng(0).standard_normal((1, 4, 4, 3), "float32")
    options = {"precision": "int8", "channels_first": True}
    report = onnx_compat.export(stream(), "stream.onnx", samples, **options)
    Path("stream_report.pickle").write_bytes(pickle.dumps(report, protocol=4))


def main():
    warnings.simplefilter("ignore", onnx_compat.ExportWarning)
    write_since_0_2()
    report = onnx_compat.export(dense(1), "dense.onnx", external_data=True)
    # The report holds the absolute path of the weights, which says where it was written.
    report = dataclasses.replace(report, external_data=Path(report.external_data.name))
    hashing = keras.layers.Hashing(4, name="bucket")
    hashed = keras.Sequential([keras.Input((1,), dtype="string"), hashing], name="hashed")
    unknown = _errors.UnknownObject("the model uses 'Mine'")
    unknown.name = "Mine"
    with onnx_compat.patch_tf2onnx() as patch:
        pass
    objects = {
        "report": report,
        "tensor_info": report.inputs[0],
        "export_error": raised_by(onnx_compat.export, hashed, "hashed.onnx"),
        "verification_error": raised_by(onnx_compat.verify, dense(2), "dense.onnx"),
        "export_warning": onnx_compat.ExportWarning("the check is weak"),
        "node_error": _errors.NodeError("dense/Svd", "Svd", "has no ONNX handler"),
        "unknown_object": unknown,
        "unsupported": _errors.Unsupported("has a dynamic kernel"),
        "patch": patch,
        "functions": [onnx_compat.export, onnx_compat.verify, onnx_compat.patch_tf2onnx],
    }
    for name, value in objects.items():
        Path(f"{name}.pickle").write_bytes(pickle.dumps(value, protocol=4))


if __name__ == "__main__":
    main()
