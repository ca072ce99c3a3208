"""Walk a Chrome trace's JSON one event at a time, mending the text that torch leaves unquoted.

`json.loads` would need several times the file's size in memory, and refuses much that Kineto
writes: it copies names into the file without escaping them, and writes `nan` or nothing at all for
some numbers.
"""

import codecs
import json
import re
from collections.abc import Iterator
from typing import Any

from .._files import TraceError

_decode_value = json.JSONDecoder(strict=False).raw_decode

# `{"`, `{}`, a list's first value as in `[{` or `[1`, or a lone `{` or `[` in a file cut off there.
_START_OF_JSON = re.compile(r'\s*(\{\s*["}]|\[\s*[{\]\d"\[]|[{\[]\s*\Z)')
_START_BYTES = 4096
_SEPARATORS = re.compile(r"[\s,]*")
_COLON = re.compile(r"\s*:\s*")
# The brace that ends an event: the first one in `}, {"ph"`, in `}], "traceName"`, or in `}]}` at
# the end of the file.
_END_OF_EVENT = re.compile(r'\}(?=\s*(?:,\s*\{\s*"ph"|\]\s*(?:,\s*"|\}?\s*\Z)))')
# How a whole file ends: `]`, `]}`, `], "traceName": "a.json"}` or `}}`.
_END_OF_FILE = re.compile(r"\]\s*(,[^\[\]]*)?\}?\s*\Z|\}\s*\}\s*\Z")
_END_CHARACTERS = 4096
# A string value ends at the quote that comes before the next key, or before the closing brace.
# In `"name": "say "hi"", "ts": 1`, the three groups are `": "`, `say "hi"` and `"`.
_STRING = re.compile(r'(":\s*")(.*?)("(?=\s*,\s*"[\w ()/.%-]+"\s*:|\s*\}\s*(?:[,}]|\Z)))', re.S)
# The path in `"C:\runs\a.json"}`, where the backslashes are not escapes.
_TRACE_NAME = re.compile(r'"(.*?)"(?=\s*(?:,\s*"|\}))')
# A value that JSON has no word for, as in `"rate": nan,` or `"rate": -inf}`, or none: `"rate": ,`.
_MISSING_NUMBER = re.compile(r'(":\s*)(?:-?inf|-?nan)?(?=\s*[,}])')
# A file with one event on each line and no list around them: `{"ph": ...}`, a newline, and `{`.
_EVENT_LINES = re.compile(
    r'\{\s*"(ph|name|cat|pid|ts)"\s*:(?!.*"traceEvents")[^\n]{0,9999}\},?\s*\n\s*\{'
)

# An event is decoded from a slice of the text, of each of these lengths in turn. On the whole text
# each failure would cost time in proportion to all that comes before it, to count the lines.
_WINDOWS = (2048, 1 << 16)
_LONGEST_MENDED_EVENT = 1 << 20


def _backslashreplace_in_json(error: UnicodeError) -> tuple[str, int]:
    r"""`backslashreplace`, with the backslash doubled: JSON has no escape such as `\xe9`.

    The doubling cannot wait until after decoding. By then an invalid byte looks the same as the
    `\x86` of a path that Kineto left unescaped, which needs another repair.
    """
    replacement, end = codecs.backslashreplace_errors(error)
    return str(replacement).replace("\\", "\\\\"), end


# `bytes.decode` takes a handler only by its registered name.
_ERROR_HANDLER = "trainrig.backslashreplace_in_json"
codecs.register_error(_ERROR_HANDLER, _backslashreplace_in_json)
# What the handler writes for a byte that is invalid in UTF-8, such as `\\xe9`.
_ESCAPED_BYTE = re.compile(r"\\(\\x[89a-f][0-9a-f])")


def decode(data: bytes) -> str:
    r"""Return JSON's bytes as text, with any that are invalid spelt out.

    As in `json.loads`, the first bytes tell UTF-8 from UTF-16 and UTF-32, and a BOM is dropped.

    >>> print(json.loads(decode(b'"caf\xe9"')))
    caf\xe9
    """
    return data.decode(json.detect_encoding(data), _ERROR_HANDLER)


def is_json(head: bytes) -> bool:
    """Tell JSON from an XSpace, whose first byte is a newline and whose second can be `{`."""
    return bool(_START_OF_JSON.match(decode(head[:_START_BYTES])))


