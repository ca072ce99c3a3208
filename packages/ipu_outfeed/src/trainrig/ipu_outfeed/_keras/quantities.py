"""The quantities that a Recorder can ask for, and the hooks that take them from a step.

Each hook wraps a public method that a step calls anyway, so a custom `train_step` is recorded too.
A hook is in two parts. The outer one calls the user's code, which TensorFlow's AutoGraph must be
free to convert. The inner one sends the values, and is kept from AutoGraph.
"""

import contextlib
from collections.abc import Callable, Collection, Iterator
from typing import Any

from .._backends.dispatch import send
from .._backends.keras_private import building_symbolically, compiled_loss, output_losses
from .._backends.tensorflow.private import no_autograph
from .._core import tree
from .._core.patching import Patch, patched
from .._core.routes import RecorderSink
from . import replicas, support

# The parameters of `compute_loss` in their order, and the quantities that are simply one of them.
_LOSS_PARAMETERS = ("x", "y", "y_pred", "sample_weight")
_PARAMETER_OF = {"x": "x", "y_true": "y", "y_pred": "y_pred", "sample_weight": "sample_weight"}

_COMPUTE_LOSS = "model.compute_loss(x, y, y_pred, sample_weight)"
# Every quantity, with what a step must call for it to exist.
SOURCES = {
    "loss": _COMPUTE_LOSS,
    "per_sample_loss": "a loss given to compile(), through model.compute_loss",
    "grad_norm": "apply, apply_gradients or stateless_apply of model.optimizer",
    **dict.fromkeys(_PARAMETER_OF, _COMPUTE_LOSS),
}
# The quantities that are one number per step, and the same on every replica.
SCALARS = ("loss", "grad_norm")
SINKS = {name: RecorderSink(name) for name in SOURCES}


