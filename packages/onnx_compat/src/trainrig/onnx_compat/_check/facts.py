"""What a model's graph tells about where a file could go wrong, and about what a probe costs."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import tensorflow as tf

from .._model.dataflow import (
    INPUT,
    RECURRENCE,
    Dataflow,
    Node,
    constant_value,
    upstream,
    value_operands,
)
from .._model.graph_queries import BRANCHES, LOOPS, MOVES
from .._model.tracing import Trace

_COMPARISONS = frozenset(["Less", "LessEqual", "Greater", "GreaterEqual", "Equal", "NotEqual"])
_LIMITS = frozenset(["Maximum", "Minimum", "ClipByValue"])

# Parts of the types of the ops that slide a window, which needs room.
_WINDOWED = ("Conv", "Pool", "Extract")
# Neither TensorFlow nor ONNX says what these do with NaN. It may depend on the CPU, and on which
# kernels were fused. A cast to an integer is one more.
_VAGUE_ON_NAN = (
    *_WINDOWED,
    *("Arg", "TopK", "Nth", "Bound", "Unique", "NonMax", "Segment", "CTC", "Quant"),
    *("Matrix", "Cholesky", "Qr", "Lu", "Eig", "Svd", "FFT"),
    *("Resize", "Scale", "Image", "HSV", "Adjust"),
)
# TensorFlow has aborted on empty tensors in such kernels, and the model runs in the user's process.
_UNSAFE_WHEN_EMPTY = (*_VAGUE_ON_NAN, "Fused", "Space", "LRN")

_SCORING = ("Softmax", "MatMul", "Einsum", "Conv")
_KEEP_ORDER = MOVES | {"AddV2", "BiasAdd", "Mul", "RealDiv", "Sigmoid", "Sub", "Transpose"}

# With these, an operand's values never decide the size of the result.
_KEEP_SIZES = ("Gather", "Select", "Lookup", "Scatter", "Pack", "Concat", "Slice", "Roll")

# Work is counted in elements computed, each of which takes a few nanoseconds. A probe may take a
# small part of what converting the graph does, which grows with its number of ops.
_BASE_BUDGET = 2_000_000
_BUDGET_PER_NODE = 20_000
_WORK_OF_AN_EAGER_STEP = 200_000  # Keras runs a recurrent layer step by step, in Python.
_HIGHEST_WORK = 4_000_000_000

MOST_THRESHOLD = 1e6
"""A larger constant stands for infinity, as in a mask, and is no value to try."""


@dataclass(frozen=True)
class OutputPath:
    """What lies between the inputs and one output."""

    dtypes: frozenset[str]
    """Of the tensors whose values it depends on. A complex dtype counts as that of its parts."""
    is_vague_on_nan: bool
    tests_for_nan: bool
    """Whether the model looks for NaN itself, and so expects it."""
    equates_floats: bool
    """Whether it tests computed floats for equality, as Masking does after another layer."""
    ends_in_scores: bool
    """Whether it ends as a classifier does, and not as an encoder, in a norm or a mean."""
    may_be_undefined: bool
    """Whether the numbers beside a NaN may be whatever was in the memory before.

    Where TensorFlow's Cholesky fails, it fills the lower triangle with NaN and leaves the rest.
    """

    @property
    def has_floats(self) -> bool:
        return any("float" in dtype for dtype in self.dtypes)


class Facts:
    """Answers about one trace, each worked out when it is first needed."""

    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        self.flow = Dataflow(trace.function)
        self._varying = [node for node in self.flow.nodes if not node.is_constant]
        self._types = {node.type for node in self._varying}

    @cached_property
    def paths(self) -> list[OutputPath]:
        paths = []
        for output in self.flow.outputs:
            nodes = list(upstream([output], value_operands))
            dtypes = {node.tensor.dtype for node in nodes}
            varying = [node for node in nodes if node.reads]
            path = OutputPath(
                dtypes=frozenset(dtype.real_dtype.name for dtype in dtypes),
                is_vague_on_nan=self.flow.uses_xla or any(map(_is_vague_on_nan, varying)),
                tests_for_nan=any(node.type in ("IsNan", "IsFinite") for node in varying),
                equates_floats=any(map(_equates_computed_floats, varying)),
                ends_in_scores=_ends_in_scores(output),
                may_be_undefined=any(node.type == "Cholesky" for node in varying),
            )
            paths.append(path)
        return paths

    @property
    def has_windows(self) -> bool:
        return any(_has_part(kind, _WINDOWED) for kind in self._types)

    @property
    def is_safe_when_empty(self) -> bool:
        return not any(_has_part(kind, _UNSAFE_WHEN_EMPTY) for kind in self._types)

    @property
    def has_fourier_transform(self) -> bool:
        return any("FFT" in kind for kind in self._types)

    @cached_property
    def are_ids(self) -> list[bool]:
        """Tell which inputs are floats that hold ids, as an Input with no dtype delivers them."""
        cast: set[int] = set()
        for node in self._varying:
            if node.type == "Cast" and node.tensor.dtype.is_integer:
                cast |= _moved_inputs(node)
        inputs = enumerate(self.flow.inputs)
        return [position in cast and node.tensor.dtype.is_floating for position, node in inputs]

    @cached_property
    def sizing_inputs(self) -> frozenset[int]:
        """The inputs whose values decide a size or how often a loop runs.

        An extreme value there could use up the memory, or never return.
        """
        found: set[int] = set()
        for node in self._varying:
            for operand in _sizing_operands(node):
                found |= operand.reads
        return frozenset(found)

    @cached_property
    def branching_inputs(self) -> frozenset[int]:
        """The inputs on whose values the choice of a branch depends."""
        selectors = [node.operands[0] for node in self._varying if node.type in BRANCHES]
        return frozenset().union(*(selector.reads for selector in selectors))

    @cached_property
    def branch_count(self) -> int:
        """The number of sides of the widest branch."""
        counts = [len(node.operands) - 1 for node in self._varying if node.type in BRANCHES]
        return max(counts, default=0)

    @cached_property
    def thresholds(self) -> dict[float, bool]:
        """The numbers that values are compared with or clipped to.

        Each maps to whether an input itself is. Then no rounding comes between, and a value that
        is exactly on the threshold has one right answer.
        """
        found: dict[float, bool] = {}
        for node in self._varying:
            if not node.reads:
                continue
            if node.type in _COMPARISONS | _LIMITS:
                numbers = list(_numbers(node.operands))
            elif node.type == "Bucketize":
                numbers = node.tensor.op.get_attr("boundaries")
            else:
                continue
            is_direct = any(map(_moved_inputs, node.operands))
            for number in numbers:
                found[number] = is_direct or found.get(number, False)
        return found

    @cached_property
    def size_thresholds(self) -> list[int]:
        """The sizes at which the model may change its behaviour, as at `if length > 20`."""
        numbers: list[float] = []
        for node in self._varying:
            if node.type in _COMPARISONS | _LIMITS and not node.reads:
                numbers += _numbers(list(upstream([node], _size_operands)))
            elif node.type == "StridedSlice" and _has_dynamic_length(node.operands[0]):
                numbers += _numbers(node.operands[1:3])  # x[:, :512]
        return sorted({abs(int(number)) for number in numbers if number == int(number)} - {0, 1})

    @property
    def budget(self) -> int:
        """The work that one probe of our own choosing may take."""
        return _BASE_BUDGET + _BUDGET_PER_NODE * len(self._varying)

    def is_feasible(self, rows: int, length: int) -> bool:
        """Tell whether a probe that nothing else can stand in for takes no more than seconds."""
        return self.work(rows, length) <= _HIGHEST_WORK

    def affordable_rows(self, length: int) -> int:
        """Return the largest batch that is within the budget, and at least 1."""
        per_row = self.work(2, length) - self.work(1, length)
        return max(self.budget // max(per_row, 1), 1)

    def work(self, rows: int, length: int) -> int:
        """Estimate the work for a batch size and one length for all other dynamic axes."""
        total = self._recurrence_count * length * _WORK_OF_AN_EAGER_STEP
        for (has_rows, length_count), elements in self._elements.items():
            total += elements * (rows if has_rows else 1) * length**length_count
        return int(total)

    @cached_property
    def _recurrence_count(self) -> int:
        return len({node.name for node in self._varying if node.type in LOOPS | {RECURRENCE}})

    @cached_property
    def _elements(self) -> dict[tuple[bool, int], int]:
        """Sum the tensors' static sizes, by whether they have a batch and how many lengths."""
        totals: dict[tuple[bool, int], int] = {}
        for node in self._varying:
            if node.reads and node.tensor.shape.rank:
                shape = node.tensor.shape.as_list()
                key = (shape[0] is None, shape[1:].count(None))
                totals[key] = totals.get(key, 0) + math.prod(size or 1 for size in shape)
        return totals


