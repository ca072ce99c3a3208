"""Turn a trace's bytes into its table, telling the format by the content."""

import re
from pathlib import Path

from google.protobuf.message import DecodeError

from .._files import MAX_BYTES, TraceError
from .._model.classify import interpret
from .._model.table import EventTable
from . import chrome, json_stream, schema, xplane

# This much of a file is enough to tell its format.
HEAD_BYTES = 4096

TOO_LARGE = "it is over the limit of 2 GiB, unpacked; record fewer steps"
_NOT_A_TRACE = "it is not a trace: expected an .xplane.pb, or Kineto or Chrome JSON"

# An XSpace starts with the tag of one of its four fields, and a plane's name comes early.
_XSPACE_TAGS = b"\x0a\x12\x1a\x22"
_PLANE_NAME = re.compile(rb"/host:|/device:|Task Environment")


def _is_xspace(head: bytes) -> bool:
    return head[:1] in _XSPACE_TAGS and not head.isspace()


def may_be_trace(head: bytes) -> bool:
    """Whether a file that starts with these bytes is worth reading to its end."""
    return json_stream.is_json(head) or _is_xspace(head)


def parse(data: bytes, path: str) -> EventTable:
    """Return the events in a file's unpacked bytes, or raise TraceError.

    The bytes are the largest thing in memory, so they are let go as soon as they are decoded. That
    helps only if the caller keeps no reference to them either.
    """
    if len(data) > MAX_BYTES:
        raise TraceError(TOO_LARGE)
    if not data or data.isspace():
        raise TraceError(_why_empty(path))
    head = data[:HEAD_BYTES]
    try:
        if json_stream.is_json(head):
            text = json_stream.decode(data)
            del data
            return interpret(chrome.read(text))
        if _is_xspace(head):
            space = schema.Space.FromString(data)
            del data
            return interpret(xplane.read(space))
    except DecodeError:
        if _PLANE_NAME.search(head):
            raise TraceError("it is a cut-off or damaged .xplane.pb; copy it again") from None
    except RecursionError:
        raise TraceError("it is not a trace: its JSON is nested too deeply") from None
    raise TraceError(_NOT_A_TRACE)


def _why_empty(path: str) -> str:
    if ".json" in Path(path).name:
        return "it is empty"
    return "it is empty; JAX leaves an empty file when a trace passes 2 GB, so record fewer steps"
