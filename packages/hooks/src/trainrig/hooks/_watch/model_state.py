"""What a model keeps between its steps: weights, their gradients, buffers and optimizer state.

Programs replace these tensors at will, with `load_state_dict(assign=True)` or by sharding. So none
is held here. They are looked up in their modules each time.
"""

import warnings
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from .._core import torch_private
from .._core.values import REDUCIBLE, all_finite, floats, is_allocated
from .._health.sampler import Sampler
from .event_log import EventLog
from .events import (
    BUFFER,
    FINAL_GRAD,
    OPTIMIZER_STATE,
    WEIGHT,
    WEIGHT_GRAD,
    Moment,
    Subject,
)

# Adam's counter, and its first moment, whose bad values go straight into the weights.
_UNREAD_BESIDE_SECOND_MOMENT = frozenset({"step", "exp_avg"})

_UNREADABLE = NotImplementedError, TypeError  # what a packed or quantised tensor may raise

# A tensor's id and version. Writes change the version, except through `.data` or a pointer.
Stamp = tuple[int, int]
Item = tuple[Tensor, list[Subject]]
Weights = list[tuple["WeightPlace", Tensor]]


class WeightPlace:
    """Where a module keeps one weight, whichever tensor is there. Its subjects are made once."""

    def __init__(self, module: int, name: str, *, is_watched: bool, may_be_mask: bool) -> None:
        self.module = module
        self.name = name
        self.is_watched = is_watched  # whether the pattern covers it, and so its gradient
        self.as_weight = [Subject(module, WEIGHT, name, may_be_mask)]
        self.as_gradient = [Subject(module, WEIGHT_GRAD, name)]
        self.as_final_gradient = [Subject(module, FINAL_GRAD, name)]
        # Under FSDP2, the id of the full weight that is here while the module runs.
        self.full_weight_id: int | None = None
        self.gradient_stamp: Stamp | None = None  # of the gradient that its hook last recorded
        self._as_optimizer_state: dict[str, list[Subject]] = {}

    def as_optimizer_state(self, key: str) -> list[Subject]:
        """Return the subjects for what an optimizer keeps for this weight under `key`."""
        if key not in self._as_optimizer_state:
            name = f"the optimizer's {key} for the parameter {self.name!r}"
            self._as_optimizer_state[key] = [Subject(self.module, OPTIMIZER_STATE, name)]
        return self._as_optimizer_state[key]


class Owner:
    """A module, as the owner of weights and buffers."""

    def __init__(self, module: nn.Module, number: int, *, is_watched: bool) -> None:
        self.module = module
        self.number = number
        self.is_watched = is_watched
        self.weights = torch_private.weight_table(module)
        self.buffers = torch_private.buffer_table(module)
        self.places: dict[str, WeightPlace] = {}
        # What is not finite when the watch first meets it may be so on purpose, as a mask is.
        self.bad_from_start: set[str] = set()

    def note_bad_tensors(self) -> None:
        """Fill in `bad_from_start`. This waits for the device."""
        if getattr(self.module, "track_running_stats", False):
            return  # a norm's statistics are never bad on purpose, and only evaluation shows it
        for name, tensor in (*self.weights.items(), *self.buffers.items()):
            # Reading a subclass or a packed dtype may fail, and a mask is no such tensor.
            is_plain = type(tensor) in (Tensor, nn.Parameter)
            if tensor is None or not is_plain or tensor.dtype not in REDUCIBLE:
                continue
            values = floats(tensor)
            if values is None or all_finite(values):
                continue
            self.bad_from_start.add(name)
            if name in self.buffers and values.isnan().any():
                message = (
                    f"the buffer {name!r} of a {type(self.module).__name__} holds NaN already; "
                    "watch takes that to be on purpose, and does not check this buffer"
                )
                warnings.warn(message, RuntimeWarning, stacklevel=2)

    def add_place(self, name: str) -> WeightPlace:
        """Make the place of a weight that has none yet."""
        may_be_mask = name in self.bad_from_start
        place = WeightPlace(self.number, name, is_watched=self.is_watched, may_be_mask=may_be_mask)
        self.places[name] = place
        return place


