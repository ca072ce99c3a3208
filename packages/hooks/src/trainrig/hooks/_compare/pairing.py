"""Which module of the candidate goes with which of the reference, and what each model is given."""

from typing import Any, NamedTuple

from torch import Tensor, nn

from .._core.attachment import Site, sites_of, takes_hooks
from .._core.nested import map_tensors


class Pair(NamedTuple):
    """The modules that have the same names in the two models."""

    reference: Site
    candidate: Site

    @property
    def name(self) -> str:
        return self.reference.name


class ModelCall(NamedTuple):
    """A model, with inputs that suit it."""

    model: nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


def pair_modules(reference: dict[str, nn.Module], candidate: dict[str, nn.Module]) -> list[Pair]:
    """Pair the modules that take hooks and have the same set of names in both models.

    If one model shares a module between "a" and "b" and the other has two, neither is paired: a
    hook on the shared one could not tell which of the two it is standing for.
    """
    common_reference, common_candidate = {}, {}
    for name, module in reference.items():
        if name in candidate and takes_hooks(module) and takes_hooks(candidate[name]):
            common_reference[name] = module
            common_candidate[name] = candidate[name]

    candidate_sites = {tuple(site.names): site for site in sites_of(common_candidate)}
    pairs = []
    for site in sites_of(common_reference):
        partner = candidate_sites.get(tuple(site.names))
        if partner is not None:
            pairs.append(Pair(site, partner))
    return pairs


def unpaired_names(asked_for: list[str], pairs: list[Pair], mismatched: set[str]) -> list[str]:
    """Return the names that have no pair, or one that turned out `mismatched` when it ran."""
    covered = {""}  # the models themselves are always compared
    for pair in pairs:
        if pair.name not in mismatched:
            covered.update(pair.reference.names)
    return [name for name in dict.fromkeys(asked_for) if name not in covered]


def with_inputs(
    model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], *, other: nn.Module
) -> ModelCall:
    """Move the inputs that suit the `other` model to this one's dtype and device.

    With a float32 and a bfloat16 model, a float32 input is cast for the second and a bfloat16 input
    for the first. Token ids, or a float64 input, suit neither and keep their dtype.
    """
    own_weight, other_weight = _first_float_tensor(model), _first_float_tensor(other)
    if own_weight is None or other_weight is None:
        return ModelCall(model, args, kwargs)

    def move(tensor: Tensor) -> Tensor:
        device, dtype = tensor.device, tensor.dtype
        if device == other_weight.device:
            device = own_weight.device
        if dtype == other_weight.dtype:
            dtype = own_weight.dtype
        return tensor.to(device, dtype)

    return ModelCall(model, *map_tensors(move, (args, kwargs)))


def _first_float_tensor(model: nn.Module) -> Tensor | None:
    """Return the weight or buffer whose dtype and device stand for the model's."""
    for tensor in (*model.parameters(), *model.buffers()):
        if tensor.is_floating_point():
            return tensor
    return None
