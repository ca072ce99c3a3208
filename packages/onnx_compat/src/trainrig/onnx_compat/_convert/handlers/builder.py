"""A small expression language in which handlers write ONNX nodes into a tf2onnx graph.

A `Value` is a tensor of the graph. Computing with it runs nothing, and adds nodes instead::

    b.where(x < 0, 0, b.op("Sqrt", x))    # adds a Less, a Sqrt, a Where and two constants

An `Op` is the TensorFlow node that a handler is converting, and a `Builder`, always called `b`,
adds the nodes that Python has no operator for.

A `Size` is an int if it is static and a `Value` otherwise. Both have the same arithmetic, so
`x.size(0) * 2` is worked out at once where it can be, and becomes nodes where it cannot.
"""

from __future__ import annotations

import contextlib
import functools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt
import onnx
from tf2onnx import utils

from ..._core.types import ALLOWZERO_OPSET, Array
from ..._errors import NodeError, Unsupported

Operand: TypeAlias = "Value | float | Array"
"""A tensor of the graph, or a number or array that is to become a constant."""

Size: TypeAlias = "Value | int"
"""The length of an axis: an int if it is static, else an int64 scalar."""

# How tf2onnx records the length of a dynamic axis.
_DYNAMIC = -1

# A longer range is computed at run time, so that it does not swell the file.
_LONGEST_CONSTANT_RANGE = 4096

# From this opset on, every reduction takes its axes as an input. Before, only ReduceSum does, and
# the others take an attribute.
_AXES_AS_INPUT_OPSET = 18


def onnx_type(dtype: npt.DTypeLike) -> int:
    """Return the `onnx.TensorProto` code of a NumPy dtype."""
    return int(onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))


def product(sizes: Sequence[Size]) -> Size:
    """Multiply sizes. Unlike `math.prod`, this adds no node for a leading factor of 1.

    >>> product([2, 3]), product([])
    (6, 1)
    """
    if not sizes:
        return 1
    return functools.reduce(operator.mul, sizes)


def _binary(kind: str) -> Callable[[Value, Operand], Value]:
    """Make the method for `value + other` and its kin."""

    def method(self: Value, other: Operand) -> Value:
        return self.b.op(kind, self, other)

    return method


def _reflected(kind: str) -> Callable[[Value, Operand], Value]:
    """Make the method for `other + value` and its kin."""

    def method(self: Value, other: Operand) -> Value:
        return self.b.op(kind, other, self)

    return method


