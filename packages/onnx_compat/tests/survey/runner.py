"""Exports a case and checks the file in onnxruntime, with none of the package's own checking.

Outcomes:
    ok             onnxruntime agrees with eager Keras, on batch sizes the exporter has not seen
    refused        the exporter raised
    invalid-model  the exporter returned, but onnxruntime cannot load or run the file
    WRONG          it runs, but the values, shapes or dtypes differ
"""

import zlib
from collections.abc import Callable
from typing import NamedTuple

import keras
import numpy as np
import onnxruntime

from .case import Case, build, predict

SAMPLE_BATCH = 2
CHECK_BATCHES = (1, 5)


class Result(NamedTuple):
    outcome: str
    error: Exception | str = ""


def difference(case: Case, expected: list, actual: list) -> str:
    """Describe the first disagreement; return an empty string if there is none."""
    if len(expected) != len(actual):
        return f"{len(actual)} outputs, expected {len(expected)}"
    for want, got in zip(expected, actual, strict=True):
        if want.shape != got.shape:
            return f"shape {got.shape}, expected {want.shape}"
        if want.dtype != got.dtype:
            return f"dtype {got.dtype}, expected {want.dtype}"
        if want.dtype.kind == "f":
            close = np.isclose(got, want, case.rtol, case.atol, equal_nan=True)
        else:
            close = got == want
        if not close.all():
            bad_got, bad_want = got[~close], want[~close]
            worst = np.argmax(np.abs(bad_got.astype(float) - bad_want))
            return (
                f"{bad_got.size}/{got.size} values differ, worst "
                f"{bad_got[worst]:.6g}, expected {bad_want[worst]:.6g}"
            )
    return ""


def open_session(path: str) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    return onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])


def feed(session: onnxruntime.InferenceSession, arrays: list[np.ndarray]) -> dict:
    """Match inputs by name if the exporter kept the names, else by position."""
    wanted = [entry.name for entry in session.get_inputs()]
    by_name = {f"x{i}": array for i, array in enumerate(arrays)}
    if set(wanted) <= set(by_name):
        return {name: by_name[name] for name in wanted}
    if len(wanted) != len(arrays):
        raise ValueError(f"Keras takes {len(arrays)} input(s), the file takes {wanted}")
    return dict(zip(wanted, arrays, strict=True))


def in_onnxruntime(path: str, batches: list[list[np.ndarray]]) -> list[list[np.ndarray]]:
    session = open_session(path)
    return [session.run(None, feed(session, arrays)) for arrays in batches]


def run_case(case: Case, exporter: Callable, path: str) -> Result:
    """`exporter` is called as `exporter(model, path, sample_inputs)`."""
    return run_in_each(case, exporter, path, [in_onnxruntime])[0]


def run_in_each(
    case: Case, exporter: Callable, path: str, runtimes: list[Callable]
) -> list[Result]:
    """Export once, and return a result for each runtime."""
    seed = zlib.crc32(case.name.encode())
    rng = np.random.default_rng(seed)
    keras.utils.set_random_seed(seed)
    model = build(case, rng)
    sample, *batches = (
        [spec.draw(size, rng) for spec in case.inputs] for size in (SAMPLE_BATCH, *CHECK_BATCHES)
    )
    expected = [predict(model, arrays) for arrays in batches]
    try:
        exporter(model, path, sample)
    except Exception as error:
        return [Result("refused", error)] * len(runtimes)

    def result_in(runtime: Callable) -> Result:
        try:
            actual = runtime(path, batches)
        except Exception as error:
            return Result("invalid-model", error)
        for size, want, got in zip(CHECK_BATCHES, expected, actual, strict=True):
            if problem := difference(case, want, got):
                return Result("WRONG", f"batch {size}: {problem}")
        return Result("ok")

    return list(map(result_in, runtimes))
