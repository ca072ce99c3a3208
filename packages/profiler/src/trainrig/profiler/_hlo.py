"""What a compiled XLA program says about its ops and its arguments."""

import re
from collections.abc import Iterator
from typing import Any

from google.protobuf.message import DecodeError

from . import _schema
from ._schema import text

# XLA's PrimitiveType, in order of number.
_TYPES = dict(
    enumerate(
        re.findall(
            r"\w+",
            "invalid pred s8 s16 s32 s64 u8 u16 u32 u64 f16 f32 f64 tuple opaque c64 bf16 token"
            " c128 f8e5m2 f8e4m3fn s4 u4 f8e4m3b11fnuz f8e5m2fnuz f8e4m3fnuz",
        )
    )
)
LIBRARY = re.compile(
    r"(site|dist)-packages[/\\]|trainrig[/\\]profiler[/\\]|lib[/\\]python3|^<frozen"
)


class Program:
    """A damaged program reads as an empty one: its ops keep their times and lose their scopes."""

    def __init__(self, data: bytes) -> None:
        try:
            self._module = _schema.Hlo.FromString(data).module
        except DecodeError:
            self._module = _schema.Hlo().module
        self._bodies = {c.id: c.instructions for c in self._module.computations}
        self._ops = {text(op.name): op for body in self._bodies.values() for op in body}

    def arguments(self) -> list[tuple[str, str]]:
        """Return the name, which may be empty, and the type of each array argument."""
        entry = self._bodies.get(self._module.entry_id, ())
        parameters = [op for op in entry if op.opcode == b"parameter"]
        return [
            (
                text(op.metadata.op_name).replace("\\", ""),
                _TYPES.get(op.shape.element_type, f"type{op.shape.element_type}")
                + f"[{','.join(map(str, op.shape.dimensions))}]",
            )
            for op in sorted(parameters, key=lambda op: op.parameter_number)
        ]

    def origin(self, name: str) -> tuple[str, str]:
        """Return an op's path, such as "jit(f)/layer/dot_general", and its "file:line"."""
        if (op := self._ops.get(name)) is None:
            return "", ""
        fused = [x for body in op.called for x in reversed(self._bodies.get(body, ()))]
        fused = [x for x in fused if x.opcode != b"parameter"] if op.opcode == b"fusion" else []
        # A fusion is named after its last op, but a matrix product in it is what takes the time.
        heavy = [x for x in fused if x.opcode in (b"dot", b"convolution")]
        metadata = next((x.metadata for x in (*heavy, op, *fused) if x.metadata.op_name), None)
        return (text(metadata.op_name), self._source(metadata)) if metadata else ("", "")

    def _source(self, metadata: Any) -> str:
        """Return the innermost place outside the libraries, or else the innermost of all."""
        innermost = ""
        for place in self._places(metadata):
            # TensorFlow gives every op the line of its own that creates ops.
            if "tensorflow/python/framework/" not in place:
                if not LIBRARY.search(place):
                    return place
                innermost = innermost or place
        return innermost

    def _places(self, metadata: Any) -> Iterator[str]:
        index, frame_id = self._module.frames, metadata.frame_id
        while 0 < frame_id <= len(index.frames):
            frame = index.frames[frame_id - 1]
            if not 0 < frame.location_id <= len(index.locations):
                break
            location = index.locations[frame.location_id - 1]
            if 0 < location.file_id <= len(index.files):
                yield f"{text(index.files[location.file_id - 1])}:{location.line}"
            frame_id = frame.parent_id if frame.parent_id < frame_id else 0
        if metadata.source_file:
            yield f"{text(metadata.source_file)}:{metadata.source_line}"
