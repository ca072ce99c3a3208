"""Drives tf2onnx: from a traced function to an optimized ONNX graph."""

import contextlib
import logging
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import onnx
from tf2onnx import tf_loader, tfonnx

from .._core.protos import inputs_of, outputs_of
from .._core.swap import LOCK, swapped, wrapped
from .._core.types import FIRST_OPSET, Array
from .._errors import ExportError, summary
from .._model.tracing import Trace
from .folding import fold_constants
from .freeze import Frozen, freeze
from .handlers import with_handlers
from .tf2onnx_private import keeping_lossy_casts, logging_gemm_warnings_to, optimizers, run_pass
from .weights import settle_weights

LAST_OPSET = 18
"""The newest opset that tf2onnx can write."""

OPSETS = range(FIRST_OPSET, LAST_OPSET + 1)


@dataclass(frozen=True)
class Converted:
    """A model whose large initializers have no data yet."""

    model: onnx.ModelProto
    weights: dict[str, Array]
    """The data of those initializers, by name."""
    active_optimizers: list[str]
    """The passes that changed the graph, which are the suspects if it turns out wrong."""


class OptimizerCrash(Exception):
    """The optimizer pass called `name` raised. Converting without it may still work."""

    def __init__(self, name: str, error: Exception) -> None:
        super().__init__(summary(error))
        self.name = name


def convert(trace: Trace, opset: int, skipped: Collection[str] = ()) -> Converted:
    """Convert a trace, with every optimizer pass but the `skipped` ones.

    Raises ExportError, naming the layer if possible, or OptimizerCrash. tf2onnx is patched only
    while this runs.
    """
    passes = [name for name in optimizers() if name not in skipped]
    with (
        LOCK,
        wrapped(tfonnx, "tensorflow_onnx_mapping", with_handlers),
        swapped(tfonnx, "rewrite_constant_fold", fold_constants),
        keeping_lossy_casts(),
        muted_tf2onnx(),  # What it logs ends in an error of ours, or is settled by verification.
        trace.naming_layers(),
    ):
        frozen = freeze(trace.function, trace.input_names, trace.output_names, hold_out=True)
        try:
            graph = run_tf2onnx(frozen, opset)
        except ExportError:
            raise
        except Exception as error:  # Its rewriters raise errors of every type.
            problem = f"{type(error).__name__}: {summary(error)}"
            raise ExportError(f"tf2onnx fails on {trace.name!r} with {problem}") from error
        active = _optimize(graph, passes)
        model = graph.make_model(f"converted from {trace.name}", graph_name=trace.name)

    weights = settle_weights(model, frozen.held_out)
    _declare_shapes(model, trace)
    return Converted(model, weights, active)


def run_tf2onnx(
    frozen: Frozen,
    opset: int | None,
    *,
    target: Any = None,
    extra_opset: Any = None,
    custom_op_handlers: Any = None,
    custom_rewriter: Any = None,
    inputs_as_nchw: Sequence[str] | None = None,
    outputs_as_nchw: Sequence[str] | None = None,
) -> Any:
    """Rewrite a frozen graph and map its ops, and return the resulting tf2onnx graph.

    The options are those of `tf2onnx.convert.from_function`.
    """
    tf_loader.clear_functions()  # tf2onnx finds bodies by name, in a global table.
    for graph in (frozen.graph, *frozen.bodies):
        graph.set_config(target, opset, extra_opset)
    return tfonnx.process_graphs(
        frozen.graph,
        frozen.bodies,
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
    """Run tf2onnx without its log messages, and free the graphs that it keeps afterward."""
    logger = logging.getLogger("tf2onnx")
    level = logger.level
    logger.setLevel(logging.CRITICAL)
    try:
        with LOCK, logging_gemm_warnings_to(logger):
            yield
    finally:
        logger.setLevel(level)
        tf_loader.clear_functions()


def _optimize(graph: Any, names: Sequence[str]) -> list[str]:
    """Run passes in place until none has more to do; return those that changed the graph.

    tf2onnx's own loop copies the whole graph before each pass, in order to roll back a crash.
    Converting again after the rare crash is cheaper.
    """
    active: list[str] = []
    iteration = 0
    needs_round = True
    while needs_round:
        needs_round = False
        for name in names:
            size_before = len(graph.get_nodes())
            try:
                wants_round = run_pass(name, graph, iteration)
                # Not every pass reports its changes.
                changed = wants_round or len(graph.get_nodes()) != size_before
                if changed:
                    graph.delete_unused_nodes(graph.outputs)
            except Exception as error:  # The passes raise errors of every type.
                raise OptimizerCrash(name, error) from error
            if changed and name not in active:
                active.append(name)
            needs_round = needs_round or wants_round
        iteration += 1
    return active


def _declare_shapes(model: onnx.ModelProto, trace: Trace) -> None:
    """Give the inputs and outputs TensorFlow's shapes, with a name for each dynamic axis.

    Equal names promise equal sizes. So several inputs do not share "batch", and an output takes
    an input's name for an axis only where shape inference proves it.
    """
    first_axis = {0: "batch"} if len(trace.inputs) == 1 else {}
    for info, spec in zip(model.graph.input, trace.inputs, strict=False):
        _set_shape(info, spec, first_axis)

    input_axes: set[int | str | None] = set()
    for tensor in inputs_of(model):
        input_axes.update(tensor.shape or ())

    # Shape inference would keep the names that tf2onnx made up for the outputs' axes.
    for info in model.graph.output:
        info.type.tensor_type.ClearField("shape")
    inferred_outputs = outputs_of(onnx.shape_inference.infer_shapes(model))

    for info, spec, inferred in zip(
        model.graph.output, trace.outputs, inferred_outputs, strict=True
    ):
        proven = {}
        for axis, size in enumerate(inferred.shape or ()):
            if isinstance(size, str) and size in input_axes:
                proven[axis] = size
        _set_shape(info, spec, proven)


def _set_shape(info: onnx.ValueInfoProto, spec: Any, axis_names: Mapping[int, str]) -> None:
    """Set a tensor's shape. A dynamic axis without an entry is named after the tensor."""
    shape: list[int | str] = []
    for axis, size in enumerate(spec.shape):
        if size is None:
            shape.append(axis_names.get(axis, f"{spec.name}_dim{axis}"))
        else:
            shape.append(size)
    elem_type = info.type.tensor_type.elem_type
    info.type.CopyFrom(onnx.helper.make_tensor_type_proto(elem_type, shape))
