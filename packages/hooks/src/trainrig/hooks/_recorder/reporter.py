"""Turns a diagnosis into an `Incident`: words it, stores it and logs it."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from .._core.errors import NonFiniteError
from .diagnosis import Diagnosis
from .incidents.contents import Contents
from .incidents.folder import Folder
from .incidents.history import History
from .incidents.incident import Incident, IncidentKind, incident_fields
from .options import Options
from .ranks import Ranks
from .replay.start import Start
from .training import Training

# Not `warnings`, which shows a line once and can be set to raise.
logger = logging.getLogger("trainrig.hooks")

_MOST_LISTED_ROWS = 12
# A run that skips every update trains nothing, and someone should learn of that.
MOST_FAULTS_IN_A_ROW = 500
_NOTABLE_FAULTS_IN_A_ROW = 3
_RECURRENCES = {
    "repeats": "It repeats on replay.",
    "compiled_only": (
        "It repeats only when compiled, and not in eager mode. Suspect the compiler or its own "
        "dropout masks; try backend='aot_eager', or leave a part of the model uncompiled."
    ),
    "transient": (
        "It is transient: the same weights, batch and global random state were healthy on replay. "
        "Suspect the hardware or a non-deterministic kernel, unless the step has state of its own, "
        "such as a torch.Generator."
    ),
}


@dataclass
class Log:
    """What a recorder keeps over its whole life, which may span several calls of `fit`."""

    folder: Folder | None
    incidents: list[Incident] = field(default_factory=list)
    history: History = field(default_factory=History)
    next_step: int = 0

    def marks(self) -> list[tuple[int, str]]:
        """Return the step and kind of each incident."""
        return [(incident.step, incident.kind) for incident in self.incidents]


@dataclass
class Event:
    """An incident in the making. `outcome` says what became of the run."""

    step: int
    kind: IncidentKind
    headline: str
    diagnosis: Diagnosis
    outcome: str
    starts: Sequence[Start]
    # How its file is replayed. None if it cannot be.
    replay: Literal["step", "growth", "update"] | None
    weights_are_good: bool = True
    failed_optimizer: int | None = None


class Reporter:
    """All ranks get the same incident, and the rank at fault writes its file."""

    def __init__(self, log: Log, training: Training, ranks: Ranks, options: Options) -> None:
        self._log = log
        self._training = training
        self._ranks = ranks
        self._options = options
        self._faults_in_a_row = 0

    @property
    def ends_run(self) -> bool:
        """Whether the next non-finite incident is to be raised."""
        return self._options.raises or self._faults_in_a_row + 1 >= MOST_FAULTS_IN_A_ROW

    def note_progress(self) -> None:
        """An update has run, and the step after it was healthy."""
        self._faults_in_a_row = 0

    def report(self, event: Event, *, ends_run: bool = False) -> Incident:
        """Record the event. One that ends the run is not logged, since its error says it all."""
        if event.kind == "nonfinite":
            self._faults_in_a_row += 1
            if self._faults_in_a_row >= _NOTABLE_FAULTS_IN_A_ROW and not self._options.raises:
                event.diagnosis.notes.append(
                    f"That is {self._faults_in_a_row} faults with no good update between them. "
                    f"At {MOST_FAULTS_IN_A_ROW}, on_fault='skip' gives up."
                )
        self._log.incidents.append(self._incident(event, []))
        if self._log.folder:
            self._log.incidents[-1] = self._store(event, self._log.folder)
        incident = self._log.incidents[-1]
        if not ends_run and self._ranks.index == 0:
            logger.warning("%s", incident)
        return incident

    def _store(self, event: Event, folder: Folder) -> Incident:
        writer = event.diagnosis.culprit or 0
        is_writer = self._ranks.index == writer
        try:
            most_bytes = folder.bytes_for_next_file() if is_writer else 0
        except OSError:  # the write will fail too, and say why
            most_bytes = 0
        most_bytes = self._ranks.gather(most_bytes)[writer]
        contents = self._contents(event, most_bytes, is_writer=is_writer)

        path, size = None, 0
        if is_writer:
            incident = self._incident(event, contents.notes)
            contents.parts["incident"] = incident_fields(incident)
            try:
                path, size = folder.write(incident, contents.parts)
            except (OSError, RuntimeError) as error:  # torch reports a full disk as the second
                contents.notes = [f"It could not be stored in {folder.path}: {error}"]
        path, size, notes = self._ranks.gather((path, size, contents.notes))[writer]

        incident = self._incident(event, notes)
        if path:
            incident.path = path
            folder.keep(incident, size)
        return incident

    def _contents(self, event: Event, most_bytes: int, *, is_writer: bool) -> Contents:
        contents = Contents(self._training, most_bytes, is_writer=is_writer)
        contents.add_model()
        if event.replay == "update":
            contents.add_gradients()
        contents.add_optimizers()
        contents.add_steps(event.starts)
        contents.add_history(self._log.history.records(), self._log.marks())

        usual = event.diagnosis.usual or {}
        parts: dict[str, Any] = contents.parts
        parts["usual"] = [(*place, size) for place, size in usual.items()]
        parts["weights_are_finite"] = event.weights_are_good
        parts["failed_optimizer"] = event.failed_optimizer
        parts["replay"] = event.replay
        if event.replay is None:
            parts["left_out"]["replay"] = (
                "The update that did this was not kept, so it cannot be replayed; "
                "snapshot_every=1 keeps each one."
            )
        return contents

    def _incident(self, event: Event, storage_notes: list[str]) -> Incident:
        diagnosis = event.diagnosis
        rank = self._ranks.global_rank(diagnosis.culprit)
        where = f"Step {event.step}" if rank is None else f"Step {event.step}, rank {rank}"
        lines = [f"{where}: {event.headline}", *_cause(event), event.outcome, *storage_notes]
        return Incident(
            event.step,
            event.kind,
            diagnosis.finding,
            diagnosis.module,
            None,
            diagnosis.phase,
            rank,
            diagnosis.rows,
            diagnosis.recurrence,
            "\n".join(lines),
        )


def error_for(incident: Incident) -> NonFiniteError:
    """Return the error that ends a run."""
    return NonFiniteError(
        str(incident),
        incident.module,
        incident.phase,
        incident.rank,
        step=incident.step,
        incident=incident,
    )


def _cause(event: Event) -> list[str]:
    diagnosis = event.diagnosis
    lines = []
    if diagnosis.finding and event.kind == "nonfinite":
        lines.append(str(diagnosis.finding))
    elif diagnosis.finding:
        lines.append(f"It began where {diagnosis.finding.chain[0].note}.")
    if diagnosis.rows:
        lines.append(f"At fault in the batch: {_listed(diagnosis.rows)}.")
    if diagnosis.step_count > 1:
        lines.append(f"It takes all {diagnosis.step_count} steps whose gradients had accumulated.")
    if diagnosis.recurrence:
        lines.append(_RECURRENCES[diagnosis.recurrence])
    return lines + diagnosis.notes


def _listed(rows: tuple[int, ...]) -> str:
    text = ", ".join(map(str, rows[:_MOST_LISTED_ROWS]))
    if len(rows) > _MOST_LISTED_ROWS:
        text += f" and {len(rows) - _MOST_LISTED_ROWS} more"
    return f"row {text}" if len(rows) == 1 else f"rows {text}"
