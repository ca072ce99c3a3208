"""Finding `recompile`: a function that had been compiled was compiled again."""

import collections
import functools
import re
from dataclasses import dataclass, field

import numpy as np

from . import _labels
from ._classify import function_name, is_eager_op
from ._finding import Finding, shorten, time_text
from ._hlo import Program
from ._raw import Array
from ._steps import Steps
from ._trace import Kind, Trace

_ADVICE = {
    "jax": "Pad or drop the odd batch, keep dtypes fixed, and pass values that change as arrays "
    "rather than as static arguments.",
    "tensorflow": "Give tf.function an input_signature or reduce_retracing=True, and pass values "
    "that change as tensors.",
    "torch": "Pad to one shape or mark the dimension with torch._dynamo.mark_dynamic, and pass "
    "values that change as tensors.",
}


@dataclass
class _Compile:
    framework: str
    function: str
    start: float
    end: float
    why: str = ""
    certain: bool = False  # the framework itself says that it compiled this before
    earlier_calls: Array = field(default_factory=lambda: np.zeros(0))  # their times
    namesake: bool = False  # an older program has the same name


def find_recompiles(trace: Trace, steps: Steps) -> list[Finding]:
    if not trace._of(Kind.COMPILE).any():
        return []
    compiles = [*_in_calls(trace), *_in_dynamo(trace)]
    _compare_programs(trace, [c for c in compiles if c.framework == "jax"])
    _apply_notes(trace, compiles)
    by_function = collections.defaultdict(list)
    for one in sorted(compiles, key=lambda one: one.start):
        # Until the first step is over, compiling is warming up unless there is proof otherwise.
        warm = len(steps) > 1 and one.start >= steps.start[1]
        if one.framework == "jax" and is_eager_op(one.function):
            # Unrelated code shares these functions, so they count only as part of the loop.
            now = int(steps.index(np.array([one.start]))[0])
            if now > 0 and now - 1 in steps.index(one.earlier_calls):
                one.why = one.why or "its operands had new shapes or dtypes"
                by_function[""].append(one)
        elif one.certain or len(one.earlier_calls) or (warm and one.namesake):
            by_function[one.function].append(one)
    return [_finding(group, steps) for group in by_function.values()]


def _in_calls(trace: Trace) -> list[_Compile]:
    """JAX and TensorFlow compile within the call that needs the program."""
    calls = trace._outermost(trace._of(Kind.CALL) & ~trace._named("Torch-Compiled"))
    outermost = np.zeros(len(trace), bool)
    outermost[calls] = True
    # Tracing alone is no compilation in JAX: grad and vmap outside jit do it on every call.
    phases = trace._of(Kind.COMPILE) & ~trace._named("trace_to_jaxpr")
    compiling = np.isin(calls, trace._inside(outermost)[phases])
    times = functools.cache(lambda name: trace._start[calls[trace._name[calls] == name]])
    found = []
    for row in calls[compiling].tolist():
        name = trace._text(row)
        framework = "jax" if name.startswith("PjitFunction(") else "tensorflow"
        one = _Compile(framework, function_name(name), trace._start[row], trace._end[row])
        alike = times(int(trace._name[row]))
        one.earlier_calls = alike[: np.searchsorted(alike, one.start)]
        if framework == "tensorflow":
            # A first call that creates variables is traced twice.
            one.namesake = str(trace._metadata(row).get("tracing_count")) not in ("1", "2", "None")
        found.append(one)
    return found


def _in_dynamo(trace: Trace) -> list[_Compile]:
    """Dynamo numbers its compilations "frame/attempt", counting attempts from zero."""
    ids = trace._rows(r"\w+_data: .*compile_id=\S*\d+/\d+|Torch-Compiled Region: \d+/\d+")
    ids = ids[np.argsort(trace._start[ids], kind="stable")]
    found = []
    for row in trace._outermost(trace._named(r"_compile\.compile_inner|entire_frame_compile\Z")):
        one = _Compile("torch", "a torch.compile function", trace._start[row], trace._end[row])
        # The number is within the compilation, or on the region that runs right after it.
        for label in ids[np.searchsorted(trace._start[ids], one.start) :][:1]:
            frame, attempt = re.findall(r"(\d+)/(\d+)", trace._text(label))[0]
            one.function, one.certain = f"torch.compile frame {frame}", int(attempt) > 0
        found.append(one)
    return found


