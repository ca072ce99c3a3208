"""Drop-in modules, and `swap`, which puts them into an existing model."""

import warnings
from collections.abc import Callable
from typing import Any, TypeVar, cast

from torch import Tensor, fx, nn

from .. import _rule
from . import _functions
from ._functions import Seed

Model = TypeVar("Model", bound=nn.Module)


class _Seeded(nn.Module):
    p: float
    inplace: bool
    _drop: Callable[..., Tensor]

    def forward(self, input: Tensor, *, seed: Seed = None, offset: int = 0) -> Tensor:
        # torch.fx keeps only torch's own modules whole. Tracing into this one would fix its mode.
        tracer: Any = input.tracer if isinstance(input, fx.Proxy) else None
        if tracer and (name := tracer.path_of_module(self)):
            options = {"seed": seed, "offset": offset}
            return cast(Tensor, tracer.create_proxy("call_module", name, (input,), options))
        return self._drop(input, self.p, self.training, self.inplace, seed=seed, offset=offset)


def _with_deprecated_ranks(function: Callable[..., Tensor], spatial: int) -> Callable[..., Tensor]:
    """Extend `function` to the ranks that torch deprecates but runs, which existing models use."""
    axes, reading = ((0, 1), "(N, C, ...)") if spatial == 2 else ((0,), "(C, ...)")

    def drop(x: Tensor, p: float, training: bool, inplace: bool, seed: Seed, offset: int) -> Tensor:
        if not isinstance(x, Tensor) or x.dim() < len(axes) or x.dim() - spatial in (1, 2):
            return function(x, p, training, inplace, seed=seed, offset=offset)
        _functions.warn(
            f"Dropout{spatial}d reads a {x.dim()}-D input as {reading}, which torch deprecates; "
            "use the dropout module for that rank"
        )
        return _functions.drop(x, axes, p, training, inplace, seed, offset)

    return drop


class Dropout(_Seeded, nn.Dropout):
    """`torch.nn.Dropout` on our `dropout`. A call may pass `seed` and `offset`."""

    _drop = staticmethod(_functions.dropout)


class Dropout1d(_Seeded, nn.Dropout1d):
    """`torch.nn.Dropout1d` on our `dropout1d`. A call may pass `seed` and `offset`."""

    _drop = staticmethod(_functions.dropout1d)


class Dropout2d(_Seeded, nn.Dropout2d):
    """`torch.nn.Dropout2d` on our `dropout2d`. A call may pass `seed` and `offset`."""

    _drop = staticmethod(_with_deprecated_ranks(_functions.dropout2d, 2))


class Dropout3d(_Seeded, nn.Dropout3d):
    """`torch.nn.Dropout3d` on our `dropout3d`. A call may pass `seed` and `offset`."""

    _drop = staticmethod(_with_deprecated_ranks(_functions.dropout3d, 3))


class DropPath(_Seeded):
    """Stochastic depth: drops whole samples with probability `p` while training."""

    _drop = staticmethod(_functions.drop_path)

    def __init__(self, p: float = 0.5, inplace: bool = False) -> None:
        super().__init__()
        self.p = _rule.check_probability(p)
        self.inplace = inplace

    def extra_repr(self) -> str:
        return f"p={self.p}, inplace={self.inplace}"


_OURS: dict[type, type] = {
    nn.Dropout: Dropout,
    nn.Dropout1d: Dropout1d,
    nn.Dropout2d: Dropout2d,
    nn.Dropout3d: Dropout3d,
}


def swap(model: Model) -> Model:
    """Turn the model's `torch.nn` dropout modules into ours, in place, and return the model.

    Each module keeps its identity, settings, mode and hooks, and the state dict does not change.
    Subclasses and modules with a replaced `forward` are left alone, with a warning. Calls of
    `torch.nn.functional.dropout` and the dropout inside attention stay torch's.

    >>> model = swap(nn.Sequential(nn.Linear(4, 4), nn.Dropout(0.1)))
    >>> type(model[1]) is Dropout
    True
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"swap expected a torch.nn.Module, got {type(model).__name__}")
    found = {name: m for name, m in model.named_modules() if isinstance(m, tuple(_OURS))}
    for module in found.values():
        if type(module) in _OURS and "forward" not in vars(module):
            module.__class__ = _OURS[type(module)]
    if not found:
        warnings.warn(f"swap found no dropout module in {type(model).__name__}", stacklevel=2)
    elif left := [name for name, m in found.items() if not isinstance(m, tuple(_OURS.values()))]:
        warnings.warn(
            f"swap left {left} alone, since a subclass or a replaced `forward` may do something "
            "else; build them on the classes of the same names in trainrig.gpu_ops.torch",
            stacklevel=2,
        )
    return model
