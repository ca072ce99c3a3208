"""Trace each op back to its named scope, its source line, and its direction."""

import functools
import re
from typing import NamedTuple

import numpy as np

from ._hlo import LIBRARY, Program
from ._intervals import self_times
from ._raw import Array, Codes
from ._trace import Kind, Trace

_TRANSFORM = re.compile(r"\b(?:jvp|transpose|vmap|pmap|shard_map|remat\d?|custom_\w+)\(([^()]*)\)")
_PLUMBING = re.compile(
    r"p?jit(\(.*\))?|while|body|cond|body_pred|branch_\d+_fun|scan|closed_call|core_call|checkpoint"
    r"|rematted_computation|custom_[jv][vj]p_call\w*|shard_map|gradient_tape|gradients(_\d+)?"
    r"|(Stateful)?PartitionedCall(_\d+)?|.*->.*|"
)


class Site(NamedTuple):
    scope: str
    source: str
    backward: bool


class Ops(NamedTuple):
    """The rows of a trace's ops, with each one's own time and its index into `sites`."""

    rows: Array
    self_us: Array
    site: Array
    sites: list[Site]


def parse_path(path: str) -> tuple[str, bool]:
    """Return the scope in an op's path from JAX or TensorFlow, and whether it is a gradient's.

    >>> parse_path("jit(step)/transpose(jvp(encoder))/layer_1/dot_general")
    ('encoder/layer_1', True)
    >>> parse_path("model/dense/MatMul:MatMul")
    ('model/dense', False)
    """
    path = path.partition(";")[0]  # XLA joins the paths of ops that it merges
    backward = bool(re.search(r"\btranspose\(|(^|/)(gradient_tape|gradients(_\d+)?)/", path))
    unwrapped = 1
    while unwrapped:
        path, unwrapped = _TRANSFORM.subn(r"\1", path)
    return "/".join(p for p in path.split("/")[:-1] if not _PLUMBING.fullmatch(p)), backward


def _groups(*columns: Array) -> tuple[Array, Array]:
    """Return a row of each distinct combination of the codes, and each row's combination."""
    key = np.zeros(len(columns[0]), np.int64)
    for column in columns:
        size = int(column.max(initial=0)) + 2
        if int(key.max(initial=0)) * size >= 2**62:
            key = np.unique(key, return_inverse=True)[1]
        key = key * size + column + 1
    distinct = np.unique(key)
    group, example = np.searchsorted(distinct, key), np.zeros(len(distinct), int)
    example[group] = np.arange(len(key))
    return example, group


def attribute(trace: Trace) -> Ops:
    is_op = trace._device >= 0
    rows = np.flatnonzero(is_op)
    above = trace._inside(is_op, is_op)
    # Kernels on one stream can overlap, but one is never part of another.
    above[trace._on_tracks(lambda track: track.thread.startswith("Stream #"))] = -1
    sites: Codes[Site] = Codes()
    site = np.zeros(len(rows), np.int32)
    torch = trace._has("cat")[rows]
    site[~torch] = _from_metadata(trace, rows[~torch], sites)
    if torch.any():
        site[torch] = _from_callers(trace, rows[torch], sites)
    return Ops(rows, self_times(rows, above, trace._start, trace._end), site, list(sites))


def _from_metadata(trace: Trace, rows: Array, sites: Codes[Site]) -> Array:
    """XLA and TensorFlow record an op's path on the op, or in its program."""
    keys = ("hlo_module", "program_id", "hlo_op", "name", "tf_op", "level 0", "source")
    found = {key: trace._attribute(key, rows) for key in keys if key in trace._raw.attributes}
    first, group = _groups(trace._name[rows], *(codes for codes, _ in found.values()))
    program = functools.cache(lambda name: Program(trace._raw.programs.get(name, b"")))
    table = []
    for index in first.tolist():
        op = {key: values[codes[index]] for key, (codes, values) in found.items()}
        name = f"{op.get('hlo_module')}({op.get('program_id')})"
        path, source = program(name).origin(str(op.get("hlo_op")))
        own_name = trace._text(rows[index])
        paths = [path, op.get("name"), op.get("tf_op"), op.get("level 0")]
        paths.append(own_name if re.fullmatch(r"[\w./>-]+:\w+", own_name) else "")
        scope, backward = parse_path(next((str(p) for p in paths if "/" in str(p)), ""))
        table.append(sites[Site(scope, source or str(op.get("source") or ""), backward)])
    result: Array = np.array(table, np.int32)[group]
    return result


def _first_with(codes: Array, candidates: Array, wanted: Array) -> Array:
    """Return, for each wanted code, the first candidate row that has it, or -1."""
    table = np.full(int(codes.max()) + 2, -1)
    candidates = candidates[codes[candidates] >= 0][::-1]
    table[codes[candidates]] = candidates
    rows: Array = table[wanted]
    return rows


def _from_callers(trace: Trace, rows: Array, sites: Codes[Site]) -> Array:
    """torch's ops belong to the annotations and modules that were open when they were launched."""
    correlation, _ = trace._attribute("correlation")
    launches = np.flatnonzero(trace._has("cat", "cuda_runtime", "cuda_driver", "Runtime"))
    launch = _first_with(correlation, launches, correlation[rows])
    caller = np.where(launch >= 0, launch, rows)
    # A gradient's op has the sequence number of the forward op that it differentiates.
    is_node = trace._named("autograd::engine::evaluate_function")
    node = trace._inside(is_node)
    sequence, _ = trace._attribute("Sequence number")
    forwards = np.flatnonzero((node < 0) & ~is_node & (sequence >= 0))[::-1]
    backward = node[caller] >= 0
    forward = _first_with(sequence, forwards, sequence[node[caller]])
    caller = np.where(backward & (forward >= 0), forward, caller)

    is_module = trace._named(r"nn\.Module: ")
    enclosing = trace._inside(trace._of(Kind.ANNOTATION) | is_module)
    is_code = np.array([bool(_line(name)) for name in trace._names])[trace._name]
    code = trace._inside(is_code & trace._of(Kind.PYTHON))[caller]

    @functools.cache
    def path(row: int) -> str:
        parts = []
        while row >= 0:
            parts.append(trace._text(row).removeprefix("nn.Module: "))
            row = enclosing[row]
        return "/".join(reversed(parts))

    code_name = np.where(code >= 0, trace._name[code], -1)
    first, group = _groups(enclosing[caller], code_name, backward.astype(int))
    table = [
        sites[
            Site(
                path(int(enclosing[caller[i]])),
                _line(trace._text(code[i])) if code[i] >= 0 else "",
                bool(backward[i]),
            )
        ]
        for i in first.tolist()
    ]
    result: Array = np.array(table, np.int32)[group]
    return result


def _line(frame: str) -> str:
    """Turn the "train.py(12): forward" of a function outside the libraries into "train.py:12"."""
    found = re.match(r"(?!torch/|threading\.py|contextlib\.py)(.+\.py)\((\d+)\): ", frame)
    return f"{found[1]}:{found[2]}" if found and not LIBRARY.search(found[1]) else ""
