"""`scaled_dot_product_attention`, and the choice between the kernel and plain operations."""

import sys

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import handle_torch_function, has_torch_function

from ... import _checks, _cpu
from .. import _private, _seeds
from .._functions import Seed
from . import _kernel, _op, _shapes, _unfused


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    *,
    seed: Seed = None,
    offset: int = 0,
) -> Tensor:
    """As torch's function, with `dropout` on the weights, which are (..., queries, keys).

    On the CPU in float32, bfloat16 and float16, one kernel does it all, and the backward pass keeps
    only the inputs and the seed. Anything else gets the same mask from plain operations, which keep
    the weights; `attention_kernel` says which runs. `FlopCounterMode` counts either.

    The kernel does its sums and its softmax in float32, and a weight below 2**-100 of its row's
    largest counts as 0. It gives the same bits on every run with one CPU and thread count. Its
    working memory grows with the keys, and not with queries times keys. The exception is the
    gradient of an `attn_mask` with a row for each query, which briefly needs a float32 tensor of
    the weights' shape.

    Args:
        query: A dense tensor of (..., queries, width), with any strides.
        key: A tensor of (..., keys, width). The leading axes of all three broadcast.
        value: A tensor of (..., keys, any width).
        attn_mask: Booleans that are True where a query sees a key, a `CausalBias`, or numbers to
            add to the scores, in float32 or the query's dtype. Those may need a gradient.
        dropout_p: The probability of dropping a weight. At 0, torch's own function runs, unless
            both `attn_mask` and `is_causal` are given.
        is_causal: Let query `i` see only keys 0 to `i`. Unlike in torch, it may come with an
            `attn_mask`.
        scale: The factor for the scores. None means 1 / sqrt(width).
        enable_gqa: Allow fewer heads of keys and values than of queries.
        seed: As in `dropout`.
        offset: The number of the first weight.

    Returns:
        A tensor of (..., queries, the value's width), contiguous if the kernel made it. A query
            that sees no key gets zeros, and gradients of zero.

    Raises:
        TypeError: A tensor is nested or sparse, or the dtypes do not go together.
        ValueError: The shapes or devices do not go together, or a number is out of range.

    Examples:
        Here the 8 keys weigh the same, and each has a column of the values to itself.

        >>> query, key, value = torch.zeros(1, 4), torch.zeros(8, 4), torch.eye(8)
        >>> 8 * scaled_dot_product_attention(query, key, value, dropout_p=0.5, seed=0)
        tensor([[2., 0., 2., 2., 2., 2., 2., 2.]])
    """
    if attn_mask is not None:
        attn_mask = _with_values(attn_mask, query)
    tensors = (query, key, value, attn_mask)
    if has_torch_function(tensors):
        options = (dropout_p, is_causal, scale, enable_gqa)
        result: Tensor = handle_torch_function(
            scaled_dot_product_attention, tensors, *tensors, *options, seed=seed, offset=offset
        )
        return result

    p = _checks.probability(dropout_p, "dropout_p")
    if isinstance(seed, Tensor):
        _seeds.check_tensor(seed)
    elif seed is not None and not isinstance(seed, torch.SymInt):
        seed = _checks.uint64(seed, "seed")
    if p == 0 and not (is_causal and attn_mask is not None):
        return functional.scaled_dot_product_attention(
            *tensors, is_causal=is_causal, scale=scale, enable_gqa=enable_gqa
        )

    query, key, value = _autocast(query), _autocast(key), _autocast(value)
    bias = None if attn_mask is None else _autocast(attn_mask)
    shape = _shapes.weights_shape(query, key, value, bias, grouped=enable_gqa)
    if not isinstance(offset, torch.SymInt):
        offset = _checks.offset(offset, shape, range(len(shape)))
    if p == 0:
        seed = 0  # nothing is dropped, so the generator is left alone
    function = attend if why_not_fused(query, key, value, bias) is None else _unfused.attend
    return function(
        query, key, value, bias, shape, p=p, causal=is_causal, scale=scale, seed=seed, offset=offset
    )