def _compare_programs(trace: Trace, compiles: list[_Compile]) -> None:
    """The programs of one name are numbered in order, so the last ones are the trace's own."""
    programs = collections.defaultdict(list)
    for name, data in trace._raw.programs.items():
        if found := re.fullmatch(r"jit_(.*)\((\d+)\)", name):
            programs[found[1].strip("_")].append((int(found[2]), data))
    for one in sorted(compiles, key=lambda one: -one.start):
        versions = programs[re.sub(r"\W", "_", one.function).strip("_")]
        versions.sort()
        if len(versions) >= 2:
            new, old = Program(versions.pop()[1]), Program(versions[-1][1])
            one.namesake, one.why = True, _difference(old.arguments(), new.arguments())


def _difference(old: list[tuple[str, str]], new: list[tuple[str, str]]) -> str:
    if len(old) != len(new):
        return f"its array arguments went from {len(old)} to {len(new)} in number"
    changes = [
        f"argument {f'`{name}`' if name else number} went from {before} to {after}"
        for number, ((_, before), (name, after)) in enumerate(zip(old, new, strict=True))
        if before != after
    ]
    return " and ".join(changes[:3]) or (
        "something other than its arrays' shapes and dtypes changed: a static argument, "
        "a weak type, a sharding, or the function object itself"
    )


def _apply_notes(trace: Trace, compiles: list[_Compile]) -> None:
    """`record` leaves each framework's own reason inside the compilation."""
    rows = trace._rows(re.escape(_labels.RECOMPILE))
    rows = rows[np.argsort(trace._start[rows], kind="stable")]
    for one in compiles:
        low, high = np.searchsorted(trace._start[rows], [one.start, one.end])
        for note in map(trace._metadata, rows[low:high]):
            function = str(note.get("function"))
            if one.framework == "torch":
                one.function = function
            if function == one.function:
                one.why = str(note.get("why"))
                if not one.why:  # JAX has never seen this function, whatever its name
                    one.namesake, one.earlier_calls = False, one.earlier_calls[:0]
                # One that is new each time is news only if its name has been called before.
                one.certain = one.certain or one.why not in ("", _labels.DEFINED_ANEW)
                break


def _finding(group: list[_Compile], steps: Steps) -> Finding:
    worst = max(group, key=lambda one: one.end - one.start)
    cost = float(sum(one.end - one.start for one in group))
    indices = steps.index(np.array([one.start for one in group]))
    why = worst.why or next((one.why for one in group if one.why), "")
    others = len({one.function for one in group}) - 1
    message = f"`{worst.function}` {f'and {others} other eager ops ' if others else ''}recompiled"
    if len(group) > 1:
        message += f" {len(group)} times"
    if why:
        message += f"{', once' if len(group) > 1 else ''} because {shorten(why, 400)}"
    else:
        message += "; the trace does not say why"
    index = int(steps.index(np.array([worst.start]))[0])
    if index >= 0 and worst.start < steps.end[index]:
        took = steps.duration[index]
        median = np.median(steps.named(steps.names[index]).duration)
        slower = f"{took / median:.0f}x the median" if took >= 2 * median > 0 else time_text(took)
        message = f"step {steps.numbers[index]} took {slower}: {message}"
    evidence = {
        "function": worst.function,
        "count": len(group),
        "steps": [steps.numbers[i] for i in dict.fromkeys(indices.tolist()) if i >= 0],
        "causes": list(dict.fromkeys(one.why for one in group if one.why)),
    }
    return Finding("recompile", message, _ADVICE[worst.framework], cost, evidence)
