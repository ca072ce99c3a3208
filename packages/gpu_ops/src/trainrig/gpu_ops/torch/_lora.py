"""`swap_lora`, which gives PEFT's LoRA adapters the memory use of `dropout_linear`.

An adapter computes `lora_A(lora_dropout(x))`. Its variants use the dropped tensor in other places
too, so both modules go on computing what they did. The dropout only notes on its output how to
compute it again, and the linear layer saves that note in place of its input.

Saved models name this module and its two classes.
"""

import warnings
from typing import NamedTuple

import torch
from torch import Tensor, nn

from . import _linear, _private
from ._functions import Seed, dropout
from ._modules import Dropout, Model

# The attribute of a dropped tensor that holds its `_Note`.
_NOTE = "trainrig_origin"


class _Note(NamedTuple):
    origin: _linear.Origin
    versions: tuple[int, int]  # a hook between the two modules may write to either tensor


def _versions(dropped: Tensor, x: Tensor) -> tuple[int, int]:
    return _private.version(dropped), _private.version(x)


def _drop_and_note(
    x: Tensor, p: float, training: bool, inplace: bool, seed: Seed, offset: int
) -> Tensor:
    if inplace or not isinstance(x, Tensor):
        return dropout(x, p, training, inplace, seed=seed, offset=offset)
    dropped, origin = _linear.drop_repeatably(x, p, training, seed, offset)
    if origin is not None:
        setattr(dropped, _NOTE, _Note(origin, _versions(dropped, x)))
    return dropped


class LoraDropout(Dropout):
    """Our `Dropout`, with a note on its output for `LoraLinear`."""

    _drop = staticmethod(_drop_and_note)  # type: ignore[assignment]


class LoraLinear(nn.Linear):
    """`torch.nn.Linear`, which does not save an input that came straight from a `LoraDropout`."""

    def forward(self, input: Tensor) -> Tensor:
        # TorchScript skips an `else` here, and would try to compile what follows a `return`.
        if torch.jit.is_scripting():  # type: ignore[attr-defined]
            return nn.functional.linear(input, self.weight, self.bias)
        else:
            return _linear.linear(input, _origin(input), self.weight, self.bias)


def _origin(dropped: Tensor) -> _linear.Origin | None:
    """Return how to compute this tensor again, if that is known and still holds."""
    note = getattr(dropped, _NOTE, None)
    if isinstance(note, _Note) and note.versions == _versions(dropped, note.origin.x):
        return note.origin
    return None


def swap_lora(model: Model) -> Model:
    """Make a PEFT model's LoRA adapters drop as `dropout_linear` does, in place.

    The numbers are those of `swap`, with DoRA too. Parameters, hooks and the state dict stay, so
    adapters save, load and merge as before. The base model's own dropout is left alone.

    A warning counts the adapters that are not a plain `nn.Dropout` and `nn.Linear`, such as
    convolutions and AdaLoRA's, and names the first. An adapter also saves its dropped input after
    all if a hook changes that tensor between its two modules, or where `dropout_linear` would.

    Args:
        model: A model that PEFT has adapted. Call this again after adding an adapter.

    Returns:
        The same model.

    Raises:
        TypeError: `model` is not a `torch.nn.Module`.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"swap_lora expected a torch.nn.Module, got {type(model).__name__}")

    found_any = False
    left_alone = []
    for name, layer in model.named_modules():
        children = dict(layer.named_children())
        dropouts, linears = children.get("lora_dropout"), children.get("lora_A")
        if not isinstance(dropouts, nn.ModuleDict):
            continue
        for adapter, drop in dropouts.items():
            # PEFT gives an embedding a dropout module too, and never calls it.
            is_embedding = adapter in children.get("lora_embedding_A", ())
            if isinstance(drop, nn.Identity) or is_embedding:
                continue
            found_any = True
            linear = linears[adapter] if isinstance(linears, nn.ModuleDict) else None
            if _is_plain(drop, nn.Dropout, Dropout, LoraDropout) and _is_plain(
                linear, nn.Linear, LoraLinear
            ):
                drop.__class__ = LoraDropout
                linear.__class__ = LoraLinear
            else:
                left_alone.append(f"{name}.lora_A.{adapter}")

    if not found_any:
        warnings.warn(
            f"swap_lora found no LoRA adapter with dropout in {type(model).__name__}; pass a model "
            "that PEFT has adapted, with lora_dropout above 0",
            stacklevel=2,
        )
    elif left_alone:
        warnings.warn(
            f"swap_lora left {len(left_alone)} adapters alone, from {left_alone[0]!r} on, since "
            "they are not a plain nn.Dropout and nn.Linear; `swap` reaches their dropout. Call "
            "swap_lora before FSDP or device hooks wrap them",
            stacklevel=2,
        )
    return model


def _is_plain(module: object, *classes: type) -> bool:
    """Return whether the module runs the `forward` of exactly one of these classes."""
    return type(module) in classes and "forward" not in vars(module)
