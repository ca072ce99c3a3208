"""The time of a verified export, beside that of release 0.1.0, whose check ran four inputs.

The release is read from this repository's history.
Name models on the command line to run only those.
"""

import importlib.util
import io
import os
import subprocess
import sys
import tarfile
import tempfile
import warnings
from functools import partial
from pathlib import Path

os.environ["KERAS_BACKEND"] = "tensorflow"
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

import keras
from against_stock import MODELS, stack
from keras import layers
from serving import encoder

from benchlib import interleave, print_setup, print_table
from trainrig.onnx_compat import export

LARGE = ("LSTM", "GRU", "MaskedLSTM", "Encoder", "MobileNetV3Small", "ResNet50V2")
RELEASE = "d1abb6f"
SOURCE = "packages/onnx_compat/src/trainrig/onnx_compat"

ALL_MODELS = MODELS | {
    "Perceptron": lambda: stack((64,), layers.Dense(256, "relu"), layers.Dense(256, "relu")),
    "AnyLengthLSTM": lambda: stack((None, 64), layers.LSTM(128)),
    "Encoder": encoder,
}


def released_export(folder):
    """Import the release under another name."""
    root = Path(__file__).resolve().parents[3]
    archive = subprocess.check_output(["git", "archive", f"{RELEASE}:{SOURCE}"], cwd=root)
    with tarfile.open(fileobj=io.BytesIO(archive)) as tar:
        tar.extractall(folder, filter="data")
    spec = importlib.util.spec_from_file_location("released", folder / "__init__.py")
    module = sys.modules["released"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module.export


def main():
    warnings.simplefilter("ignore")
    print_setup("onnx_compat: time of a verified export", "keras", "tensorflow", "onnxruntime")
    rows = []
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        exporters = {"0.1.0": released_export(folder / "released"), "now": export}
        for exporter in exporters.values():
            exporter(stack((4,)), folder / "model.onnx")
        for key in sys.argv[1:] or ALL_MODELS:
            keras.utils.set_random_seed(0)
            model = ALL_MODELS[key]()
            calls = {k: partial(f, model, folder / "model.onnx") for k, f in exporters.items()}
            took = interleave(calls, rounds=3 if key in LARGE else 9, warmup=0)
            rows.append([key, took["0.1.0"], took["now"], took["now"] / took["0.1.0"]])
    print_table(["Model", "0.1.0", "Now", "Now / 0.1.0"], rows)


if __name__ == "__main__":
    main()
