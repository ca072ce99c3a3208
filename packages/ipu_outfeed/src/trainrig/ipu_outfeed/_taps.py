"""The quantities that a Recorder can ask for, and the methods they are taken from."""

import contextlib
from collections.abc import Callable, Collection, Iterator
from typing import Any

from . import _keras, _replicas, _tree
from ._keras_private import building_symbolically, compiled_loss, output_losses
from ._patching import Patch, patched
from ._staging import send
from ._tensorflow_private import no_autograph

_LOSS_ARGUMENTS = ("x", "y", "y_pred", "sample_weight")
_ARGUMENT_OF = {"x": "x", "y_true": "y", "y_pred": "y_pred", "sample_weight": "sample_weight"}
_COMPUTE_LOSS = "model.compute_loss(x, y, y_pred, sample_weight)"
# What a step must call for each quantity to exist.
SOURCES = {
    "loss": _COMPUTE_LOSS,
    "per_sample_loss": "a loss given to compile(), through model.compute_loss",
    "grad_norm": "apply, apply_gradients or stateless_apply of model.optimizer",
    **dict.fromkeys(_ARGUMENT_OF, _COMPUTE_LOSS),
}
SCALARS = ("loss", "grad_norm")


class Taps:
    """Wrappers for methods of a model, its losses and its optimizer, that send the quantities."""

    def __init__(self, model: Any, names: Collection[str]) -> None:
        self._model, self._names = model, sorted(names)
        self._keras, self._backend = _keras.load(), _keras.backend()
        self._patches: list[Patch] = []
        if set(names) - {"grad_norm", "per_sample_loss"}:
            self._patches.append((model, "compute_loss", self._tap_compute_loss()))
        if "grad_norm" in names and model.optimizer is not None:
            self._patches.append(self._tap_optimizer(model.optimizer))
        # Kept from call to call, since torch.compile would retrace for new functions.
        self._loss_patches: list[Patch] = []

    def _tap_compute_loss(self) -> Callable[..., Any]:
        original, names = self._model.compute_loss, self._names

        def compute_loss(*args: Any, **kwargs: Any) -> Any:
            loss = original(*args, **kwargs)
            report(loss, dict(zip(_LOSS_ARGUMENTS, args, strict=False)) | kwargs)
            return loss

        @no_autograph
        def report(loss: Any, given: dict[str, Any]) -> None:
            if building_symbolically():
                return
            for name in names:
                if name == "loss":
                    send(name, self._over_replicas(loss, given))
                elif name in _ARGUMENT_OF:
                    send(name, given.get(_ARGUMENT_OF[name]))

        return compute_loss

    def _over_replicas(self, loss: Any, given: dict[str, Any]) -> Any:
        """Weight each replica's loss by its number of samples, as Keras's running mean does."""
        replicas = _replicas.count(self._backend)
        if replicas == 1 or self._backend == "jax":
            return loss
        ops = self._keras.ops
        batch = _tree.flatten([given.get("x"), given.get("y"), given.get("y_pred")])[0][0]
        samples = ops.cast(ops.shape(batch)[0], loss.dtype)
        if self._backend == "tensorflow":
            loss = loss * replicas  # Keras has divided it, to sum the gradients
        weighted = ops.where(samples > 0, ops.mean(loss) * samples, ops.zeros_like(samples))
        total, count = _replicas.total(self._backend, [weighted, samples])
        return total / count

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(patched(self._patches))
            compiled = compiled_loss(self._model)
            if "per_sample_loss" in self._names and compiled is not None:
                if compiled.built:
                    stack.enter_context(self._tap_losses())
                else:  # on TensorFlow, Keras resolves the losses in the first step
                    build = compiled.build

                    def build_and_tap(*args: Any) -> None:
                        build(*args)
                        stack.enter_context(self._tap_losses())

                    stack.enter_context(patched([(compiled, "build", build_and_tap)]))
            yield

    def _tap_losses(self) -> contextlib.AbstractContextManager[None]:
        if not self._loss_patches:
            losses = {id(loss): loss for _, loss in output_losses(self._model)}
            self._loss_patches = [(loss, "call", _tap_call(loss.call)) for loss in losses.values()]
        return patched(self._loss_patches)

    def _tap_optimizer(self, optimizer: Any) -> Patch:
        if self._backend != "jax":
            apply = optimizer.apply

            def tapped(grads: Any, *args: Any, **kwargs: Any) -> Any:
                grads = list(grads)
                self._send_norm(grads, optimizer.scale_loss(1.0))
                return apply(grads, *args, **kwargs)

            return optimizer, "apply", tapped

        stateless_apply = optimizer.stateless_apply

        def tapped_stateless(optimizer_variables: Any, grads: Any, trainable_variables: Any) -> Any:
            state = list(zip(optimizer.variables, optimizer_variables, strict=True))
            with self._keras.StatelessScope(state):
                self._send_norm(grads, optimizer.scale_loss(1.0))
            return stateless_apply(optimizer_variables, grads, trainable_variables)

        return optimizer, "stateless_apply", tapped_stateless

    @no_autograph
    def _send_norm(self, grads: list[Any], loss_scale: Any) -> None:
        ops = self._keras.ops
        dense = [self._densify(grad) for grad in grads if grad is not None]
        if self._backend == "tensorflow":  # elsewhere they arrive already reduced
            dense = _replicas.total(self._backend, dense)
        dtype = "float64" if any("float64" in str(grad.dtype) for grad in dense) else "float32"
        scale = ops.cast(loss_scale, dtype)
        squares = [ops.sum(ops.square(ops.cast(grad, dtype) / scale)) for grad in dense]
        send("grad_norm", ops.sqrt(sum(squares, ops.zeros((), dtype))))

    def _densify(self, grad: Any) -> Any:
        # A sparse gradient may name a row twice, and those parts add up before they are squared.
        if self._backend == "torch":
            return grad.detach().to_dense() if grad.is_sparse else grad.detach()
        if self._backend == "tensorflow":
            import tensorflow as tf

            return tf.convert_to_tensor(grad)
        return grad


def _tap_call(original: Callable[..., Any]) -> Callable[..., Any]:
    def call(y_true: Any, y_pred: Any) -> Any:
        losses = original(y_true, y_pred)
        report(losses)
        return losses

    @no_autograph
    def report(losses: Any) -> None:
        if not building_symbolically():
            send("per_sample_loss", losses)

    return call
