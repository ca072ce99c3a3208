"""Which module of the candidate goes with which of the reference, and what each model is given."""

from typing import Any, NamedTuple

from torch import Tensor, nn

from .._core.attachment import Site, sites_of, takes_hooks
from .._core.nested import map_tensors
from .._core.patterns import prefix_of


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


def with_reference_names(
    candidate: dict[str, nn.Module], reference: dict[str, nn.Module]
) -> dict[str, nn.Module]:
    """Name the candidate's modules as the reference would, if one model wraps a kind of the other.

    PEFT keeps its base model at "base_model.model", and a training module perhaps at "net".
    """
    if prefix := _prefix_of_inner_model(candidate, reference):
        outside = {
            name: module for name, module in candidate.items() if not name.startswith(prefix)
        }
        inside = {
            name.removeprefix(prefix): module
            for name, module in candidate.items()
            if name.startswith(prefix)
        }
        return outside | inside
    if prefix := _prefix_of_inner_model(reference, candidate):
        return {name and prefix + name: module for name, module in candidate.items()}
    return candidate


def _prefix_of_inner_model(outer: dict[str, nn.Module], inner: dict[str, nn.Module]) -> str:
    """Return the prefix under which `outer` holds a model like `inner`, or "" if it holds none."""
    kind = type(inner[""])
    if type(outer[""]) is kind:
        return ""

    def matches(prefix: str) -> int:
        """Count by class too, since any two Sequentials have a "0" and a "1"."""
        partners = [(outer.get(prefix + name), module) for name, module in inner.items() if name]
        return sum(1 + (type(a) is type(b)) for a, b in partners if a is not None)

    prefixes = [prefix_of(name) for name, module in outer.items() if isinstance(module, kind)]
    return max(["", *prefixes], key=matches)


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
