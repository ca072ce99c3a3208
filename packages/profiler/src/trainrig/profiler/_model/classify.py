"""Decide what each event is: fill in the table's `kind` and `device`."""

import re

import numpy as np

from .. import _labels
from . import categories, coverage, event_names
from .columns import HOST, Array, Columns, Track
from .split_events import join_split_events
from .table import EventTable, Kind

# XLA names the threads that it starts "pool/1234". The program's own are "python" or "main/1234".
_FRAMEWORK_THREAD = re.compile(r"(?!main/|python).*/-?\d+")
# XLA says what a stream did, as in "Stream #7(MemcpyH2D,Memset)" or "Stream #8(Compute,Memset)".
_COPY_STREAM = re.compile(r"Stream #\d+\((Mem(cpy|set)\w*,?)+\)")
_COLLECTIVE = re.compile(event_names.COLLECTIVE)
# Kineto frames a trace with events in processes of these names.
_PROFILER_PROCESSES = ("Spans", "Traces", "")


def interpret(columns: Columns) -> EventTable:
    """Return the table of a trace that has been read, with every event classified."""
    table = EventTable(columns)
    if not len(table):
        return table
    _find_accelerator_ops(table)
    on_host = ~table.where_track(lambda track: track.accelerator)
    _classify_host_events(table, on_host)
    if table.devices:
        launches = table.launches(table.op_rows)
        _classify_ops(table)
        _classify_by_launch(table, launches)
        _find_background_collectives(table)
        coverage.reconcile_launches(table, launches)
    elif coverage.used_accelerator(table):  # then the host's ops only launch the work
        coverage.note_missing_device(table)
    else:
        _find_cpu_ops(table, on_host)
        _classify_ops(table)
    coverage.note_unread_devices(table)
    join_split_events(table)
    if columns.escaped:
        _unescape_annotations(table)
    return table


def _find_accelerator_ops(table: EventTable) -> None:
    """Assign to its device each event on a GPU's streams or a TPU's line of ops."""
    with_streams = {track.process for track in table.tracks if track.is_stream}

    def holds_ops(track: Track) -> bool:
        if not track.accelerator:
            return False
        # Beside streams, "XLA Ops" is a line derived from them, and would count twice.
        return track.is_stream or (track.thread == "XLA Ops" and track.process not in with_streams)

    ops = table.where_track(holds_ops)
    if not ops.any():
        return
    # Release 0.1.0 could write the host's events on a stream, if their process id was a GPU's.
    ops &= ~table.where_value("cat", categories.is_hosts)
    ops &= ~table.has("cat", *categories.ON_DEVICE_NO_WORK) & ~table.named(event_names.STREAM_WAIT)
    ops &= ~table.has("stream", -1)  # a wait of the whole GPU

    name_by_track = {}
    for track in np.unique(table.track[ops]).tolist():
        name_by_track[track] = str(table.tracks[track].accelerator)
    # Shorter names first, so that GPU:10 comes after GPU:9.
    table.devices = sorted(set(name_by_track.values()), key=lambda name: (len(name), name))
    codes = {name: code for code, name in enumerate(table.devices)}
    device_by_track = np.full(len(table.tracks), -1)
    for track, name in name_by_track.items():
        device_by_track[track] = codes[name]
    table.device[ops] = device_by_track[table.track[ops]]


def _classify_host_events(table: EventTable, on_host: Array) -> None:
    # `record` declares the names of annotations, so one that is called "backend_compile" stays one.
    declared = table.has("declared")
    python = table.named(event_names.XLA_PYTHON_CALL) | table.has("cat", "python_function")
    python |= table.named(event_names.MODULE_PATH)
    tensorflow_calls = table.has("tf_function_call")
    calls = table.named(event_names.CALL) | tensorflow_calls
    compiles = table.named(event_names.COMPILE)
    reads = table.named(event_names.READ)

    runtime = table.named(event_names.RUNTIME) | calls | compiles | reads | table.has("hlo_op")
    runtime |= table.where_value("cat", categories.is_frameworks)
    runtime &= ~python & ~declared
    annotations = declared | _guess_annotations(table, runtime, python, compiles)

    # Where an event fits several of these, the last one holds.
    kind = table.kind
    kind[on_host & annotations] = Kind.ANNOTATION
    kind[on_host & python & ~declared] = Kind.PYTHON
    kind[on_host & table.named(event_names.WAIT) & ~declared] = Kind.WAIT
    kind[on_host & table.named(event_names.DELIBERATE_WAIT)] = Kind.WAIT
    kind[on_host & reads] = Kind.READ
    kind[on_host & calls & (~declared | tensorflow_calls)] = Kind.CALL
    kind[on_host & compiles & ~declared] = Kind.COMPILE
    kind[on_host & (table.has("step_num") | table.named(event_names.TORCH_STEP))] = Kind.STEP
    _classify_blocking_copies(table, on_host)


def _is_not_the_programs(track: Track) -> bool:
    return bool(_FRAMEWORK_THREAD.fullmatch(track.thread)) or track.process in _PROFILER_PROCESSES


def _guess_annotations(table: EventTable, runtime: Array, python: Array, compiles: Array) -> Array:
    """Find the annotations of a trace that does not declare them.

    In XLA's traces, they are whatever else is on the program's threads, outside the runtime's own
    events. In torch's, they have a category, which its compiler's spans share.
    """
    annotations = ~runtime & ~python & ~table.where_track(_is_not_the_programs)
    annotations &= ~table.inside(runtime, among=annotations)
    from_torch = table.has("cat", "user_annotation")
    annotations |= from_torch & ~table.inside(compiles, among=from_torch)
    annotations &= ~table.named(event_names.TORCH_FALSE_ANNOTATION)
    annotations |= table.named(event_names.TORCH_ANNOTATION)
    return annotations


