"""Works out the shape of each tensor in terms of the inputs' dynamic axes.

ONNX's own inference does most of it, one node at a time. It gives up on a size that the graph
computes, as every Reshape of a dynamic tensor has one. So the contents of small integer tensors
are followed here too, and a few ops have rules of their own.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
import onnx
from onnx import TensorProto, helper

from ..._core.protos import attributes_of, names_read_by
from ..._core.types import Array
from . import sizes
from .sizes import Formula, Size

Shape: TypeAlias = list[Size]
_Guess: TypeAlias = Sequence[Size | None] | None

MOST_SIZES = 16
"""A larger integer tensor is no list of sizes."""

_INTEGERS = (TensorProto.INT32, TensorProto.INT64)
_ENDLESS = 2**31 - 1  # As the end of a slice, this and more stand for the end of the axis.
_BROADCASTING = frozenset(
    """
    Add And Div Equal Greater GreaterOrEqual Less LessOrEqual Max Min Mod Mul Or Pow PRelu Sub Sum
    Where Xor
    """.split()  # noqa: SIM905
)
_ARITHMETIC = {"Add": sizes.add, "Sub": sizes.subtract, "Mul": sizes.multiply}


class Shapes:
    """What is known about the tensors of one graph. Nodes are added in the order they run in."""

    def __init__(self, model: onnx.ModelProto) -> None:
        self.dtypes: dict[str, int] = {}
        self.shapes: dict[str, Shape] = {}
        """Has no entry for a tensor of unknown rank."""
        self.contents: dict[str, Array] = {}
        """For a tensor of sizes, an array of Size, with None for one that is not known."""
        self.holders: dict[str, tuple[str, int]] = {}
        """For each symbol, the first tensor and axis that has this size."""

        self._opsets = list(model.opset_import)
        self._versions = {entry.domain: entry.version for entry in model.opset_import}
        self._small_constants: dict[str, TensorProto] = {}
        self._formulas: dict[str, Formula] = {}  # By the name that ONNX's inference is given.
        # The symbols of the sizes that can only broadcast to another, as min(length, 512) does.
        self._bounds: dict[Size, Size] = {}
        # For a symbol that stands for the broadcast of several sizes, those sizes.
        self._joined: dict[Size, frozenset[Size]] = {}

        for tensor in model.graph.initializer:
            self.add_constant(tensor)
        for info in model.graph.input:
            for dim in info.type.tensor_type.shape.dim:
                if dim.dim_param:
                    self._formulas[dim.dim_param] = Formula((dim.dim_param,))
            self._record_type(info.name, info.type)

    def add_constant(self, tensor: TensorProto) -> None:
        self.dtypes[tensor.name] = tensor.data_type
        self.shapes[tensor.name] = list(tensor.dims)
        if np.prod(tensor.dims) <= MOST_SIZES:
            self._small_constants[tensor.name] = tensor
            if tensor.data_type in _INTEGERS:
                self.contents[tensor.name] = onnx.numpy_helper.to_array(tensor).astype(object)

    def add_node(self, node: onnx.NodeProto) -> None:
        types = self._inferred_types(node)
        guesses = dict(zip(node.output, self._own_shapes(node), strict=False))
        for name, inferred in types.items():
            self._record_type(name, inferred, guesses.get(name))
        if not node.domain and self.dtypes.get(node.output[0]) in _INTEGERS:
            contents = self._own_contents(node)
            if contents is not None and np.size(contents) <= MOST_SIZES:
                self.contents[node.output[0]] = np.asarray(contents, object)

    def static(self, name: str) -> list[int] | None:
        """Return the numbers in a tensor of sizes, if all of them are known at export time."""
        if name not in self.contents:
            return None
        values: list[Any] = self.contents[name].ravel().tolist()
        return values if all(isinstance(value, int) for value in values) else None

    # ONNX's inference.

    def _inferred_types(self, node: onnx.NodeProto) -> dict[str, onnx.TypeProto]:
        names = [name for name in names_read_by(node) if name in self.dtypes]
        data = {
            name: self._small_constants[name] for name in names if name in self._small_constants
        }
        try:
            version = self._versions[node.domain]
            schema = onnx.defs.get_schema(node.op_type, version, node.domain)
            types = {name: self._type_of(name) for name in names}
            return onnx.shape_inference.infer_node_outputs(
                schema, node, types, data, opset_imports=self._opsets
            )
        except Exception:  # Of several types. The outputs stay unknown, and no rule touches them.
            return {}

    def _type_of(self, name: str) -> onnx.TypeProto:
        if name not in self.shapes:
            return helper.make_tensor_type_proto(self.dtypes[name], None)
        axes: list[int | str] = []
        for size in self.shapes[name]:
            if isinstance(size, Formula):
                self._formulas[repr(size)] = size
            axes.append(size if isinstance(size, int) else repr(size))
        return helper.make_tensor_type_proto(self.dtypes[name], axes)

    def _record_type(self, name: str, proto: onnx.TypeProto, guess: _Guess = None) -> None:
        """Record a tensor. `guess` goes before ONNX's shape. Unknown sizes get new symbols."""
        tensor_type = proto.tensor_type
        if not tensor_type.elem_type:
            return
        self.dtypes[name] = tensor_type.elem_type
        inferred = list(map(self._size_of, tensor_type.shape.dim))
        if guess is None and not tensor_type.HasField("shape"):
            return
        if guess is None or len(guess) == len(inferred):
            pairs = zip(guess or inferred, inferred, strict=True)
            guess = [other if own is None else own for own, other in pairs]

        shape = []
        for axis, size in enumerate(guess):
            size = Formula((f"{name}[{axis}]",)) if size is None else size
            if isinstance(size, Formula) and size.name:
                self.holders.setdefault(size.name, (name, axis))
            shape.append(size)
        self.shapes[name] = shape

    def _size_of(self, dim: onnx.TensorShapeProto.Dimension) -> Size | None:
        if dim.HasField("dim_value") and dim.dim_value >= 0:
            return int(dim.dim_value)
        return self._formulas.get(dim.dim_param)

    # Branches and loops. Names are unique across graphs, so their bodies are simply added.

    def _add_body(self, body: onnx.GraphProto) -> list[_Guess]:
        for tensor in body.initializer:
            self.add_constant(tensor)
        for node in body.node:
            self.add_node(node)
        return [self.shapes.get(info.name) for info in body.output]

    def _branch_shapes(self, node: onnx.NodeProto) -> list[_Guess]:
        sides = [self._add_body(attribute.g) for attribute in node.attribute]
        shapes: list[_Guess] = []
        for one, other in zip(*sides, strict=True):
            if one is None or other is None or len(one) != len(other):
                shapes.append(None)
            else:
                shapes.append([a if a == b else None for a, b in zip(one, other, strict=True)])
        return shapes

    def _loop_shapes(self, node: onnx.NodeProto) -> list[_Guess]:
        """If one step keeps the shape of all that is carried, then any number of steps does."""
        body = node.attribute[0].g
        for info in body.input[:2]:  # The step's number, and whether to go on.
            self._record_type(info.name, info.type, [])
        starts = [self.shapes.get(name) for name in node.input[2:]]
        for info, start in zip(body.input[2:], starts, strict=True):
            if start is not None:
                self._record_type(info.name, info.type, start)
        results = self._add_body(body)[1:]
        if results[: len(starts)] != starts:
            return []
        stacked = [None if step is None else [None, *step] for step in results[len(starts) :]]
        return [*starts, *stacked]

    # Our own rules for shapes.

    def _own_shapes(self, node: onnx.NodeProto) -> list[_Guess]:
        if node.domain:
            return []
        if node.op_type == "If":
            return self._branch_shapes(node)
        if node.op_type == "Loop":
            return self._loop_shapes(node)
        return [self._own_shape(node)]

    def _own_shape(self, node: onnx.NodeProto) -> _Guess:
        kind, inputs = node.op_type, list(node.input)
        if kind in _BROADCASTING:
            return self._broadcast([self.shapes.get(name) for name in inputs])
        rules: dict[str, Callable[[onnx.NodeProto], _Guess]] = {
            "ConstantOfShape": lambda node: self._listed(node.input[0]),
            "Reshape": self._reshaped,
            "Range": self._counted,
        }
        if inputs and inputs[0] in self.shapes:
            rules |= dict.fromkeys(["Conv", "MaxPool", "AveragePool"], self._windowed)
            rules |= {"Expand": self._expanded, "MatMul": self._multiplied}
            rules |= {"Pad": self._padded, "Slice": self._sliced, "Tile": self._tiled}
            rules["Resize"] = self._resized
        return rules[kind](node) if kind in rules else None

    def _listed(self, name: str) -> list[Size | None] | None:
        """Return the entries of a vector of sizes, or None if even their number is unknown."""
        if name in self.contents:
            return list(self.contents[name].ravel())
        shape = self.shapes.get(name, [])
        return [None] * shape[0] if len(shape) == 1 and isinstance(shape[0], int) else None

    def _broadcast(self, shapes: Sequence[_Guess]) -> _Guess:
        known = [shape for shape in shapes if shape is not None]
        if len(known) < len(shapes):
            return None
        rank = max(map(len, known))
        aligned = [[*[1] * (rank - len(shape)), *shape] for shape in known]
        return [self._joint_size(column) for column in zip(*aligned, strict=True)]

    def _joint_size(self, column: Sequence[Size | None]) -> Size | None:
        parts: set[Size] = set()
        for size in column:
            if isinstance(size, int) and size != 1:
                return size
            if isinstance(size, Formula):
                parts |= self._joined.get(size, {size})
        if None in column:
            return None
        parts = {size for size in parts if self._bounds.get(size) not in parts}
        if len(parts) <= 1:
            return parts.pop() if parts else 1
        joint = Formula((" | ".join(sorted(map(repr, parts))),))
        self._joined[joint] = frozenset(parts)
        return joint

    def _reshaped(self, node: onnx.NodeProto) -> _Guess:
        wanted, before = self._listed(node.input[1]), self.shapes.get(node.input[0])
        if wanted is None:
            return None
        if not attributes_of(node).get("allowzero"):
            for axis, size in enumerate(wanted):
                if size == 0:
                    wanted[axis] = before[axis] if before else None
        if -1 in wanted:
            axis = wanted.index(-1)
            wanted[axis] = (
                sizes.rest(before, wanted[:axis] + wanted[axis + 1 :]) if before else None
            )
        return wanted

    def _counted(self, node: onnx.NodeProto) -> _Guess:
        start, limit, step = node.input
        if self.static(start) == [0] and self.static(step) == [1] and limit in self.contents:
            size = self.contents[limit].item()
            return [size] if isinstance(size, Formula) and size.offset >= 0 else None
        return None

    def _expanded(self, node: onnx.NodeProto) -> _Guess:
        return self._broadcast([self.shapes[node.input[0]], self._listed(node.input[1])])

    def _resized(self, node: onnx.NodeProto) -> _Guess:
        if "axes" in attributes_of(node):
            return None
        if len(node.input) > 3 and node.input[3]:
            return self._listed(node.input[3])
        if node.input[2] not in self._small_constants:
            return None
        scales = onnx.numpy_helper.to_array(self._small_constants[node.input[2]]).tolist()
        factors = [int(scale) if scale.is_integer() else None for scale in scales]
        return list(map(sizes.multiply, self.shapes[node.input[0]], factors))

    def _tiled(self, node: onnx.NodeProto) -> _Guess:
        repeats = self._listed(node.input[1])
        return repeats and list(map(sizes.multiply, self.shapes[node.input[0]], repeats))

    def _multiplied(self, node: onnx.NodeProto) -> _Guess:
        left, right = (self.shapes.get(name, []) for name in node.input)
        if min(len(left), len(right)) < 2:
            return None
        return [*(self._broadcast([left[:-2], right[:-2]]) or []), left[-2], right[-1]]

    def _padded(self, node: onnx.NodeProto) -> _Guess:
        shape, pads = self.shapes[node.input[0]], self._listed(node.input[1])
        if pads is None or len(pads) != 2 * len(shape):
            return None
        amounts = map(sizes.add, pads[: len(shape)], pads[len(shape) :])
        return list(map(sizes.add, shape, amounts))

    def _windowed(self, node: onnx.NodeProto) -> _Guess:
        """Without a stride, a convolution or a pooling changes a size by a constant."""
        shape, options = self.shapes[node.input[0]], attributes_of(node)
        window = options.get("kernel_shape", [])
        rank = len(window)
        if rank != len(shape) - 2:
            return None
        pads = options.get("pads", [0] * 2 * rank)
        result: list[Size | None] = [None, None]
        for axis, size in enumerate(shape[2:]):
            reach = (window[axis] - 1) * options.get("dilations", [1] * rank)[axis]
            change = pads[axis] + pads[rank + axis] - reach
            if options.get("auto_pad", b"").startswith(b"SAME"):
                change = 0
            has_stride = options.get("strides", [1] * rank)[axis] != 1
            result.append(None if has_stride else sizes.add(size, change))
        return result

    def _sliced(self, node: onnx.NodeProto) -> _Guess:
        shape: list[Size | None] = list(self.shapes[node.input[0]])
        starts, ends = self._listed(node.input[1]), self._listed(node.input[2])
        if starts is None or ends is None:
            return None
        count = len(starts)
        axes = self.static(node.input[3]) if len(node.input) > 3 else list(range(count))
        steps = self.static(node.input[4]) if len(node.input) > 4 else [1] * count
        if axes is None or steps is None:
            return None

        for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
            size = shape[axis]
            is_whole = end == size or (isinstance(end, int) and end >= _ENDLESS)
            if isinstance(size, int) and isinstance(start, int) and isinstance(end, int):
                shape[axis] = len(range(size)[start:end:step])
            elif (start, step) == (0, 1) and isinstance(end, Formula) and not is_whole:
                shape[axis] = clipped = Formula((f"min({size!r}, {end!r})",))
                self._bounds[clipped] = end
            elif (start, step) != (0, 1) or not is_whole:
                shape[axis] = None
        return shape

    # The contents of tensors of sizes.

    def _own_contents(self, node: onnx.NodeProto) -> Any:
        kind, options = node.op_type, attributes_of(node)
        if kind == "Shape":
            shape = self.shapes.get(node.input[0])
            return shape and shape[options.get("start") : options.get("end")]

        known = [self._contents_or_blanks(name) for name in node.input]
        operands = [operand for operand in known if operand is not None]
        if not operands or len(operands) < len(known):
            return None
        if kind in _ARITHMETIC:
            return np.frompyfunc(_ARITHMETIC[kind], 2, 1)(*operands)
        if kind == "Concat":
            return np.concatenate(operands, options["axis"])
        if kind in ("Gather", "Slice") and operands[0].ndim == 1:
            return self._picked(node, operands[0])

        result_shape = self.shapes.get(node.output[0], [None])
        if not all(isinstance(size, int) for size in result_shape):
            return None
        if kind in ("Cast", "Identity", "Reshape", "Squeeze", "Unsqueeze"):
            return operands[0].reshape(np.array(result_shape, int))
        if kind == "ReduceProd" and sizes.product(result_shape) == 1:
            total = sizes.product(list(operands[0].ravel()))
            return np.full(np.array(result_shape, int), total, object)
        return None

    def _contents_or_blanks(self, name: str) -> Array | None:
        if name in self.contents or name not in self.shapes:
            return self.contents.get(name)
        count = sizes.product(self.shapes[name])
        if not isinstance(count, int) or not 0 < count <= MOST_SIZES:
            return None
        return np.full(np.array(self.shapes[name], int), None, object)

    def _picked(self, node: onnx.NodeProto, vector: Array) -> Any:
        places = [self.static(name) for name in node.input[1:]]
        numbers = [place[0] for place in places if place]
        if len(numbers) < len(places):
            return None
        if node.op_type == "Gather":
            indices = self.contents[node.input[1]].astype(int)
            return np.asarray(vector.take(indices, mode="wrap"), object)
        start, end, _axis, step = *numbers, *[0, 1][len(numbers) - 2 :]
        return vector[start:end:step]
