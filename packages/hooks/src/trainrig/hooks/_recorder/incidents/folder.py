"""Writes incidents' files, and removes old ones so that the folder stays within its limits."""

import collections
import os
import shutil
from pathlib import Path
from typing import Any

import torch

from .incident import Incident

MOST_FILES = 10


class Folder:
    """It removes only files that this recorder wrote, never those of another run."""

    def __init__(self, path: str | os.PathLike[str], max_bytes: int) -> None:
        self.path = Path(path).expanduser().absolute()
        self._max_bytes = max_bytes
        self._kept: list[tuple[Incident, int]] = []
        # Now, and not at the incident, when nobody is there to mend it.
        existing = next(folder for folder in (self.path, *self.path.parents) if folder.exists())
        if not existing.is_dir() or not os.access(existing, os.W_OK):
            raise OSError(
                f"cannot store incidents in {self.path}: {existing} is not a folder that you can "
                "write to"
            )

    def bytes_for_next_file(self) -> int:
        """Half the limit, and half the free space, which the run's checkpoints need too."""
        self.path.mkdir(parents=True, exist_ok=True)
        return min(self._max_bytes, shutil.disk_usage(self.path).free) // 2

    def write(self, incident: Incident, parts: dict[str, Any]) -> tuple[Path, int]:
        """Write the incident and its text beside it, and return the file's path and size."""
        # The random part keeps a restarted run from overwriting the incident that ended the last.
        path = self.path / f"step-{incident.step:08d}-{incident.kind}-{os.urandom(3).hex()}.pt"
        partial = path.with_name(f".{path.name}.partial")
        try:
            with partial.open("wb") as file:
                torch.save(parts, file)
            partial.replace(path)
            partial.write_text(f"{incident}\n", "utf-8")
            partial.replace(path.with_suffix(".txt"))
        finally:
            partial.unlink(missing_ok=True)
        return path, path.stat().st_size

    def keep(self, incident: Incident, size: int) -> None:
        """Count a written incident, and remove others while there are too many."""
        self._kept.append((incident, size))
        while len(self._kept) > 1 and self._is_over_limit():
            removed, _ = self._kept.pop(self._least_useful())
            if removed.path:
                # Every rank does this, since the writer may have been another.
                removed.path.unlink(missing_ok=True)
                removed.path.with_suffix(".txt").unlink(missing_ok=True)
            removed.path = None

    def _is_over_limit(self) -> bool:
        return len(self._kept) > MOST_FILES or sum(size for _, size in self._kept) > self._max_bytes

    def _least_useful(self) -> int:
        """Return the second oldest of the commonest kind: the first shows how the trouble began."""
        by_kind = collections.defaultdict(list)
        for index, (incident, _) in enumerate(self._kept[:-1]):
            by_kind[incident.kind].append(index)
        kind = max(by_kind, key=lambda kind: (len(by_kind[kind]), kind != "nonfinite"))
        return by_kind[kind][:2][-1]
