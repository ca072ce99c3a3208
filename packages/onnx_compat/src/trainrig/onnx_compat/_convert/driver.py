"""Drives tf2onnx: from a traced function to an optimized ONNX graph."""

import contextlib
import logging
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import onnx
from tf2onnx import constants, tf_loader, tfonnx

from .._core.protos import inputs_of
from .._core.swap import LOCK, swapped, wrapped
from .._core.types import FIRST_OPSET, Array
from .._errors import ExportError, summary
from .._model.tracing import Trace
from .folding import fold_constants
from .freeze import Frozen, freeze
from .handlers import with_handlers
from .rewriting.rewrite import rewrite
from .rewriting.sizes import Formula, Size
from .tf2onnx_private import keeping_lossy_casts, logging_gemm_warnings_to, optimizers, run_pass
from .weights import settle_weights

DEFAULT_OPSET = 18
"""The newest opset that tf2onnx knows."""

# The later ones, with the version of ONNX's file format that each came with. Of the ops that the
# handlers write, only DFT has changed in them; the others just take more dtypes.
_LATER_OPSETS = {19: 9, 20: 9, 21: 10, 22: 10, 23: 11}

OPSETS = range(FIRST_OPSET, max(_LATER_OPSETS) + 1)

REWRITE = "rewrite_shapes"
"""What our own pass is called among tf2onnx's."""

# It spells sizes in a way that fails on an empty batch. `rewriting` does its work.
_REPLACED_PASS = "reshape_optimizer"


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


def pass_names() -> list[str]:
    """Name the optimizer passes of an export, in the order in which they run."""
    return [*(name for name in optimizers() if name != _REPLACED_PASS), REWRITE]


def convert(trace: Trace, opset: int, skipped: Collection[str] = ()) -> Converted:
    """Convert a trace, with every optimizer pass but the `skipped` ones.

    Raises ExportError, naming the layer if possible, or OptimizerCrash. tf2onnx is patched only
    while this runs.
    """
    passes = [name for name in pass_names() if name not in (*skipped, REWRITE)]
    with (
        LOCK,
        wrapped(tfonnx, "tensorflow_onnx_mapping", with_handlers),
        swapped(tfonnx, "rewrite_constant_fold", fold_constants),
        wrapped(constants, "OPSET_TO_IR_VERSION", lambda known: _LATER_OPSETS | known),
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
    _name_input_axes(model, trace)
    shapes = _rewritten(model, weights, is_wanted=REWRITE not in skipped)
    _name_output_axes(model, trace, shapes)
    used = {
        tensor.name: weights[tensor.name]
        for tensor in model.graph.initializer
        if tensor.name in weights
    }
    return Converted(model, used, [REWRITE, *active])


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


def _rewritten(
    model: onnx.ModelProto, weights: dict[str, Array], *, is_wanted: bool
) -> Mapping[str, Sequence[Size]]:
    """Run our own pass, and return the shapes that it found."""
    if not is_wanted:
        return {}
    try:
        return rewrite(model, weights).shapes
    except Exception as error:  # A fault in an optional pass must not cost the export.
        raise OptimizerCrash(REWRITE, error) from error


def _name_input_axes(model: onnx.ModelProto, trace: Trace) -> None:
    """Give the inputs TensorFlow's shapes, with a name for each dynamic axis.

    Equal names promise equal sizes, so several inputs do not share "batch" unless the user says so.
    """
    first_axis = {0: "batch"} if len(trace.inputs) == 1 else {}
    for info, spec in zip(model.graph.input, trace.inputs, strict=False):
        _set_shape(info, spec, first_axis | dict(trace.axis_names.get(spec.name, {})))


def _name_output_axes(
    model: onnx.ModelProto, trace: Trace, shapes: Mapping[str, Sequence[Size]]
) -> None:
    """An output takes an input's name for an axis where `shapes` proves the sizes equal."""
    input_axes = {size for tensor in inputs_of(model) for size in tensor.shape or ()}
    for info, spec in zip(model.graph.output, trace.outputs, strict=True):
        names = {}
        for axis, size in enumerate(shapes.get(info.name, ())):
            if isinstance(size, Formula) and size.name and size.name in input_axes:
                names[axis] = size.name
        _set_shape(info, spec, names | dict(trace.axis_names.get(spec.name, {})))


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
