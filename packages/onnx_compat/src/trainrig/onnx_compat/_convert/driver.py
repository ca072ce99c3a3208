"""Drives tf2onnx: from a traced function to an optimized ONNX graph."""

import contextlib
import logging
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import onnx
from tf2onnx import tf_loader, tfonnx
from tf2onnx.rewriter import gemm_rewriter

from .._core.protos import inputs_of, outputs_of
from .._core.swap import LOCK, swapped
from .._core.types import Array
from .._errors import ExportError, summary
from .._model.tracing import Trace
from .folding import fold_constants
from .freeze import freeze
from .graph_builder import Shared
from .handlers import with_handlers
from .tf2onnx_private import OPTIMIZERS, keeping_lossy_casts, run_pass
from .weights import settle_weights

OPSETS = range(13, 19)


@dataclass
class Converted:
    """A model whose large initializers have no data yet; `weights` has it, by name."""

    model: onnx.ModelProto
    weights: dict[str, Array]
    active_optimizers: list[str]


class OptimizerCrash(Exception):
    def __init__(self, name: str, error: Exception) -> None:
        super().__init__(summary(error))
        self.name = name


def run_tf2onnx(
    graph: Any,
    shared: Shared,
    opset: int | None,
    *,
    target: Any = None,
    extra_opset: Any = None,
    custom_op_handlers: Any = None,
    custom_rewriter: Any = None,
    inputs_as_nchw: Sequence[str] | None = None,
    outputs_as_nchw: Sequence[str] | None = None,
) -> Any:
    """Rewrite and map a frozen graph. The options are those of `tf2onnx.convert.from_function`."""
    tf_loader.clear_functions()
    for each in (graph, *shared.bodies):
        each.set_config(target, opset, extra_opset)
    return tfonnx.process_graphs(
        graph,
        shared.bodies,
        custom_op_handlers,
        inputs_as_nchw or [],
        outputs_as_nchw or [],
        continue_on_error=False,
        custom_rewriter=custom_rewriter,
        initialized_tables=None,
        tensors_to_rename=None,
    )


@contextlib.contextmanager
def muted_tf2onnx() -> Iterator[None]:
    logger = logging.getLogger("tf2onnx")
    level = logger.level
    logger.setLevel(logging.CRITICAL)
    try:
        # This one warns through the root logger, which would install a handler there.
        with LOCK, swapped(gemm_rewriter, "logging", logger):
            yield
    finally:
        logger.setLevel(level)
        tf_loader.clear_functions()


def convert(trace: Trace, opset: int, skipped: Collection[str] = ()) -> Converted:
    with (
        LOCK,
        swapped(tfonnx, "tensorflow_onnx_mapping", with_handlers(tfonnx.tensorflow_onnx_mapping)),
        swapped(tfonnx, "rewrite_constant_fold", fold_constants),
        keeping_lossy_casts(),
        muted_tf2onnx(),  # What it logs ends in an error of ours, or is settled by verification.
        trace.naming_layers(),
    ):
        inputs = [spec.name for spec in trace.inputs]
        outputs = [spec.name for spec in trace.outputs]
        graph, shared = freeze(trace.function, inputs, outputs, hold_out=True)
        try:
            graph = run_tf2onnx(graph, shared, opset)
        except ExportError:
            raise
        except Exception as error:  # Its rewriters raise errors of every type.
            problem = f"{type(error).__name__}: {summary(error)}"
            raise ExportError(f"tf2onnx fails on {trace.name!r} with {problem}") from error
        active = _optimize(graph, [name for name in OPTIMIZERS if name not in skipped])
        model = graph.make_model(f"converted from {trace.name}", graph_name=trace.name)
    weights = settle_weights(model, shared.weights)
    _declare(model, trace)
    return Converted(model, weights, active)


def _optimize(graph: Any, names: Sequence[str]) -> list[str]:
    """Run passes in place until none has more to do; return those that changed the graph.

    tf2onnx's own loop copies the whole graph before each pass, in order to roll back a crash.
    Converting again after the rare crash is cheaper.
    """
    active: dict[str, None] = {}
    iteration, progress = 0, True
    while progress:
        progress = False
        for name in names:
            size = len(graph.get_nodes())
            try:
                again = run_pass(name, graph, iteration)
                if again or len(graph.get_nodes()) != size:
                    active[name] = None
                    graph.delete_unused_nodes(graph.outputs)
            except Exception as error:  # The passes raise errors of every type.
                raise OptimizerCrash(name, error) from error
            progress = progress or again
        iteration += 1
    return list(active)


def _declare(model: onnx.ModelProto, trace: Trace) -> None:
    """Give the inputs and outputs TensorFlow's shapes, with a name for each dynamic axis.

    Equal names promise equal sizes. So several inputs do not share "batch", and an output takes
    an input's name for an axis only where shape inference proves it.
    """
    for info, spec in zip(model.graph.input, trace.inputs, strict=False):
        _set_shape(info, spec, ["batch"] if len(trace.inputs) == 1 else [])
    given = {size for tensor in inputs_of(model) for size in tensor.shape or ()}
    for info in model.graph.output:
        info.type.tensor_type.ClearField("shape")
    inferred = outputs_of(onnx.shape_inference.infer_shapes(model))
    for info, spec, found in zip(model.graph.output, trace.outputs, inferred, strict=True):
        _set_shape(info, spec, [size if size in given else None for size in found.shape or ()])


def _set_shape(info: onnx.ValueInfoProto, spec: Any, names: Sequence[int | str | None]) -> None:
    labels = {axis: name for axis, name in enumerate(names) if isinstance(name, str)}
    shape = [
        labels.get(axis, f"{spec.name}_dim{axis}") if size is None else size
        for axis, size in enumerate(spec.shape)
    ]
    info.type.CopyFrom(onnx.helper.make_tensor_type_proto(info.type.tensor_type.elem_type, shape))
