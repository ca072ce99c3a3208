"""Drop-in modules, and `swap`, which puts them into an existing model.

Four of the modules extend torch's own and add no state. So `isinstance(module, nn.Dropout)` still
holds, and `swap` has only to change a module's class.
"""

import warnings
from collections.abc import Callable
from typing import Any, TypeVar, cast

from torch import Tensor, fx, nn

from .. import _checks
from . import _functions
from ._functions import Seed

Model = TypeVar("Model", bound=nn.Module)


class _Seeded(nn.Module):
    """The `forward` of all our modules, each of which sets `_drop` to its function."""

    p: float
    inplace: bool
    _drop: Callable[..., Tensor]

    def forward(self, input: Tensor, *, seed: Seed = None, offset: int = 0) -> Tensor:
        # torch.fx keeps only torch's own modules whole. Tracing into this one would freeze
        # `training` into the graph, so that `eval()` no longer stopped the dropping.
        if isinstance(input, fx.Proxy):
            tracer: Any = input.tracer
            path = tracer.path_of_module(self)
            if path:  # empty if this module is the whole model, which has to be traced into
                options = {"seed": seed, "offset": offset}
                return cast(Tensor, tracer.create_proxy("call_module", path, (input,), options))
        return self._drop(input, self.p, self.training, self.inplace, seed=seed, offset=offset)


def _with_deprecated_ranks(
    function: Callable[..., Tensor], *, spatial: int, axes: tuple[int, ...], reading: str
) -> Callable[..., Tensor]:
    """Extend `function` to the ranks that torch deprecates but runs, which existing models use.

    Say a model has `nn.Dropout2d` after a linear layer. torch warns, and reads that (N, C) input as
    channels of one element each. Our `dropout2d` refuses it, but the swapped model has to run.

    At such a rank, `axes` number the units, and the warning describes that as `reading`.
    """
    supported_ranks = (spatial + 1, spatial + 2)  # without and with a batch axis

    def drop(x: Tensor, p: float, training: bool, inplace: bool, seed: Seed, offset: int) -> Tensor:
        # `function` also gets what even torch refuses, since it has the words for that.
        if not isinstance(x, Tensor) or x.dim() in supported_ranks or x.dim() < len(axes):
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

    _drop = staticmethod(
        _with_deprecated_ranks(_functions.dropout2d, spatial=2, axes=(0, 1), reading="(N, C, ...)")
    )


class Dropout3d(_Seeded, nn.Dropout3d):
    """`torch.nn.Dropout3d` on our `dropout3d`. A call may pass `seed` and `offset`."""

    _drop = staticmethod(
        _with_deprecated_ranks(_functions.dropout3d, spatial=3, axes=(0,), reading="(C, ...)")
    )


class DropPath(_Seeded):
    """Stochastic depth: drops whole samples with probability `p` while training."""

    _drop = staticmethod(_functions.drop_path)

    def __init__(self, p: float = 0.5, inplace: bool = False) -> None:
        super().__init__()
        self.p = _checks.probability(p)
        self.inplace = inplace

    def extra_repr(self) -> str:
        return f"p={self.p}, inplace={self.inplace}"


# Each of torch's classes, and the one of ours that `swap` gives its instances.
_REPLACEMENTS: dict[type, type] = {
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

    found_any = False
    left_alone = []
    for name, module in model.named_modules():
        if not isinstance(module, tuple(_REPLACEMENTS)):
            continue
        found_any = True
        if type(module) in _REPLACEMENTS and "forward" not in vars(module):
            module.__class__ = _REPLACEMENTS[type(module)]
        elif not isinstance(module, tuple(_REPLACEMENTS.values())):  # ours need no swapping
            left_alone.append(name)

    if not found_any:
        warnings.warn(f"swap found no dropout module in {type(model).__name__}", stacklevel=2)
    elif left_alone:
        warnings.warn(
            f"swap left {left_alone} alone, since a subclass or a replaced `forward` may do "
            "something else; build them on the classes of the same names in trainrig.gpu_ops.torch",
            stacklevel=2,
        )
    return model
