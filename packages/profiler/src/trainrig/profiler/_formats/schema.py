"""The fields of XLA's protobuf messages that this package uses.

They are declared in a pool of their own, so they need no generated code and cannot clash with
TensorFlow's. Text is declared as bytes, since traces in the wild hold invalid UTF-8.
"""

from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

# Each field is "name:type:number", and a `*` before the type makes it repeated.
_MESSAGES = {
    # A trace: xplane.proto.
    "Space": "planes:*Plane:1 errors:*bytes:2 warnings:*bytes:3 hostnames:*bytes:4",
    "Plane": "id:int64:1 name:bytes:2 lines:*Line:3 event_metadata:*EventEntry:4"
    " stat_metadata:*StatEntry:5 stats:*Stat:6",
    # Events stay serialised: as messages they would take ten times the memory.
    "Line": "id:int64:1 name:bytes:2 timestamp_ns:int64:3 events:*bytes:4 duration_ps:int64:9"
    " display_name:bytes:11",
    "Event": "metadata_id:int64:1 offset_ps:int64:2 duration_ps:int64:3 stats:*Stat:4",
    "Stat": "metadata_id:int64:1 double:double:2 uint:uint64:3 int:int64:4 text:bytes:5"
    " blob:bytes:6 ref:uint64:7",
    "EventEntry": "key:int64:1 value:EventMetadata:2",
    "EventMetadata": "id:int64:1 name:bytes:2 display_name:bytes:4 stats:*Stat:5",
    "StatEntry": "key:int64:1 value:StatMetadata:2",
    "StatMetadata": "id:int64:1 name:bytes:2",
    # Two views of many events laid end to end. Protobuf appends to a repeated field each time it
    # meets it, so parsing the lot as one message yields columns.
    "EventColumns": "metadata_id:*int64:1 offset_ps:*int64:2 duration_ps:*int64:3 stats:StatIds:4",
    "RawStats": "stats:*bytes:4",
    # The values are declared only because protobuf is slower to set unknown fields aside.
    "StatIds": "metadata_id:*int64:1 double:double:2 uint:uint64:3 int:int64:4 ref:uint64:7",
    # A compiled program: hlo.proto.
    "Hlo": "module:HloModule:1",
    "HloModule": "computations:*Computation:3 entry_id:int64:6 frames:FrameIndex:17",
    "Computation": "instructions:*Instruction:2 id:int64:5",
    "Instruction": "name:bytes:1 opcode:bytes:2 shape:Shape:3 metadata:OpMetadata:7"
    " parameter_number:int64:9 window:Window:15 convolution:ConvolutionDimensions:16"
    " target:bytes:28 dot:DotDimensions:30 id:int64:35 operands:*int64:36 called:*int64:38",
    "DotDimensions": "lhs_contracting:*int64:1",
    "ConvolutionDimensions": "kernel_output_feature:int64:4",
    "Window": "dimensions:*WindowDimension:1",
    "WindowDimension": "base_dilation:int64:6",
    "OpMetadata": "op_name:bytes:2 source_file:bytes:3 source_line:int32:4 frame_id:int32:15",
    "Shape": "element_type:int32:2 dimensions:*int64:3",
    "FrameIndex": "files:*bytes:1 locations:*Location:3 frames:*Frame:4",
    "Location": "file_id:int32:1 line:int32:3",
    "Frame": "location_id:int32:1 parent_id:int32:2",
    # The profiler's server: profiler_service.proto.
    "ProfileRequest": "duration_ms:uint64:1 options:ProfileOptions:4 session_id:bytes:6"
    " emit_xspace:bool:9",
    "ProfileOptions": "include_dataset_ops:bool:1 host_tracer_level:uint32:2"
    " device_tracer_level:uint32:3 python_tracer_level:uint32:4 version:uint32:5"
    " enable_hlo_proto:bool:7 start_timestamp_ns:uint64:8 duration_ms:uint64:9",
    "ProfileResponse": "tool_data:*ToolData:6 empty_trace:bool:7 xspace:bytes:8",
    "ToolData": "name:bytes:1 data:bytes:2",
    "TerminateRequest": "session_id:bytes:1",
}
SERVICE = "tensorflow.ProfilerService"


def _declare_field(message: descriptor_pb2.DescriptorProto, declaration: str) -> None:
    name, kind, number = declaration.split(":")
    field = message.field.add(name=name, number=int(number))
    field.label = field.LABEL_REPEATED if kind.startswith("*") else field.LABEL_OPTIONAL
    kind = kind.removeprefix("*")
    if kind in _MESSAGES:
        field.type, field.type_name = field.TYPE_MESSAGE, f".xla.{kind}"
    else:
        field.type = getattr(field, f"TYPE_{kind.upper()}")


def _declare() -> descriptor_pool.DescriptorPool:
    # In proto2, a field that is present and zero can be told from one that is absent.
    file = descriptor_pb2.FileDescriptorProto(name="xla.proto", package="xla", syntax="proto2")
    for name, fields in _MESSAGES.items():
        message = file.message_type.add(name=name)
        for declaration in fields.split():
            _declare_field(message, declaration)
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return pool


_POOL = _declare()


def _message(name: str) -> Any:
    return message_factory.GetMessageClass(_POOL.FindMessageTypeByName(f"xla.{name}"))


Space = _message("Space")
Event = _message("Event")
Stat = _message("Stat")
EventColumns = _message("EventColumns")
RawStats = _message("RawStats")
Hlo = _message("Hlo")
ProfileRequest = _message("ProfileRequest")
ProfileResponse = _message("ProfileResponse")
TerminateRequest = _message("TerminateRequest")


def text(data: bytes) -> str:
    """Return a field that XLA declares as a string, with any invalid byte spelt out."""
    return data.decode("utf-8", "backslashreplace")


def encode(value: object) -> bytes:
    """Return a value's text for such a field, with any lone surrogate spelt out."""
    return str(value).encode("utf-8", "backslashreplace")