def attention_kernel(query: Tensor | None = None) -> str:
    """Return the name of what runs attention with dropout on `query`.

    | Name | Where it runs |
    |---|---|
    | `avx512_bf16` | bfloat16 tensors, on CPUs with AVX-512's bfloat16 instructions |
    | `avx512` | CPUs with AVX-512 F, BW, DQ and VL |
    | `avx2` | other x86-64 CPUs with AVX2, FMA and F16C |
    | `portable` | other CPUs, in C |
    | `unfused` | anywhere, as plain torch operations that store the weights |

    `avx512_bf16` rounds each product's factors to bfloat16. `unfused` serves float64, CUDA, a
    `DTensor` or another wrapping subclass, `torch.func`, forward-mode and second derivatives, and
    an install without the C extension.

    Args:
        query: A tensor like the one that attention will get. None stands for bfloat16 on the CPU.

    Examples:
        >>> attention_kernel(torch.ones(2, 2, dtype=torch.float64))
        'unfused'
    """
    if query is None:
        query = torch.ones(1, 1, dtype=torch.bfloat16, device="cpu")
    query = _autocast(query)
    if why_not_fused(query, query, query, bias=None) is not None:
        return "unfused"
    if _cpu.attention_name == "avx512_bf16" and query.dtype != torch.bfloat16:
        return "avx512"
    return _cpu.attention_name


def why_not_fused(query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None) -> str | None:
    """Return what keeps the kernel from taking these checked tensors, or None if it can."""
    if not query.is_cpu:
        return "the fused kernel runs only on the CPU"
    if query.dtype not in _kernel.FLOATS:
        return f"the fused kernel does not take {query.dtype}"
    if not _cpu.is_native():
        return "the C extension is not in use"
    if query.numel() == 0 or key.numel() == 0 or value.numel() == 0:
        return "a tensor is empty"
    if _private.in_transform() or _private.in_forward_mode():
        return "under torch.func or forward-mode differentiation"
    # Such a subclass would not know our operator.
    for tensor in (query, key, value, bias):
        if _private.wraps_other_tensors(tensor):
            return "a tensor is a subclass that wraps others"
    return None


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
    """Run the kernel on checked tensors that it takes, whose weights have `shape`."""
    tensors = _shapes.with_four_axes(query, key, value, bias, shape)
    direct = _op.can_go_direct(*tensors)
    if seed is None:
        seed = _seeds.draw_eagerly(query) if direct else _seeds.draw_traced(query)
    seeds = (seed, 0) if isinstance(seed, Tensor) else (None, _seeds.as_int64(seed))
    run = _private.bare_apply(_op.SeededAttention) if direct else _op.attention
    out = run(*tensors, *seeds, _seeds.as_int64(offset), p, causal, scale)

    if query.dim() == 4 and query.shape == out.shape and len(shape) == 4:
        return out
    return out.view(*shape[:-1], value.shape[-1])


def _with_values(mask: Tensor, query: Tensor) -> Tensor:
    """Spell out a `CausalBias`, whose memory is uninitialised. Return any other mask as it is."""
    if type(mask) is Tensor:
        return mask
    module = sys.modules.get("torch.nn.attention.bias")  # which is slow to import
    if module is None or not isinstance(mask, module.CausalBias):
        return mask
    queries, keys = mask.seq_len_q, mask.seq_len_kv
    diagonal = keys - queries if mask.variant == module.CausalVariant.LOWER_RIGHT else 0
    return torch.ones(queries, keys, dtype=torch.bool, device=query.device).tril(diagonal)


def _autocast(tensor: Tensor) -> Tensor:
    """Narrow a tensor as autocast does for torch's own attention."""
    if not isinstance(tensor, Tensor) or tensor.dtype not in _kernel.FLOATS:
        return tensor
    device = tensor.device.type
    if device in ("cpu", "cuda") and torch.is_autocast_enabled(device):
        return tensor.to(torch.get_autocast_dtype(device))
    return tensor