class QuantityHooks:
    """Wrappers for methods of a model, its losses and its optimizer, that send the quantities.

    They are made once and installed for each execution, since `torch.compile` would retrace the
    step for new functions.
    """

    def __init__(self, model: Any, names: Collection[str]) -> None:
        self._model = model
        self._names = sorted(names)  # the same order in every process, for their all-reduces
        self._keras = support.load()
        self._backend = support.backend()

        self._patches: list[Patch] = []
        if any(SOURCES[name] == _COMPUTE_LOSS for name in names):
            self._patches.append(self._hook_compute_loss())
        if "grad_norm" in names and model.optimizer is not None:
            if self._backend == "jax":
                self._patches.append(self._hook_stateless_apply(model.optimizer))
            else:
                self._patches.append(self._hook_apply(model.optimizer))
        # Filled once Keras has resolved the losses, which may be as late as the first step.
        self._loss_patches: list[Patch] = []

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        """Have the hooks in place for the length of a block."""
        with contextlib.ExitStack() as cleanup:
            cleanup.enter_context(patched(self._patches))
            if "per_sample_loss" in self._names:
                self._hook_losses_once_built(cleanup)
            yield

    # "loss", and the arguments of `compute_loss`

    def _hook_compute_loss(self) -> Patch:
        original = self._model.compute_loss

        def compute_loss(*args: Any, **kwargs: Any) -> Any:
            loss = original(*args, **kwargs)
            report(loss, args, kwargs)
            return loss

        @no_autograph
        def report(loss: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            if building_symbolically():
                return
            arguments = dict(zip(_LOSS_PARAMETERS, args, strict=False)) | kwargs
            for name in self._names:
                if name == "loss":
                    send(SINKS[name], self._mean_over_replicas(loss, arguments))
                elif name in _PARAMETER_OF:
                    send(SINKS[name], arguments.get(_PARAMETER_OF[name]))

        return Patch(self._model, "compute_loss", compute_loss)

    def _mean_over_replicas(self, loss: Any, arguments: dict[str, Any]) -> Any:
        """Weight each replica's loss by its number of samples, as Keras's running mean does.

        Say one replica has a loss of 1 on two samples, and the other 25 on one. The result is 9,
        where the mean of the two would be 13.
        """
        replica_count = replicas.count(self._backend)
        if replica_count == 1 or self._backend == "jax":  # JAX computes on the whole batch
            return loss
        ops = self._keras.ops
        batches, _ = tree.flatten([arguments.get("x"), arguments.get("y"), arguments.get("y_pred")])
        samples = ops.cast(ops.shape(batches[0])[0], loss.dtype)
        if self._backend == "tensorflow":
            loss = loss * replica_count  # Keras has divided it, to sum the gradients

        # The loss of a replica with no samples is NaN, and must not reach the sum.
        weighted = ops.where(samples > 0, ops.mean(loss) * samples, ops.zeros_like(samples))
        total_loss, total_samples = replicas.total(self._backend, [weighted, samples])
        return total_loss / total_samples

    # "per_sample_loss"

    def _hook_losses_once_built(self, cleanup: contextlib.ExitStack) -> None:
        """Hook each output's loss now, or as soon as it exists. `cleanup` removes the hooks."""
        compiled = compiled_loss(self._model)
        if compiled is None:
            return
        if compiled.built:
            cleanup.enter_context(self._hook_losses())
            return

        # On TensorFlow, Keras resolves the losses within the first step.
        build = compiled.build

        def build_and_hook(*args: Any) -> None:
            build(*args)
            cleanup.enter_context(self._hook_losses())

        cleanup.enter_context(patched([Patch(compiled, "build", build_and_hook)]))

    def _hook_losses(self) -> contextlib.AbstractContextManager[None]:
        if not self._loss_patches:
            # Several outputs may share one loss object, which must be hooked only once.
            distinct = {id(output.loss): output.loss for output in output_losses(self._model)}
            for loss in distinct.values():
                self._loss_patches.append(Patch(loss, "call", _sending_result(loss.call)))
        return patched(self._loss_patches)

    # "grad_norm"

    def _hook_apply(self, optimizer: Any) -> Patch:
        original = optimizer.apply  # which `apply_gradients` calls too

        def apply(grads: Any, *args: Any, **kwargs: Any) -> Any:
            grads = list(grads)  # it may be an iterator, and is read twice
            self._send_norm(grads, loss_scale=optimizer.scale_loss(1.0))
            return original(grads, *args, **kwargs)

        return Patch(optimizer, "apply", apply)

    def _hook_stateless_apply(self, optimizer: Any) -> Patch:
        original = optimizer.stateless_apply

        def stateless_apply(optimizer_variables: Any, grads: Any, trainable_variables: Any) -> Any:
            # The current loss scale is among the values passed in, not in the optimizer itself.
            state = list(zip(optimizer.variables, optimizer_variables, strict=True))
            with self._keras.StatelessScope(state):
                self._send_norm(grads, loss_scale=optimizer.scale_loss(1.0))
            return original(optimizer_variables, grads, trainable_variables)

        return Patch(optimizer, "stateless_apply", stateless_apply)

    @no_autograph
    def _send_norm(self, grads: list[Any], loss_scale: Any) -> None:
        """Send the L2 norm of all the gradients, as they would be without loss scaling."""
        ops = self._keras.ops
        dense = [self._densify(grad) for grad in grads if grad is not None]
        if self._backend == "tensorflow":  # elsewhere they arrive already summed over the replicas
            dense = replicas.total(self._backend, dense)

        # Squares overflow in half precision, so compute in float32 at least.
        dtype = "float32"
        for grad in dense:
            if "float64" in str(grad.dtype):
                dtype = "float64"
        scale = ops.cast(loss_scale, dtype)
        sum_of_squares = ops.zeros((), dtype)
        for grad in dense:
            unscaled = ops.cast(grad, dtype) / scale
            sum_of_squares = sum_of_squares + ops.sum(ops.square(unscaled))
        send(SINKS["grad_norm"], ops.sqrt(sum_of_squares))

    def _densify(self, grad: Any) -> Any:
        """A sparse gradient may name a row twice, and those parts add up before being squared."""
        if self._backend == "torch":
            if grad.is_sparse:
                return grad.detach().to_dense()
            return grad.detach()
        if self._backend == "tensorflow":
            import tensorflow as tf

            return tf.convert_to_tensor(grad)
        return grad


def _sending_result(original: Callable[..., Any]) -> Callable[..., Any]:
    """Return a stand-in for a loss's `call` that also sends the loss of each sample."""

    def call(y_true: Any, y_pred: Any) -> Any:
        losses = original(y_true, y_pred)
        report(losses)
        return losses

    @no_autograph
    def report(losses: Any) -> None:
        if not building_symbolically():
            send(SINKS["per_sample_loss"], losses)

    return call