class Value:
    """A tensor in the graph. Operators broadcast, and Python numbers take the tensor's dtype.

    They follow ONNX where it differs from Python. `/` and `//` are both Div, which rounds integers
    toward zero, so use `//` for sizes only. `&`, `|`, `^` and `~` take booleans only. Equality is
    `x.eq(y)`, since `==` keeps its usual meaning.
    """

    __array_ufunc__ = None  # Makes `array * value` call __rmul__.

    def __init__(self, b: Builder, name: str) -> None:
        self.b = b
        self.name = name

    __add__ = _binary("Add")
    __sub__ = _binary("Sub")
    __mul__ = _binary("Mul")
    __truediv__ = _binary("Div")
    __floordiv__ = _binary("Div")
    __matmul__ = _binary("MatMul")

    __radd__ = _reflected("Add")
    __rsub__ = _reflected("Sub")
    __rmul__ = _reflected("Mul")
    __rtruediv__ = _reflected("Div")

    __lt__ = _binary("Less")
    __le__ = _binary("LessOrEqual")
    __gt__ = _binary("Greater")
    __ge__ = _binary("GreaterOrEqual")
    eq = _binary("Equal")

    __and__ = _binary("And")
    __or__ = _binary("Or")
    __xor__ = _binary("Xor")

    def __neg__(self) -> Value:
        return self.b.op("Neg", self)

    def __abs__(self) -> Value:
        return self.b.op("Abs", self)

    def __invert__(self) -> Value:
        return self.b.op("Not", self)

    def __bool__(self) -> bool:
        raise TypeError("a graph value has no truth value; use Builder.where")

    # What is known at conversion time. None of these adds a node.

    @property
    def onnx_dtype(self) -> int | None:
        """The `onnx.TensorProto` code. It is None or 0 for a type that ONNX lacks."""
        code: int | None = self.b.graph.get_dtype(self.name)
        return code

    @property
    def dtype(self) -> np.dtype[Any]:
        """The NumPy dtype, which is `object` for strings. Refuses a type that ONNX lacks."""
        code = self.onnx_dtype
        if not code:
            raise Unsupported("has an input whose type ONNX lacks")
        return np.dtype(onnx.helper.tensor_dtype_to_np_dtype(code))

    @property
    def is_float(self) -> bool:
        return self.dtype.kind == "f"

    @property
    def is_integer(self) -> bool:
        return self.dtype.kind in "iu"

    @property
    def has_known_rank(self) -> bool:
        return self.b.graph.get_shape(self.name) is not None

    @property
    def shape(self) -> list[int | None]:
        """The static sizes, with None for a dynamic axis. Refuses a tensor of unknown rank."""
        shape = self.b.graph.get_shape(self.name)
        if shape is None:
            raise Unsupported("needs inputs of known rank; set it with tf.ensure_shape")
        return [None if size < 0 else size for size in shape]

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def constant(self) -> Array | None:
        """The tensor's contents, or None if they are only known at run time."""
        node = self.b.graph.get_node_by_output(self.name)
        if node is None or not node.is_const():
            return None
        contents: Array = node.get_tensor_value(as_list=False)
        return contents

    @property
    def producer(self) -> Op:
        """The node that computes this tensor."""
        return Op(self.b, self.b.graph.get_node_by_output(self.name))

    def static(self, what: str) -> Array:
        """Return the contents, or refuse the op because it "needs a constant `what`"."""
        contents = self.constant
        if contents is None:
            raise Unsupported(f"needs a constant {what}")
        return contents

    def declare(self, sizes: Sequence[Size | None]) -> Value:
        """Record a shape that ONNX's inference cannot work out, and return this tensor."""
        shape = [size if isinstance(size, int) else _DYNAMIC for size in sizes]
        self.b.graph.set_shape(self.name, shape)
        return self

    # Sizes. These add nodes only for what is dynamic.

    def size(self, axis: int) -> Size:
        """Return the length of one axis."""
        size = self.shape[axis]
        if size is None:
            return self.b.op("Shape", self).take(axis)
        return size

    def sizes(self) -> list[Size]:
        """Return the length of every axis."""
        return [self.size(axis) for axis in range(self.rank)]

    def entry(self, index: int) -> Size:
        """Read one element of an integer vector as a size."""
        contents = self.constant
        if contents is None:
            return self.cast(np.int64).take(index)
        return int(contents[index])

    def scalar(self) -> Size:
        """Read an integer tensor of one element as a size."""
        contents = self.constant
        if contents is None:
            return self.cast(np.int64).reshape([])
        return int(contents.item())

    # Operations. They mean what they do in NumPy, unless they say otherwise.

    def cast(self, dtype: npt.DTypeLike) -> Value:
        if self.dtype == dtype:
            return self
        return self.b.op("Cast", self, to=onnx_type(dtype))

    def at_least_float32(self) -> Value:
        """Widen float16 and small integers to float32. float64 stays as it is."""
        return self.cast(np.promote_types(self.dtype, np.float32))

    def take(self, index: Size | Array, axis: int = 0) -> Value:
        """Index one axis. The axes of `index` take its place, so a scalar removes it."""
        if not isinstance(index, Value):
            index = self.b.const(index, np.int64)
        return self.b.op("Gather", self, index, axis=axis)

    def slice(self, start: Size, stop: Size, *, axis: int) -> Value:
        """Return `start:stop` along one axis."""
        vector = self.b.vector
        return self.b.op("Slice", self, vector([start]), vector([stop]), vector([axis]))

    def unsqueeze(self, *axes: int) -> Value:
        """Insert axes of length 1, at these positions of the result."""
        if not axes:
            return self
        return self.b.op("Unsqueeze", self, self.b.vector(axes))

    def as_first_axis_of(self, rank: int) -> Value:
        """Shape a vector to broadcast along the first axis: (n,) becomes (n, 1, 1) for rank 3."""
        return self.unsqueeze(*range(1, rank))

    def squeeze(self, axis: int) -> Value:
        return self.b.op("Squeeze", self, self.b.vector([axis]))

    def transpose(self, order: Sequence[int]) -> Value:
        return self.b.op("Transpose", self, perm=list(order))

    def swap(self, first: int = -1, second: int = -2) -> Value:
        """Exchange two axes. By default, this transposes each matrix of a batch."""
        order = list(range(self.rank))
        order[first], order[second] = order[second], order[first]
        if order == sorted(order):
            return self
        return self.transpose(order)

    def reshape(self, sizes: Sequence[Size]) -> Value:
        known = [size for size in sizes if isinstance(size, int) and size > 0]
        if len(known) == len(sizes) - 1 and -1 in sizes and self.has_known_rank and all(self.shape):
            rest = math.prod(size or 1 for size in self.shape) // math.prod(known)
            sizes = [rest if size == -1 else size for size in sizes]

        # Without allowzero, a size of 0 means "as in the input". ONNX forbids it beside a -1.
        attributes = {}
        if self.b.opset >= ALLOWZERO_OPSET and -1 not in sizes:
            attributes["allowzero"] = 1
        return self.b.op("Reshape", self, self.b.vector(sizes), **attributes).declare(sizes)

    def expand(self, sizes: Sequence[Size]) -> Value:
        """Broadcast to `sizes`."""
        return self.b.op("Expand", self, self.b.vector(sizes)).declare(sizes)

    def expand_like(self, other: Value) -> Value:
        """Broadcast against the shape of `other`, whose rank need not be known."""
        return self.b.op("Expand", self, self.b.op("Shape", other))

    def reduce(self, kind: str, *, axis: int, keep: bool = False) -> Value:
        """Apply "Sum", "Prod", "Max" or "Min" along an axis; `keep` leaves it with length 1."""
        if self.b.opset >= _AXES_AS_INPUT_OPSET or kind == "Sum":
            return self.b.op(f"Reduce{kind}", self, self.b.vector([axis]), keepdims=int(keep))
        return self.b.op(f"Reduce{kind}", self, axes=[axis], keepdims=int(keep))

    def clip(self, low: Operand, high: Operand) -> Value:
        """Limit to [low, high]. The limits broadcast, which those of ONNX's Clip do not."""
        return self.b.op("Min", self.b.op("Max", self, low), high)


