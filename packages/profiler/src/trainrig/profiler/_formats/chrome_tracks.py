"""Sort the events of a Chrome trace into the host's threads and the devices' streams."""

import re
from typing import Any

import numpy as np

from .._model import categories
from .._model.columns import Array, Attribute, Codes, Track

# Kineto labels a device's process with its kind and number, such as "MTIA 17".
_DEVICE_LABEL = re.compile(r"(?!CPU)([A-Za-z]+) \d+")


class Tracks:
    """Numbers each *group*: the events of one process id, thread id and category.

    Whether a category that is not known belongs to a device shows only once all events are read.
    So `resolve` joins the groups into tracks at the end.
    """

    def __init__(self) -> None:
        self.groups: dict[tuple[Any, Any, str | None], int] = {}
        self._device_numbers: list[Any] = []  # of each group, should it be a device's
        self._process_names: dict[Any, str] = {}
        self._process_labels: dict[Any, str] = {}
        self._thread_names: dict[tuple[Any, Any], str] = {}

    def add_group(self, key: tuple[Any, Any, str | None], args: dict[str, Any]) -> int:
        """Return the number of a new group, given its first event's metadata."""
        self.groups[key] = len(self._device_numbers)
        self._device_numbers.append(args.get("device", key[0]))
        return self.groups[key]

    def add_name(self, event: Any) -> None:
        """Take an event of phase "M"."""
        pid, tid = event.get("pid"), event.get("tid")
        if event.get("name") == "process_name":
            self._process_names[pid] = str(event["args"]["name"])
        elif event.get("name") == "process_labels":
            self._process_labels[pid] = str(event["args"]["labels"])
        elif event.get("name") == "thread_name":
            self._thread_names[pid, tid] = str(event["args"]["name"]).strip()

    def resolve(self, of_devices: set[str]) -> tuple[list[Track], Array]:
        """Return the tracks, and each group's track, given the categories that are a device's."""
        codes: Codes[tuple[Any, Any, bool]] = Codes()
        tracks: dict[int, Track] = {}
        track_by_group = []
        for (pid, tid, category), group in self.groups.items():
            process = self._process_names.get(pid, str(pid))
            # Kineto calls a GPU "python". Give it, and its streams, the names that XLA would.
            on_device = category in of_devices and "/device:" not in process
            code = codes[pid, tid, on_device]
            track_by_group.append(code)
            if not on_device:
                tracks[code] = Track(process, self._thread_names.get((pid, tid), str(tid)), tid)
            elif code not in tracks or category in categories.GPU_WORK:
                tracks[code] = Track(self._device_name(pid, category, group), f"Stream #{tid}", tid)
        return list(tracks.values()), np.array(track_by_group, np.int32)

    def _device_name(self, pid: Any, category: str | None, group: int) -> str:
        label = _DEVICE_LABEL.fullmatch(self._process_labels.get(pid, ""))
        kind = label[1] if label and not categories.is_devices(category) else "GPU"
        return f"/device:{kind}:{str(self._device_numbers[group]).removesuffix('.0')}"


def unknown_categories(attributes: dict[str, Attribute]) -> dict[str, int]:
    """Count the events in each category that is not known. Only torch's traces have known ones."""
    if "cat" not in attributes:
        return {}
    names, counts = attributes["cat"].values, np.bincount(attributes["cat"].codes)
    unknown = {}
    for name, count in zip(names, counts.tolist(), strict=True):
        if not (categories.is_hosts(name) or categories.is_devices(name)):
            unknown[name] = count
    return unknown if len(unknown) < len(names) else {}


def device_categories(attributes: dict[str, Attribute], event_count: int) -> set[str]:
    """Return the known ones, and any other whose events a runtime's calls have launched."""
    found = {*categories.GPU_WORK, *categories.ON_DEVICE_NO_WORK}
    unknown = unknown_categories(attributes)
    if not unknown or "correlation" not in attributes:
        return found
    names, links = attributes["cat"].values, attributes["correlation"]
    category = np.full(event_count, -1)
    category[attributes["cat"].rows] = attributes["cat"].codes
    category = category[links.rows]

    is_call = np.array([*map(categories.is_runtime_call, names), False])[category]
    is_launched = np.isin(links.codes, links.codes[is_call]) & (category >= 0)
    launched = {names[code] for code in np.unique(category[is_launched]).tolist()}
    return found | (launched & set(unknown))
