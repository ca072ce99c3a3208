"""What a compiled XLA program says about its ops and its arguments.

A program, or HLO module, is a list of *computations*, each a list of *instructions*. An op in the
trace is one instruction. A *fusion* is an instruction that runs a whole computation as one kernel.
"""

import collections
import functools
import math
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from google.protobuf.message import DecodeError

from . import schema
from .schema import text

# XLA's PrimitiveType, in order of number.
_ELEMENT_TYPES = (
    *("invalid", "pred", "s8", "s16", "s32", "s64", "u8", "u16", "u32", "u64", "f16", "f32", "f64"),
    *("tuple", "opaque", "c64", "bf16", "token", "c128", "f8e5m2", "f8e4m3fn", "s4", "u4"),
    *("f8e4m3b11fnuz", "f8e5m2fnuz", "f8e4m3fnuz"),
)
_HEAVY_OPCODES = (b"dot", b"convolution")
_HEAVY_ORIGIN = re.compile(rb"/(dot_general|conv_general_dilated)[^/]*\Z")
# On a GPU, XLA hands these to a library, and the program keeps their dimensions in its own format.
_HEAVY_LIBRARY_CALL = re.compile(rb".*(gemm|matmul|conv|fmha)", re.I)

# A source file that is not the user's own.
LIBRARY = re.compile(
    r"(site|dist)-packages[/\\]|trainrig[/\\]profiler[/\\]|lib[/\\]python3|^<frozen"
)


class Argument(NamedTuple):
    """An array that a program takes."""

    name: str  # may be empty
    type: str  # such as "f32[256,64]"


class Origin(NamedTuple):
    """Where an op comes from. Either field is empty if the program does not say."""

    path: str = ""  # such as "jit(f)/layer/dot_general"
    source: str = ""  # "file:line"


class Cost(NamedTuple):
    """The work in one call of an op."""

    shapes: str = ""  # of its inputs; empty if they were not recorded
    flops: float = 0.0  # NaN for a matrix product or convolution whose FLOPs cannot be counted
    bytes: float = 0.0


def program_key(module: object, program_id: object) -> str:
    """Return the name under which a trace keeps the program of an op with these attributes."""
    return f"{module}({program_id})"


def parse_program_key(key: str) -> tuple[str, int]:
    """Undo `program_key`. A key of another form has no module.

    >>> parse_program_key("jit_step(4)"), parse_program_key("step")
    (('jit_step', 4), ('', -1))
    """
    found = re.fullmatch(r"(.*)\((\d+)\)", key)
    if not found:
        return "", -1
    return found[1], int(found[2])


def function_of_module(module: str) -> str:
    """Return the jitted function that a module came from, or "" if it is not one of JAX's.

    >>> function_of_module("jit__lambda_"), function_of_module("cluster_0")
    ('lambda', '')
    """
    if not module.startswith("jit_"):
        return ""
    return module.removeprefix("jit_").strip("_")


def spelt_as_module(function: str) -> str:
    """Return a Python function's name as `function_of_module` would give it.

    >>> spelt_as_module("<lambda>")
    'lambda'
    """
    return re.sub(r"\W", "_", function).strip("_")


