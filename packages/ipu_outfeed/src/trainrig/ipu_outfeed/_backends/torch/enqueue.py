"""Enqueuing as a torch operator, for code that `torch.compile` traces.

An operator's arguments are tensors and plain values, so the sink and the spec travel as strings.
"""

from collections.abc import Sequence
from typing import Any

import torch

from ..._core import delivery
from ..._core.routes import Route, Sink, find_sink
from ..._core.tree import Spec
from .private import recomputing

# The compiler drops an operator that has no result, and may reorder two of them, unless each
# writes to the same tensor. An inference tensor could not be written outside inference mode.
with torch.inference_mode(mode=False):
    _token = torch.zeros((), device="cpu")

_specs_by_key: dict[str, Spec] = {}


@torch.library.custom_op("trainrig::outfeed", mutates_args=["token"])
def _outfeed(token: torch.Tensor, leaves: list[torch.Tensor], sink: str, spec: str) -> None:
    """Deliver one entry, each time that the compiled code runs."""
    destination = find_sink(sink)
    if destination is not None and not recomputing():
        delivery.deliver(Route(destination, _specs_by_key[spec]), leaves)


@_outfeed.register_fake
def _(token: torch.Tensor, leaves: list[torch.Tensor], sink: str, spec: str) -> None:
    """Deliver nothing while the compiler runs the operator on tensors without data."""


def _register_spec(spec: Spec) -> str:
    """Return a key under which the operator will find `spec`."""
    key = repr(spec)
    _specs_by_key[key] = spec
    return key


# The compiler then calls the function once as it traces, and does not look inside.
torch.compiler.assume_constant_result(_register_spec)


def enqueue_traced(sink: Sink, spec: Spec, leaves: Sequence[Any]) -> None:
    """Enqueue from code that `torch.compile` is tracing."""
    tensors = [torch.as_tensor(leaf).detach() for leaf in leaves]
    _outfeed(_token, tensors, sink.key, _register_spec(spec))
