"""Read Chrome trace JSON, as torch's Kineto and XLA write it, into columns."""

import array
import codecs
import collections
import json
import re
from typing import Any

import numpy as np

from . import _labels
from ._files import TraceError
from ._json_stream import Stream
from ._raw import ATTRIBUTES, Attribute, Codes, Raw, Track

EXPORT_KEY = "trainrigExport"
EXPORT_VERSION = 1
_XLA_EVENT_CAP = 1_000_000
_DEVICE_CATEGORIES = {"kernel", "gpu_memcpy", "gpu_memset", "Kernel", "Memcpy", "Memset"}
_OTHER_PHASES = set("CstfnNODPRSTpFVvc()=")  # counters, flow arrows, samples and objects


def _encoding(head: bytes) -> str:
    return "utf-8-sig" if head.startswith(codecs.BOM_UTF8) else json.detect_encoding(head)


def is_json(head: bytes) -> bool:
    """Tell JSON from an XSpace, whose first byte is a newline and whose second can be `{`."""
    start = head[:4096].decode(_encoding(head), "ignore")
    return bool(re.match(r'\s*(\{\s*["}]|\[\s*[{\]\d"\[]|[{\[]\s*\Z)', start))


def decode(data: bytes) -> str:
    return data.decode(_encoding(data), "replace")


class _Reader:
    def __init__(self) -> None:
        self.names: Codes[str] = Codes()
        self.tracks: Codes[tuple[Any, Any]] = Codes()
        self.name, self.track = array.array("i"), array.array("i")
        self.start, self.duration = array.array("d"), array.array("d")
        self.offset = array.array("q")
        self.values: dict[str, Codes[Any]] = collections.defaultdict(Codes)
        self.found: dict[str, array.array[int]] = collections.defaultdict(lambda: array.array("i"))
        self.titles: dict[tuple[Any, ...], str] = {}
        self.devices: dict[Any, Any] = {}
        self.begun: dict[tuple[Any, ...], list[tuple[int, Any]]] = collections.defaultdict(list)
        self.children: list[tuple[int, float, str]] = []
        self.extra: dict[int, dict[str, Any]] = {}
        self.unreadable = 0

    def add(self, offset: int, event: Any) -> None:
        phase = event.get("ph")
        if phase == "X":
            self._add_span(offset, event, float(event.get("dur", 0)))
        elif phase in ("i", "I"):
            self._add_span(offset, event, 0.0)
        elif phase in ("B", "b", "E", "e"):
            keys = ("pid", "tid") if phase.isupper() else ("cat", "id", "name")
            stack = self.begun[tuple(map(event.get, keys))]
            if phase in "Bb":
                stack.append((offset, event))
            elif stack:
                offset, begin = stack.pop()
                self._add_span(offset, begin, float(event["ts"]) - float(begin["ts"]))
        elif phase == "M":
            if event.get("name") == "process_name":
                self.titles[event.get("pid"),] = str(event["args"]["name"])
            elif event.get("name") == "thread_name":
                self.titles[event.get("pid"), event.get("tid")] = str(event["args"]["name"]).strip()
        elif event and phase not in _OTHER_PHASES:
            self.unreadable += 1

    def _add_span(self, offset: int, event: Any, duration: float) -> None:
        name, start = str(event.get("name", "")), float(event["ts"])
        if not (0 <= duration < 1e18 and abs(start) < 1e19):
            raise ValueError
        track = self.tracks[event.get("pid"), event.get("tid")]
        if name.startswith(_labels.METADATA + "#"):
            self.children.append((track, start, name))
            return
        args, category = event.get("args"), event.get("cat")
        args = args if isinstance(args, dict) else {}
        if isinstance(category, str):
            args["cat"] = category
            if category in _DEVICE_CATEGORIES:
                self.devices.setdefault(event.get("pid"), args.get("device", event.get("pid")))
        self._add_attributes(len(self.name), args)
        self.name.append(self.names[name])
        self.track.append(track)
        self.start.append(start)
        self.duration.append(duration)
        self.offset.append(offset)

    def _add_attributes(self, row: int, args: dict[str, Any]) -> None:
        for key in ATTRIBUTES.intersection(args):
            if isinstance(args[key], str | int | float):
                self.found[key].extend((row, self.values[key][args[key]]))

    def fold_children(self) -> None:
        """Give each torch span the metadata that an annotation left in its first child."""
        if not self.children or "user_annotation" not in self.values["cat"]:
            return
        rows, codes = np.array(self.found["cat"]).reshape(-1, 2).T
        rows = rows[codes == self.values["cat"]["user_annotation"]]
        rows = rows[np.argsort(np.array(self.start)[rows], kind="stable")]
        tracks, starts = np.array(self.track)[rows], np.array(self.start)[rows]
        spans = {t: (rows[tracks == t], starts[tracks == t]) for t in {c[0] for c in self.children}}
        for track, start, label in self.children:
            if before := np.searchsorted(spans[track][1], start, "right"):
                row = int(spans[track][0][before - 1])
                self.extra[row] = _labels.parse_suffix(label)
                self._add_attributes(row, self.extra[row])

    def describe(self, pid: Any, tid: Any) -> Track:
        process, thread = self.titles.get((pid,), str(pid)), self.titles.get((pid, tid), str(tid))
        if pid in self.devices and "/device:" not in process:
            number = str(self.devices[pid]).removesuffix(".0")
            return Track(f"/device:GPU:{number}", f"Stream #{tid}", tid)
        return Track(process, thread, tid)


