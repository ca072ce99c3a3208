"""Hooks on the optimizers, for the gradients, the weights, the updates and the learning rate."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ..._backends import keras_private
from ..._backends.dispatch import send
from ..._backends.tensorflow.private import no_autograph
from ..._core.patching import Patch
from .. import parts, replicas, support, tensors
from .names import SINKS


class Update(NamedTuple):
    """One call of an optimizer."""

    name: str
    optimizer: Any
    variables: list[Any]
    gradients: list[Any]
    """One for each variable, as the optimizer gets them; some may be None."""


# Called just before an update. What it returns is called just after. Both can read the variables.
Observer = Callable[[Update], Callable[[], None]]


def observe_updates(model: Any, observer: Observer) -> list[Patch]:
    """Return the hooks that show `observer` each update by one of the model's optimizers."""
    hook = _hook_stateless_apply if support.backend() == "jax" else _hook_apply
    return [hook(name, each, observer) for name, each in parts.optimizers(model).items()]


def _hook_apply(name: str, optimizer: Any, observer: Observer) -> Patch:
    original = optimizer.apply  # which `apply_gradients` calls too

    def apply(grads: Any, trainable_variables: Any = None) -> Any:
        # Either may be an iterator, and is read twice.
        grads = list(grads)
        if trainable_variables is not None:
            trainable_variables = list(trainable_variables)
        variables = trainable_variables or keras_private.variables_to_train(optimizer)
        afterwards = observer(Update(name, optimizer, variables, grads))
        result = original(grads, trainable_variables)
        afterwards()
        return result

    return Patch(optimizer, "apply", apply)


def _hook_stateless_apply(name: str, optimizer: Any, observer: Observer) -> Patch:
    original = optimizer.stateless_apply
    stateless_scope = support.load().StatelessScope

    def stateless_apply(optimizer_variables: Any, grads: Any, trainable_variables: Any) -> Any:
        variables = keras_private.variables_to_train(optimizer)
        references = [*variables, *optimizer.variables]
        # The original first, since it has the better errors for lists that do not match.
        weights, state = original(optimizer_variables, grads, trainable_variables)

        # The current values are those passed in, not those in the variables themselves.
        before = [*trainable_variables, *optimizer_variables]
        with stateless_scope(list(zip(references, before, strict=True))):
            afterwards = observer(Update(name, optimizer, variables, list(grads)))
        with stateless_scope(list(zip(variables, weights, strict=True))):
            afterwards()
        return weights, state

    return Patch(optimizer, "stateless_apply", stateless_apply)


class OptimizerHooks:
    """Sends `names`, each as `{optimizer's name: value}`.

    "layers" is sent as `{tuple of the layers' names: (norms, loss scale or None)}`. The norms are
    those of each layer's gradient, then of its weights before the update, then of their change.
    """

    def __init__(self, model: Any, names: Sequence[str]) -> None:
        self._model = model
        self._names = names
        self._backend = support.backend()
        self._ops = support.load().ops
        self._owners = parts.owners(model)

    def patches(self) -> list[Patch]:
        """Return a hook for each optimizer."""
        return observe_updates(self._model, self._observe)

    @no_autograph
    def _observe(self, update: Update) -> Callable[[], None]:
        optimizer = update.optimizer
        for name, attribute in (("learning_rate", "learning_rate"), ("iteration", "iterations")):
            if name in self._names:
                value = tensors.snapshot(self._backend, getattr(optimizer, attribute))
                send(SINKS[name], {update.name: value})
        if "grad_norm" not in self._names and "layers" not in self._names:
            return _do_nothing

        variables, gradients = self._whole_gradients(update)
        if not gradients:  # Keras is about to say so
            return _do_nothing
        scale = optimizer.scale_loss(1.0)
        if isinstance(scale, float) and scale == 1:
            scale = None
        if "grad_norm" in self._names:
            norm = tensors.norms(self._backend, [gradients])[0]
            if scale is not None:
                norm = norm / self._ops.cast(scale, norm.dtype)
            send(SINKS["grad_norm"], {update.name: norm})
        if "layers" in self._names:
            return self._measure_layers(variables, gradients, scale)
        return _do_nothing

    def _whole_gradients(self, update: Update) -> tuple[list[Any], list[Any]]:
        """Return the variables that have a gradient, and those, dense and of the whole batch."""
        variables, gradients = [], []
        for variable, gradient in zip(update.variables, update.gradients, strict=False):
            if gradient is not None:
                variables.append(variable)
                gradients.append(tensors.densify(self._backend, gradient))
        if self._backend == "tensorflow":  # elsewhere they arrive already summed over the replicas
            gradients = replicas.total(self._backend, gradients)
        return variables, gradients

    def _measure_layers(
        self, variables: list[Any], gradients: list[Any], scale: Any
    ) -> Callable[[], None]:
        indices_by_layer: dict[str, list[int]] = {}
        for index, variable in enumerate(variables):
            indices_by_layer.setdefault(self._owner(variable), []).append(index)
        before = [tensors.snapshot(self._backend, variable) for variable in variables]

        @no_autograph
        def send_norms() -> None:
            changes = []
            for variable, old in zip(variables, before, strict=True):
                changes.append(tensors.current(self._backend, variable) - old)
            groups = []
            for values in (gradients, before, changes):
                groups += [[values[i] for i in indices] for indices in indices_by_layer.values()]
            norms = tensors.norms(self._backend, groups)
            send(SINKS["layers"], {tuple(indices_by_layer): (norms, scale)})

        return send_norms

    def _owner(self, variable: Any) -> str:
        if id(variable) not in self._owners:  # on TensorFlow, the first step may build the model
            self._owners = parts.owners(self._model)
        return self._owners.get(id(variable), variable.name)


def _do_nothing() -> None:
    pass
