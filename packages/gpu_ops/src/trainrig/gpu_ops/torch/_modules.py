"""Drop-in modules, and `swap`, which puts them into an existing model."""

import warnings
from typing import TypeVar

from torch import Tensor, nn

from .. import _rule
from . import _functions
from ._functions import Seed

Model = TypeVar("Model", bound=nn.Module)


class Dropout(nn.Dropout):
    """`torch.nn.Dropout` on our `dropout`. A call may pass `seed` and `offset`."""

    def forward(self, input: Tensor, *, seed: Seed = None, offset: int = 0) -> Tensor:
        return _functions.dropout(
            input, self.p, self.training, self.inplace, seed=seed, offset=offset
        )


class Dropout1d(nn.Dropout1d):
    """`torch.nn.Dropout1d` on our `dropout1d`. A call may pass `seed` and `offset`."""

    def forward(self, input: Tensor, *, seed: Seed = None, offset: int = 0) -> Tensor:
        return _functions.dropout1d(
            input, self.p, self.training, self.inplace, seed=seed, offset=offset
        )


class Dropout2d(nn.Dropout2d):
    """`torch.nn.Dropout2d` on our `dropout2d`. A call may pass `seed` and `offset`."""

    def forward(self, input: Tensor, *, seed: Seed = None, offset: int = 0) -> Tensor:
        return _drop_channels(self, 2, input, seed, offset)


class Dropout3d(nn.Dropout3d):
    """`torch.nn.Dropout3d` on our `dropout3d`. A call may pass `seed` and `offset`."""

    def forward(self, input: Tensor, *, seed: Seed = None, offset: int = 0) -> Tensor:
        return _drop_channels(self, 3, input, seed, offset)


class DropPath(nn.Module):
    """Stochastic depth: drops whole samples with probability `p` while training."""

    def __init__(self, p: float = 0.5, inplace: bool = False) -> None:
        super().__init__()
        self.p = _rule.check_probability(p)
        self.inplace = inplace

    def forward(self, input: Tensor, *, seed: Seed = None, offset: int = 0) -> Tensor:
        return _functions.drop_path(
            input, self.p, self.training, self.inplace, seed=seed, offset=offset
        )

    def extra_repr(self) -> str:
        return f"p={self.p}, inplace={self.inplace}"


def _drop_channels(
    module: Dropout2d | Dropout3d, spatial: int, x: Tensor, seed: Seed, offset: int
) -> Tensor:
    settings = (module.p, module.training, module.inplace)
    # Existing models give these modules ranks that torch deprecates but still runs.
    axes, reading = ((0, 1), "(N, C, ...)") if spatial == 2 else ((0,), "(C, ...)")
    if isinstance(x, Tensor) and x.dim() >= len(axes) and x.dim() - spatial not in (1, 2):
        _functions.warn(
            f"Dropout{spatial}d reads a {x.dim()}-D input as {reading}, which torch deprecates; "
            "use the dropout module for that rank"
        )
        return _functions.drop(x, axes, *settings, seed, offset)
    function = _functions.dropout2d if spatial == 2 else _functions.dropout3d
    return function(x, *settings, seed=seed, offset=offset)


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
