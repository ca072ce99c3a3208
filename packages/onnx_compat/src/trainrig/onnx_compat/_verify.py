"""`verify`: check any ONNX file against the model that it should compute."""

import functools
import math
import os
import warnings
from pathlib import Path
from typing import Any

import onnx
from google.protobuf.message import DecodeError

from ._check.backends import backend_warnings
from ._check.checker import Checker
from ._check.diagnose import explain
from ._check.reduced.agreement import BARS
from ._check.reduced.checker import ReducedChecker
from ._check.session import start_early
from ._check.verdict import Failure
from ._core.internals import naming_tool
from ._core.log import logger
from ._core.protos import (
    CHANNELS_FIRST_KEY,
    PRECISION_KEY,
    external_data_of,
    inputs_of,
    metadata_of,
    opset_of,
    outputs_of,
)
from ._errors import ExportWarning
from ._model.request import Request
from ._model.source import Source
from ._model.tracing import trace
from ._model.twin import with_source
from ._report import Report, State


def verify(
    model: Any,
    path: str | os.PathLike[str],
    sample_inputs: Any = None,
    *,
    input_signature: Any = None,
    tolerance: float | None = None,
    precision: str | None = None,
    min_cosine: float | None = None,
    channels_first: bool = False,
) -> Report:
    """Check an ONNX file, from any exporter, as `export` checks its own.

    The file's inputs and outputs are matched with the model's by name, or by position if the names
    differ. A file that `export` wrote states its own `precision` and `channels_first`.

    Args:
        model: The model that the file should compute, in any form that `export` takes.
        path: The ONNX file.
        sample_inputs: Real inputs, as for `export`. Without them, inputs are generated.
        input_signature: Fixes or frees the model's axes, as for `export`.
        tolerance: Replaces the relative tolerance that each output's dtypes imply. The file is then
            compared value by value, whatever precision it states.
        precision: `"float16"`, `"int8"` or `"int4"`, for a file that another tool reduced.
        min_cosine: With a precision, the cosine that each output has to reach, as for `export`.
        channels_first: Whether the file takes each input of four axes as NCHW.

    Returns:
        What the check covered. Each of its warnings is also issued as an `ExportWarning`.

    Raises:
        VerificationError: The file is invalid, or computes something else.
        ExportError: The model cannot be traced.
        ValueError: The file is no ONNX file, or another argument is bad, as for `export`.
        OSError: A file cannot be read.
    """
    check_tolerance(tolerance)
    path = Path(path).expanduser()
    metadata = metadata_of(_read_without_weights(path))
    if precision is None and tolerance is None:
        precision = metadata.get(PRECISION_KEY)
    precision = checked_precision(precision, min_cosine)

    request = Request(
        sample_inputs=sample_inputs,
        input_signature=input_signature,
        channels_first=channels_first or CHANNELS_FIRST_KEY in metadata,
    )
    work = functools.partial(_check_file, path, tolerance, precision, min_cosine)
    with naming_tool("verify"):
        report = with_source(model, request, work)
    issue_warnings(report)
    return report


def _check_file(
    path: Path,
    tolerance: float | None,
    precision: str | None,
    min_cosine: float | None,
    source: Source,
) -> Report:
    start_early()
    logger.info("tracing %s", source.name)
    # The reference is the model itself. The trace gives the names, dtypes and layer scopes.
    checker = Checker(source, trace(source), tolerance)

    file = path.resolve()  # The weights of a linked file lie beside the file itself.
    proto = _read_without_weights(file)
    data_paths = [file.parent / name for name in external_data_of(proto)]
    report = describe_file(path, proto, checker, external_data=next(iter(data_paths), None))
    try:
        if precision is None:
            return checker.check(file, proto, report)
        return ReducedChecker(checker, proto, precision, min_cosine).check(file, proto, report)
    except Failure as failure:
        raise explain(failure, file, checker, f"{path} fails verification") from None


def checked_precision(precision: str | None, min_cosine: float | None) -> str | None:
    """Return the precision, or None for the model's own. Raise ValueError for bad arguments."""
    if precision not in (None, "float32", *BARS):
        raise ValueError(f"precision must be one of {', '.join(BARS)}, not {precision!r}")
    precision = None if precision == "float32" else precision
    if min_cosine is not None and (precision is None or not 0 <= min_cosine < 1):
        raise ValueError(
            f"min_cosine needs a precision, and is from 0 to under 1, not {min_cosine}"
        )
    return precision


def check_tolerance(tolerance: float | None) -> None:
    """Raise ValueError for a bad `tolerance` argument, NaN included."""
    if tolerance is not None and not 0 <= tolerance < math.inf:
        raise ValueError(f"tolerance must be a finite number that is not negative, not {tolerance}")


def describe_file(path: Path, proto: onnx.ModelProto, checker: Checker, **fields: Any) -> Report:
    """Return the report on a file that is not verified yet. `fields` are further fields of it."""
    inputs, outputs = inputs_of(proto), outputs_of(proto)
    count = len(checker.source.state)
    pairs = zip(inputs[::-1][:count], outputs[::-1][:count], strict=False)
    return Report(
        path=path,
        opset=opset_of(proto),
        inputs=inputs,
        outputs=outputs,
        state=tuple(State(before.name, after.name) for before, after in pairs)[::-1],
        warnings=(*fields.pop("warnings", ()), *backend_warnings(checker)),
        **fields,
    )


def issue_warnings(report: Report) -> None:
    """Warn of each caveat in a report, at the user's line that called `export` or `verify`."""
    for text in report.warnings:
        warnings.warn(text, ExportWarning, stacklevel=3)


def _read_without_weights(path: Path) -> onnx.ModelProto:
    """Read an ONNX file, leaving any external data on the disk."""
    if not path.is_file():
        raise FileNotFoundError(f"{path} is not a file; expected an ONNX file")
    problem = f"{path} is not an ONNX file, or is truncated"
    try:
        # Without a format, onnx would choose one by the suffix.
        proto = onnx.load(path, format="protobuf", load_external_data=False)
    except DecodeError:
        raise ValueError(problem) from None
    # An empty file parses too, as does one that was cut between two fields.
    if not proto.graph.output or not proto.opset_import:
        raise ValueError(problem)
    return proto
