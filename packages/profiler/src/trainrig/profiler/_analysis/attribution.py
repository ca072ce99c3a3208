"""Trace each op back to its named scope, its source line, and its direction."""

import functools
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from .._formats.hlo import LIBRARY, Program, program_key
from .._model import event_names
from .._model.columns import Array, Codes, distinct
from .._model.nesting import self_times
from .._model.table import EventTable, Kind

NO_SCOPE = "(no scope)"

# In an op's path, JAX wraps a scope in each transformation around it: "transpose(jvp(encoder))".
_TRANSFORM = re.compile(r"\b(?:jvp|transpose|vmap|pmap|shard_map|remat\d?|custom_\w+)\(([^()]*)\)")
_BACKWARD = re.compile(r"\btranspose\(|(^|/)(gradient_tape|gradients(_\d+)?)/")
# Parts of a path that the framework adds, and that are no scope of the user's.
_FRAMEWORK_PART = re.compile(
    r"p?jit(\(.*\))?|while|body|cond|body_pred|branch_\d+_fun|scan|closed_call|core_call|checkpoint"
    r"|rematted_computation|custom_[jv][vj]p_call\w*|shard_map|gradient_tape|gradients(_\d+)?"
    r"|(Stateful)?PartitionedCall(_\d+)?|.*->.*|"
)
_TENSORFLOW_PATH = re.compile(r"[\w./>-]+:\w+")
# The attributes that may hold an op's path, best first, and all that decide its site.
_PATH_ATTRIBUTES = ("name", "tf_op", "level 0")
_SITE_ATTRIBUTES = ("hlo_module", "program_id", "hlo_op", *_PATH_ATTRIBUTES, "source")

# torch's Python tracer writes "train.py(12): forward".
_PYTHON_CALL = re.compile(r"(?!torch/|threading\.py|contextlib\.py)(.+\.py)\((\d+)\): ")


class Site(NamedTuple):
    """Where an op comes from. `scope` and `source` are empty if that is unknown."""

    scope: str  # such as "encoder/layer_1"
    source: str  # "file:line"
    backward: bool  # part of the gradient of what is there


class Ops(NamedTuple):
    """The rows of a trace's ops, with each one's own time and its index into `sites`."""

    rows: Array
    self_us: Array
    site: Array
    sites: list[Site]


def attribute(table: EventTable) -> Ops:
    """Return every op with its site."""
    is_op = table.is_op()
    rows = np.flatnonzero(is_op)
    above = table.enclosing(is_op, among=is_op)
    # Kernels on one stream can overlap, but one is never part of another.
    above[table.where_track(lambda track: track.is_stream)] = -1

    sites: Codes[Site] = Codes()
    site = np.zeros(len(rows), np.int32)
    from_torch = table.has("cat")[rows]  # only Kineto gives events a category
    site[~from_torch] = _sites_from_metadata(table, rows[~from_torch], sites)
    if from_torch.any():
        site[from_torch] = _sites_from_callers(table, rows[from_torch], sites)
    return Ops(rows, self_times(rows, above, table.start, table.end), site, list(sites))


class _Groups(NamedTuple):
    """Items grouped by some codes, so that slow Python code need look at only one of each group."""

    examples: list[int]  # the index of one item in each group
    group: Array  # for each item, its group

    def spread(self, per_group: list[int]) -> Array:
        """Give each item the value of its group."""
        values: Array = np.array(per_group, np.int32)[self.group]
        return values


def _group_by(*columns: Array) -> _Groups:
    """Group items that have the same code in every column."""
    # Combine the codes as the digits of one number. They start at -1, hence the shifts.
    key = np.zeros(len(columns[0]), np.int64)
    for column in columns:
        base = int(column.max(initial=0)) + 2
        if int(key.max(initial=0)) * base > len(key):  # small keys are faster, and cannot overflow
            _, key = distinct(key)
        key *= base
        key += column + 1
    keys, group = distinct(key)
    examples = np.zeros(len(keys), int)
    examples[group] = np.arange(len(key))
    return _Groups(examples.tolist(), group)


def _sites_from_metadata(table: EventTable, rows: Array, sites: Codes[Site]) -> Array:
    """XLA and TensorFlow record an op's path on the op, or in its program."""
    attributes = {}
    for key in _SITE_ATTRIBUTES:
        if key in table.columns.attributes:
            attributes[key] = table.attribute(key, rows)
    groups = _group_by(table.name[rows], *(coded.codes for coded in attributes.values()))

    @functools.cache
    def program(key: str) -> Program:
        return Program(table.columns.programs.get(key, b""))

    codes = []
    for index in groups.examples:
        metadata = {key: coded.at(index) for key, coded in attributes.items()}
        codes.append(sites[_site_of(table.name_of(rows[index]), metadata, program)])
    return groups.spread(codes)


