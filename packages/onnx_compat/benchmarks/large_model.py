"""Export and verify a model of over 2 GB, and report peak memory. Needs about 6 GB of it."""

import os
import tempfile
import time
from pathlib import Path

os.environ["KERAS_BACKEND"] = "tensorflow"
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

import keras

from benchlib import peak_memory, print_setup, print_table
from trainrig.onnx_compat import export

WIDTH, DEPTH = 4096, 34


def peak():
    return f"{peak_memory() / 2**30:.2f} GiB"


def main():
    print_setup("onnx_compat: a model over 2 GB", "keras", "tensorflow", "tf2onnx", "onnxruntime")
    body = [keras.layers.Dense(WIDTH, "tanh") for _ in range(DEPTH)]
    model = keras.Sequential([keras.Input((WIDTH,)), *body])
    rows = [
        ["build the model", "", peak(), f"{model.count_params() * 4 / 2**30:.2f} GiB of weights"]
    ]
    with tempfile.TemporaryDirectory() as folder:
        for verify in (False, True):
            start = time.perf_counter()
            report = export(model, Path(folder, "large.onnx"), verify=verify)
            seconds = f"{time.perf_counter() - start:.1f} s"
            result = f"{report.external_data.stat().st_size / 2**30:.2f} GiB of external data"
            if verify:
                result = f"verified, largest error {report.max_error:.1e}"
            rows.append([f"export, verify={verify}", seconds, peak(), result])
    print_table(["Step", "Time", "Peak memory of the process", "Result"], rows)


if __name__ == "__main__":
    main()
