"""Attention in plain operations, which keep all the weights for the backward pass.

It has the kernel's mask, runs on any device and in float64, and has derivatives of every order.
"""

import math

import torch
from torch import Tensor

from .. import _shards
from .._functions import Seed, dropout
from ._shapes import repeat_heads


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None,
    shape: tuple[int, ...],
    *,
    p: float,
    causal: bool,
    scale: float | None,
    seed: Seed,
    offset: int,
) -> Tensor:
    """Return the attention of checked tensors whose weights have `shape`."""
    dtype = query.dtype
    wide = torch.promote_types(dtype, torch.float32)
    query, key, value = query.to(wide), key.to(wide), value.to(wide)
    if len(shape) > 2:
        key, value = repeat_heads(key, shape[-3]), repeat_heads(value, shape[-3])
    if scale is None:
        scale = default_scale(query)

    # Autocast would narrow the products again. It does not know the meta device.
    with torch.autocast("cuda" if query.is_cuda else "cpu", enabled=False):
        scores = (query @ key.mT * scale).expand(shape)
        if bias is not None:
            if bias.dtype == torch.bool:
                bias = torch.where(bias, 0.0, -math.inf).to(wide)
            scores = scores + _shards.alongside(bias, scores)
        if causal:
            seen = torch.ones(shape[-2:], dtype=torch.bool, device=query.device).tril()
            scores = scores.masked_fill(_shards.alongside(~seen, scores), -math.inf)

        # The softmax of a row of -inf is NaN, in its gradient too.
        sees_nothing = scores.isneginf().all(dim=-1, keepdim=True)
        weights = scores.masked_fill(sees_nothing, 0).softmax(dim=-1).masked_fill(sees_nothing, 0)
        out = dropout(weights, p, seed=seed, offset=offset) @ value
    return out.to(dtype)


def default_scale(query: Tensor) -> float:
    """Return 1 / sqrt(width). With a width of 0 every product is 0, and any finite scale does."""
    return 1 / math.sqrt(max(query.shape[-1], 1))
