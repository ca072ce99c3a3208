"""Hooks on `compute_loss`, and on the loss of each of the model's outputs."""

from collections.abc import Callable, Sequence
from typing import Any

from ..._backends import keras_private
from ..._backends.dispatch import send
from ..._backends.keras_private import OutputLoss, building_symbolically
from ..._backends.tensorflow.private import no_autograph
from ..._core import tree
from ..._core.delivery import replaying_a_metric
from ..._core.patching import Patch
from .. import replicas, support, tensors
from . import margins
from .names import MARGINS, OF_COMPUTE_LOSS, PARAMETER_OF, SINKS, MarginRequest

# The parameters of `compute_loss` in their order.
_LOSS_PARAMETERS = ("x", "y", "y_pred", "sample_weight")
# The index of the output, for a loss that is called from elsewhere, such as a metric.
NO_OUTPUT = -1


class LossHooks:
    """Sends those of `names` that belong to the loss, and the margins that rankings asked for."""

    def __init__(
        self, model: Any, names: Sequence[str], rankings: Sequence[MarginRequest], *, keeps: bool
    ) -> None:
        self._model = model
        self._names = [name for name in names if name in OF_COMPUTE_LOSS]
        self._per_sample = "per_sample_loss" in names
        self._rankings = rankings
        self._ops = support.load().ops
        self._backend = support.backend()

        self.hooks_outputs = self._per_sample or bool(rankings)
        # Whether the step under way has called `compute_loss`.
        self.computed = False
        # With `keeps`, what those calls returned. Only on torch can a tensor leave a step this way.
        self._keeps = keeps
        self.kept: list[Any] = []
        # The index of the output whose loss is being computed, and what its `call` last returned.
        self._output = NO_OUTPUT
        self._latest_losses: Any = None

    # "loss", "mask", and the arguments of `compute_loss`

    def patches(self) -> list[Patch]:
        """Return the hook on `compute_loss`, if one is needed."""
        if not (self._names or self._keeps):
            return []
        original = self._model.compute_loss

        def compute_loss(*args: Any, **kwargs: Any) -> Any:
            self.computed = True
            loss = original(*args, **kwargs)
            report(loss, args, kwargs)
            return loss

        @no_autograph
        def report(loss: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            if building_symbolically():
                return
            arguments = dict(zip(_LOSS_PARAMETERS, args, strict=False)) | kwargs
            if self._keeps:
                self.kept.append(
                    tensors.current("torch", self._mean_over_replicas(loss, arguments))
                )
            for name in self._names:
                if name == "loss":
                    send(SINKS[name], self._mean_over_replicas(loss, arguments))
                elif name == "mask":
                    outputs, spec = tree.flatten(arguments.get("y_pred"))
                    masks = [keras_private.mask_of(output) for output in outputs]
                    send(SINKS[name], tree.unflatten(spec, masks))
                else:
                    send(SINKS[name], arguments.get(PARAMETER_OF[name]))

        return [Patch(self._model, "compute_loss", compute_loss)]

    def _mean_over_replicas(self, loss: Any, arguments: dict[str, Any]) -> Any:
        """Weight each replica's loss by its number of samples, as Keras's running mean does.

        Say one replica has a loss of 1 on two samples, and the other 25 on one. The result is 9,
        where the mean of the two would be 13.
        """
        replica_count = replicas.count(self._backend)
        if replica_count == 1 or self._backend == "jax":  # JAX computes on the whole batch
            return loss
        ops = self._ops
        batches, _ = tree.flatten([arguments.get("x"), arguments.get("y"), arguments.get("y_pred")])
        samples = ops.cast(ops.shape(batches[0])[0], loss.dtype)
        if self._backend == "tensorflow":
            loss = loss * replica_count  # Keras has divided it, to sum the gradients

        # The loss of a replica with no samples is NaN, and must not reach the sum.
        weighted = ops.where(samples > 0, ops.mean(loss) * samples, ops.zeros_like(samples))
        total_loss, total_samples = replicas.total(self._backend, [weighted, samples])
        return total_loss / total_samples

    # "per_sample_loss" and the margins

    def output_patches(self) -> list[Patch]:
        """Return the hooks on the outputs' losses, once Keras has resolved those."""
        if not self.hooks_outputs:
            return []
        outputs = keras_private.output_losses(self._model)
        if not outputs:
            return []
        readers: list[list[margins.Reader]] = [[] for _ in outputs]
        for request in self._rankings:
            index = margins.choose_output(request, outputs)
            readers[index].append(margins.Reader(request, outputs[index].loss))

        stand_ins = []
        for index, output in enumerate(outputs):
            stand_ins.append(self._loss_of_output(index, output, readers[index]))
        patches = [keras_private.replace_output_losses(self._model, stand_ins)]
        # Several outputs may share one loss object, which must be hooked only once.
        for loss in {id(output.loss): output.loss for output in outputs}.values():
            patches.append(Patch(loss, "call", self._noting_result(loss.call)))
        return patches

    def _loss_of_output(
        self, index: int, output: OutputLoss, readers: Sequence[margins.Reader]
    ) -> Callable[..., Any]:
        """Return a stand-in for one output's loss object, which says whose loss `call` computes."""

        def compute(y_true: Any, y_pred: Any, sample_weight: Any = None) -> Any:
            self._output = index
            self._latest_losses = None
            try:
                loss = output.loss(y_true, y_pred, sample_weight)
                report(y_true, y_pred, sample_weight)
            finally:
                self._output = NO_OUTPUT
                self._latest_losses = None
            return loss

        @no_autograph
        def report(y_true: Any, y_pred: Any, sample_weight: Any) -> None:
            if building_symbolically():
                return
            for reader in readers:
                send(MARGINS, reader.measure(y_true, y_pred, sample_weight, self._latest_losses))

        return compute

    def _noting_result(self, original: Callable[..., Any]) -> Callable[..., Any]:
        """Return a stand-in for a loss's `call` that also sends the loss of each sample."""

        def call(y_true: Any, y_pred: Any) -> Any:
            # Read first: an all-reduce in the loss lets the thread of another replica move on.
            output = self._output
            losses = original(y_true, y_pred)
            report(output, losses)
            return losses

        @no_autograph
        def report(output: int, losses: Any) -> None:
            if output != NO_OUTPUT:
                self._latest_losses = losses
            if self._per_sample and not building_symbolically() and not replaying_a_metric():
                send(SINKS["per_sample_loss"], {output: losses})

        return call
