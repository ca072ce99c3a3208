"""The operators `torch.ops.trainrig.attention` and `attention_backward`.

They take the tensors of `_shapes.with_four_axes`. They draw no seed, so they are pure functions,
which a compiler may repeat or move as it likes. The backward pass needs the inputs and nothing
else: neither the weights nor the output.

Exported programs store their names and the order of their arguments, so neither may change.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from ... import _checks, _cpu, _rule
from .. import _private, _seeds
from . import _kernel, _shapes, _unfused

# `seed_tensor`, if given, replaces `seed`. Both, and `offset`, are uint64 values held as int64.
_ARGUMENTS = (
    "Tensor query, Tensor key, Tensor value, Tensor? bias, Tensor? seed_tensor, SymInt seed, "
    "SymInt offset, float p, bool causal, float? scale"
)
_library = torch.library.Library("trainrig", "FRAGMENT")
_library.define(f"attention({_ARGUMENTS}) -> Tensor", tags=[torch.Tag.pt2_compliant_tag])
_library.define(
    f"attention_backward(Tensor out_grad, bool bias_needs_grad, {_ARGUMENTS}) "
    "-> (Tensor, Tensor, Tensor, Tensor)",
    tags=[torch.Tag.pt2_compliant_tag],
)
attention: Callable[..., Tensor] = torch.ops.trainrig.attention.default
attention_backward: Callable[..., tuple[Tensor, ...]] = (
    torch.ops.trainrig.attention_backward.default
)


def _run(query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None, *options: Any) -> Tensor:
    _check_tensors(query, key, value, bias)
    return _kernel.forward(query, key, value, bias, _settings(query, *options))


def _run_backward(
    out_grad: Tensor,
    bias_needs_grad: bool,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None,
    *options: Any,
) -> tuple[Tensor, ...]:
    _check_tensors(query, key, value, bias)
    out_shape = (*query.shape[:3], value.shape[3])
    if (out_grad.shape, out_grad.dtype) != (out_shape, query.dtype):
        raise ValueError(
            f"out_grad must be {query.dtype} of shape {out_shape}, as the output is; got "
            f"{out_grad.dtype} of shape {tuple(out_grad.shape)}"
        )
    settings = _settings(query, *options)
    return _kernel.backward(
        out_grad, query, key, value, bias, settings, bias_needs_grad=bias_needs_grad
    )


def _check_tensors(query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None) -> None:
    """An exported program skips the public function's checks, and the kernel trusts its input."""
    if not _cpu.is_native():
        raise RuntimeError(
            f"trainrig::attention needs the C extension, but the kernel is {_cpu.name!r}; "
            f"reinstall trainrig-gpu-ops with a C compiler, and leave {_cpu.VARIABLE} unset"
        )
    suits_kernel = (
        query.dim() == key.dim() == value.dim() == 4
        and query.dtype == key.dtype == value.dtype
        and query.dtype in _kernel.FLOATS
        and 0 not in (*query.shape, *key.shape, *value.shape)
        and key.shape[:3] == value.shape[:3]
        and (key.shape[0], key.shape[3]) == (query.shape[0], query.shape[3])
        and query.shape[1] % key.shape[1] == 0
    )
    if suits_kernel and bias is not None:
        suits_kernel = (
            bias.dim() == 4
            and bias.dtype in _kernel.ELEMENTS
            and _checks.broadcasts_to(bias.shape, (*query.shape[:3], key.shape[2]))
        )
    if not suits_kernel:
        given = [(tuple(t.shape), t.dtype) for t in (query, key, value, bias) if t is not None]
        raise ValueError(
            "trainrig::attention takes matching, non-empty tensors of four axes in float32, "
            f"bfloat16 or float16, got {given}; call scaled_dot_product_attention instead"
        )


def _settings(
    query: Tensor,
    seed_tensor: Tensor | None,
    seed: int,
    offset: int,
    p: float,
    causal: bool,
    scale: float | None,
) -> _kernel.Settings:
    if seed_tensor is not None:
        seed = int(_seeds.check_tensor(seed_tensor))
    if scale is None:
        scale = _unfused.default_scale(query)
    return _kernel.Settings(seed, offset, _checks.probability(p), causal, scale)


def _fake(query: Tensor, key: Tensor, value: Tensor, *_: object) -> Tensor:
    """Give a compiler the result's shape and layout, which must be those that `_kernel` gives."""
    return _kernel.new_output(query, value)


