"""Walk a Chrome trace's JSON one event at a time, mending the text that torch leaves unquoted."""

import json
import re
from collections.abc import Iterator
from typing import Any

from ._files import TraceError

_decode = json.JSONDecoder(strict=False).raw_decode
_BLANK = re.compile(r"[\s,]*")
_COLON = re.compile(r"\s*:\s*")
_NEXT_EVENT = re.compile(r'\}(?=\s*(?:,\s*\{\s*"ph"|\]\s*(?:,\s*"|\}?\s*\Z)))')
# A string value ends at the quote that comes before the next key, or before the closing brace.
_STRING = re.compile(r'(":\s*")(.*?)("(?=\s*,\s*"[\w ()/.%-]+"\s*:|\s*\}\s*(?:[,}]|\Z)))', re.S)
_NO_VALUE = re.compile(r'(":\s*)(?:-?inf|-?nan)?(?=\s*[,}])')
_EVENT_LINES = re.compile(
    r'\{\s*"(ph|name|cat|pid|ts)"\s*:(?!.*"traceEvents")[^\n]{0,9999}\},?\s*\n\s*\{'
)
_LONGEST_EVENT = 1 << 20


def _requote(text: str) -> str:
    return _STRING.sub(lambda m: m[1] + json.dumps(m[2])[1:-1] + m[3], text)


class Stream:
    """Iterating yields (offset, event); `header` then holds the top-level keys around them."""

    def __init__(self, text: str) -> None:
        self.text = text
        self.header: dict[str, Any] = {}
        self.unclosed = False
        self._end = 0

    def _skip(self, at: int) -> int:
        return _BLANK.match(self.text, at).end()  # type: ignore[union-attr]

    def _broken(self, at: int) -> TraceError:
        if not re.search(r"\]\s*(,[^\[\]]*)?\}?\s*\Z|\}\s*\}\s*\Z", self.text[-4096:]) or (
            not _NEXT_EVENT.search(self.text, at)
        ):
            return TraceError("its JSON is cut off; copy the file again, or let its writer finish")
        line = self.text.count("\n", 0, at) + 1
        return TraceError(f"its JSON is invalid in the entry at line {line}")

    def event_at(self, at: int) -> tuple[Any, int]:
        """Return the event that starts at an offset, and the offset of its end."""
        # Through a window: a failure costs time in proportion to the text before it.
        for window in (2048, 1 << 16):
            try:
                event, length = _decode(self.text[at : at + window])
            except ValueError:
                continue
            return event, at + length
        boundary = _NEXT_EVENT.search(self.text, at, at + _LONGEST_EVENT)
        piece = self.text[at : boundary.end()] if boundary else ""
        for attempt in (piece, _requote(piece), _NO_VALUE.sub(r"\1null", _requote(piece))):
            try:
                event, length = _decode(attempt)
            except ValueError:
                continue
            return event, at + (length if attempt is piece else len(piece))
        try:
            return _decode(self.text, at)
        except ValueError:
            raise self._broken(at) from None

    def _events(self, at: int) -> Iterator[tuple[int, Any]]:
        text = self.text
        while (at := self._skip(at)) < len(text) and text[at] != "]":
            event, end = self.event_at(at)
            yield at, event
            at = end
        self.unclosed = at == len(text)
        self._end = at + 1

    def __iter__(self) -> Iterator[tuple[int, Any]]:
        text = self.text
        at = self._skip(0)
        if text[at] == "[":  # the format lets this form end without its bracket
            yield from self._events(at + 1)
            return
        if _EVENT_LINES.match(text, at):
            yield from self._events(at)
            self.unclosed = False
            return
        at += 1
        while (at := self._skip(at)) < len(text) and text[at] != "}":
            try:
                key, at = _decode(text, at)
                if not isinstance(key, str) or not (colon := _COLON.match(text, at)):
                    raise ValueError
                at = colon.end()
                if key == "traceEvents" and text.startswith("[", at):
                    self.header[key] = True
                    yield from self._events(at + 1)
                    at = self._end
                elif key == "traceName":
                    self.header[key], at = self._trace_name(at)
                else:
                    self.header[key], at = _decode(text, at)
            except TraceError:
                raise
            except ValueError:
                raise self._broken(at) from None
        if at >= len(text):
            raise self._broken(at)

    def _trace_name(self, at: int) -> tuple[str, int]:
        """torch writes the file's own path unescaped, backslashes and all."""
        found = re.compile(r'"(.*?)"(?=\s*(?:,\s*"|\}))').match(self.text, at)
        return (found[1], found.end()) if found else _decode(self.text, at)
