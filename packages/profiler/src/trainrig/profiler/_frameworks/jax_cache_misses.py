"""Turn the text that JAX logs under `jax_explain_cache_misses` into a clause for a finding."""

import re
from typing import NamedTuple

from .. import _labels

UNEXPLAINED = "explanation unavailable"

# The function's name starts the next line. Any lines after that one are a remark about it.
_NEVER_SEEN = re.compile(r"never seen function:\s+(\S+)[^\n]*(.*)", re.S)
_DEFINED_ANEW_REMARK = "same line"
_SEEN_BEFORE = re.compile(r"^  for (\S+).*closest previous key:", re.S | re.M)
_DIFFERENCE = re.compile(r"\* at (.*?), now (.*) and before (.*)")
_TYPES_HEADING = "different input types"
_TREES_HEADING = "different input pytree"


class CacheMiss(NamedTuple):
    """The function that JAX had to trace.

    `why_new` is None if JAX has traced it before. Otherwise it is the reason why the function is
    new, which is empty for a plain first call.
    """

    function: str
    why_new: str | None


def parse(message: str) -> CacheMiss | None:
    """Return the cache miss that a log message explains, or None if its wording is unknown."""
    if found := _NEVER_SEEN.search(message):
        function, remark = found[1], found[2].strip()
        if not remark:
            return CacheMiss(function, "")
        if _DEFINED_ANEW_REMARK in remark:
            return CacheMiss(function, _labels.DEFINED_ANEW)
        return None  # to call this a first call could hide a recompile
    if found := _SEEN_BEFORE.search(message):
        return CacheMiss(found[1], None)
    return None


def static_change(old: str, new: str) -> str:
    """Return the clause for a static argument with a new value."""
    return f"a static argument went from {old} to {new}"


def clause(detail: str) -> str | None:
    r"""Reword how two cache keys differ, or return None if JAX does not know.

    Under any heading but the two that are known here, JAX's own words are kept.

    >>> clause("different input types:\n  * at x, now f32[5] and before f32[8]")
    'argument `x` went from f32[8] to f32[5]'
    """
    differences = _DIFFERENCE.findall(detail)
    if differences and detail.startswith(_TYPES_HEADING):
        clauses = []
        for argument, new, old in differences[: _labels.MOST_ARGUMENTS_NAMED]:
            clauses.append(f"argument `{argument}` went from {old} to {new}")
        return " and ".join(clauses)
    if differences and detail.startswith(_TREES_HEADING):
        _, new, old = differences[0]
        return _tree_change(old.partition(", so ")[0], new)
    if UNEXPLAINED in detail:
        return None
    return " ".join(detail.split())


def _tree_change(old: str, new: str) -> str:
    # JAX keeps a static argument in its tree, as a node's metadata.
    if "metadata " in old and "metadata " in new:
        return static_change(_static_value(old), _static_value(new))
    return f"the structure of its arguments went from {old} to {new}"


def _static_value(node: str) -> str:
    """Return the 25 in "... with pytree metadata Static(val=25)"."""
    return re.sub(r"^Static\(val=(.*)\)$", r"\1", node.partition("metadata ")[2])