def _requote(text: str) -> str:
    r"""Escape the contents of each string value.

    >>> print(_requote('{"name": "say "hi"", "ts": 1}'))
    {"name": "say \"hi\"", "ts": 1}
    """

    def escape(found: re.Match[str]) -> str:
        opening, contents, closing = found.groups()
        contents = _ESCAPED_BYTE.sub(r"\1", contents)  # or it would be escaped twice
        return opening + json.dumps(contents)[1:-1] + closing

    return _STRING.sub(escape, text)


class Stream:
    """Iterating yields (offset, event) for each entry of the list of events.

    After that, `header` holds the top-level keys around the list, and `unclosed` says whether the
    list lacks its closing bracket. `trailing` counts the characters that follow the document. JSON
    that cannot be mended raises TraceError.
    """

    def __init__(self, text: str) -> None:
        self.text = text
        self.header: dict[str, Any] = {}
        self.unclosed = False
        self.trailing = 0
        self._end = 0  # of the list or the object that was walked last

    def __iter__(self) -> Iterator[tuple[int, Any]]:
        at = self._skip_separators(0)
        if self.text[at] == "[":  # the format lets this form end without its bracket
            yield from self._events(at + 1)
        elif _EVENT_LINES.match(self.text, at):
            yield from self._events(at)
            self.unclosed = False
        else:
            yield from self._object(at + 1)
        if self._end < len(self.text):
            self.trailing = len(self.text) - self._skip_separators(self._end)

    def event_at(self, at: int) -> tuple[Any, int]:
        """Return the event that starts at an offset, and the offset of its end."""
        for window in _WINDOWS:
            try:
                event, length = _decode_value(self.text[at : at + window])
            except ValueError:
                continue
            return event, at + length
        return self._awkward_event_at(at)

    def _awkward_event_at(self, at: int) -> tuple[Any, int]:
        """Decode an event that is either very long or malformed."""
        boundary = _END_OF_EVENT.search(self.text, at, at + _LONGEST_MENDED_EVENT)
        piece = self.text[at : boundary.end()] if boundary else ""
        requoted = _requote(piece)
        with_nulls = _MISSING_NUMBER.sub(r"\1null", requoted)
        for attempt in (piece, requoted, with_nulls):
            try:
                event, length = _decode_value(attempt)
            except ValueError:
                continue
            # Mending changes the length, so a mended event ends where the piece does.
            return event, at + (length if attempt is piece else len(piece))
        try:
            return _decode_value(self.text, at)
        except ValueError:
            raise self._error(at) from None

    def _events(self, at: int) -> Iterator[tuple[int, Any]]:
        """Walk a list of events, from just after its opening bracket."""
        text = self.text
        at = self._skip_separators(at)
        while at < len(text) and text[at] != "]":
            event, end = self.event_at(at)
            yield at, event
            at = self._skip_separators(end)
        self.unclosed = at == len(text)
        self._end = at + 1

    def _object(self, at: int) -> Iterator[tuple[int, Any]]:
        """Walk the top-level object, from just after its opening brace."""
        text = self.text
        at = self._skip_separators(at)
        while at < len(text) and text[at] != "}":
            key, at = self._key_at(at)
            if key == "traceEvents" and text.startswith("[", at):
                self.header[key] = True
                yield from self._events(at + 1)
                at = self._end
            elif key == "traceName" and (name := _TRACE_NAME.match(text, at)):
                # torch writes the file's own path unescaped, backslashes and all.
                self.header[key], at = name[1], name.end()
            else:
                self.header[key], at = self._value_at(at)
            at = self._skip_separators(at)
        if at >= len(text):
            raise self._error(at)
        self._end = at + 1

    def _key_at(self, at: int) -> tuple[str, int]:
        """Return an object's key, and the offset of its value."""
        key, at = self._value_at(at)
        colon = _COLON.match(self.text, at)
        if not isinstance(key, str) or not colon:
            raise self._error(at)
        return key, colon.end()

    def _value_at(self, at: int) -> tuple[Any, int]:
        try:
            return _decode_value(self.text, at)
        except ValueError:
            raise self._error(at) from None

    def _skip_separators(self, at: int) -> int:
        return _SEPARATORS.match(self.text, at).end()  # type: ignore[union-attr]

    def _error(self, at: int) -> TraceError:
        """Return the error for JSON that cannot be read at an offset."""
        ends_properly = _END_OF_FILE.search(self.text[-_END_CHARACTERS:])
        if not ends_properly or not _END_OF_EVENT.search(self.text, at):
            return TraceError("its JSON is cut off; copy the file again, or let its writer finish")
        line = self.text.count("\n", 0, at) + 1
        return TraceError(f"its JSON is invalid in the entry at line {line}")
