"""Enqueuing as a torch operator, for code that `torch.compile` traces."""

from collections.abc import Sequence
from typing import Any

import torch

from . import _queue, _staging, _tree
from ._block import Route

# The compiler drops an operator that has no result, and may reorder two of them, unless each
# writes to the same tensor. An inference tensor could not be written outside inference mode.
with torch.inference_mode(False):
    _token = torch.zeros((), device="cpu")
_specs: dict[str, _tree.Spec] = {}


@torch.library.custom_op("trainrig::outfeed", mutates_args=["token"])
def _outfeed(token: torch.Tensor, leaves: list[torch.Tensor], sink: str, spec: str) -> None:
    _staging.deliver(Route(_queue.by_key.get(sink, sink), _specs[spec]), leaves)


@_outfeed.register_fake
def _(token: torch.Tensor, leaves: list[torch.Tensor], sink: str, spec: str) -> None:
    return None


def _name_spec(spec: _tree.Spec) -> str:
    _specs[repr(spec)] = spec
    return repr(spec)


torch.compiler.assume_constant_result(_name_spec)


def stage(sink: Any, spec: _tree.Spec, leaves: Sequence[Any]) -> None:
    """Enqueue from code that `torch.compile` is tracing."""
    tensors = [torch.as_tensor(leaf).detach() for leaf in leaves]
    _outfeed(_token, tensors, sink if isinstance(sink, str) else sink._key, _name_spec(spec))
