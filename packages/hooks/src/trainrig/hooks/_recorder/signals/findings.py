"""Findings for causes that `find_nan` cannot see from inside one step."""

import dataclasses

from torch import nn

from ..._core.stack import Phase
from ..._find_nan.finding import Finding, Link
from .growth_origin import forward_line
from .vitals import Vitals


def untraced_finding(model: nn.Module, vitals: Vitals, *, is_compiled: bool) -> Finding:
    """Return the finding for a step that fails as it runs, and is healthy op by op."""
    op = "compiled code" if is_compiled else "a fused kernel"
    phase: Phase = "forward" if vitals.bad_forward_passes else "backward"
    filename, lineno = forward_line(model)
    link = Link("NaN or Inf", op, "", phase, filename, lineno, "no op fails when run by itself")
    reached = "the loss or a buffer" if phase == "forward" else "the gradients"
    return Finding("", op, phase, filename, lineno, (link,), reached)


def with_root(root: Link, finding: Finding) -> Finding:
    """Return `finding` with an earlier cause at the head of its chain."""
    return dataclasses.replace(
        finding,
        module=root.module,
        op=root.op,
        phase=root.phase,
        filename=root.filename,
        lineno=root.lineno,
        chain=(root, *finding.chain),
        cure="lower the learning rate, and go back to weights from before they grew",
    )
