"""Check what was classified against what the trace holds, and note each part that is missing."""

import numpy as np

from . import categories, event_names
from .columns import Array
from .table import EventTable

# From this share of launches without a kernel, the device's figures cannot be trusted. A few are
# usual, since a recording can stop before the last kernels have run.
_LOSS_SHARE = 0.05
# Below this share of the devices' time, ops without a launch are not worth a note.
_NOTABLE_SHARE = 0.01
_MOST_NAMES = 3


def share_text(part: float, whole: float) -> str:
    """Write a share as a percentage that is never rounded down to nothing.

    >>> share_text(1, 3), share_text(1, 400), share_text(1, 10**6)
    ('33%', '0.25%', 'under 0.01%')
    """
    percent = 100 * part / whole
    if percent < 1 / 100:
        return "under 0.01%"
    return f"{percent:.2g}%" if percent < 1 else f"{percent:.0f}%"


def used_accelerator(table: EventTable) -> bool:
    """Whether the host's events show that an accelerator did the work."""
    if table.named(event_names.ACCELERATOR_IN_USE).any():
        return True
    # Of torch's device types, 0 is the CPU.
    if table.where_value("Device Type", lambda kind: kind != 0).any():
        return True
    return bool(table.has("cat", *categories.ON_DEVICE_NO_WORK).any())


def note_missing_device(table: EventTable) -> None:
    """Say that an accelerator ran and left no ops."""
    launches = np.count_nonzero(table.named(event_names.KERNEL_LAUNCH))
    evidence = f"launched {launches:,} kernels" if launches else "used an accelerator"
    table.columns.warnings.append(
        f"the host {evidence}, but the trace has no kernel events, so all of the device's time is "
        "unknown; record the device's activity, without hardware counters or a second profiler"
    )


def reconcile_launches(table: EventTable, launches: Array) -> None:
    """Note the launches with no kernel, and the ops with no launch. `launches` has each op's."""
    links = table.links
    if links is None:
        return
    calls = np.flatnonzero(table.named(event_names.KERNEL_LAUNCH) & (links >= 0))
    # A runtime's call can hold the driver's, and the kernel is linked to only one of the two.
    has_kernel = np.zeros(len(table) + 1, bool)
    has_kernel[calls] = np.isin(links[calls], links[table.op_rows])
    is_inner = np.isin(table.parent[calls], calls)
    has_kernel[table.parent[calls[is_inner & has_kernel[calls]]]] = True
    calls = calls[~is_inner]

    if missing := int(np.count_nonzero(~has_kernel[calls])):
        is_loss = missing >= _LOSS_SHARE * len(calls)
        notes = table.columns.losses if is_loss else table.columns.warnings
        notes.append(
            f"{missing:,} of {len(calls):,} launches ({share_text(missing, len(calls))}) have no "
            "kernel event, so the device seems idle while those ran"
        )

    # XLA's ops carry their own scopes, and need no launch.
    durations = table.duration(table.op_rows)
    unlinked = durations[(launches < 0) & table.has("cat")[table.op_rows]].sum()
    if unlinked and (launches < 0).all():
        table.columns.warnings.append(
            "no op has a launch in the trace, so the device's work cannot be tied to the host's "
            "steps, and the what-ifs are unreliable; record the host's activity too"
        )
    elif len(calls) and unlinked > _NOTABLE_SHARE * durations.sum():
        table.columns.warnings.append(
            f"{share_text(unlinked, durations.sum())} of the ops' time has no launch in the trace, "
            "so it has no scope, module or framework op"
        )


def note_unread_devices(table: EventTable) -> None:
    """Name the devices that have events, none of which is on a line that is known to hold ops."""
    read = {track.process for track in table.tracks if track.is_stream or track.thread == "XLA Ops"}
    others = {track.process for track in table.tracks if "/device:" in track.process} - read
    others = {name for name in others if "/device:CPU" not in name}
    if not others:
        return
    unread = table.track[table.where_track(lambda track: track.process in others)]
    if len(unread):
        names = sorted({table.tracks[code].process for code in np.unique(unread).tolist()})
        table.columns.warnings.append(
            f"{len(unread):,} events ({share_text(len(unread), len(table))}) are on devices whose "
            f"lines are of no known kind, and were not analysed: {', '.join(names[:_MOST_NAMES])}"
        )
