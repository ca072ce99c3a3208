"""Trace each op back to its named scope, its source line, and its direction."""

import functools
import re
from typing import Any, NamedTuple

import numpy as np

from .. import _labels
from .._formats.hlo import LIBRARY, Cost, Program, program_key
from .._model import event_names
from .._model.columns import Array, Codes, distinct
from .._model.nesting import self_times
from .._model.table import EventTable, Kind, first_with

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

# Scopes that lie deeper, as a recursive function's do, count as the one at this depth.
_DEEPEST_SCOPE = 64

# torch's Python tracer writes "train.py(12): forward".
_PYTHON_CALL = re.compile(r"(?!torch/|threading\.py|contextlib\.py)(.+\.py)\((\d+)\): ")


class Site(NamedTuple):
    """Where an op comes from. `scope` and `source` are empty if that is unknown."""

    scope: str  # such as "encoder/layer_1"
    source: str  # "file:line"
    backward: bool  # part of the gradient of what is there
    # The path of its module, in parts that join up: ("Net", ".encoder", ".0"), ("encoder", "/mlp").
    module: tuple[str, ...] = ()


class Instruction(NamedTuple):
    """What XLA or TensorFlow says about an op."""

    framework_op: str  # such as "dot_general"; empty if unknown
    cost: Cost


class Ops(NamedTuple):
    """The rows of a trace's ops, with each one's own time and its codes into the two lists.

    torch's ops have the first of `instructions`, which is empty.
    """

    rows: Array
    self_us: Array
    site: Array
    sites: list[Site]
    instruction: Array
    instructions: list[Instruction]


def attribute(table: EventTable) -> Ops:
    """Return every op with its site."""
    is_op, rows = table.is_op(), table.op_rows
    above = table.enclosing(is_op, among=is_op)
    # Kernels on one stream can overlap, but one is never part of another.
    above[table.where_track(lambda track: track.is_stream)] = -1

    sites: Codes[Site] = Codes()
    instructions = [Instruction("", Cost())]
    site, instruction = np.zeros((2, len(rows)), np.int32)
    from_torch = table.has("cat")[rows]  # only Kineto gives events a category
    from_xla = ~from_torch if from_torch.any() else slice(None)
    site[from_xla], instruction[from_xla] = _from_metadata(
        table, rows[from_xla], sites, instructions
    )
    if from_torch.any():
        launches = table.launches(rows[from_torch])
        callers = np.where(launches >= 0, launches, rows[from_torch])  # a CPU's op is its own
        site[from_torch] = sites_of_callers(table, callers, sites)
    self_us = self_times(rows, above, table.start, table.end)
    return Ops(rows, self_us, site, list(sites), instruction, instructions)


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


def _from_metadata(
    table: EventTable, rows: Array, sites: Codes[Site], instructions: list[Instruction]
) -> tuple[Array, Array]:
    """Return codes into `sites` and `instructions`, adding to both.

    XLA and TensorFlow record an op's path on the op, or in its program.
    """
    attributes = {}
    for key in (*_SITE_ATTRIBUTES, "flops", "bytes_accessed"):
        if key in table.columns.attributes:
            attributes[key] = table.attribute(key, rows)
    groups = _group_by(table.name[rows], *(coded.codes for coded in attributes.values()))

    @functools.cache
    def program(key: str) -> Program:
        return Program(table.columns.programs.get(key, b""))

    codes, first_instruction = [], len(instructions)
    for index in groups.examples:
        metadata = {key: coded.at(index) for key, coded in attributes.items()}
        own_program = program(program_key(metadata.get("hlo_module"), metadata.get("program_id")))
        site, framework_op = _site_of(table.name_of(rows[index]), metadata, own_program)
        codes.append(sites[site])
        cost = _cost_of(metadata, own_program)
        # XLA folds the transpose of a weight's gradient into its product, and keeps that name.
        if cost.flops and framework_op == "transpose":
            framework_op = "dot_general"
        instructions.append(Instruction(framework_op, cost))
    return groups.spread(codes), groups.group + first_instruction


def _site_of(name: str, metadata: dict[str, Any], program: Program) -> tuple[Site, str]:
    """Return an op's site, and the framework's op that it comes from."""
    origin = program.origin(str(metadata.get("hlo_op")))
    source = origin.source or str(metadata.get("source") or "")

    paths = [origin.path, *(str(metadata.get(key)) for key in _PATH_ATTRIBUTES)]
    if _TENSORFLOW_PATH.fullmatch(name):
        paths.append(name)
    for path in paths:
        if "/" in path or _TENSORFLOW_PATH.fullmatch(path):
            return site_of_path(path, source), _framework_op(path)
    return Site("", source, backward=False), ""


def site_of_path(path: str, source: str = "") -> Site:
    """Return the site for an op's path from JAX or TensorFlow, whose scopes stand for modules."""
    scope, backward = parse_path(path)
    return Site(scope, source, backward, tuple(re.findall(r"/?[^/]+", scope)))


def _framework_op(path: str) -> str:
    """Return JAX's primitive, or the type of TensorFlow's op.

    >>> _framework_op("jit(f)/mlp/dot_general[precision=None]"), _framework_op("dense/x:MatMul")
    ('dot_general', 'MatMul')
    """
    last = re.split(r"[;[]", path)[0].rpartition("/")[2]
    return last.rstrip(":").rpartition(":")[2]


def _cost_of(metadata: dict[str, Any], program: Program) -> Cost:
    """A TPU states each op's cost. Elsewhere it comes from the shapes in the program."""
    cost = program.cost(str(metadata.get("hlo_op")))
    flops, size = metadata.get("flops"), metadata.get("bytes_accessed")
    if isinstance(flops, int) and isinstance(size, int) and 0 <= min(flops, size) < 2**64:
        return Cost(cost.shapes, float(flops), float(size))
    return cost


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


