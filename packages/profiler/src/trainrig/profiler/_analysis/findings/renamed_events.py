"""Notice that a framework has renamed the events by which `recompiles` finds compilations.

`record` leaves a *note* each time a framework traces a function again. The note's name is ours, so
it outlives such a change, but it then falls in no known compilation. That alone proves nothing:
`jax.eval_shape`, `jit(f).lower(x)` and `get_concrete_function` leave such *stray* notes too. So a
stray note counts only with other evidence that a call compiled there.
"""

import collections

import numpy as np

from ... import _labels
from ..._formats.hlo import function_of_module, parse_program_key, spelt_as_module
from ..._model import event_names
from ..._model.columns import Array
from ..._model.table import EventTable, Kind


def warn_of_renamed_events(table: EventTable, stray_notes: Array) -> list[str]:
    """Return a warning for each framework that recompiled where the trace seems to show nothing."""
    if not len(stray_notes):
        return []
    notes_by_framework = {
        "jax": _missed_in_jax(table, stray_notes),
        "tensorflow": _missed_in_tensorflow(table, stray_notes),
        "torch": _missed_in_torch(table, stray_notes),
    }
    warnings = []
    for framework, notes in notes_by_framework.items():
        if notes:
            function = table.metadata(notes[0]).get("function")
            warnings.append(
                f"{framework} noted a recompile of `{function}` that matches no known event, so "
                f"recompiles may be missing; {framework} may have renamed its events, so upgrade "
                "trainrig-profiler"
            )
    return warnings


def _missed_in_jax(table: EventTable, notes: Array) -> list[int]:
    """JAX also traces with no call, and calls with no compilation, so the ops have to tell."""
    calls = table.named(event_names.JAX_CALL)
    calls_are_known = calls.any()
    if calls_are_known:
        notes = notes[table.inside(calls)[notes]]
    if not len(notes):
        return []
    first_runs_by_function = _first_runs(table)
    compiled_at = table.start[table.of_kind(Kind.COMPILE) & ~table.named(event_names.JAX_TRACING)]

    missed = []
    for row in notes.tolist():
        note, noted_at = table.metadata(row), table.start[row]
        if not note.get("why"):  # a function's first trace
            continue
        function = spelt_as_module(str(note.get("function")))
        first_runs = np.array(first_runs_by_function.get(function, []))
        later_runs = first_runs[first_runs > noted_at]
        if not len(later_runs):
            continue
        ran_before = len(later_runs) < len(first_runs)
        if calls_are_known:
            # A new program took the place of an earlier one, and nothing seems to have compiled it.
            seen_compiling = ((noted_at < compiled_at) & (compiled_at < later_runs.min())).any()
            is_missed = ran_before and not seen_compiling
        else:
            # A program ran, so its call has another name. But JAX can also say "defined anew" of
            # a first compilation.
            is_missed = ran_before or note["why"] != _labels.DEFINED_ANEW
        if is_missed:
            missed.append(row)
    return missed


def _first_runs(table: EventTable) -> dict[str, list[float]]:
    """Return, for each jitted function, the time at which each of its programs first ran an op."""
    rows = table.by_start(np.flatnonzero(table.is_op() & table.has("program_id")))
    programs = table.attribute("program_id", rows)
    modules = table.attribute("hlo_module", rows)
    # A TPU's ops have no module, only the number by which the trace lists their program.
    listed = {}
    for key in table.columns.programs:
        module, number = parse_program_key(key)
        listed[number] = module

    times: dict[str, list[float]] = collections.defaultdict(list)
    _, first_of_each = np.unique(programs.codes, return_index=True)
    for index in first_of_each.tolist():
        module = modules.at(index) or listed.get(programs.at(index), "")
        times[function_of_module(str(module))].append(table.start[rows[index]])
    return times


def _missed_in_tensorflow(table: EventTable, notes: Array) -> list[int]:
    """A tf.function that is traced within its call always builds a graph there."""
    in_call = table.inside(table.has("tf_function_call"))
    rows: list[int] = notes[in_call[notes]].tolist()
    return rows


def _missed_in_torch(table: EventTable, notes: Array) -> list[int]:
    """Dynamo notes only real compilations, but one can lie beyond either end of the trace."""
    if table.named(event_names.DYNAMO_COMPILE).any() or not table.devices:
        return []
    from_dynamo = table.where_track(lambda track: track.thread == _labels.DYNAMO_LINE)[notes]
    noted_at = table.start[notes]
    amid_work = (table.busy.start[0] < noted_at) & (noted_at < table.busy.end[-1])
    rows: list[int] = notes[from_dynamo & amid_work].tolist()
    return rows
