"""`export`: convert, check, and only then put the file in place."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import onnx

from ._check.checker import Checker, Failure, check_nodes
from ._check.diagnose import explain
from ._check.probes import with_output_ranks
from ._check.tolerance import Tolerance, tolerance_for
from ._convert.driver import OPSETS, OptimizerCrash, convert
from ._convert.handlers.kernels import NARROWED
from ._convert.tf2onnx_private import optimizers
from ._convert.weights import exceeds_protobuf, write
from ._core.internals import naming_tool
from ._core.log import logger
from ._core.protos import all_nodes
from ._model.graph_queries import computed_dtypes
from ._model.source import resolve
from ._model.tracing import trace
from ._report import Report
from ._verify import check_tolerance, describe_file, issue_warnings

_MODEL_SUFFIXES = (".keras", ".h5", ".hdf5")


def export(
    model: Any,
    path: str | os.PathLike[str],
    sample_inputs: Any = None,
    *,
    opset: int = 18,
    verify: bool = True,
    input_signature: Any = None,
    tolerance: float | None = None,
    external_data: bool = False,
) -> Report:
    """Write a model's inference pass to an ONNX file that is known to compute the same, or raise.

    `model` is a Keras 3 model, a tf.function, or the path of a .keras file, an .h5 file or a
    SavedModel. `sample_inputs` is an array, list or dict of realistic inputs; without it, inputs
    are generated. `input_signature` sets which axes are dynamic: a shape such as (1, None, 3), a
    dict of shapes by input name, or tf.TensorSpecs in the form of the samples. `tolerance` replaces
    the relative tolerance that the model's dtypes imply. Weights go to the file `<path>.data` if
    `external_data` is true or if they pass ONNX's limit of 2 GB.

    Raises ExportError if an op cannot be converted, and its subclass VerificationError if the
    result is wrong. Either way, whatever was at `path` is left untouched.

    >>> import keras
    >>> keras.utils.set_random_seed(0)
    >>> model = keras.Sequential([keras.Input((4,), name="x"), keras.layers.Dense(2, "gelu")])
    >>> report = export(model, "model.onnx")
    >>> report.verified, str(report.inputs[0])
    (True, 'x: float32[batch, 4]')
    """
    if isinstance(opset, bool) or opset not in OPSETS:
        raise ValueError(
            f"opset must be an integer from {OPSETS[0]} to {OPSETS[-1]}, not {opset!r}"
        )
    check_tolerance(tolerance)
    if os.fspath(path).endswith(("/", os.sep)):  # Path() would drop the slash.
        raise IsADirectoryError(f"{path} is a folder; name the file, as in {path}model.onnx")
    path = Path(path).expanduser()
    _check_target(path, model)

    with naming_tool("export"), _staging_folder(path) as folder:
        source = resolve(model, sample_inputs, input_signature)
        logger.info("tracing %s", source.name)
        traced = with_output_ranks(source, trace(source))
        exporter = _Exporter(
            checker=Checker(source, traced),
            path=path,
            staged=folder / path.name,
            opset=int(opset),
            verify=verify,
            relative_tolerance=tolerance,
            external_data=external_data,
        )
        report = exporter.run()
        _move_into_place(exporter.staged, report)
    issue_warnings(report)
    return report


def _check_target(path: Path, model: Any) -> None:
    """Refuse a path that cannot or should not be written, before the work starts."""
    target = path.resolve()
    if target.is_dir():
        raise IsADirectoryError(f"{path} is a folder; name the file, as in {path / 'model.onnx'}")
    if isinstance(model, str | os.PathLike) and Path(model).expanduser().resolve() == target:
        raise ValueError(f"{path} is the model itself; name another file to write")
    # Swapped arguments must not cost anyone a trained model.
    if target.suffix.lower() in _MODEL_SUFFIXES or target.name.startswith("saved_model.pb"):
        raise ValueError(f"{path} is the name of a Keras or TensorFlow model; write a .onnx file")
    if target.exists() and not (target.is_file() and os.access(target, os.W_OK)):
        raise PermissionError(f"cannot write {path}: it is read-only, or not a regular file")
    if not target.parent.is_dir():
        raise FileNotFoundError(f"cannot write {path}: there is no folder {path.parent}")


@contextlib.contextmanager
def _staging_folder(path: Path) -> Iterator[Path]:
    """Make a temporary folder beside the target, from which a file can be moved in one step."""
    try:
        staging = tempfile.TemporaryDirectory(prefix=".trainrig-onnx-", dir=path.resolve().parent)
    except OSError as error:
        raise type(error)(f"cannot write {path}: {error.strerror}") from error
    with staging as folder:
        yield Path(folder)


def _move_into_place(staged: Path, report: Report) -> None:
    target = report.path.resolve()
    if report.external_data:
        # Should we die in between, no file is better than an old graph with new weights.
        target.unlink(missing_ok=True)
        staged.with_name(report.external_data.name).replace(report.external_data)
    staged.replace(target)


@dataclass(kw_only=True)
class _Exporter:
    """Converts one model as often as it takes, until a file at `staged` passes the checks."""

    checker: Checker
    path: Path
    """Where the file will end up, which is what the report says."""
    staged: Path
    opset: int
    verify: bool
    relative_tolerance: float | None
    external_data: bool

    # Each attempt leaves these behind, for use if it fails.
    _active_optimizers: list[str] = field(init=False)
    _tolerance: Tolerance = field(init=False)

    def run(self) -> Report:
        """Try with all optimizer passes; on failure, find the one to do without."""
        with contextlib.suppress(Failure):
            return self._attempt(skipped=[])
        suspects = self._active_optimizers

        # If the file is wrong without any pass too, the fault lies elsewhere.
        every_pass = list(optimizers())
        try:
            self._attempt(skipped=every_pass)
        except Failure as failure:
            lead = f"cannot export {self.checker.trace.name!r}, as the result fails verification"
            raise explain(failure, self.staged, self.checker, self._tolerance, lead) from None

        for name in suspects:
            with contextlib.suppress(Failure):
                return self._attempt(skipped=[name])
        # More than one is at fault. The file that passed has been overwritten, so make it again.
        return self._attempt(skipped=every_pass)

    def _attempt(self, skipped: list[str]) -> Report:
        """Write the staged file without the `skipped` passes, and check it or raise Failure."""
        if skipped:
            logger.info("converting again without %s", ", ".join(skipped))
        else:
            logger.info("converting")
        try:
            converted = convert(self.checker.trace, self.opset, skipped)
        except OptimizerCrash as crash:
            return self._attempt([*skipped, crash.name])
        self._active_optimizers = converted.active_optimizers
        model = converted.model

        warnings = []
        if skipped:
            warnings.append(
                f"converted without tf2onnx's {', '.join(skipped)}, which broke the graph"
            )
        dtypes, precision_warnings = self._precision(model)
        warnings += precision_warnings
        self._tolerance = tolerance_for(dtypes, self.relative_tolerance)

        data_path = None
        staged_data = None
        if self.external_data or exceeds_protobuf(model, converted.weights):
            data_name = f"{self.path.name}.data"
            data_path = self.path.resolve().with_name(data_name)
            staged_data = self.staged.with_name(data_name)
        logger.info("writing %s", self.path)
        write(model, converted.weights, self.staged, staged_data)

        report = describe_file(
            self.path,
            model,
            external_data=data_path,
            skipped_optimizers=tuple(skipped),
            warnings=tuple(warnings),
        )
        if self.verify:
            return self.checker.check(self.staged, model, self._tolerance, report)
        check_nodes(model)
        return report

    def _precision(self, model: onnx.ModelProto) -> tuple[set[str], list[str]]:
        """Name the dtypes that the model or the file computes in, and warn where they differ."""
        dtypes = computed_dtypes(self.checker.trace.function.graph)
        warnings = []
        if "bfloat16" in dtypes:
            warnings.append("the file uses float32 for bfloat16, which onnxruntime lacks on CPUs")
        if any(NARROWED in node.name for node in all_nodes(model)):
            dtypes.add("float32")
            warnings.append(
                "some float64 ops run in float32, as onnxruntime has no kernel for them"
            )
        return dtypes, warnings