def sites_of_callers(table: EventTable, callers: Array, sites: Codes[Site]) -> Array:
    """Return a code into `sites` for some of torch's host events, by what was open around them."""
    callers, backward = _forward_callers(table, callers)
    scopes = _Scopes(table)
    scope = scopes.codes(callers)
    is_users_code = table.of_kind(Kind.PYTHON) & table.where_name(_source_line)
    function = table.enclosing(is_users_code)[callers]
    in_closure = _in_closure(table, callers, backward)

    function_name = np.where(function >= 0, table.name[function], -1)
    groups = _group_by(scope, function_name, backward.astype(int), in_closure.astype(int))
    codes = []
    for index in groups.examples:
        path, module = scopes.path_and_module(scope[index], in_closure=in_closure[index])
        source = _source_line(table.name_of(function[index])) if function[index] >= 0 else ""
        codes.append(sites[Site(path, source, bool(backward[index]), module)])
    return groups.spread(codes)


class _Scopes:
    """Numbers each distinct stack of annotations and modules."""

    def __init__(self, table: EventTable) -> None:
        self._table = table
        self._is_scope = table.of_kind(Kind.ANNOTATION) | table.named(event_names.ANY_MODULE)
        self._enclosing = table.enclosing(self._is_scope)
        self._stacks: list[tuple[str, ...]] = [()]

        self._code_by_row = np.zeros(len(table) + 1, np.int32)  # row -1 has the empty stack
        rows = np.flatnonzero(self._is_scope)
        known: dict[tuple[int, int], int] = {}
        codes = {-1: 0}
        columns = rows.tolist(), self._enclosing[rows].tolist(), table.name[rows].tolist()
        for row, above, name in zip(*columns, strict=True):  # a row comes after those around it
            key = codes[above], name
            if key not in known:
                known[key] = len(self._stacks)
                self._stacks.append((*self._stacks[key[0]], table.names[name])[:_DEEPEST_SCOPE])
            codes[row] = known[key]
        self._code_by_row[list(codes)] = list(codes.values())

    def codes(self, rows: Array) -> Array:
        """Return the code of the stack around each event."""
        codes: Array = self._code_by_row[self._enclosing[rows]]
        return codes

    def path_and_module(self, code: int, *, in_closure: bool) -> tuple[str, tuple[str, ...]]:
        """Return a stack as a site has it."""
        names = list(self._stacks[code])
        if in_closure:
            names = [name for name in names if not re.match(event_names.TORCH_OPTIMIZER_STEP, name)]
        traced = event_names.TORCH_MODULE_PREFIX
        if paths := [name for name in names if name.startswith(_labels.MODULE)]:
            # The innermost holds the whole path, so it stands for all the modules.
            path = paths[-1].removeprefix(_labels.MODULE)
            module = re.findall(r"\.?[^.]+", path)
            names = [path if name is paths[-1] else name for name in names]
            names = [name for name in names if not name.startswith((_labels.MODULE, traced))]
        else:
            classes = [name.removeprefix(traced) for name in names if name.startswith(traced)]
            module = [*classes[:1], *(f"/{name}" for name in classes[1:])]
        return "/".join(name.removeprefix(traced) for name in names), tuple(module)


def _in_closure(table: EventTable, callers: Array, backward: Array) -> Array:
    """Mark the callers that an optimiser's step only runs for the program, as `step(closure)` does.

    Such a step has a backward pass within it. The closure's ops are those that autograd numbers.
    """
    steps = table.named(event_names.TORCH_OPTIMIZER_STEP)
    rows = np.flatnonzero(steps)
    in_backward = table.cover(table.named(event_names.TORCH_BACKWARD_NODE))
    steps[rows] = in_backward.within(table.start[rows], table.end[rows]) > 0
    if not steps.any():
        return np.zeros(len(callers), bool)
    numbered = table.has("Sequence number") | table.named(event_names.ANY_MODULE)
    of_model = backward | (numbered | table.inside(numbered))[callers]
    in_closure: Array = table.inside(steps)[callers] & of_model
    return in_closure


def _forward_callers(table: EventTable, callers: Array) -> tuple[Array, Array]:
    """Replace each caller in the backward pass with its forward op, and say which those were.

    The backward pass runs outside the model's scopes. But each of its nodes has the sequence number
    of the forward op that it differentiates.
    """
    is_node = table.named(event_names.TORCH_BACKWARD_NODE)
    if not is_node.any():  # before 1.10, torch left no event of its engine around a node
        is_node = table.named(event_names.TORCH_OLD_BACKWARD_NODE) & table.has("Sequence number")
    node = table.enclosing(is_node)
    sequence = table.attribute("Sequence number").codes
    is_forward = (node < 0) & ~is_node & (sequence >= 0) & ~table.of_kind(Kind.PYTHON)
    # Last first: the number moves on once an op has made a node, so that op is the last with it.
    forward_ops = np.flatnonzero(is_forward)[::-1]
    backward = node[callers] >= 0
    forward = first_with(sequence, forward_ops, wanted=sequence[node[callers]])
    return np.where(backward & (forward >= 0), forward, callers), backward


def _source_line(call: str) -> str:
    """Return the line of a Python call's event, or nothing for a call in a library.

    >>> _source_line("train.py(12): forward"), _source_line("torch/nn/linear.py(9): forward")
    ('train.py:12', '')
    """
    found = _PYTHON_CALL.match(call)
    if not found or LIBRARY.search(found[1]):
        return ""
    return f"{found[1]}:{found[2]}"