def read(text: str) -> Raw:
    stream, reader = Stream(text), _Reader()
    entries = 0
    for offset, event in stream:
        entries += 1
        try:
            reader.add(offset, event)
        except (AttributeError, KeyError, OverflowError, TypeError, ValueError):
            reader.unreadable += 1
    header = stream.header
    if not reader.name and (reader.unreadable or not (entries or "traceEvents" in header)):
        raise TraceError("it is JSON, but not a trace: it has no trace events")
    if header.get(EXPORT_KEY, EXPORT_VERSION) != EXPORT_VERSION:
        raise TraceError("a newer trainrig-profiler exported it; upgrade this one to read it")
    reader.fold_children()
    offsets, extra = reader.offset, reader.extra

    def metadata(row: int) -> dict[str, Any]:
        event = stream.event_at(offsets[row])[0]
        args = event.get("args") if isinstance(event.get("args"), dict) else {}
        return {**args, **({"cat": event["cat"]} if "cat" in event else {}), **extra.get(row, {})}

    start = np.array(reader.start)
    first = int(start.min()) if len(start) else 0
    base = str(header.get("baseTimeNanoseconds", 0))
    rank = info.get("rank") if isinstance(info := header.get("distributedInfo"), dict) else None
    raw = Raw(
        names=list(reader.names),
        tracks=[reader.describe(*key) for key in reader.tracks],
        name=np.array(reader.name, np.int32),
        track=np.array(reader.track, np.int32),
        start=np.round(start - first, 6),
        duration=np.array(reader.duration),
        attributes={
            key: Attribute(np.array(pairs[::2]), np.array(pairs[1::2]), list(reader.values[key]))
            for key, pairs in reader.found.items()
        },
        metadata=metadata,
        origin_ns=first * 1000 + (int(base) if base.isdecimal() else 0),
        rank=rank if isinstance(rank, int) else None,
        escaped=EXPORT_KEY not in header,
    )
    _note_damage(raw, reader, stream, entries)
    return raw


def _note_damage(raw: Raw, reader: _Reader, stream: Stream, entries: int) -> None:
    header = stream.header
    at_cap = any(abs(count - _XLA_EVENT_CAP) <= 1 for count in (len(raw.name), entries))
    if at_cap and not header.keys() & {EXPORT_KEY, "schemaVersion"}:
        raw.losses.append("it has 1,000,000 events, where XLA's trace.json.gz stops without a mark")
    for key in ("WARNING", "ERROR", "losses"):
        messages = header.get(key, [])
        for message in map(str, messages if isinstance(messages, list) else [messages]):
            lost = key == "losses" or re.search("exceed|drop|stopped early", message, re.I)
            (raw.losses if lost else raw.warnings).append(message)
    if unfinished := sum(map(len, reader.begun.values())):
        raw.losses.append(f"{unfinished} spans begin and never end")
    if reader.unreadable:
        raw.warnings.append(f"{reader.unreadable} events with no valid phase or time were left out")
    if stream.unclosed:
        raw.warnings.append("the event list has no closing bracket, so its end may be missing")