def _has_part(kind: str, parts: Sequence[str]) -> bool:
    return any(part in kind for part in parts)


def _is_vague_on_nan(node: Node) -> bool:
    if node.type == "Cast":
        return bool(node.operands[0].tensor.dtype.is_floating and node.tensor.dtype.is_integer)
    return _has_part(node.type, _VAGUE_ON_NAN)


def _ends_in_scores(node: Node) -> bool:
    """Look for a softmax or a product with a kernel, behind ops that keep the order of values."""
    while not _has_part(node.type, _SCORING):
        operands = [operand for operand in node.operands if operand.reads]
        if node.type not in _KEEP_ORDER or len(operands) != 1:
            return False
        (node,) = operands
    return True


def _equates_computed_floats(node: Node) -> bool:
    if node.type not in ("Equal", "NotEqual") or not node.operands[0].tensor.dtype.is_floating:
        return False
    return not all(operand.is_constant or _moved_inputs(operand) for operand in node.operands)


def _moved_inputs(node: Node) -> set[int]:
    """Return the input whose values a node holds, only rearranged or cast, if there is one."""
    while node.type in MOVES:
        node = node.operands[0]
    return set(node.reads) if node.type == INPUT else set()


def _sizing_operands(node: Node) -> Sequence[Node]:
    if node.type in LOOPS:
        return node.operands[:1]
    if node.type == "Range":
        return node.operands
    if node.tensor.shape.is_fully_defined() or _has_part(node.type, _KEEP_SIZES):
        return ()
    # Sizes come as integer scalars, vectors or paddings, whose own shape is static.
    sizes = [x for x in node.operands if x.tensor.dtype.is_integer]
    return [x for x in sizes if x.tensor.shape.is_fully_defined() or "Segment" in node.type]


def _size_operands(node: Node) -> Sequence[Node]:
    """Leave out the constants that pick an axis from a shape, which are no sizes."""
    if node.type in MOVES or node.type.startswith("Gather"):
        return node.operands[:1]
    return value_operands(node)


def _has_dynamic_length(node: Node) -> bool:
    shape = node.tensor.shape
    return bool(node.reads and shape.rank and None in shape.as_list()[1:])


def _numbers(nodes: Sequence[Node]) -> Iterator[float]:
    """Yield the moderate numbers in those nodes that are small constants."""
    most_elements = 8
    for node in nodes:
        dtype, count = node.tensor.dtype, node.tensor.shape.num_elements()
        is_small = node.is_constant and count is not None and count <= most_elements
        if not is_small or not (dtype.is_floating or dtype.is_integer):
            continue
        value = constant_value(node)
        if value is not None:
            numbers = np.ravel(tf.cast(value, tf.float64))
            yield from numbers[np.abs(numbers) <= MOST_THRESHOLD].tolist()
