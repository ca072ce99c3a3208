"""A linear layer on a dropped input, which does not save that input for the backward pass.

The weight's gradient needs the dropped values. They are computed again from the undropped ones,
which other layers often save anyway: LoRA's query, key and value adapters all read one tensor.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function_variadic
from torch.utils.checkpoint import checkpoint

from . import _functions, _private, _seeds, _traced
from ._functions import Seed


class Origin(NamedTuple):
    """The arguments of `dropout` that give a dropped tensor again."""

    x: Tensor
    p: float
    seed: int | Tensor
    offset: int


def dropout_linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    p: float = 0.5,
    training: bool = True,
    *,
    seed: Seed = None,
) -> Tensor:
    """Return `F.linear(dropout(x), weight, bias)`, without saving the dropped copy of `x`.

    The backward pass keeps `x` itself and the seed, and drops `x` again. That saves memory wherever
    `x` is kept anyway, or several layers read it. Autograd raises if `x` is overwritten before
    then.

    The copy is saved after all under `torch.func`, forward-mode derivatives, `torch.export` and
    `torch.jit.trace`, under `torch.compile` in torch 2.11, and for a jagged batch.

    Args:
        x: As in `dropout`, of shape (..., features).
        weight: As in `F.linear`.
        bias: As in `F.linear`.
        p: As in `dropout`.
        training: If False, drop nothing.
        seed: As in `dropout`.

    Raises:
        TypeError: As in `dropout`.
        ValueError: As in `dropout`.

    Examples:
        >>> dropout_linear(torch.ones(1, 4), torch.ones(2, 4), p=0.5, seed=0)
        tensor([[6., 6.]])
    """
    if has_torch_function_variadic(x, weight, bias):
        arguments = (x, weight, bias, p, training)
        result: Tensor = handle_torch_function(dropout_linear, arguments[:3], *arguments, seed=seed)
        return result
    dropped, origin = drop_repeatably(x, p, training, seed, offset=0)
    return linear(dropped, origin, weight, bias)


def drop_repeatably(
    x: Tensor, p: float, training: bool, seed: Seed, offset: int
) -> tuple[Tensor, Origin | None]:
    """Return `dropout(x)`, and its origin wherever `linear` has a use for one."""
    # In evaluation mode, this checks the arguments and does nothing else.
    _functions.dropout(x, p, training=False, seed=seed, offset=offset)
    if not (training and p and torch.is_grad_enabled() and _can_recompute(x)):
        return _functions.dropout(x, p, training, seed=seed, offset=offset), None

    if torch.compiler.is_compiling():
        # The compiler would merge a second dropout with the first, and save the result. A
        # checkpoint tells it to compute the result again.
        seed = _traced.draw_seed(x) if seed is None else seed
        options: dict[str, Any] = {"seed": seed, "offset": offset}
        return checkpoint(_functions.dropout, x, p, use_reentrant=False, **options), None

    if x.is_inference():  # autograd cannot save it
        return _functions.dropout(x, p, seed=seed, offset=offset), None
    if seed is None:
        is_direct = _private.can_bypass_dispatcher(x)
        seed = _seeds.draw_eagerly(x) if is_direct else _traced.draw_seed(x)
    elif isinstance(seed, Tensor):
        seed = seed.clone()  # the caller may advance its own before the backward pass
    return _functions.dropout(x, p, seed=seed, offset=offset), Origin(x, p, seed, offset)


def linear(dropped: Tensor, origin: Origin | None, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Return `F.linear(dropped, weight, bias)`, saving `origin`, if any, in place of `dropped`."""
    # With a frozen weight, torch's own layer saves no input.
    if origin is None or not weight.requires_grad:
        return F.linear(dropped, weight, bias)
    out: Tensor = RecomputingLinear.apply(dropped, weight, bias, *origin)  # type: ignore[no-untyped-call]
    return out


def _can_recompute(x: Tensor) -> bool:
    """Return whether torch can follow an autograd function of ours here."""
    is_transformed = _private.in_transform() or _private.in_forward_mode()
    return not (_traced.is_exporting() or is_transformed or x.is_nested)


class RecomputingLinear(torch.autograd.Function):
    """`F.linear` on a dropped tensor, whose gradient flows back through that tensor's own node."""

    @staticmethod
    def forward(
        ctx: Any, dropped: Tensor, weight: Tensor, bias: Tensor | None, x: Tensor, *mask: Any
    ) -> Tensor:
        ctx.mask = mask
        ctx.save_for_backward(x, weight)
        # Autograd forbids writing to a view that a function returns, and a batched product is one.
        return F.linear(dropped, weight, bias).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        p, seed, offset = ctx.mask
        input_needs_grad, _, bias_needs_grad = ctx.needs_input_grad[:3]

        # A weight may be a vector, whose output has no last axis.
        matrix = torch.atleast_2d(weight)
        outputs, features = matrix.shape
        rows = x.shape[:-1].numel()
        grad = grad.reshape(rows, outputs)

        # Under autocast, `grad` has the dtype of the forward product. Autograd converts each result
        # back to its input's.
        dropped = _functions.dropout(x, p, seed=seed, offset=offset).to(grad.dtype)
        weight_grad = (grad.T @ dropped.reshape(rows, features)).reshape(weight.shape)
        del dropped  # its memory can serve the next product
        input_grad = bias_grad = None
        if input_needs_grad:
            input_grad = (grad @ matrix.to(grad.dtype)).reshape(x.shape)
        if bias_needs_grad:
            # Autograd sums this down to the shape of the bias.
            bias_grad = grad.reshape(*x.shape[:-1], *weight.shape[:-1])
        return input_grad, weight_grad, bias_grad, None, None, None, None
