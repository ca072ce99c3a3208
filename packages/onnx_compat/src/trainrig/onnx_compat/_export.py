"""`export`: convert, check, and only then put the file in place."""

import contextlib
import dataclasses
import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import onnx
import tensorflow as tf

from ._check.checker import Checker, check_nodes
from ._check.diagnose import explain
from ._check.probing.probes import with_output_ranks
from ._check.session import start_early
from ._check.verdict import Failure
from ._convert.driver import OPSETS, REWRITE, OptimizerCrash, convert, pass_names
from ._convert.weights import exceeds_protobuf, write
from ._core.internals import naming_tool
from ._core.log import logger
from ._core.protos import CHANNELS_FIRST_KEY, narrowed_outputs
from ._model.graph_queries import computed_dtypes
from ._model.request import Request
from ._model.serving import read_dynamic_axes
from ._model.source import Source
from ._model.tracing import trace
from ._model.twin import with_source
from ._precision import Reduction
from ._report import Report
from ._target import check_target, data_path_for, move_into_place, staging_folder
from ._verify import check_tolerance, checked_precision, describe_file, issue_warnings

_MOST_GROWTH = 1.25  # Beside the weights, a file has a few constants of its own.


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
    precision: str | None = None,
    min_cosine: float | None = None,
    dynamic_axes: Mapping[str, Mapping[int, str] | Sequence[int]] | None = None,
    channels_first: bool = False,
) -> Report:
    """Write a model's inference pass to an ONNX file that is known to compute the same, or raise.

    The file computes `model(inputs, training=False)`. That is not always what `predict` does:
    there, Keras's image layers skip the rounding of uint8 images. A bfloat16 output is cast to
    float32. The state of a stateful RNN becomes further inputs and outputs; see `Report.state`.

    Inputs take the names of their `Input` layers, dict keys or parameters, and outputs those of
    their dict keys or last layers, or else `output_0` and so on. Dicts are flattened in the order
    of their keys, and a repeated name gets a suffix. The shapes and dtypes of the inputs come from
    the first of these that exists:

    1. `tf.TensorSpec`s in `input_signature`.
    2. The model's `Input` layers, or the signature of a `tf.function` or SavedModel.
    3. The samples, with a dynamic first axis.
    4. The shapes that a subclassed model was built with, as floats with a dynamic first axis.

    Args:
        model: A Keras 3 model on any back end, a `tf.function`, or the path of a `.keras` file, an
            `.h5` file or a SavedModel. Files load in Keras's safe mode.
        path: The file to write. It is replaced in one step, after the checks, and keeps its
            permissions. On an error, it is left as it was. A model's own file is refused.
        sample_inputs: Real inputs: an array, a list with one for each input, or a dict by name.
            Every row is checked. An optional argument of `call` becomes an input if the dict names
            it. Without samples, inputs are generated.
        opset: From 13 to 23. An op that needs a later one is refused with that number.
        verify: Whether to check the file. If not, an op without a handler is still refused, and a
            `precision` applies to every layer.
        input_signature: Fixes or frees axes: a shape such as `(1, None, 3)`, a dict of shapes for
            some of the inputs, or `tf.TensorSpec`s in the form of the samples, with their dtypes.
        tolerance: Replaces the relative tolerance that each output's dtypes imply.
        external_data: Whether the weights go to the file `<path>.data`, as they do past 2 GB.
            If another ONNX file may need that one, they go to `<path>.2.data`, and so on.
        precision: `"float16"`, `"int8"` or `"int4"`, for a smaller file with the same inputs and
            outputs. Layers that lose too much stay in float. If all do, the file stays float32,
            with a warning. Pass samples with it.
        min_cosine: With a `precision`, the cosine that each output has to reach against the model.
            The default is 0.9999 for float16, 0.99 for int8 and 0.98 for int4. If you give one,
            the best class has to agree only in the rows that have a clear one.
        dynamic_axes: Frees and names axes, as in `{"tokens": {0: "batch", 1: "length"}}` or
            `{"tokens": [0, 1]}`, even where an `Input` fixes them. Unlike in `torch.onnx.export`,
            other axes stay as the model has them. Equal names promise equal sizes.
        channels_first: Whether the file takes each input of four axes as NCHW. Outputs keep their
            layout. `input_signature` still describes the model's layout, and `dynamic_axes` the
            file's. Samples may have either, and are taken to be the model's where both fit.

    Returns:
        What was written, and what the check covered. Each of its warnings is also issued as an
        `ExportWarning`.

    Raises:
        ExportError: The model has no ONNX form.
        VerificationError: The file is invalid, or computes something else.
        ValueError: An argument or a saved model is bad, or the model fails on the samples. With a
            precision, also if it has no finite result on them.
        TypeError: An argument is of the wrong kind.
        OSError: A file cannot be read or written.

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
    precision = checked_precision(precision, min_cosine)
    request = Request(
        sample_inputs=sample_inputs,
        input_signature=input_signature,
        channels_first=channels_first,
        dynamic_axes=read_dynamic_axes(dynamic_axes),
    )
    if os.fspath(path).endswith(("/", os.sep)):  # Path() would drop the slash.
        raise IsADirectoryError(f"{path} is a folder; name the file, as in {path}model.onnx")
    path = Path(path).expanduser()
    check_target(path, model)

    with naming_tool("export"), staging_folder(path) as folder:
        job = _Job(
            # The samples need not travel with the job.
            request=dataclasses.replace(request, sample_inputs=None),
            path=path,
            staged=folder / path.resolve().name,
            opset=int(opset),
            verify=verify,
            tolerance=tolerance,
            external_data=external_data,
            precision=precision,
            min_cosine=min_cosine,
        )
        report = with_source(model, request, job.run)
        move_into_place(job.staged, path, report.external_data)
    issue_warnings(report)
    return report


@dataclass(frozen=True, kw_only=True)
class _Job:
    """The options of an export, and all of its work that needs Keras's TensorFlow back end."""

    request: Request
    path: Path
    """Where the file will end up, which is what the report says."""
    staged: Path
    """Where it is written and checked."""
    opset: int
    verify: bool
    tolerance: float | None
    external_data: bool
    precision: str | None
    min_cosine: float | None

    def run(self, source: Source) -> Report:
        if self.verify:
            start_early()
        logger.info("tracing %s", source.name)
        traced = self.request.with_axis_names(source, with_output_ranks(source, trace(source)))
        checker = Checker(source, traced, self.tolerance)
        report = _Exporter(self, checker).run()
        if self.precision is None:
            growth = _growth_warnings(source, self.staged)
            return dataclasses.replace(report, warnings=(*report.warnings, *growth))
        reduction = Reduction(
            checker=checker,
            staged=self.staged,
            precision=self.precision,
            min_cosine=self.min_cosine,
            verify=self.verify,
        )
        return reduction.run(report)


