"""Finding `recompile`: a function that had been compiled was compiled again.

A trace shows compilations, but seldom says whether one is the first. So each is collected with
whatever evidence there is: earlier calls, older programs, and the notes that `record` leaves.
"""

import collections
import re
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from ... import _labels
from ..._formats.hlo import (
    Argument,
    Program,
    function_of_module,
    parse_program_key,
    spelt_as_module,
)
from ..._model import event_names
from ..._model.columns import Array
from ..._model.table import EventTable, Kind
from ..._render.wording import shorten, time_text
from ..steps import Steps
from .finding import Finding
from .renamed_events import warn_of_renamed_events

_LONGEST_REASON = 400
# From this many times the median, a step's length is given as a multiple of it.
_NOTABLY_SLOWER = 2

# JAX's eager ops share one finding, so they are grouped under a name that no function has.
_EAGER_OPS = ""
# TensorFlow counts the traces of a function. A first call that creates variables makes two.
_TRACING_COUNTS_OF_FIRST_CALL = ("1", "2")

_ADVICE = {
    "jax": "Pad or drop the odd batch, keep dtypes fixed, and pass values that change as arrays "
    "rather than as static arguments.",
    "tensorflow": "Give tf.function an input_signature or reduce_retracing=True, and pass values "
    "that change as tensors.",
    "torch": "Pad to one shape or mark the dimension with torch._dynamo.mark_dynamic, and pass "
    "values that change as tensors.",
}


@dataclass
class _Compilation:
    """One compilation, with the evidence that it was not its function's first."""

    framework: str
    function: str
    start: float
    end: float
    why: str = ""
    # The framework itself says that it compiled this before.
    certain: bool = False
    # When the trace shows a function of this name being called before.
    earlier_calls: Array = field(default_factory=lambda: np.zeros(0))
    # An older program has the same name. That is weak: two functions can both be called "step".
    has_namesake: bool = False


class Recompiles(NamedTuple):
    """The findings, and warnings that some may be missing."""

    findings: list[Finding]
    warnings: list[str]


def find_recompiles(table: EventTable, steps: Steps) -> Recompiles:
    """Return a finding for each function that recompiled, and one for all eager JAX ops."""
    compilations = []
    if table.of_kind(Kind.COMPILE).any():
        compilations = [*_in_calls(table), *_in_dynamo(table)]
        _compare_programs(table, compilations)
    stray_notes = _apply_notes(table, compilations)

    by_function = collections.defaultdict(list)
    for compilation in sorted(compilations, key=lambda compilation: compilation.start):
        if compilation.framework == "jax" and event_names.is_eager_op(compilation.function):
            if _ran_in_previous_step(compilation, steps):
                compilation.why = compilation.why or "its operands had new shapes or dtypes"
                by_function[_EAGER_OPS].append(compilation)
        elif _is_recompile(compilation, steps):
            by_function[compilation.function].append(compilation)
    findings = [_finding(group, steps) for group in by_function.values()]
    return Recompiles(findings, warn_of_renamed_events(table, stray_notes))


def _ran_in_previous_step(compilation: _Compilation, steps: Steps) -> bool:
    """Unrelated code shares the functions of eager ops, so they count only as part of the loop."""
    step = steps.index_at(compilation.start)
    if step <= 0:
        return False
    before = np.searchsorted(
        compilation.earlier_calls, [steps.start[step - 1], steps.until[step - 1]]
    )
    return bool(before[0] < before[1])


def _is_recompile(compilation: _Compilation, steps: Steps) -> bool:
    if compilation.certain or len(compilation.earlier_calls):
        return True
    # Until the first step is over, compiling is warming up unless there is proof otherwise.
    warmed_up = len(steps) > 1 and compilation.start >= steps.start[1]
    return warmed_up and compilation.has_namesake


def _in_calls(table: EventTable) -> list[_Compilation]:
    """JAX and TensorFlow compile within the call that needs the program."""
    calls = table.outermost(table.of_kind(Kind.CALL) & ~table.named(event_names.TORCH_CALL))
    is_call = np.zeros(len(table), bool)
    is_call[calls] = True
    # Tracing alone is no compilation in JAX: grad and vmap outside jit do it on every call.
    phases = table.of_kind(Kind.COMPILE) & ~table.named(event_names.JAX_TRACING)
    compiling_calls = calls[np.isin(calls, table.enclosing(is_call)[phases])]

    by_name = calls[np.argsort(table.name[calls], kind="stable")]  # and then by start
    names, starts = table.name[by_name], table.start[by_name]

    compilations = []
    for row in compiling_calls.tolist():
        name, start = table.name_of(row), table.start[row]
        code = table.name[row]
        times = starts[names.searchsorted(code) : names.searchsorted(code, "right")]
        compilation = _Compilation(
            framework="jax" if event_names.is_jax_call(name) else "tensorflow",
            function=event_names.function_name(name),
            start=start,
            end=table.end[row],
            earlier_calls=times[: np.searchsorted(times, start)],
        )
        if compilation.framework == "tensorflow":
            tracing_count = table.metadata(row).get("tracing_count")
            if tracing_count is not None:
                compilation.has_namesake = str(tracing_count) not in _TRACING_COUNTS_OF_FIRST_CALL
        compilations.append(compilation)
    return compilations


