"""`verify`: check any ONNX file against the model that it should compute."""

import math
import os
import warnings
from pathlib import Path
from typing import Any

import onnx
from google.protobuf.message import DecodeError

from ._check.checker import Checker, Failure
from ._check.diagnose import explain
from ._check.tolerance import tolerance_for
from ._core.internals import naming_tool
from ._core.log import logger
from ._core.protos import inputs_of, opset_of, outputs_of
from ._errors import ExportWarning
from ._model.graph_queries import computed_dtypes
from ._model.source import resolve
from ._model.tracing import trace
from ._report import Report


def verify(
    model: Any,
    path: str | os.PathLike[str],
    sample_inputs: Any = None,
    *,
    input_signature: Any = None,
    tolerance: float | None = None,
) -> Report:
    """Check an ONNX file, from any exporter, as `export` checks its own.

    The arguments are those of `export`. The file's inputs and outputs are matched with the model's
    by name, or by position if the names differ. Raises VerificationError if the file is invalid or
    computes something else, and ValueError if it is not an ONNX file.
    """
    check_tolerance(tolerance)
    path = Path(path).expanduser()
    proto = _read_without_weights(path)

    with naming_tool("verify"):
        source = resolve(model, sample_inputs, input_signature)
        logger.info("tracing %s", source.name)
        # The reference is the model itself. The trace gives the names, dtypes and layer scopes.
        traced = trace(source)
        checker = Checker(source, traced)
        allowed = tolerance_for(computed_dtypes(traced.function.graph), tolerance)
        try:
            report = checker.check(path, proto, allowed, describe_file(path, proto))
        except Failure as failure:
            raise explain(failure, path, checker, allowed, f"{path} fails verification") from None
    issue_warnings(report)
    return report


def check_tolerance(tolerance: float | None) -> None:
    """Raise ValueError for a bad `tolerance` argument, NaN included."""
    if tolerance is not None and not 0 <= tolerance < math.inf:
        raise ValueError(f"tolerance must be a finite number that is not negative, not {tolerance}")


def describe_file(path: Path, proto: onnx.ModelProto, **fields: Any) -> Report:
    """Return the report on a file that is not verified yet. `fields` are further fields of it."""
    return Report(
        path=path,
        opset=opset_of(proto),
        inputs=inputs_of(proto),
        outputs=outputs_of(proto),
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