def _site_of(name: str, metadata: dict[str, Any], program: Callable[[str], Program]) -> Site:
    key = program_key(metadata.get("hlo_module"), metadata.get("program_id"))
    origin = program(key).origin(str(metadata.get("hlo_op")))
    source = origin.source or str(metadata.get("source") or "")

    paths = [origin.path, *map(metadata.get, _PATH_ATTRIBUTES)]
    if _TENSORFLOW_PATH.fullmatch(name):
        paths.append(name)
    for path in map(str, paths):
        if "/" in path:
            scope, backward = parse_path(path)
            return Site(scope, source, backward)
    return Site("", source, backward=False)


def parse_path(path: str) -> tuple[str, bool]:
    """Return the scope in an op's path from JAX or TensorFlow, and whether it is a gradient's.

    >>> parse_path("jit(step)/transpose(jvp(encoder))/layer_1/dot_general")
    ('encoder/layer_1', True)
    >>> parse_path("model/dense/MatMul:MatMul")
    ('model/dense', False)
    """
    path = path.partition(";")[0]  # XLA joins the paths of ops that it merges
    backward = bool(_BACKWARD.search(path))
    while _TRANSFORM.search(path):  # each pass unwraps the innermost
        path = _TRANSFORM.sub(r"\1", path)
    *parts, _op = path.split("/")
    scopes = [part for part in parts if not _FRAMEWORK_PART.fullmatch(part)]
    return "/".join(scopes), backward


def _sites_from_callers(table: EventTable, rows: Array, sites: Codes[Site]) -> Array:
    """torch's ops belong to the annotations and modules that were open when they were launched."""
    callers, backward = _forward_callers(table, _launches(table, rows))

    is_module = table.named(re.escape(event_names.TORCH_MODULE_PREFIX))
    is_scope = table.of_kind(Kind.ANNOTATION) | is_module
    enclosing_scope = table.enclosing(is_scope)
    is_users_code = table.of_kind(Kind.PYTHON) & table.where_name(_source_line)
    function = table.enclosing(is_users_code)[callers]

    @functools.cache
    def scope_path(row: int) -> str:
        parts = []
        while row >= 0:
            parts.append(table.name_of(row).removeprefix(event_names.TORCH_MODULE_PREFIX))
            row = enclosing_scope[row]
        return "/".join(reversed(parts))

    function_name = np.where(function >= 0, table.name[function], -1)
    groups = _group_by(enclosing_scope[callers], function_name, backward.astype(int))
    codes = []
    for index in groups.examples:
        scope = scope_path(int(enclosing_scope[callers[index]]))
        source = _source_line(table.name_of(function[index])) if function[index] >= 0 else ""
        codes.append(sites[Site(scope, source, bool(backward[index]))])
    return groups.spread(codes)


def _launches(table: EventTable, ops: Array) -> Array:
    """Return the host's call that launched each op. An op on the CPU is its own."""
    correlation = table.attribute("correlation").codes
    calls = np.flatnonzero(table.has("cat", *event_names.TORCH_LAUNCH_CATEGORIES))
    launches = _first_with(correlation, calls, wanted=correlation[ops])
    return np.where(launches >= 0, launches, ops)


def _forward_callers(table: EventTable, callers: Array) -> tuple[Array, Array]:
    """Replace each caller in the backward pass with its forward op, and say which those were.

    The backward pass runs outside the model's scopes. But each of its nodes has the sequence number
    of the forward op that it differentiates.
    """
    is_node = table.named(event_names.TORCH_BACKWARD_NODE)
    node = table.enclosing(is_node)
    sequence = table.attribute("Sequence number").codes
    # Last first: the number moves on once an op has made a node, so that op is the last with it.
    forward_ops = np.flatnonzero((node < 0) & ~is_node & (sequence >= 0))[::-1]
    backward = node[callers] >= 0
    forward = _first_with(sequence, forward_ops, wanted=sequence[node[callers]])
    return np.where(backward & (forward >= 0), forward, callers), backward


def _first_with(codes: Array, candidates: Array, *, wanted: Array) -> Array:
    """Return, for each wanted code, the first candidate row that has it, or -1."""
    row_by_code = np.full(int(codes.max()) + 2, -1)  # the extra entry answers for code -1
    # Of several writes to one entry the last holds, hence the reversal.
    candidates = candidates[codes[candidates] >= 0][::-1]
    row_by_code[codes[candidates]] = candidates
    rows: Array = row_by_code[wanted]
    return rows


def _source_line(call: str) -> str:
    """Return the line of a Python call's event, or nothing for a call in a library.

    >>> _source_line("train.py(12): forward"), _source_line("torch/nn/linear.py(9): forward")
    ('train.py:12', '')
    """
    found = _PYTHON_CALL.match(call)
    if not found or LIBRARY.search(found[1]):
        return ""
    return f"{found[1]}:{found[2]}"