class Op:
    """A TensorFlow node that is still to be converted. `node` is tf2onnx's object for it."""

    def __init__(self, b: Builder, node: Any) -> None:
        self.node = node
        self.type: str = node.type
        self.inputs = [Value(b, name) for name in node.input]
        self.outputs = [Value(b, name) for name in node.output]

    def attr(self, name: str, default: Any = None) -> Any:
        """Read an attribute. Text comes as a str, and a boolean as 0 or 1."""
        value = self.node.get_attr_value(name, default)
        if isinstance(value, bytes):
            return value.decode()
        return value


class Builder:
    """Adds nodes to a tf2onnx graph.

    Attributes:
        graph: Where new nodes go. Inside `loop`, this is the body.
        scope: The start of each new node's name. Errors find their Keras layer through it.
        opset: The ONNX opset of the export.
        used: The names of the tensors that the new nodes read.
    """

    def __init__(self, graph: Any, scope: str = "") -> None:
        self.graph = graph
        self.scope = scope
        self.opset: int = graph.opset
        self.used: set[str] = set()

    def _unique_name(self, kind: str) -> str:
        return str(utils.make_name(f"{self.scope}/{kind}"))

    @contextlib.contextmanager
    def converting(self, node: Any) -> Iterator[Op]:
        """Name new nodes after `node`, and blame it if it proves unsupported."""
        self.scope = node.name
        try:
            yield Op(self, node)
        except Unsupported as error:
            raise NodeError(node.name, node.type, str(error)) from None

    def require(self, opset: int) -> None:
        """Refuse the op if the export asks for an older opset than this."""
        if self.opset < opset:
            raise Unsupported(f"needs opset {opset} or later, not {self.opset}")

    # Constants.

    def const(self, value: Any, dtype: npt.DTypeLike | None = None) -> Value:
        """Add a constant. Without a dtype it gets NumPy's, so a Python float is float64."""
        node = self.graph.make_const(self._unique_name("c"), np.array(value, dtype))
        return Value(self, node.output[0])

    def lift(self, value: Operand, dtype: npt.DTypeLike) -> Value:
        """Return a tensor of this dtype, whether `value` is a tensor or a number."""
        if isinstance(value, Value):
            return value.cast(dtype)
        return self.const(value, dtype)

    def full(self, sizes: Sequence[Size], fill: float, dtype: npt.DTypeLike) -> Value:
        """Return a tensor with `fill` everywhere."""
        return self.const(fill, dtype).expand(sizes)

    def vector(self, sizes: Sequence[Size]) -> Value:
        """Gather sizes into an int64 vector, which is a constant if they are all static."""
        if any(isinstance(size, Value) for size in sizes):
            return self.stack([self.lift(size, np.int64) for size in sizes], axis=0)
        return self.const(sizes, np.int64)

    def arange(self, stop: Size, dtype: npt.DTypeLike = np.int64) -> Value:
        """Return 0, 1, ..., stop - 1."""
        if isinstance(stop, int) and stop <= _LONGEST_CONSTANT_RANGE:
            return self.const(np.arange(stop), dtype)
        return self.op("Range", 0, self.lift(stop, np.int64), 1).cast(dtype)

    # Nodes.

    def node(self, kind: str, inputs: Sequence[Value | None], **options: Any) -> list[Value]:
        """Add any node, and return its outputs.

        None stands for an optional input that is left out. The options are those of tf2onnx's
        `Graph.make_node`.
        """
        names = ["" if value is None else value.name for value in inputs]
        self.used.update(names)
        made = self.graph.make_node(kind, names, name=self._unique_name(kind), **options)
        return [Value(self, name) for name in made.output]

    def op(self, kind: str, *operands: Operand, **attributes: Any) -> Value:
        """Add an ONNX node with one output, or refuse if the export's opset lacks it.

        Numbers and arrays take the dtype of the first tensor among the operands.
        """
        self.require(_first_opset(kind))
        first_tensor = _first_tensor(operands)
        inputs = []
        for operand in operands:
            if isinstance(operand, Value):
                inputs.append(operand)
            else:
                inputs.append(self.const(operand, first_tensor.dtype))
        return self.node(kind, inputs, attr=attributes)[0]

    def copy(
        self, op: Op, inputs: Sequence[Value], *, dtypes: Sequence[Any], kind: str = ""
    ) -> list[Value]:
        """Repeat a TensorFlow node on other inputs, to be converted later.

        The copy has the attributes and output shapes of `op`, these output dtypes, and the op type
        `kind` if one is given. One that a handler makes is converted by tf2onnx.
        """
        shapes = [None if shape is None else list(shape) for shape in op.node.output_shapes]
        return self.node(
            kind or op.type,
            inputs,
            attr={name: _copy_of(value) for name, value in op.node.attr.items()},
            output_count=len(shapes),
            shapes=shapes,
            dtypes=[onnx_type(dtype) for dtype in dtypes],
            skip_conversion=False,
        )

    def where(self, condition: Value, if_true: Operand, if_false: Operand) -> Value:
        """Choose elementwise. At least one choice is a tensor, and the first sets the dtype."""
        dtype = _first_tensor([if_true, if_false]).dtype
        return self.op("Where", condition, self.lift(if_true, dtype), self.lift(if_false, dtype))

    def concat(self, values: Sequence[Value], *, axis: int) -> Value:
        return self.op("Concat", *values, axis=axis)

    def stack(self, values: Sequence[Value], *, axis: int) -> Value:
        return self.concat([value.unsqueeze(axis) for value in values], axis=axis)

    def pad(self, x: Value, *, before: Sequence[Size], after: Sequence[Size]) -> Value:
        """Pad each axis with zeros; a negative amount crops."""
        padded_shape: list[int | None] = []
        for size, low, high in zip(x.shape, before, after, strict=True):
            if isinstance(size, int) and isinstance(low, int) and isinstance(high, int):
                padded_shape.append(size + low + high)
            else:
                padded_shape.append(None)
        return self.op("Pad", x, self.vector([*before, *after])).declare(padded_shape)

    # Arithmetic on sizes, which stays in Python while they are static.

    def smaller(self, first: Size, second: Size) -> Size:
        if isinstance(first, int) and isinstance(second, int):
            return min(first, second)
        return self.op("Min", first, second)

    def larger(self, first: Size, second: Size) -> Size:
        if isinstance(first, int) and isinstance(second, int):
            return max(first, second)
        return self.op("Max", first, second)

    def bit_length(self, size: Size) -> Size:
        """Return a number of halvings that is enough to bring `size` to zero."""
        if isinstance(size, int):
            return size.bit_length()
        log2 = self.op("Log", (size + 1).cast(np.float64)) / math.log(2)
        return log2.cast(np.int64) + 1

    # Control flow and rewiring.

    def loop(
        self, steps: Size, state: Sequence[Value], body: Callable[..., Sequence[Value]]
    ) -> list[Value]:
        """Add an ONNX Loop that does the following, and return the final state.

        ::

            for step in range(steps):
                state = body(step, *state)

        `body` is called once, here, to write its nodes. It may read tensors from outside the loop,
        and must keep the shape and dtype of each tensor of the state.
        """
        outer = self.graph
        dtypes = [outer.get_dtype(value.name) for value in state]
        shapes = [outer.get_shape(value.name) for value in state]

        inner = outer.create_new_graph_with_same_config()
        inner.parent_graph = outer
        self.graph = inner
        try:
            # ONNX passes the step number and a flag ahead of the state, and wants the flag back.
            step = self._add_input(onnx.TensorProto.INT64, [])
            keep_going = self._add_input(onnx.TensorProto.BOOL, [])
            old_state = list(map(self._add_input, dtypes, shapes))
            new_state = body(step, *old_state)
            self._add_output(keep_going, onnx.TensorProto.BOOL, [])
            for value, dtype, shape in zip(new_state, dtypes, shapes, strict=True):
                self._add_output(value, dtype, shape)
        finally:
            self.graph = outer

        return self.node(
            "Loop",
            [self.lift(steps, np.int64), self.const(value=True), *state],
            output_count=len(state),
            dtypes=dtypes,
            shapes=[list(shape) for shape in shapes],
            branches={"body": inner},
        )

    def _add_input(self, dtype: int, shape: Sequence[int]) -> Value:
        name = self._unique_name("state")
        self.graph.add_graph_input(name, dtype, list(shape))
        return Value(self, name)

    def _add_output(self, value: Value, dtype: int, shape: Sequence[int]) -> None:
        # The Identity gives the output a name of its own, even if it is also an input.
        self.graph.add_graph_output(self.op("Identity", value).name, dtype, list(shape))

    def like(self, new: Value, old: Value, dtype: npt.DTypeLike) -> Value:
        """Return `new`, cast to `dtype` and carrying the shape that TensorFlow found for `old`."""
        shape = self.graph.get_shape(old.name)
        (same,) = self.node(
            "Identity", [new.cast(dtype)], dtypes=[onnx_type(dtype)], shapes=[shape]
        )
        return same

    def replace(self, old: Value, new: Value) -> None:
        """Point the readers of `old` at `new`, which takes over its shape and dtype."""
        self.graph.replace_all_inputs(old.name, self.like(new, old, old.dtype).name)

    def remove_replaced_nodes(self) -> None:
        """Drop the nodes that no output needs any more, and sort the others."""
        self.graph.delete_unused_nodes(self.graph.outputs)
        self.graph.topological_sort(self.graph.get_nodes())


def _first_tensor(operands: Sequence[Operand]) -> Value:
    return next(operand for operand in operands if isinstance(operand, Value))


def _copy_of(attribute: onnx.AttributeProto) -> onnx.AttributeProto:
    """Copy an attribute, since tf2onnx's handlers edit those of their node in place."""
    return onnx.AttributeProto.FromString(attribute.SerializeToString())


@functools.cache
def _first_opset(kind: str) -> int:
    """Return the opset that introduced an ONNX operator."""
    opsets = range(1, onnx.defs.onnx_opset_version() + 1)
    return next(opset for opset in opsets if onnx.defs.has(kind, opset))
