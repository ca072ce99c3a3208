"""What the runners share in undoing a training step that went non-finite.

A step is *bad* if its loss is NaN or infinite, or any weight or optimizer's state after it. The
runner then gives every variable its value from before that step, and takes no further step of the
execution.

Loss scaling skips a step whose gradients overflow, and halves its scale. If they are non-finite at
any scale, it skips for ever and nothing shows. So a step is also bad if it takes the scale too low.
"""

import math
import sys
from collections.abc import Callable, Container, Sequence
from typing import Any, NamedTuple

from .._backends.torch.private import foreach
from .._core import tree
from .._core.patching import Patch
from .._core.routes import Entry
from . import parts, replicas, support, tensors
from .quantities.names import SINKS

# The inverse of Keras's first scale, which it reaches after 30 skipped steps.
LOWEST_LOSS_SCALE = 2.0**-15


class _Held(NamedTuple):
    """A Keras variable, and the quickest place to read it from."""

    variable: Any
    source: Any


class Backup:
    """The values of some variables at one moment."""

    def __init__(self, variables: Sequence[_Held]) -> None:
        self._backend = support.backend()
        self._ids: set[int] = set()
        self._variables: list[Any] = []
        self._sources: list[Any] = []
        self._values: list[Any] = []
        self.add(variables)

    def add(self, variables: Sequence[_Held]) -> None:
        """Save those of the variables that are not saved yet."""
        for variable, source in variables:
            if id(variable) not in self._ids:
                self._ids.add(id(variable))
                self._variables.append(variable)
                self._sources.append(source)
                self._values.append(tensors.snapshot(self._backend, source))

    def save_again(self) -> None:
        """On torch, overwrite the saved values with the present ones."""
        with sys.modules["torch"].no_grad():
            foreach("copy_")(self._values, self._sources)

    def items(self) -> list[tuple[Any, Any]]:
        """Return each variable with its saved value."""
        return list(zip(self._variables, self._values, strict=True))


class Guard:
    """Knows which variables a model's step may write, and which of them must stay finite."""

    def __init__(self, model: Any, ignored: frozenset[int]) -> None:
        self._model = model
        self._backend = support.backend()
        # The ids of the weights that are infinite by design, such as a mask for attention.
        self._ignored = ignored
        self._optimizers = list(parts.optimizers(model).values())
        self._latest: Backup | None = None
        self.find_variables()

    def find_variables(self) -> None:
        """Look at the model again, as it may have made variables since."""
        model = self._model
        written = [*model.variables, *model.metrics_variables]
        checked = list(model.weights)
        for optimizer in self._optimizers:
            written += optimizer.variables
            # An infinite velocity, or a NaN among accumulated gradients, spoils the weights only in
            # a later step, whose examples are innocent.
            checked += optimizer.variables
        self.checked = [v for v in checked if tensors.is_float(v) and id(v) not in self._ignored]
        scales = [getattr(optimizer, "dynamic_scale", None) for optimizer in self._optimizers]
        self._loss_scale_ids = {id(scale) for scale in scales if scale is not None}
        self._written = list(map(self._hold, written))
        self._checked_sources = [self._hold(variable).source for variable in self.checked]

    def _hold(self, variable: Any) -> _Held:
        # On torch this runs in every step, and Keras's `value` costs more than a small copy does.
        # A variable keeps one parameter for life there.
        return _Held(variable, variable.value if self._backend == "torch" else variable)

    def weights(self) -> list[Any]:
        """Return the present values of the checked variables."""
        if self._backend == "torch":
            return self._checked_sources
        return [tensors.current(self._backend, source) for source in self._checked_sources]

    def back_up(self) -> Backup:
        """Save every variable that the coming step may write."""
        if self._backend == "torch" and self._latest is not None:
            self._latest.save_again()
        else:
            self._latest = Backup(self._written)
        return self._latest

    def patches(self) -> list[Patch]:
        """Return hooks that also save what the first step itself creates, before it is updated."""
        unbuilt = [optimizer for optimizer in self._optimizers if not optimizer.built]
        return [Patch(each, "build", self._saving_afterwards(each.build)) for each in unbuilt]

    def _saving_afterwards(self, build: Callable[..., Any]) -> Callable[..., Any]:
        def build_and_save(*args: Any, **kwargs: Any) -> None:
            build(*args, **kwargs)
            self.find_variables()
            if self._latest is not None:
                self._latest.add(self._written)

        return build_and_save

    def is_bad(self, losses: Sequence[Any], logs: Any, weights: Sequence[Any]) -> Any:
        """Return a scalar tensor or a bool that says if a step was bad, on any replica.

        `losses` are what `compute_loss` gave, `logs` what the step returned, and `weights` the
        values of `checked`.
        """
        values = [tensors.current(self._backend, loss) for loss in losses or _logged_losses(logs)]
        values = [*filter(tensors.is_float, values), *weights]
        if not values:
            raise RuntimeError("StopOnNaN has nothing to check: the step has no loss or weights")
        for scale in self.loss_scales(weights):
            values.append(support.load().ops.where(scale < LOWEST_LOSS_SCALE, math.nan, scale))
        finite = tensors.all_finite(self._backend, values)
        is_bad = not finite if isinstance(finite, bool) else ~finite
        if self._backend == "jax" or replicas.count(self._backend) == 1:
            return is_bad
        as_number = support.load().ops.cast(is_bad, "float32")
        (bad_replicas,) = replicas.total(self._backend, [as_number])
        return bad_replicas > 0

    def loss_scales(self, weights: Sequence[Any]) -> list[Any]:
        """Pick the optimizers' loss scales from `weights`, the values of `checked`."""
        if not self._loss_scale_ids:
            return []
        pairs = zip(self.checked, weights, strict=True)
        return [value for variable, value in pairs if id(variable) in self._loss_scale_ids]

    def check_only(self, ids: Container[int]) -> None:
        """Leave out of `checked` the variables that a step on JAX is not handed."""
        self.checked = [variable for variable in self.checked if id(variable) in ids]
        self._checked_sources = list(self.checked)

    def non_finite(self, weights: Sequence[Any]) -> list[Any]:
        """Return the checked variables whose concrete values, `weights`, are not all finite."""
        pairs = zip(self.checked, weights, strict=True)
        return [variable for variable, x in pairs if not tensors.all_finite(self._backend, [x])]


def sent_losses(entries: Sequence[Entry]) -> list[Any]:
    """Return what `compute_loss` gave, from the entries of a step."""
    return [leaf for route, leaves in entries if route.sink is SINKS["loss"] for leaf in leaves]


def _logged_losses(logs: Any) -> list[Any]:
    """Return what stands for the loss of a step that never called `compute_loss`."""
    if not isinstance(logs, dict):
        return []
    # Other logs may be NaN for a good reason, as a precision is before the first positive.
    leaves, _ = tree.flatten([value for name, value in logs.items() if "loss" in str(name).lower()])
    return leaves
