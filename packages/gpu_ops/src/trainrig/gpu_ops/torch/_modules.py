"""Drop-in modules, and `swap`, which puts them into an existing model.

Four of the modules extend torch's own and add no state. So `isinstance(module, nn.Dropout)` still
holds, and `swap` has only to change a module's class.

A swapped model has to go wherever the original went. Where our kernel cannot follow, as into
TorchScript or onto a sparse tensor, a module that was given no seed runs torch's dropout instead.
"""

import warnings
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn

from .. import _checks
from . import _functions, _private, _unreached
from ._functions import Seed

Model = TypeVar("Model", bound=nn.Module)


class _Seeded(nn.Module):
    """The `forward` of all our modules.

    Each sets `_drop` to its function, and `_torch_forward` to the same layer in torch's operations.
    """

    p: float
    inplace: bool
    _drop: Callable[..., Tensor]
    _torch_forward: Callable[..., Tensor]

    def forward(self, input: Tensor, *, seed: Seed = None, offset: int = 0) -> Tensor:
        """Drop from `input` in training mode. `seed` and `offset` are as in `dropout`."""
        if isinstance(input, fx.Proxy) and (node := self._fx_node(input, seed, offset)) is not None:
            return node
        try:
            return self._drop(input, self.p, self.training, self.inplace, seed=seed, offset=offset)
        except Exception as error:
            if seed is not None or offset != 0 or not _is_refusal(error, input):
                raise
            return self._run_torchs(input, error)

    def _run_torchs(self, input: Tensor, refusal: Exception) -> Tensor:
        """Run torch's dropout on an input that ours refused."""
        # `torch.ao.quantization.convert` has made every `nn.Dropout` of such a model the identity.
        if isinstance(self, nn.Dropout) and isinstance(input, Tensor) and input.is_quantized:
            return input
        try:
            out = self._torch_forward(input)
        except Exception as error:
            raise refusal from error
        if self.training:
            _warn_of_torchs_masks(f"on this {type(input).__name__}", *refusal.args[:1])
        return out

    def _fx_node(self, input: fx.Proxy, seed: Seed, offset: int) -> Tensor | None:
        """Record the call as one node, unless this module is the whole model.

        torch.fx keeps only torch's own modules whole. Tracing into this one would freeze
        `training` into the graph, so that `eval()` no longer stopped the dropping.
        """
        tracer: Any = input.tracer
        path = tracer.path_of_module(self)
        # The node would run a subclass's whole `forward`, of which this call is only a part.
        if not path or type(self).forward is not _Seeded.forward:
            return None
        options = {"seed": seed, "offset": offset}
        is_like_torchs = isinstance(self, nn.Dropout) and seed is None and offset == 0
        if is_like_torchs and _private.is_quantizing(tracer):
            _warn_of_torchs_masks("in a model prepared for quantization")
            path, options = f"{path}._torch_module", {}
        return cast(Tensor, tracer.create_proxy("call_module", path, (input,), options))

    def __prepare_scriptable__(self) -> nn.Module:
        """Give `torch.jit.script` a `forward` that it can compile, and that is the same in Python.

        Were this to return another module, torch would put that into the original model too.
        """
        if type(self).forward is _Seeded.forward and "forward" not in vars(self):
            vars(self)["forward"] = self._scriptable_forward
        if self.training:
            _warn_of_torchs_masks("in a scripted model")
        return self

    # TorchScript allows no default for a keyword-only argument.
    def _scriptable_forward(
        self, input: Tensor, seed: int | None = None, offset: int = 0
    ) -> Tensor:
        if torch.jit.is_scripting():  # type: ignore[attr-defined]
            if self.training and (seed is not None or offset != 0):
                raise ValueError(
                    "a scripted dropout is torch's, and takes no seed; use torch.export"
                )
            return self._torch_forward(input)
        else:  # TorchScript skips this branch, and would try to compile what follows a `return`
            return _Seeded.forward(self, input, seed=seed, offset=offset)

    def __getstate__(self) -> dict[str, Any]:
        state: dict[str, Any] = super().__getstate__()  # type: ignore[no-untyped-call]
        if state.get("forward") == self._scriptable_forward:
            del state["forward"]
        return state


def _is_refusal(error: Exception, input: object) -> bool:
    """Return whether an error says that our dropout does not serve this kind of input."""
    # A subclass or wrapper that knows only torch's functions may turn ours away with any error.
    is_foreign = type(input) not in (Tensor, nn.Parameter)
    return is_foreign or isinstance(error, (TypeError, NotImplementedError))


