"""Export a Keras digits classifier as a verified int8 file, and catch that file going stale."""

import argparse
import os
from pathlib import Path

os.environ["KERAS_BACKEND"] = "tensorflow"
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")

import keras
import onnxruntime
from sklearn.datasets import load_digits

from trainrig.onnx_compat import VerificationError, export, verify

HELD_OUT = 300


def trained(images, labels):
    keras.utils.set_random_seed(0)
    model = keras.Sequential(
        [
            keras.Input((64,), name="pixels"),
            keras.layers.Dense(256, "gelu", name="wide"),  # Stock Keras exports gelu broken.
            keras.layers.Dense(256, "gelu", name="deep"),
            keras.layers.Dense(10, activation="softmax", name="digit"),
        ]
    )
    model.compile("adam", "sparse_categorical_crossentropy", steps_per_execution=24)
    model.fit(images, labels, batch_size=64, epochs=12, verbose=0)
    return model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path(), help="folder for the ONNX files")
    folder = parser.parse_args().out
    folder.mkdir(parents=True, exist_ok=True)

    images, labels = load_digits(return_X_y=True)
    images = (images / 16).astype("float32")
    test_images, test_labels = images[:HELD_OUT], labels[:HELD_OUT]
    model = trained(images[HELD_OUT:], labels[HELD_OUT:])

    plain = export(model, folder / "digits.onnx", test_images)
    small = export(model, folder / "digits-int8.onnx", test_images, precision="int8")
    size = small.path.stat().st_size / plain.path.stat().st_size
    print(f"A Keras classifier as {small.path.name}, at {size:.2f} of the float32 file's size")
    print(f"  verified: cosine {small.cosine:.5f}, top-1 agreement {small.top1_agreement:.1%}")

    session = onnxruntime.InferenceSession(small.path)
    from_file = session.run(["digit"], {"pixels": test_images})[0].argmax(1)
    from_keras = model(test_images).numpy().argmax(1)
    print(
        f"  accuracy on {HELD_OUT} held-out digits: Keras {(from_keras == test_labels).mean():.1%},"
        f" int8 file {(from_file == test_labels).mean():.1%}"
    )

    print("Now the weights of one corner pixel change, which is blank in every image")
    kernel = model.get_layer("wide").kernel
    values = kernel.numpy()
    values[0] *= -1
    kernel.assign(values)
    try:
        verify(model, small.path, test_images)
    except VerificationError as error:
        print(f"  verify refuses the stale file, and names the layer {error.layer!r}")
    else:
        raise SystemExit("verify passed a stale file")


if __name__ == "__main__":
    main()