def _in_dynamo(table: EventTable) -> list[_Compilation]:
    """Dynamo numbers its compilations "frame/attempt", so "3/1" is frame 3 compiled again."""
    numbered = table.by_start(table.rows_named(event_names.DYNAMO_COMPILE_ID))
    numbered_at = table.start[numbered]
    compilations = []
    for row in table.outermost(table.named(event_names.DYNAMO_COMPILE)):
        start, end = table.start[row], table.end[row]
        compilation = _Compilation("torch", "a torch.compile function", start, end)
        # The number is within the compilation, or on the region that runs right after it.
        following = np.searchsorted(numbered_at, start)
        if following < len(numbered):
            frame, attempt = re.findall(r"(\d+)/(\d+)", table.name_of(numbered[following]))[0]
            compilation.function = f"torch.compile frame {frame}"
            compilation.certain = int(attempt) > 0
        compilations.append(compilation)
    return compilations


def _compare_programs(table: EventTable, compilations: list[_Compilation]) -> None:
    """Give each of JAX's compilations a cause, from the arguments of the program before its own.

    The trace holds every live program, as "jit_step(4)", numbered in the order of compiling. So the
    last compilation of `step` made the last program of that name, and so on backwards.
    """
    programs = collections.defaultdict(list)
    for key, data in table.columns.programs.items():
        module, number = parse_program_key(key)
        if function := function_of_module(module):
            programs[function].append((number, data))
    for versions in programs.values():
        versions.sort()

    for compilation in sorted(compilations, key=lambda compilation: -compilation.start):
        versions = programs[spelt_as_module(compilation.function)]
        if compilation.framework == "jax" and len(versions) >= 2:
            _, new = versions.pop()
            _, old = versions[-1]
            compilation.has_namesake = True
            compilation.why = _difference(Program(old).arguments(), Program(new).arguments())


def _difference(old: list[Argument], new: list[Argument]) -> str:
    if len(old) != len(new):
        return f"its array arguments went from {len(old)} to {len(new)} in number"
    changes = []
    for number, (before, after) in enumerate(zip(old, new, strict=True)):
        if before.type != after.type:
            which = f"`{after.name}`" if after.name else number
            changes.append(f"argument {which} went from {before.type} to {after.type}")
    if changes:
        return " and ".join(changes[: _labels.MOST_ARGUMENTS_NAMED])
    return (
        "something other than its arrays' shapes and dtypes changed: a static argument, "
        "a weak type, a sharding, or the function object itself"
    )


def _apply_notes(table: EventTable, compilations: list[_Compilation]) -> Array:
    """`record` leaves each framework's own reason inside the compilation, which beats any guess.

    Return the rows of the notes that are in none of the compilations.
    """
    notes = table.by_start(table.rows_named(re.escape(_labels.RECOMPILE)))
    noted_at = table.start[notes]
    is_stray = np.ones(len(notes), bool)
    for compilation in compilations:
        low, high = np.searchsorted(noted_at, [compilation.start, compilation.end])
        is_stray[low:high] = False
        # There are also notes about the jitted functions that this one calls.
        for note in map(table.metadata, notes[low:high]):
            function = str(note.get("function"))
            if compilation.framework == "torch":  # until now, it had only a frame's number
                compilation.function = function
            if function == compilation.function:
                _apply_reason(compilation, str(note.get("why")))
                break
    stray_notes: Array = notes[is_stray]
    return stray_notes


def _apply_reason(compilation: _Compilation, why: str) -> None:
    compilation.why = why
    if not why:  # JAX has never seen this function, whatever its name
        compilation.has_namesake = False
        compilation.earlier_calls = np.zeros(0)
    elif why != _labels.DEFINED_ANEW:  # which is news only if the name has been called before
        compilation.certain = True


def _finding(group: list[_Compilation], steps: Steps) -> Finding:
    """Describe the recompiles of one function by the longest of them."""
    longest = max(group, key=lambda compilation: compilation.end - compilation.start)
    cost = float(sum(compilation.end - compilation.start for compilation in group))
    causes = list(dict.fromkeys(compilation.why for compilation in group if compilation.why))
    indices = steps.index(np.array([compilation.start for compilation in group]))
    evidence = {
        "function": longest.function,
        "count": len(group),
        "steps": [steps.numbers[index] for index in dict.fromkeys(indices.tolist()) if index >= 0],
        "causes": causes,
    }
    why = longest.why or next(iter(causes), "")
    message = _slow_step(longest, steps) + _what_recompiled(group, longest.function, why)
    return Finding("recompile", message, _ADVICE[longest.framework], cost, evidence)


def _slow_step(compilation: _Compilation, steps: Steps) -> str:
    """Return "step 5 took 40x the median: ", or nothing for a compilation outside the steps."""
    index = steps.index_at(compilation.start)
    if index < 0 or compilation.start >= steps.end[index]:
        return ""
    took = steps.end[index] - steps.start[index]
    median = steps.loop_medians[index]
    if took >= _NOTABLY_SLOWER * median > 0:
        return f"step {steps.numbers[index]} took {took / median:.0f}x the median: "
    return f"step {steps.numbers[index]} took {time_text(took)}: "


def _what_recompiled(group: list[_Compilation], function: str, why: str) -> str:
    text = f"`{function}`"
    other_functions = len({compilation.function for compilation in group}) - 1
    if other_functions:
        text += f" and {other_functions} other eager ops"
    text += " recompiled"
    if len(group) > 1:
        text += f" {len(group)} times"
    if not why:
        return f"{text}; the trace does not say why"
    if len(group) > 1:
        text += ", once"
    return f"{text} because {shorten(why, _LONGEST_REASON)}"
