"""Checks attention's tensors, and brings them to the four axes that the kernel takes."""

import math

import torch
from torch import Tensor

from ... import _checks
from .._launch import DTYPES


def weights_shape(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, *, grouped: bool
) -> tuple[int, ...]:
    """Refuse tensors that do not go together. Return (..., queries, keys), the weights' shape.

    With `grouped`, the keys and values may have fewer heads than the queries.
    """
    for name, tensor in (("query", query), ("key", key), ("value", value)):
        _check_dense(tensor, name, query)
        if tensor.dtype not in DTYPES:
            raise _checks.dtype_error(f"a {name} of {tensor.dtype}")
        if tensor.dtype != query.dtype:
            raise TypeError(f"{name} is {tensor.dtype} but query is {query.dtype}; convert one")
        if tensor.dim() < (3 if grouped else 2):
            expected = "(..., heads, length, width)" if grouped else "(..., length, width)"
            raise ValueError(f"{name} must be {expected}, got shape {tuple(tensor.shape)}")
    if key.shape[-1] != query.shape[-1] or key.shape[-2] != value.shape[-2]:
        raise ValueError(
            "key must have query's width and value's length, which are the last axis and the one "
            f"before it; got {_describe(query, key, value)}"
        )

    leading = _leading_shape(query, key, value, grouped=grouped)
    shape = (*leading, query.shape[-2], key.shape[-2])
    if bias is not None:
        _check_bias(bias, query, shape)
    return shape


def with_four_axes(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, shape: tuple[int, ...]
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """Return the tensors as (batch, heads, rows, columns), given the weights' shape.

    The keys and values get one number of heads, which divides the queries'. The bias keeps its axes
    of size 1. Nothing is copied, unless several batch axes cannot be viewed as one, or the keys and
    values differ in their groups.
    """
    batch_shape = shape[:-3]
    heads = _heads(shape)
    key_heads = _heads(key.shape)
    if key_heads != _heads(value.shape):
        key_heads = heads
        key, value = repeat_heads(key, heads), repeat_heads(value, heads)
    if bias is not None:
        bias = bias[(None,) * max(0, 4 - bias.dim())]
        bias_batch_shape = (1,) if math.prod(bias.shape[:-3]) == 1 else batch_shape
        bias = _merge_batch_axes(bias, bias_batch_shape, bias.shape[-3])
    return (
        _merge_batch_axes(query, batch_shape, heads),
        _merge_batch_axes(key, batch_shape, key_heads),
        _merge_batch_axes(value, batch_shape, key_heads),
        bias,
    )


def repeat_heads(tensor: Tensor, heads: int) -> Tensor:
    """Give each query head a copy of its group's keys or values. One head is left to broadcast."""
    own_heads = _heads(tensor.shape)
    if own_heads == 1 or own_heads == heads:
        return tensor
    return tensor.repeat_interleave(heads // own_heads, dim=-3)


def _heads(shape: tuple[int, ...]) -> int:
    return shape[-3] if len(shape) > 2 else 1


def _merge_batch_axes(tensor: Tensor, batch_shape: tuple[int, ...], heads: int) -> Tensor:
    one_item = (heads, *tensor.shape[-2:])
    merged = (math.prod(batch_shape), *one_item)
    if tensor.dim() == 4 and tensor.shape == merged:
        return tensor
    missing_axes = max(0, tensor.dim() - 3 - len(batch_shape))
    return tensor.expand(*(1,) * missing_axes, *batch_shape, *one_item).reshape(merged)


def _leading_shape(query: Tensor, key: Tensor, value: Tensor, *, grouped: bool) -> list[int]:
    """Broadcast all but the last two axes."""
    rank = max(query.dim(), key.dim(), value.dim()) - 2
    leading = [1] * rank
    for tensor in (query, key, value):
        sizes = [1] * (rank + 2 - tensor.dim()) + list(tensor.shape[:-2])
        if grouped:
            if sizes[-1] == 0 or query.shape[-3] % sizes[-1] != 0:
                raise ValueError(
                    "with enable_gqa, the heads of key and value must divide those of query; got "
                    + _describe(query, key, value)
                )
            sizes[-1] = query.shape[-3]
        for axis, size in enumerate(sizes):
            if leading[axis] == 1:
                leading[axis] = size
            elif size != 1 and size != leading[axis]:
                raise ValueError(
                    f"the batch and head axes do not broadcast: {_describe(query, key, value)}; "
                    "for grouped queries, pass enable_gqa=True"
                )
    return leading


def _check_bias(bias: Tensor, query: Tensor, shape: tuple[int, ...]) -> None:
    _check_dense(bias, "attn_mask", query)
    if bias.dtype not in (torch.bool, torch.float32, query.dtype):
        raise TypeError(
            f"attn_mask must be bool, float32 or query's {query.dtype}, got {bias.dtype}; "
            "for a mask of ones and zeros, pass attn_mask.bool()"
        )
    if not _checks.broadcasts_to(bias.shape, shape):
        raise ValueError(
            f"attn_mask of shape {tuple(bias.shape)} does not broadcast to the weights' shape "
            f"{shape}; for a mask of padding, pass one of shape (batch, 1, 1, keys)"
        )


def _check_dense(tensor: Tensor, name: str, query: Tensor) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a torch.Tensor, got {type(tensor).__name__}")
    if tensor.is_nested or tensor.layout != torch.strided:
        kind = "nested" if tensor.is_nested else tensor.layout
        raise TypeError(f"{name} must be dense, got a {kind} tensor; use torch's attention here")
    if tensor.device != query.device:
        raise ValueError(f"{name} is on {tensor.device} but query is on {query.device}; move one")


def _describe(query: Tensor, key: Tensor, value: Tensor) -> str:
    return f"query {tuple(query.shape)}, key {tuple(key.shape)}, value {tuple(value.shape)}"
