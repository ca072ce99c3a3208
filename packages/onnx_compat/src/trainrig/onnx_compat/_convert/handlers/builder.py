"""A small expression language in which handlers write ONNX nodes into a tf2onnx graph."""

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

from ..._core.types import Array
from ..._errors import NodeError, Unsupported

Operand: TypeAlias = "Value | float | Array"
Size: TypeAlias = "Value | int"
"""The length of an axis: an int if it is static, else an int64 scalar."""


def onnx_type(dtype: npt.DTypeLike) -> int:
    return int(onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))


def product(sizes: Sequence[Size]) -> Size:
    return functools.reduce(operator.mul, sizes) if sizes else 1


def _binary(op: str, *, swap: bool = False) -> Callable[[Value, Operand], Value]:
    def method(self: Value, other: Operand) -> Value:
        return self.b.op(op, other, self) if swap else self.b.op(op, self, other)

    return method


class Value:
    """A tensor in the graph. Operators broadcast, and Python numbers take the tensor's dtype."""

    __array_ufunc__ = None  # Makes `array * value` call __rmul__.

    def __init__(self, b: Builder, name: str) -> None:
        self.b = b
        self.name = name

    __add__, __radd__ = _binary("Add"), _binary("Add", swap=True)
    __sub__, __rsub__ = _binary("Sub"), _binary("Sub", swap=True)
    __mul__, __rmul__ = _binary("Mul"), _binary("Mul", swap=True)
    __truediv__, __rtruediv__ = _binary("Div"), _binary("Div", swap=True)
    __floordiv__ = _binary("Div")  # For sizes only: ONNX rounds integers toward zero.
    __matmul__ = _binary("MatMul")
    __lt__, __le__ = _binary("Less"), _binary("LessOrEqual")
    __gt__, __ge__ = _binary("Greater"), _binary("GreaterOrEqual")
    __and__, __or__, __xor__ = _binary("And"), _binary("Or"), _binary("Xor")
    eq = _binary("Equal")

    def __neg__(self) -> Value:
        return self.b.op("Neg", self)

    def __abs__(self) -> Value:
        return self.b.op("Abs", self)

    def __invert__(self) -> Value:
        return self.b.op("Not", self)

    def __bool__(self) -> bool:
        raise TypeError("a graph value has no truth value; use Builder.where")

    @property
    def dtype(self) -> np.dtype[Any]:
        if not (dtype := self.b.graph.get_dtype(self.name)):
            raise Unsupported("has an input whose type ONNX lacks")
        return np.dtype(onnx.helper.tensor_dtype_to_np_dtype(dtype))

    @property
    def shape(self) -> list[int | None]:
        shape = self.b.graph.get_shape(self.name)
        if shape is None:
            raise Unsupported("needs inputs of known rank; set it with tf.ensure_shape")
        return [None if size < 0 else size for size in shape]

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def constant(self) -> Array | None:
        node = self.b.graph.get_node_by_output(self.name)
        return node.get_tensor_value(as_list=False) if node.is_const() else None

    @property
    def producer(self) -> Op:
        return Op(self.b, self.b.graph.get_node_by_output(self.name))

    def static(self, what: str) -> Array:
        if (value := self.constant) is None:
            raise Unsupported(f"needs a constant {what}")
        return value

    def size(self, axis: int) -> Size:
        size = self.shape[axis]
        return self.b.op("Shape", self).take(axis) if size is None else size

    def sizes(self) -> list[Size]:
        return [self.size(axis) for axis in range(self.rank)]

    def entry(self, index: int) -> Size:
        """Read one element of an integer vector as a size."""
        known = self.constant
        return self.cast(np.int64).take(index) if known is None else int(known[index])

    def scalar(self) -> Size:
        """Read an integer tensor of one element as a size."""
        known = self.constant
        return self.cast(np.int64).reshape([]) if known is None else int(known.item())

    def cast(self, dtype: npt.DTypeLike) -> Value:
        return self if self.dtype == dtype else self.b.op("Cast", self, to=onnx_type(dtype))

    def take(self, index: Size | Array, axis: int = 0) -> Value:
        index = index if isinstance(index, Value) else self.b.const(index, np.int64)
        return self.b.op("Gather", self, index, axis=axis)

    def slice(self, start: Size, stop: Size, axis: int) -> Value:
        return self.b.op("Slice", self, *(self.b.vector([i]) for i in (start, stop, axis)))

    def unsqueeze(self, *axes: int) -> Value:
        return self.b.op("Unsqueeze", self, self.b.vector(axes)) if axes else self

    def squeeze(self, axis: int) -> Value:
        return self.b.op("Squeeze", self, self.b.vector([axis]))

    def transpose(self, order: Sequence[int]) -> Value:
        return self.b.op("Transpose", self, perm=list(order))

    def swap(self, first: int = -1, second: int = -2) -> Value:
        order = list(range(self.rank))
        order[first], order[second] = order[second], order[first]
        return self if order == sorted(order) else self.transpose(order)

    def reshape(self, sizes: Sequence[Size]) -> Value:
        # Without allowzero, a size of 0 means "as in the input".
        exact = self.b.opset >= 14 and -1 not in sizes
        options = {"allowzero": 1} if exact else {}
        return self.b.op("Reshape", self, self.b.vector(sizes), **options).declare(sizes)

    def expand(self, sizes: Sequence[Size]) -> Value:
        return self.b.op("Expand", self, self.b.vector(sizes)).declare(sizes)

    def declare(self, sizes: Sequence[Size | None]) -> Value:
        """Record a shape that ONNX's inference cannot work out."""
        self.b.graph.set_shape(self.name, [n if isinstance(n, int) else -1 for n in sizes])
        return self

    def reduce(self, kind: str, axis: int, *, keep: bool = False) -> Value:
        if self.b.opset >= 18 or kind == "Sum":
            return self.b.op(f"Reduce{kind}", self, self.b.vector([axis]), keepdims=int(keep))
        return self.b.op(f"Reduce{kind}", self, axes=[axis], keepdims=int(keep))

    def clip(self, low: Operand, high: Operand) -> Value:
        return self.b.op("Min", self.b.op("Max", self, low), high)