class ModelState:
    """Records the state of its `owners`, and keeps a hook on the gradient of each weight."""

    def __init__(self, log: EventLog) -> None:
        self.owners: list[Owner] = []
        self._log = log
        self._hooks: dict[int, tuple[RemovableHandle, WeightPlace]] = {}  # by the weight's id
        self._optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._weight_stamps: tuple[list[int], list[int]] = [], []
        self._unreadable: set[str] = set()

    def set_owners(self, owners: list[Owner]) -> None:
        """Unhook all weights, and take these modules in the place of the present ones."""
        known = {id(owner.module): owner.bad_from_start for owner in self.owners}
        for owner in owners:
            if id(owner.module) in known:
                owner.bad_from_start = known[id(owner.module)]
            else:
                owner.note_bad_tensors()
        self.owners = owners
        while self._hooks:
            _, (handle, _) = self._hooks.popitem()
            handle.remove()

    def weights(self, owners: list[Owner] | None = None) -> Weights:
        """Return the present weights of `owners`; by default, of all."""
        return [
            (owner.places.get(name) or owner.add_place(name), weight)
            for owner in (self.owners if owners is None else owners)
            if owner.weights
            for name, weight in owner.weights.items()
            if weight is not None
        ]

    # Hooks

    def hook_new_weights(
        self, make_hook: Callable[[WeightPlace], Any], owners: list[Owner] | None = None
    ) -> Weights:
        """Hook the gradient of each trained weight that has no hook yet, and return those."""
        hooked = []
        for place, weight in self.weights(owners):
            if weight.requires_grad and not self._place_of(weight) and _takes_hook(weight):
                handle = weight.register_post_accumulate_grad_hook(make_hook(place))
                self._hooks[id(weight)] = handle, place
                hooked.append((place, weight))
        if hooked and owners is None:
            for key, (handle, _) in list(self._hooks.items()):
                if handle.hooks_dict_ref() is None:
                    del self._hooks[key]
        return hooked

    def _place_of(self, weight: Tensor) -> WeightPlace | None:
        """Return the place of a hooked weight."""
        hook = self._hooks.get(id(weight))
        # A new tensor may have got the id of a dead one, whose table of hooks has died with it. A
        # weak reference to the tensor would tell too, but `torch.utils.swap_tensors` refuses those.
        if hook is None or hook[0].hooks_dict_ref() is None:
            return None
        return hook[1]

    # Recording

    def record_weights(self, weights: Weights, moment: Moment, *, frozen_too: bool) -> None:
        """Record those of `weights` that are being trained, and perhaps the others."""
        items = [(w, place.as_weight) for place, w in weights if frozen_too or w.requires_grad]
        self._record(items, moment)
        self._weight_stamps = _stamps_of(weights)

    def are_as_recorded(self, weights: Weights) -> bool:
        """Tell whether `weights` have the stamps of those that were last recorded."""
        return self._weight_stamps == _stamps_of(weights)

    def knows_optimizer(self) -> bool:
        """Tell whether an optimizer has been seen to update the model."""
        return bool(self._optimizers)

    def record_buffers(self, moment: Moment) -> None:
        """Record the buffers that were finite at first."""
        items = []
        for owner in self.owners:
            if not owner.buffers:
                continue
            for name, buffer in owner.buffers.items():
                if buffer is not None and name not in owner.bad_from_start:
                    items.append((buffer, [Subject(owner.number, BUFFER, name, may_be_mask=True)]))
        self._record(items, moment)

    def record_unhooked_gradients(self, weights: Weights, moment: Moment) -> None:
        """Record what is in each `.grad` as the work of a backward pass that no hook has seen."""
        items = [
            (weight.grad, place.as_gradient)
            for place, weight in weights
            if place.is_watched and weight.is_leaf and weight.grad is not None
        ]
        self._record(items, moment)

    def record_final_gradients(self, weights: Weights, moment: Moment, *, if_changed: bool) -> None:
        """Record what is in each `.grad`, perhaps only if its stamp has changed since backward."""
        items = []
        for place, weight in weights:
            gradient = weight.grad if place.is_watched and weight.is_leaf else None
            if gradient is None:
                continue
            if not if_changed or place.gradient_stamp != stamp(gradient):
                items.append((gradient, place.as_final_gradient))
        self._record(items, moment)

    def adopt(self, optimizer: Optimizer) -> bool:
        """Tell whether `optimizer` trains any of the model's weights, and if so watch its state."""
        is_ours = any(map(self._place_of, _trained_by(optimizer)))
        if is_ours:
            self._optimizers.add(optimizer)
        return is_ours

    def weights_of(self, optimizer: Optimizer) -> Weights:
        """Return the model's weights that `optimizer` trains."""
        pairs = [(self._place_of(weight), weight) for weight in _trained_by(optimizer)]
        return [(place, weight) for place, weight in pairs if place]

    def record_optimizer_state(self, moment: Moment) -> None:
        """Record the state in which an Inf can hide: one in a second moment only stops a weight."""
        items = []
        for optimizer in self._optimizers:
            for weight, state in list(optimizer.state.items()):
                place = self._place_of(weight)
                if place is None or not isinstance(state, dict):
                    continue
                unread = _UNREAD_BESIDE_SECOND_MOMENT if "exp_avg_sq" in state else ()
                for key, value in state.items():
                    if key not in unread and isinstance(value, Tensor):
                        items.append((value, place.as_optimizer_state(key)))
        self._record(items, moment)

    def sample_weights(self, sampler: Sampler) -> None:
        """Give the sampler the weights that the pattern covers."""
        for place, weight in self.weights():
            if place.is_watched and sampler.is_new_weight(weight):
                try:
                    if (values := _values_of(weight)) is not None:
                        sampler.on_weight(values, place.module)
                except _UNREADABLE:
                    self._warn_of_unreadable(weight)

    def _record(self, items: list[Item], moment: Moment) -> None:
        if self._log.needs_no_record([tensor for tensor, _ in items]):
            return
        for tensor, subjects in items:
            try:
                if (values := _values_of(tensor)) is not None:
                    self._log.record(values, subjects, moment)
            except _UNREADABLE:
                self._warn_of_unreadable(tensor)

    def _warn_of_unreadable(self, tensor: Tensor) -> None:
        kind = f"{type(tensor).__name__} of {tensor.dtype}"
        if kind not in self._unreadable:
            self._unreadable.add(kind)
            message = (
                f"watch cannot read a {kind} in the model's state, so a NaN or Inf there shows "
                "only once it reaches an output"
            )
            warnings.warn(message, RuntimeWarning, stacklevel=2)


