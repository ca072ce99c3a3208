"""Train a small Keras digits classifier with a gelu layer, export it, and catch two faults."""

import argparse
import os
from pathlib import Path

os.environ["KERAS_BACKEND"] = "tensorflow"
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")

import keras
import onnxruntime
from sklearn.datasets import load_digits

from trainrig.onnx_compat import ExportError, export, verify

HELD_OUT = 300


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path(), help="folder for digits.onnx")
    folder = parser.parse_args().out
    folder.mkdir(parents=True, exist_ok=True)

    images, labels = load_digits(return_X_y=True)
    images = (images / 16).astype("float32")
    test_images, test_labels = images[:HELD_OUT], labels[:HELD_OUT]
    keras.utils.set_random_seed(0)
    model = keras.Sequential(
        [
            keras.Input((64,), name="pixels"),
            keras.layers.Dense(64, "gelu", name="hidden"),  # Stock Keras exports this broken.
            keras.layers.Dense(10, activation="softmax", name="digit"),
        ]
    )
    model.compile(
        keras.optimizers.Adam(0.01), "sparse_categorical_crossentropy", steps_per_execution=24
    )
    model.fit(images[HELD_OUT:], labels[HELD_OUT:], batch_size=64, epochs=10, verbose=0)

    report = export(model, folder / "digits.onnx", test_images)

    session = onnxruntime.InferenceSession(report.path)
    from_onnx = session.run(["digit"], {"pixels": test_images})[0].argmax(1)
    from_keras = model(test_images).numpy().argmax(1)
    batches = sorted({shapes[0][0] for shapes in report.checked_shapes})
    print(f"A Keras classifier with a gelu layer, as {report.path.name} (opset {report.opset})")
    print(f"  {report.inputs[0]} -> {report.outputs[0]}")
    print(f"  verified in onnxruntime: {report.verified}, at batch sizes {batches}")
    print(f"  largest error: {report.max_error:.1e}")
    print(
        f"  accuracy on {HELD_OUT} held-out digits: Keras {(from_keras == test_labels).mean():.1%},"
        f" onnxruntime {(from_onnx == test_labels).mean():.1%}"
    )

    print("After one more epoch of training the last layer, the file is out of date")
    model.get_layer("hidden").trainable = False
    model.compile("adam", "sparse_categorical_crossentropy")
    model.fit(images[HELD_OUT:], labels[HELD_OUT:], batch_size=64, verbose=0)
    try:
        verify(model, report.path, test_images)
    except ExportError as error:
        print(f"  verify: {type(error).__name__}, first diverging at layer {error.layer!r}")

    print("A model that hashes its predictions has no ONNX form")
    hashed = keras.layers.Hashing(4, name="shard")(keras.ops.argmax(model.outputs[0], -1))
    try:
        export(keras.Model(model.inputs[0], hashed), folder / "hashed.onnx")
    except ExportError as error:
        print(f"  export: refused at layer {error.layer!r}, op {error.op}")


if __name__ == "__main__":
    main()