def _classify_blocking_copies(table: EventTable, on_host: Array) -> None:
    """A copy to pageable host memory holds the host until the stream has drained: it is a read."""
    copies = table.named(event_names.PAGEABLE_COPY_TO_HOST)
    if copies.any():
        # An op on the GPU has the same correlation id as the call that launched it.
        correlation = table.attribute("correlation").codes
        of_copies = correlation[copies & (correlation >= 0)]
        table.kind[on_host & np.isin(correlation, of_copies)] = Kind.READ


def _find_cpu_ops(table: EventTable, on_host: Array) -> None:
    """With no accelerator in the trace, the ops that ran on the host are the device's work."""
    torch = table.has("cat", *categories.OPS)
    torch &= ~table.named(event_names.TORCH_OVERHEAD)
    tensorflow = table.named(event_names.TENSORFLOW_OP)
    tensorflow &= ~table.named(event_names.TENSORFLOW_NO_WORK)
    ops = torch | tensorflow | table.named(event_names.GLOO_OP) | table.has("hlo_op")
    ops &= table.of_kind(Kind.RUNTIME)  # which so far means that it is nothing else
    # Inductor's CPU kernels leave no events, so the compiled region stands for them.
    ops |= table.named(event_names.TORCH_CALL)

    # Ops that load data, or that serve a compilation or a read, are not the model's work.
    ops &= on_host & ~table.where_track(lambda track: track.thread.startswith("tf_data"))
    other_work = table.of_kind(Kind.COMPILE, Kind.READ) | table.named(event_names.INPUT)
    ops &= ~table.inside(other_work, among=ops)

    ops |= _eager_executions_without_op(table, on_host, ops)
    _drop_ops_that_compile(table, ops)
    if ops.any():
        table.devices = [HOST]
        table.device[ops] = 0


def _eager_executions_without_op(table: EventTable, on_host: Array, ops: Array) -> Array:
    """For most eager ops, TensorFlow leaves only the event of their execution."""
    executions = on_host & table.named(event_names.TENSORFLOW_EAGER_OP)
    executions &= ~table.inside(table.of_kind(Kind.COMPILE), among=executions)
    around_op = table.enclosing(executions, among=ops)[ops]
    executions[around_op[around_op >= 0]] = False
    return executions


def _drop_ops_that_compile(table: EventTable, ops: Array) -> None:
    """An op that stops to compile, as a region with a graph break does, is not computing.

    Neither are the ops around that one, so this works outwards a level at a time.
    """
    paused = table.of_kind(Kind.COMPILE)
    while paused.any():
        around = table.enclosing(ops, among=paused)[paused]
        paused[:] = False
        paused[around[around >= 0]] = True
        ops &= ~paused


def _classify_ops(table: EventTable) -> None:
    ops = table.is_op()
    table.kind[ops] = Kind.COMPUTE
    collectives = table.named(event_names.COLLECTIVE)
    if not table.on_cpu:  # on a CPU, a copy keeps the cores as busy as arithmetic does
        copies = table.has("cat", *categories.COPIES) | table.named(event_names.COPY)
        copies |= table.where_track(lambda track: _COPY_STREAM.fullmatch(track.thread))
        table.kind[ops & copies] = Kind.MEMORY
        collectives |= _collectives_on_accelerator(table)
    table.kind[ops & table.named(event_names.CONTROL)] = Kind.CONTROL
    table.kind[ops & collectives] = Kind.COMMUNICATION


def _collectives_on_accelerator(table: EventTable) -> Array:
    """Return the events that their metadata, or failing that their kernel's name, says are one."""
    collectives = table.has("hlo_category", *event_names.COLLECTIVE_CATEGORIES)
    collectives |= table.has("Collective name")
    collectives |= table.where_value("hlo_op", lambda op: _COLLECTIVE.match(str(op)))
    collectives |= table.named(event_names.COLLECTIVE_KERNEL) & table.has("cat")
    return collectives


def _classify_by_launch(table: EventTable, launches: Array) -> None:
    """A kernel is a collective if the innermost op around its launch is one."""
    calls = table.named(event_names.TORCH_COLLECTIVE_CALL)
    if calls.any():
        caller = table.enclosing(calls | table.has("cat", *categories.OPS))[launches]
        rows = table.op_rows[(launches >= 0) & (caller >= 0) & calls[caller]]
        table.kind[rows[table.kind[rows] == Kind.COMPUTE]] = Kind.COMMUNICATION


def _find_background_collectives(table: EventTable) -> None:
    """A TPU's ops hold only the start of a transfer and the wait for it. Another line has all."""
    background = table.where_track(lambda track: track.thread == "Async XLA Ops")
    if not background.any():
        return
    background &= table.named(event_names.COLLECTIVE) | _collectives_on_accelerator(table)
    rows = np.flatnonzero(background)
    for device, name in enumerate(table.devices):
        on_device = np.array([track.accelerator == name for track in table.tracks])
        table.background_collectives[device] = rows[on_device[table.track[rows]]]


def _unescape_annotations(table: EventTable) -> None:
    """Only these names were escaped. In any other, such as HLO's "%add.1", a `%` is itself."""
    annotations = table.of_kind(Kind.ANNOTATION, Kind.STEP) | table.named(event_names.MODULE_PATH)
    for code in np.unique(table.name[annotations]).tolist():
        table.names[code] = _labels.unescape(table.names[code])