def _values_of(tensor: Tensor) -> Tensor | None:
    """Return the tensor to read, or None if it has no values at present."""
    if type(tensor) is nn.Parameter:
        tensor = tensor.data
    elif type(tensor) is not Tensor and nn.parameter.is_lazy(tensor):
        return None
    return tensor if is_allocated(tensor) else None


def stamp(tensor: Tensor) -> Stamp:
    """Return what tells cheaply whether a tensor has been replaced or written to."""
    try:
        return id(tensor), torch_private.version(tensor)
    except (RuntimeError, ValueError):  # inference tensors and lazy weights have no version
        return id(tensor), -1


def _stamps_of(weights: Weights) -> tuple[list[int], list[int]]:
    """Return the ids and the versions, in half the time of a `stamp` for each."""
    tensors = [weight for _, weight in weights]
    try:
        versions = list(map(torch_private.version, tensors))
    except (RuntimeError, ValueError):
        versions = [version for _, version in map(stamp, tensors)]
    return list(map(id, tensors)), versions


def _trained_by(optimizer: Optimizer) -> Iterator[Tensor]:
    for group in optimizer.param_groups:
        yield from group["params"]


def _takes_hook(weight: Tensor) -> bool:
    return not nn.parameter.is_lazy(weight) and weight.is_leaf and not weight.is_inference()
