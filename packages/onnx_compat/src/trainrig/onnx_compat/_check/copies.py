"""Reads the tensors of a file that may be copies of the model's weights, exact or rounded."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
from onnx import TensorProto

from .._core.protos import LEVELS, SCALES, ZERO_POINTS, all_graphs, all_nodes, attributes_of
from .._core.types import Array

_FLOAT16_STEP = 2.0**-10  # Relative to a value.
_SMALLEST_FLOAT16 = 2.0**-24
_MIDDLE_OF_4_BITS = 8


class Values(NamedTuple):
    """The numbers that a tensor stands for, and for each the distance to the next that it could."""

    numbers: Array
    steps: Array
    """Of the same shape, and 0 if nothing was rounded."""


class Copy(NamedTuple):
    """A tensor of the file, which is read only when it is needed."""

    shape: tuple[int, ...]
    read: Callable[[], Values]
    is_table: bool = False
    """Whether the file looks up rows in it."""


def copies_by_size(path: Path, *, is_rounded: bool) -> dict[int, list[Copy]]:
    """Return a file's tensors. If `is_rounded`, those of low precision are decoded too."""
    model = onnx.load(path, format="protobuf", load_external_data=False)
    tensors: dict[str, TensorProto] = {}
    for graph in all_graphs(model.graph):
        tensors |= {tensor.name: tensor for tensor in graph.initializer}
        for node in graph.node:
            if node.op_type == "Constant":
                tensors[node.output[0]] = node.attribute[0].t

    file = _File(model, tensors, path.parent)
    copies = defaultdict(list)
    for copy in file.copies(is_rounded=is_rounded):
        copies[math.prod(copy.shape)].append(copy)
    return copies


class _File:
    def __init__(
        self, model: onnx.ModelProto, tensors: Mapping[str, TensorProto], folder: Path
    ) -> None:
        self._nodes = list(all_nodes(model))
        self._tensors = tensors
        self._folder = folder

    def copies(self, *, is_rounded: bool) -> Iterator[Copy]:
        tables = {node.input[0] for node in self._nodes if node.op_type == "Gather"}
        for name, tensor in self._tensors.items():
            shape = tuple(tensor.dims)
            if not shape or tensor.data_type == TensorProto.STRING:
                continue
            is_float = tensor.data_type in (TensorProto.FLOAT, TensorProto.FLOAT16)
            is_half = is_rounded and tensor.data_type == TensorProto.FLOAT16
            read = partial(self._half if is_half else self._exact, name)
            yield Copy(shape, read, is_float and name in tables)
            if is_rounded:
                for layout in self._scale_layouts(name):
                    yield Copy(shape, partial(self._eight_bits, name, layout), name in tables)

        for node in self._nodes if is_rounded else ():
            if self._has_four_bits(node):
                options = attributes_of(node)
                yield Copy((options["N"], options["K"]), partial(self._four_bits, node))

    def _array(self, name: str) -> Array:
        return onnx.numpy_helper.to_array(self._tensors[name], str(self._folder))

    def _exact(self, name: str) -> Values:
        numbers = self._array(name)
        return Values(numbers, np.broadcast_to(np.float32(0), numbers.shape))

    def _half(self, name: str) -> Values:
        numbers = self._array(name).astype(np.float32)
        return Values(numbers, np.abs(numbers) * _FLOAT16_STEP + _SMALLEST_FLOAT16)

    def _scale_layouts(self, name: str) -> list[tuple[int, ...]]:
        """Return the shapes in which the scales of a tensor of levels could broadcast to it."""
        scales = self._tensors.get(name.removesuffix(LEVELS) + SCALES)
        if not name.endswith(LEVELS) or scales is None:
            return []
        shape, count = tuple(self._tensors[name].dims), math.prod(scales.dims)
        if count == 1:
            return [()]
        ones = (1,) * len(shape)
        axes = [axis for axis, size in enumerate(shape) if size == count]
        return [(*ones[:axis], count, *ones[axis + 1 :]) for axis in axes]

    def _eight_bits(self, name: str, layout: tuple[int, ...]) -> Values:
        stem = name.removesuffix(LEVELS)
        levels = self._array(name).astype(np.float32)
        scales = self._array(stem + SCALES).reshape(layout)
        if stem + ZERO_POINTS in self._tensors:
            levels -= self._array(stem + ZERO_POINTS).reshape(layout)
        return Values(levels * scales, np.broadcast_to(np.abs(scales), levels.shape))

    def _has_four_bits(self, node: onnx.NodeProto) -> bool:
        """Recognise the plain form: packed zero points if any, and no reordering of the rows."""
        if node.op_type != "MatMulNBits" or attributes_of(node).get("bits", 4) != 4:
            return False
        stored = [self._tensors.get(name) for name in node.input[1:5] if name]
        types = [tensor and tensor.data_type for tensor in stored]
        return None not in types and types[2:] in ([], [TensorProto.UINT8])

    def _four_bits(self, node: onnx.NodeProto) -> Values:
        """Each row is padded to whole blocks, and each block has a scale and a zero point."""
        options = attributes_of(node)
        rows, width = options["N"], options["K"]
        scales = self._array(node.input[2]).reshape(rows, -1)
        zero_points = np.full(scales.shape, _MIDDLE_OF_4_BITS, np.float32)
        if any(node.input[3:4]):
            zero_points = _unpacked(self._array(node.input[3]), rows)[:, : scales.shape[1]]
        blocks = np.arange(width) // options["block_size"]
        levels = _unpacked(self._array(node.input[1]), rows)[:, :width]
        steps = scales[:, blocks]
        return Values((levels - zero_points[:, blocks]) * steps, np.abs(steps))


def _unpacked(packed: Array, rows: int) -> Array:
    """Each byte holds two numbers, the first in its low half."""
    return np.stack([packed & 0xF, packed >> 4], axis=-1).reshape(rows, -1).astype(np.float32)