@_private.runs_while_compiling
def _warn_of_torchs_masks(where: str, reason: object = None) -> None:
    message = f"trainrig's dropout modules run torch's own dropout {where}"
    if reason is not None:
        message += f" ({reason})"
    # Placed at this line, Python shows each text once, however many layers have it to say.
    warnings.warn(message, stacklevel=1)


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
    """A subclass of `torch.nn.Dropout` that runs `dropout`. A call may pass `seed` and `offset`.

    Where the kernel cannot follow, these modules run torch's dropout, with torch's masks, and warn
    in training mode. A call that passes `seed` or `offset` is refused there instead.

    | Where | What happens |
    |---|---|
    | `torch.jit.script` | The scripted model has only torch's operators. The original stays. |
    | FX quantization | The prepared model has `nn.Dropout` in place of `Dropout`. |
    | ONNX export in training mode | The file has ONNX's `Dropout`. |
    | other devices, layouts and tensor subclasses | torch's dropout runs, if it takes them. |

    `Dropout` returns a quantized tensor as it is, with no warning, as a converted model does.

    Attributes:
        p: The probability of dropping. The constructor's first argument, 0.5 by default.
        inplace: Whether to write to the input. Its second argument, False by default.
    """

    _drop = staticmethod(_functions.dropout)

    def _torch_forward(self, input: Tensor) -> Tensor:
        return F.dropout(input, self.p, self.training, self.inplace)

    __jit_unused_properties__ = ("_torch_module",)

    @property
    def _torch_module(self) -> nn.Module:
        """A new `nn.Dropout`, since quantization recognises that class and no subclass of it."""
        return nn.Dropout(self.p, self.inplace).train(self.training)


class Dropout1d(_Seeded, nn.Dropout1d):
    """As `Dropout`, but a subclass of `torch.nn.Dropout1d` that runs `dropout1d`."""

    _drop = staticmethod(_functions.dropout1d)

    def _torch_forward(self, input: Tensor) -> Tensor:
        return F.dropout1d(input, self.p, self.training, self.inplace)


class Dropout2d(_Seeded, nn.Dropout2d):
    """As `Dropout`, but a subclass of `torch.nn.Dropout2d` that runs `dropout2d`.

    It also takes the ranks that torch deprecates, reads them as torch does, and warns.
    """

    _drop = staticmethod(
        _with_deprecated_ranks(_functions.dropout2d, spatial=2, axes=(0, 1), reading="(N, C, ...)")
    )

    def _torch_forward(self, input: Tensor) -> Tensor:
        return F.dropout2d(input, self.p, self.training, self.inplace)


class Dropout3d(_Seeded, nn.Dropout3d):
    """As `Dropout`, but a subclass of `torch.nn.Dropout3d` that runs `dropout3d`.

    It also takes the ranks that torch deprecates, reads them as torch does, and warns.
    """

    _drop = staticmethod(
        _with_deprecated_ranks(_functions.dropout3d, spatial=3, axes=(0,), reading="(C, ...)")
    )

    def _torch_forward(self, input: Tensor) -> Tensor:
        return F.dropout3d(input, self.p, self.training, self.inplace)


class DropPath(_Seeded):
    """Stochastic depth: as `Dropout`, but runs `drop_path`, which drops whole samples.

    Attributes:
        p: The probability of dropping a sample.
        inplace: Whether to write to the input.
    """

    _drop = staticmethod(_functions.drop_path)

    def __init__(self, p: float = 0.5, inplace: bool = False) -> None:
        super().__init__()
        self.p = _checks.probability(p)
        self.inplace = inplace

    def _torch_forward(self, input: Tensor) -> Tensor:
        if not self.training:
            return input
        samples = [input.size(0)] + [1] * (input.dim() - 1)
        factors = F.dropout(input.new_ones(samples), self.p)
        return input.mul_(factors) if self.inplace else input * factors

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
    """Turn the model's `torch.nn` dropout modules into this package's, in place.

    Each module keeps its identity, settings, mode and hooks, and the state dict does not change.

    A warning names what stays torch's: subclasses, modules with a replaced `forward`, calls of
    `F.dropout`, and the dropout inside attention or `nn.LSTM`. `swap` does not run the model. It
    reads each module's rates, and the code of its `forward` and of the methods and functions in the
    same file that this names. A call elsewhere goes unreported. `enable` reaches all of those, and
    counts what really ran.

    Args:
        model: Any module.

    Returns:
        The same model.

    Raises:
        TypeError: `model` is not a `torch.nn.Module`.

    Examples:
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

    notes = []
    if not found_any:
        notes.append(f"swap found no dropout module in {type(model).__name__}.")
    if left_alone:
        notes.append(
            f"swap left {left_alone} alone, since a subclass or a replaced `forward` may do "
            "something else; build them on the classes of the same names in trainrig.gpu_ops.torch."
        )
    if unreached := _unreached.describe(model):
        notes.append(
            f"swap did not reach the dropout inside {unreached}. On the CPU, "
            "trainrig.gpu_ops.torch.enable() also reaches F.dropout and attention."
        )
    if notes:
        warnings.warn(" ".join(notes), stacklevel=2)
    return model