def _fake_backward(
    out_grad: Tensor,
    bias_needs_grad: bool,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None,
    *_: object,
) -> tuple[Tensor, ...]:
    bias_grad = query.new_empty(0)
    if bias is not None and bias_needs_grad:
        bias_grad = bias.new_empty(bias.shape)
    return _kernel.new_like(query), _kernel.new_like(key), _kernel.new_like(value), bias_grad


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    query, key, value, bias, seed_tensor, *ctx.constants = inputs
    # For the reasons of `_seeds.keep`, a real seed is copied, and a compiler's stand-in is saved.
    ctx.seed_copy = None
    if type(seed_tensor) is Tensor:
        ctx.seed_copy, seed_tensor = seed_tensor.clone(), None
    ctx.save_for_backward(query, key, value, bias, seed_tensor)


def _backward(ctx: Any, out_grad: Tensor) -> tuple[Tensor | None, ...]:
    needs_grad = ctx.needs_input_grad[:4]
    *tensors, saved_seed = ctx.saved_tensors
    seed_tensor = saved_seed if ctx.seed_copy is None else ctx.seed_copy
    arguments = (*tensors, seed_tensor, *ctx.constants)
    if torch.is_grad_enabled():  # create_graph=True, and the kernel has no second derivative
        grads = _differentiable_grads(out_grad, needs_grad, *arguments)
    else:
        bias_needs_grad = needs_grad[3]
        run = _run_backward if can_go_direct(out_grad, *tensors) else attention_backward
        all_grads = run(out_grad, bias_needs_grad, *arguments)
        grads = [grad if need else None for grad, need in zip(all_grads, needs_grad, strict=True)]
    return *grads, None, None, None, None, None, None


class SeededAttention(torch.autograd.Function):
    """The operator and its gradient without the dispatcher, for checked tensors."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        query, key, value, bias, *options = inputs
        out = _kernel.forward(query, key, value, bias, _settings(query, *options))
        _setup_context(ctx, inputs, out)
        return out

    backward = staticmethod(_backward)


def can_go_direct(*tensors: Tensor | None) -> bool:
    """Return whether a call may skip the dispatcher, which costs more than a small kernel does."""
    if torch.compiler.is_compiling():
        return False
    return all(tensor is None or _private.can_bypass_dispatcher(tensor) for tensor in tensors)


def _differentiable_grads(
    out_grad: Tensor, needs_grad: tuple[bool, ...], *arguments: Any
) -> list[Tensor | None]:
    """Return the gradients of query, key, value and bias, by way of the unfused function."""
    # One tensor may be both key and value, say. A view for each role keeps their gradients apart.
    inputs: list[Any] = [None if t is None else t.view_as(t) for t in arguments[:4]]
    query, key, value, bias = inputs
    settings = _settings(query, *arguments[4:])
    out = _unfused.attend(
        query,
        key,
        value,
        bias,
        _shapes.weights_shape(query, key, value, bias, grouped=True),
        p=settings.p,
        causal=settings.causal,
        scale=settings.scale,
        seed=settings.seed % _rule.LIMIT,
        offset=settings.offset % _rule.LIMIT,
    )
    wanted = [tensor for tensor, need in zip(inputs, needs_grad, strict=True) if need]
    grads = iter(torch.autograd.grad(out, wanted, out_grad, create_graph=True))
    return [next(grads) if need else None for need in needs_grad]


# Without these, torch's FlopCounterMode would count attention as free. Like its own formulas for
# fused attention, they take shapes, and count the products of the backward pass's recomputation.
@register_flop_formula(torch.ops.trainrig.attention)
def _flops(query: torch.Size, key: torch.Size, value: torch.Size, *_: Any, **__: Any) -> int:
    weights = math.prod(query[:3]) * key[2]
    return 2 * weights * (key[3] + value[3])


@register_flop_formula(torch.ops.trainrig.attention_backward)
def _backward_flops(*arguments: Any, **_: Any) -> int:
    query, key, value = arguments[2:5]
    weights: int = math.prod(query[:3]) * key[2]
    return int(2 * weights * (3 * key[3] + 2 * value[3]))


_library.impl("attention", _run, "CPU")
_library.impl("attention_backward", _run_backward, "CPU")
torch.library.register_fake("trainrig::attention", _fake, lib=_library)
torch.library.register_fake("trainrig::attention_backward", _fake_backward, lib=_library)
torch.library.register_autograd(
    "trainrig::attention", _backward, setup_context=_setup_context, lib=_library
)
