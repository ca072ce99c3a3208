"""Hands plain CPU tensors to the C kernel, with no copy and with nothing checked.

The shapes are those of `_shapes.with_four_axes`, and no size is 0.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ... import _cpu, _rule

FLOATS = (torch.float16, torch.bfloat16, torch.float32)

# The number by which the kernel knows each dtype, as in csrc/attention/attention.h.
ELEMENTS = {dtype: number for number, dtype in enumerate((*FLOATS, torch.bool))}

# The queries that a thread works on at a time, as in the same file.
_STRIP_ROWS = 64

# The fewest multiplications in one product that pay for waking another thread.
_WORK_PER_THREAD = 2**17

# With this many heads for each thread, an uneven share costs less than splitting heads would.
_ENOUGH_HEADS_PER_THREAD = 8


class Settings(NamedTuple):
    """All that a call needs apart from its tensors."""

    seed: int
    offset: int
    p: float
    causal: bool
    scale: float


def forward(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, settings: Settings
) -> Tensor:
    out = new_output(query, value)
    _run(query, key, value, bias, settings, _split_work(query, key), out=out)
    return out


def backward(
    out_grad: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None,
    settings: Settings,
    *,
    bias_needs_grad: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return the gradients of query, key, value and bias. The last is empty if it is not needed."""
    threads, parts = _split_work(query, key)
    query_grad, key_grad, value_grad = new_like(query), new_like(key), new_like(value)

    # Tasks never write to one place, so what several contribute to is summed here.
    key_terms, value_terms = key_grad, value_grad
    bias_terms = bias_target = None
    if parts > 1:
        key_terms = key.new_empty(parts, *key.shape, dtype=torch.float32)
        value_terms = value.new_empty(parts, *value.shape, dtype=torch.float32)
    if bias is not None and bias_needs_grad:
        rows = bias.shape[2]
        parts_per_row = parts if rows == 1 else 1
        terms_shape = (parts_per_row, *query.shape[:2], rows, key.shape[2])
        bias_terms = bias.new_zeros(terms_shape, dtype=torch.float32)
        bias_target = bias_terms.expand(parts, *query.shape[:3], key.shape[2])

    _run(
        query,
        key,
        value,
        bias,
        settings,
        (threads, parts),
        out_grad=out_grad,
        query_grad=query_grad,
        key_grad=key_terms,
        value_grad=value_terms,
        bias_grad=bias_target,
    )

    if parts > 1:
        key_grad.copy_(key_terms.sum(dim=0))
        value_grad.copy_(value_terms.sum(dim=0))
    if bias is None or bias_terms is None:
        return query_grad, key_grad, value_grad, query.new_empty(0)
    bias_grad = bias_terms.sum_to_size(1, *bias.shape).view(bias.shape).to(bias.dtype)
    return query_grad, key_grad, value_grad, bias_grad


def new_output(query: Tensor, value: Tensor) -> Tensor:
    """With dropout, torch's output is contiguous, and a model may count on that to call `view`."""
    return query.new_empty(*query.shape[:3], value.shape[3])


def new_like(tensor: Tensor) -> Tensor:
    """Return an empty tensor with contiguous rows, whose other axes lie in memory as `tensor`'s do.

    Models split their heads off with a transposed view. With this layout, joining the heads of a
    gradient takes no copy.
    """
    shape = tensor.shape
    steps = tensor.stride()[:3]
    order = [0, 1, 2]
    if 0 not in steps:  # an expanded axis has no place in memory
        order.sort(key=lambda axis: -steps[axis])
    return torch.empty_permuted(shape, [*order, 3], dtype=tensor.dtype, device=tensor.device)


def _split_work(query: Tensor, key: Tensor) -> tuple[int, int]:
    """Return how many threads to use, and into how many tasks to split each key head.

    Say there are 6 key heads in all and 4 threads. In 2 parts each, every thread gets 3 tasks.
    """
    batch, heads, queries, _ = query.shape
    _, key_heads, keys, _ = key.shape
    useful_threads = max(1, query.numel() * keys // _WORK_PER_THREAD)
    threads = min(torch.get_num_threads(), useful_threads)
    if batch * key_heads >= _ENOUGH_HEADS_PER_THREAD * threads:
        return threads, 1

    even_split = threads // math.gcd(batch * key_heads, threads)
    enough = _rule.ceil_div(_ENOUGH_HEADS_PER_THREAD * threads, batch * key_heads)
    strips = heads // key_heads * _rule.ceil_div(queries, _STRIP_ROWS)
    return threads, min(even_split, enough, strips)


def _run(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None,
    settings: Settings,
    split: tuple[int, int],
    **others: Tensor | None,
) -> None:
    batch, heads, queries, key_width = query.shape
    _, key_heads, keys, value_width = value.shape
    threads, parts = split
    if bias is not None:
        bias = bias.expand(batch, heads, queries, keys)
    tensors = {"query": query, "key": key, "value": value, "bias": bias, **others}
    _cpu.attend(
        sizes=(batch, heads, key_heads, queries, keys, key_width, value_width),
        parts=parts,
        threads=threads,
        scale=settings.scale,
        causal=settings.causal,
        seed=settings.seed,
        offset=settings.offset,
        threshold=_rule.threshold(settings.p),
        keep_scale=_rule.scale(settings.p),
        **{name: _operand(tensor) for name, tensor in tensors.items()},
    )


def _operand(tensor: Tensor | None) -> tuple[int, int, tuple[int, ...]] | None:
    """Return the address, the dtype's number, and five strides, the parts' first."""
    if tensor is None:
        return None
    strides = tensor.stride()
    if len(strides) == 4:
        strides = (0, *strides)
    return tensor.data_ptr(), ELEMENTS[tensor.dtype], strides
