"""For each of torch's dropout operators: whether a call drops, whether we can serve it, and how.

A call that torch would refuse is left to torch, so that the error is the one that users know.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ... import _cpu, _memory
from .. import _attention, _functions, _shards
from .._launch import DTYPES
from .._private import in_forward_mode, in_transform
from . import _private

_INVALID = "the arguments are not valid"


class Call(NamedTuple):
    """A call that has something to drop."""

    tensor: Tensor  # the input, or attention's query
    # Our version of the call, which takes the keyword `seed`; or the reason why there is none.
    ours: Callable[..., Tensor] | str


# Takes an operator's arguments. Returns None if the call drops nothing, as in evaluation mode.
Route = Callable[..., Call | None]


def _route_dropout(
    x: Tensor, p: float, train: bool, *, by_channel: bool = False, inplace: bool = False
) -> Call | None:
    if not train or p == 0:
        return None
    why_not_this_kind = _why_not_sharded if _shards.is_dtensor(x) else _why_not_ordinary
    if reason := why_not_this_kind(x) or _why_not_dropout(x, inplace=inplace):
        return Call(x, reason)
    if not 0 < p <= 1 or (by_channel and x.dim() < 2):
        return Call(x, _INVALID)
    axes = (0, 1) if by_channel else tuple(range(x.dim()))
    return Call(x, functools.partial(_functions.drop, x, axes, p, train, inplace, offset=0))


def _route_alpha_dropout(x: Tensor, p: float, train: bool) -> Call | None:
    if not train or p == 0:
        return None
    return Call(x, "there is no seeded alpha dropout")


def _route_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Call | None:
    if dropout_p == 0:  # torch's own kernel is fused then
        return None
    tensors = (query, key, value, attn_mask)
    for tensor in tensors:
        if tensor is not None and (reason := _why_not_ordinary(tensor)):
            return Call(query, reason)
    if not 0 < dropout_p <= 1 or (is_causal and attn_mask is not None):
        return Call(query, _INVALID)
    try:
        shape = _attention.weights_shape(*tensors, grouped=enable_gqa)
    except (TypeError, ValueError):
        return Call(query, _INVALID)
    if reason := _attention.why_not_fused(*tensors):
        return Call(query, reason)
    options: dict[str, Any] = {"p": dropout_p, "causal": is_causal, "scale": scale, "offset": 0}
    return Call(query, functools.partial(_attention.attend, *tensors, shape, **options))


def _why_not_ordinary(tensor: Tensor) -> str | None:
    """Return what makes a tensor, or the way in which it is used, more than our kernels take."""
    if in_transform():
        return "under torch.func"
    if tensor.is_nested or tensor.layout != torch.strided:
        return "the tensor is nested or sparse"
    if _private.is_plain(tensor) or _private.is_being_compiled(tensor):
        return None
    if torch.compiler.is_exporting():
        return "an exported program keeps torch's operators"
    return f"the tensor is a {type(tensor).__name__} with dispatch rules of its own"


def _why_not_sharded(x: Tensor) -> str | None:
    """The same for a `DTensor`, whose dropout is ours in plain eager code."""
    if in_transform() or in_forward_mode():
        return "a DTensor under torch.func or forward-mode differentiation"
    if _private.in_compiler() or torch.compiler.is_exporting():
        return "a DTensor under torch.compile or torch.export"
    return None


def _why_not_dropout(x: Tensor, *, inplace: bool) -> str | None:
    if x.dtype not in DTYPES:
        return f"the kernel does not take {x.dtype}"
    if x.is_cpu and not _cpu.is_native():  # the NumPy kernel is slower than torch's
        return "the C extension is not in use"
    if inplace and not x.is_contiguous() and _memory.overlaps_itself(x.shape, x.stride(), 1):
        return _INVALID
    return None


# By the name of the `aten` operator. `dropout1d`, `dropout2d` and `dropout3d` all come to
# `feature_dropout`, and a trailing underscore means in place.
ROUTES: dict[str, Route] = {
    "dropout": _route_dropout,
    "dropout_": functools.partial(_route_dropout, inplace=True),
    "feature_dropout": functools.partial(_route_dropout, by_channel=True),
    "feature_dropout_": functools.partial(_route_dropout, by_channel=True, inplace=True),
    "alpha_dropout": _route_alpha_dropout,
    "alpha_dropout_": _route_alpha_dropout,
    "feature_alpha_dropout": _route_alpha_dropout,
    "feature_alpha_dropout_": _route_alpha_dropout,
    "scaled_dot_product_attention": _route_attention,
}
