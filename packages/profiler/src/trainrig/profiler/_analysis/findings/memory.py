"""Findings about memory, from its rows: `memory_growth` and `out_of_memory`."""

from typing import Any

import numpy as np

from ..._render.wording import bytes_text
from .finding import Finding

# Memory grows if the steps' lowest level rises this often, goes on rising into the last half, and
# keeps this share of all its moves. A level that swings with the size of the batch does not.
_LEAST_RISES = 3
_NET_SHARE = 0.5
# It must also add this share of the peak in all, and this much; or the larger amount in each step.
_SHARE_OF_PEAK = 0.01
_LEAST_BYTES = 64 * 2**10
_BYTES_PER_STEP = 2**20

_GROWTH_ADVICE = (
    "Look for a list or a running total that keeps tensors, and with them their graphs: store "
    "loss.item() or x.detach()."
)
_FAILURE_ADVICE = (
    "Lower the batch size and accumulate gradients, checkpoint the largest holders, or use bf16."
)


def find_memory_faults(pools: list[dict[str, Any]]) -> list[Finding]:
    """Return the findings for the rows of the memory table."""
    findings = [_out_of_memory(pool) for pool in pools if pool["out_of_memory"]]
    return findings + [_growth(pool) for pool in pools if _grows(pool)]


def _grows(pool: dict[str, Any]) -> bool:
    moves = np.diff(pool["step_floor_bytes"])
    if np.count_nonzero(moves > 0) < _LEAST_RISES or moves[len(moves) // 2 :].sum() <= 0:
        return False
    if moves.sum() < _NET_SHARE * np.abs(moves).sum():
        return False
    least = max(_SHARE_OF_PEAK * pool["peak_bytes"], _LEAST_BYTES)
    return bool(moves.sum() >= least or moves.mean() >= _BYTES_PER_STEP)


def _largest(holders: list[dict[str, Any]]) -> str:
    if not holders:
        return ""
    first = holders[0]
    op = f" by `{first['op']}`" if first["op"] else ""
    return f"; the most, {bytes_text(first['bytes'])}, is from `{first['name']}`{op}"


def _growth(pool: dict[str, Any]) -> Finding:
    growth, holders = pool["growth_bytes_per_step"], pool["growth_holders"]
    message = (
        f"memory on {pool['name']} grows by {bytes_text(growth)} a step over "
        f"{len(pool['step_floor_bytes'])} steps{_largest(holders)}"
    )
    evidence = {"pool": pool["name"], "bytes_per_step": growth, "holders": holders}
    return Finding("memory_growth", message, _GROWTH_ADVICE, 0.0, evidence)


def _out_of_memory(pool: dict[str, Any]) -> Finding:
    first = pool["out_of_memory"][0]
    when = "" if first["step"] is None else f" in step {first['step']}"
    message = (
        f"{pool['name']} could not allocate {bytes_text(first['requested_bytes'])}{when}, with "
        f"{bytes_text(first['allocated_bytes'])} in use{_largest(first['holders'])}"
    )
    return Finding("out_of_memory", message, _FAILURE_ADVICE, 0.0, {"pool": pool["name"], **first})
