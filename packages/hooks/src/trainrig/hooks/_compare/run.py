"""`compare`: each layer's own error, found by feeding it the reference's values."""

from typing import Any

import torch
from torch import Tensor, nn

from .._core.attachment import Site, eager, sites_of, takes_hooks
from .._core.nested import map_tensors
from .._core.patterns import Pattern, can_run, named_modules, select
from .comparison import Comparison, Layer
from .passes import Measure, Record

# Rounding explains an error up to this many times the larger of a layer's measured sensitivity to
# it and half the dtype's epsilon. Healthy pretrained models in 16 bits reach about half of that.
_MARGIN = 4
_FLOOR = 1e-5  # float32 kernels that sum in another order differ by less
_CEILING = 0.5


def _pair(ours: dict[str, nn.Module], theirs: dict[str, nn.Module]) -> list[tuple[Site, Site]]:
    """Pair the modules that take hooks and have the same set of names in both models."""
    names = [n for n in ours if n in theirs and takes_hooks(ours[n]) and takes_hooks(theirs[n])]
    left, right = (
        {tuple(site.names): site for site in sites_of({name: modules[name] for name in names})}
        for modules in (ours, theirs)
    )
    return [(site, right[key]) for key, site in left.items() if key in right]


def _home(model: nn.Module) -> Tensor | None:
    state = (*model.parameters(), *model.buffers())
    return next((tensor for tensor in state if tensor.is_floating_point()), None)


def _inputs_for(model: nn.Module, other: nn.Module, call: Any) -> Any:
    """Move the inputs that suit the other model to this one's dtype and device."""
    own, others = _home(model), _home(other)

    def move(tensor: Tensor) -> Tensor:
        if own is None or others is None:
            return tensor
        device = own.device if tensor.device == others.device else tensor.device
        return tensor.to(device, own.dtype if tensor.dtype == others.dtype else tensor.dtype)

    return map_tensors(move, call)


def compare(
    reference: nn.Module,
    candidate: nn.Module,
    /,
    *inputs: Any,
    pattern: Pattern = "*",
    tolerance: float | None = None,
    **kwargs: Any,
) -> Comparison:
    """Run two versions of a model on `inputs` and `kwargs`, and find the layer that differs.

    Modules are paired by name. A layer's own error is its relative L2 error when it is given the
    reference's inputs and its children's outputs. `tolerance` is the own error to allow; by
    default, what rounding to the coarsest dtype explains for that layer.

    >>> import copy
    >>> _ = torch.manual_seed(0)
    >>> reference = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8))
    >>> candidate = copy.deepcopy(reference)
    >>> candidate[1] = nn.Hardtanh()
    >>> compare(reference, candidate, torch.randn(4, 8)).culprit
    '1'
    """
    if tolerance is not None and not tolerance >= 0:
        raise ValueError(f"expected a tolerance of 0 or more, got {tolerance!r}")
    ours, theirs = select(reference, pattern), named_modules(candidate)
    pairs = _pair(ours, theirs)
    with eager, torch.inference_mode(False), torch.no_grad():
        call = _inputs_for(reference, candidate, (inputs, kwargs))
        their_call = _inputs_for(candidate, reference, (inputs, kwargs))
        record = Record([site for site, _ in pairs])
        record.run(reference, call)
        free = Measure([site for _, site in pairs], record)
        free.run(candidate, their_call)
        if "" not in free.compared:
            raise ValueError(
                "the two models' outputs have no tensor of the same place and shape; wrap one "
                "of them so that it returns what the other does"
            )
        # With another number of calls, the n-th call of each is not the same thing.
        paired = {n for n in free.compared - free.reshaped if free.calls[n] == record.calls[n]}
        paired.add("")
        fed_pairs = [pair for pair in pairs if pair[0].names[0] in paired]
        dtypes = [dtype for dtype in free.dtypes if dtype.is_floating_point] or [torch.float32]
        coarsest = max(dtypes, key=lambda dtype: torch.finfo(dtype).eps)
        fed = Measure([site for _, site in fed_pairs], record, coarsest)
        fed.run(candidate, their_call)

        if tolerance is None:
            rounded = Measure([site for site, _ in fed_pairs], record, coarsest, rounded=True)
            rounded.run(reference, call)
            least = max(_MARGIN * torch.finfo(coarsest).eps / 2, _FLOOR)
            allowed = {
                name: max(least, min(_MARGIN * rounded.errors.get(name, 0), _CEILING))
                for name in paired
            }
        else:
            allowed = dict.fromkeys(paired, tolerance)

    finished = dict.fromkeys(name for name, _ in record.seen_outputs if name in paired)
    layers = [Layer(n, fed.errors.get(n, 0), free.errors[n], allowed[n]) for n in finished]
    wanted = [*ours, *(n for n in theirs if pattern == "*" and can_run(theirs[n]))]
    ran = {name for run in (record, free) for name, count in run.calls.items() if count}
    covered = {n for site, _ in pairs if site.names[0] not in ran - paired for n in site.names}
    return Comparison(layers, [n for n in dict.fromkeys(wanted) if n and n not in covered])
