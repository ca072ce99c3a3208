"""The arguments of a dispatched op, by name."""

import functools
from typing import Any

from . import torch_private
from .torch_private import Operator


def arguments_by_name(op: Operator, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """Name the arguments of one call. Those that were left at their defaults are absent.

    >>> import torch
    >>> arguments_by_name(torch.ops.aten.topk.default, ("scores", 2), {"sorted": False})
    {'self': 'scores', 'k': 2, 'sorted': False}
    """
    positional = dict(zip(_parameter_names(op), args, strict=False))
    return positional | kwargs


@functools.cache
def _parameter_names(op: Operator) -> list[str]:
    return [argument.name for argument in torch_private.op_arguments(op)]