def _growth_warnings(source: Source, staged: Path) -> list[str]:
    """Warn if weights that Keras holds packed, as in int4, are float32 in the file."""
    modes = {getattr(layer, "quantization_mode", None) for layer in source.layers} - {None}
    if not modes:
        return []
    model = onnx.load(staged, format="protobuf", load_external_data=False)
    to_dtype = onnx.helper.tensor_dtype_to_np_dtype
    tensors = model.graph.initializer
    in_file = sum(math.prod(each.dims) * to_dtype(each.data_type).itemsize for each in tensors)
    weights = source.layers[0].weights
    in_model = sum(math.prod(each.shape) * tf.as_dtype(each.dtype).size for each in weights)
    if in_file <= _MOST_GROWTH * in_model:
        return []
    return [
        f"the model is quantized to {' and '.join(sorted(map(str, modes)))} in Keras, but the file "
        f"holds those weights in float32, at {in_file / in_model:.1f} times the size; for a small "
        'file, pass precision="int4" or "int8", best with the model as it was before quantizing'
    ]


@dataclass
class _Exporter:
    """Converts one model as often as it takes, until the staged file passes the checks."""

    job: _Job
    checker: Checker

    # Each attempt leaves this behind, for use if it fails.
    _active_optimizers: list[str] = field(init=False)

    def run(self) -> Report:
        """Try with all optimizer passes; on failure, find the one to do without."""
        with contextlib.suppress(Failure):
            return self._attempt(skipped=[])
        suspects = self._active_optimizers

        # If the file is wrong without any pass too, the fault lies elsewhere.
        every_pass = pass_names()
        try:
            self._attempt(skipped=every_pass)
        except Failure as failure:
            lead = f"cannot export {self.checker.trace.name!r}, as the result fails verification"
            raise explain(failure, self.job.staged, self.checker, lead) from None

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
            converted = convert(self.checker.trace, self.job.opset, skipped)
        except OptimizerCrash as crash:
            return self._attempt([*skipped, crash.name])
        self._active_optimizers = converted.active_optimizers
        model = converted.model
        if self.job.request.channels_first:
            model.metadata_props.add(key=CHANNELS_FIRST_KEY, value="true")

        warnings = []
        if skipped:
            whose = "the pass" if REWRITE in skipped else "tf2onnx's"
            warnings.append(
                f"converted without {whose} {', '.join(skipped)}, which broke the graph"
            )
        warnings += self._precision_warnings(model)

        data_path = None
        staged_data = None
        if self.job.external_data or exceeds_protobuf(model, converted.weights):
            data_path = data_path_for(self.job.path)
            staged_data = self.job.staged.with_name(data_path.name)
        logger.info("writing %s", self.job.path)
        write(model, converted.weights, self.job.staged, staged_data)

        report = describe_file(
            self.job.path,
            model,
            self.checker,
            external_data=data_path,
            skipped_optimizers=tuple(skipped),
            warnings=tuple(warnings),
        )
        if self.job.verify:
            return self.checker.check(self.job.staged, model, report)
        check_nodes(model)
        return report

    def _precision_warnings(self, model: onnx.ModelProto) -> list[str]:
        """Warn where the file computes in another dtype than the model."""
        dtypes = computed_dtypes(self.checker.trace.function.graph)
        warnings = []
        if "bfloat16" in dtypes:
            warnings.append("the file uses float32 for bfloat16, which onnxruntime lacks on CPUs")
        if narrowed_outputs(model):
            warnings.append(
                "some float64 ops run in float32, as onnxruntime has no kernel for them"
            )
        return warnings
