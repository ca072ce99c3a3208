"""The main path of onnx_compat, for a model on the device named by the argument: cuda or cpu.

On a GPU, TensorFlow runs recurrent layers through cuDNN, and may multiply in TensorFloat-32.
"""

import os
import sys
import tempfile
from pathlib import Path


def main(device):
    os.environ["KERAS_BACKEND"] = "tensorflow"
    import keras

    from trainrig import onnx_compat

    keras.utils.set_random_seed(0)
    with keras.device("gpu:0" if device == "cuda" else "cpu:0"):
        layers = [keras.layers.Conv1D(8, 3), keras.layers.GRU(16), keras.layers.Dense(3, "gelu")]
        model = keras.Sequential([keras.Input((20, 8)), *layers])
    with tempfile.TemporaryDirectory() as folder:
        report = onnx_compat.export(model, Path(folder, "model.onnx"))
    print(report)
    assert report.verified


if __name__ == "__main__":
    main(sys.argv[1])