class Op:
    """A TensorFlow node that is still to be converted."""

    def __init__(self, b: Builder, node: Any) -> None:
        self.node = node
        self.type: str = node.type
        self.inputs = [Value(b, name) for name in node.input]
        self.outputs = [Value(b, name) for name in node.output]

    def attr(self, name: str, default: Any = None) -> Any:
        value = self.node.get_attr_value(name, default)
        return value.decode() if isinstance(value, bytes) else value


class Builder:
    """Adds nodes to `graph`, with names that start with `scope`."""

    def __init__(self, graph: Any, scope: str = "") -> None:
        self.graph = graph
        self.scope = scope
        self.opset: int = graph.opset
        self.used: set[str] = set()

    def _name(self, kind: str) -> str:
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
        if self.opset < opset:
            raise Unsupported(f"needs opset {opset} or later, not {self.opset}")

    def const(self, value: Any, dtype: npt.DTypeLike | None = None) -> Value:
        return Value(self, self.graph.make_const(self._name("c"), np.array(value, dtype)).output[0])

    def lift(self, value: Operand, dtype: npt.DTypeLike) -> Value:
        return value.cast(dtype) if isinstance(value, Value) else self.const(value, dtype)

    def node(self, kind: str, inputs: Sequence[Value | None], **options: Any) -> list[Value]:
        """Add any node. The options are those of tf2onnx's `Graph.make_node`."""
        names = ["" if value is None else value.name for value in inputs]
        self.used.update(names)
        made = self.graph.make_node(kind, names, name=self._name(kind), **options)
        return [Value(self, name) for name in made.output]

    def op(self, kind: str, *operands: Operand, **attributes: Any) -> Value:
        """Add an ONNX node with one output."""
        self.require(_first_opset(kind))
        like = next(x for x in operands if isinstance(x, Value))
        inputs = [x if isinstance(x, Value) else self.const(x, like.dtype) for x in operands]
        return self.node(kind, inputs, attr=attributes)[0]

    def copy(
        self, op: Op, inputs: Sequence[Value], dtypes: Sequence[Any], kind: str = ""
    ) -> list[Value]:
        """Repeat a TensorFlow node on other inputs, to be converted later."""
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

    def where(self, condition: Value, yes: Operand, no: Operand) -> Value:
        dtype = next(x.dtype for x in (yes, no) if isinstance(x, Value))
        return self.op("Where", condition, self.lift(yes, dtype), self.lift(no, dtype))

    def concat(self, values: Sequence[Value], axis: int) -> Value:
        return self.op("Concat", *values, axis=axis)

    def stack(self, values: Sequence[Value], axis: int) -> Value:
        return self.concat([value.unsqueeze(axis) for value in values], axis)

    def vector(self, sizes: Sequence[Size]) -> Value:
        if not any(isinstance(size, Value) for size in sizes):
            return self.const(sizes, np.int64)
        return self.stack([self.lift(size, np.int64) for size in sizes], 0)

    def arange(self, stop: Size, dtype: npt.DTypeLike = np.int64) -> Value:
        if isinstance(stop, int) and stop <= 4096:
            return self.const(np.arange(stop), dtype)
        return self.op("Range", 0, self.lift(stop, np.int64), 1).cast(dtype)

    def smaller(self, first: Size, second: Size) -> Size:
        if isinstance(first, int) and isinstance(second, int):
            return min(first, second)
        return self.op("Min", first, second)

    def bit_length(self, size: Size) -> Size:
        """Return a number of halvings that is enough to bring `size` to zero."""
        if isinstance(size, int):
            return size.bit_length()
        return (self.op("Log", (size + 1).cast(np.float64)) / math.log(2)).cast(np.int64) + 1

    def pad(self, x: Value, before: Sequence[Size], after: Sequence[Size]) -> Value:
        """Pad with zeros; a negative amount crops."""
        sizes = [
            size + low + high if isinstance(size, int) and {type(low), type(high)} == {int} else -1
            for size, low, high in zip(x.shape, before, after, strict=True)
        ]
        return self.op("Pad", x, self.vector([*before, *after])).declare(sizes)

    def loop(
        self, steps: Size, state: Sequence[Value], body: Callable[..., Sequence[Value]]
    ) -> list[Value]:
        """Run `state = body(step, *state)` in an ONNX Loop. Shapes must not change."""
        outer = self.graph
        dtypes = [onnx.TensorProto.INT64, onnx.TensorProto.BOOL]
        dtypes += [outer.get_dtype(value.name) for value in state]
        shapes: list[list[int]] = [[], [], *(outer.get_shape(value.name) for value in state)]
        self.graph = inner = outer.create_new_graph_with_same_config()
        inner.parent_graph = outer
        try:
            for dtype, shape in zip(dtypes, shapes, strict=True):
                inner.add_graph_input(self._name("state"), dtype, list(shape))
            step, going, *carried = (Value(self, name) for name in inner.input_names)
            results = [self.op("Identity", x) for x in (going, *body(step, *carried))]
            for result, dtype, shape in zip(results, dtypes[1:], shapes[1:], strict=True):
                inner.add_graph_output(result.name, dtype, list(shape))
        finally:
            self.graph = outer
        return self.node(
            "Loop",
            [self.lift(steps, np.int64), self.const(True), *state],
            output_count=len(state),
            dtypes=dtypes[2:],
            shapes=[list(shape) for shape in shapes[2:]],
            branches={"body": inner},
        )

    def replace(self, old: Value, new: Value) -> None:
        """Point the readers of `old` at `new`, which takes over its shape."""
        dtype, shape = self.graph.get_dtype(old.name), self.graph.get_shape(old.name)
        (same,) = self.node("Identity", [new.cast(old.dtype)], dtypes=[dtype], shapes=[shape])
        self.graph.replace_all_inputs(old.name, same.name)


def _copy_of(attribute: onnx.AttributeProto) -> onnx.AttributeProto:
    return onnx.AttributeProto.FromString(attribute.SerializeToString())


@functools.cache
def _first_opset(kind: str) -> int:
    return next(opset for opset in range(1, 100) if onnx.defs.has(kind, opset))