class Program:
    """A damaged program reads as an empty one: its ops keep their times and lose their scopes."""

    def __init__(self, data: bytes) -> None:
        try:
            self._module = schema.Hlo.FromString(data).module
        except DecodeError:
            self._module = schema.Hlo().module
        self._computations = {}  # the instructions of each, by its id
        for computation in self._module.computations:
            self._computations[computation.id] = computation.instructions
        self._instructions = {}  # by name
        self._by_id = {}
        for instructions in self._computations.values():
            for instruction in instructions:
                self._instructions[text(instruction.name)] = instruction
                self._by_id[instruction.id] = instruction

    def arguments(self) -> list[Argument]:
        """Return the program's array arguments, in order."""
        entry = self._computations.get(self._module.entry_id, ())
        parameters = [instruction for instruction in entry if instruction.opcode == b"parameter"]
        arguments = []
        for parameter in sorted(parameters, key=lambda parameter: parameter.parameter_number):
            # JAX escapes the quotes in a name such as params['w'].
            name = text(parameter.metadata.op_name).replace("\\", "")
            arguments.append(Argument(name, _type_text(parameter.shape)))
        return arguments

    def work(self) -> list[tuple[Any, ...]]:
        """Return every instruction's opcode, type and shape, sorted.

        Two programs for which this is equal do the same work, whatever their ops are called.
        """
        work = []
        for computation in self._module.computations:
            for op in computation.instructions:
                work.append((op.opcode, op.shape.element_type, *op.shape.dimensions))
        return sorted(work)

    def origin(self, name: str) -> Origin:
        """Return where the op of this name comes from."""
        op = self._instructions.get(name)
        if op is None:
            return Origin()
        fused = self._fused_into(op)
        # A fusion is named after its last op, but a matrix product in it is what takes the time.
        heavy = [instruction for instruction in fused if instruction.opcode in _HEAVY_OPCODES]
        for candidate in (*heavy, op, *fused, *self._stand_ins(op)):
            if candidate.metadata.op_name:
                return Origin(text(candidate.metadata.op_name), self._source(candidate.metadata))
        return Origin()

    def _stand_ins(self, op: Any) -> list[Any]:
        """XLA can rewrite a convolution, and leave its origin on the transpose of the result."""
        if op.opcode not in _HEAVY_OPCODES or op.metadata.op_name:
            return []
        return [user for user in self._users[op.id] if _HEAVY_ORIGIN.search(user.metadata.op_name)]

    @functools.cached_property
    def _users(self) -> dict[int, list[Any]]:
        users = collections.defaultdict(list)
        for instruction in self._by_id.values():
            for operand in instruction.operands:
                users[operand].append(instruction)
        return users

    def cost(self, name: str) -> Cost:
        """Return the work of the op of this name. Only products and convolutions have FLOPs."""
        op = self._instructions.get(name)
        if op is None:
            return Cost()
        inputs = self._input_shapes(op)
        flops = sum(map(self._flops, [op, *self._fused_into(op)]))
        return Cost(", ".join(map(_type_text, inputs)), flops, sum(map(_size, inputs)))

    def _input_shapes(self, op: Any) -> list[Any]:
        return [self._by_id[operand].shape for operand in op.operands if operand in self._by_id]

    def _flops(self, op: Any) -> float:
        """Each element of the result takes a multiplication and an addition for each term."""
        if op.opcode not in _HEAVY_OPCODES:
            return math.nan if _HEAVY_LIBRARY_CALL.match(op.target) else 0.0
        try:
            left, right = (shape.dimensions for shape in self._input_shapes(op)[:2])
            if op.opcode == b"dot":
                terms = math.prod(left[axis] for axis in op.dot.lhs_contracting)
            else:
                terms = math.prod(right) / right[op.convolution.kernel_output_feature]
                # The gradient of a strided convolution spreads its input out with zeros.
                terms /= math.prod(axis.base_dilation or 1 for axis in op.window.dimensions)
            return float(2 * math.prod(op.shape.dimensions) * terms)
        except (ArithmeticError, IndexError, ValueError):  # a damaged program, or an empty array
            return math.nan

    def _fused_into(self, op: Any) -> list[Any]:
        """Return the instructions inside a fusion, last first."""
        if op.opcode != b"fusion":
            return []
        fused = []
        for computation in op.called:
            for instruction in reversed(self._computations.get(computation, ())):
                if instruction.opcode != b"parameter":
                    fused.append(instruction)
        return fused

    def _source(self, metadata: Any) -> str:
        """Return the innermost line outside the libraries, or else the innermost of all."""
        innermost = ""
        for line in self._call_stack(metadata):
            # TensorFlow gives every op the line of its own that creates ops.
            if "tensorflow/python/framework/" in line:
                continue
            if not LIBRARY.search(line):
                return line
            innermost = innermost or line
        return innermost

    def _call_stack(self, metadata: Any) -> Iterator[str]:
        """Yield "file:line" for each call that led to an instruction, from the innermost out."""
        # Frames, locations and files refer to each other by ids that count from 1.
        index, frame_id = self._module.frames, metadata.frame_id
        while 0 < frame_id <= len(index.frames):
            frame = index.frames[frame_id - 1]
            if not 0 < frame.location_id <= len(index.locations):
                break
            location = index.locations[frame.location_id - 1]
            if 0 < location.file_id <= len(index.files):
                yield f"{text(index.files[location.file_id - 1])}:{location.line}"
            if frame.parent_id >= frame_id:  # a damaged index, which could loop for ever
                break
            frame_id = frame.parent_id
        if metadata.source_file:  # older programs have only this
            yield f"{text(metadata.source_file)}:{metadata.source_line}"


def _size(shape: Any) -> float:
    """Return an array's bytes. The first number in its type's name is that of its bits."""
    bits = re.match(r"[a-z]+(\d+)", _type_text(shape))
    return math.prod(map(float, shape.dimensions)) * (int(bits[1]) / 8 if bits else 1)


def _type_text(shape: Any) -> str:
    number = shape.element_type
    element = _ELEMENT_TYPES[number] if 0 <= number < len(_ELEMENT_TYPES) else f"type{number}"
    return f"{element}[{','.join(map(str, shape.dimensions))}]"
