"""Probes on every layer, for a step that is taken again to see where it goes non-finite.

Each probe sends which examples of a tensor have a NaN or an infinity. They go through a queue of
their own, which keeps them in the order they happened, and takes them from any code.
"""

import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from .._backends import keras_private
from .._backends.dispatch import send
from .._core import arrays, rows, tree
from .._core.arrays import Array
from .._core.buffer import Buffer
from .._core.patching import Patch
from .._core.routes import QueueSink
from .._keras import parts, support, tensors
from .._keras.quantities.optimizers import Update, observe_updates

# What a probe looks at. For a layer's tensors, the gradients are those of the loss by them.
ROWS, INPUT, LABELS, LOSS = "rows", "input", "labels", "loss"
LAYER_INPUT, LAYER_OUTPUT = "layer's input", "layer's output"
INPUT_GRADIENT, OUTPUT_GRADIENT, WEIGHT_GRADIENT = "by input", "by output", "by weights"


class Event(NamedTuple):
    """What one probe saw."""

    what: str
    layer: str | None
    flags: list[Array]
    """For each tensor, whether each item along its first axis has a non-finite value."""

    @property
    def is_bad(self) -> bool:
        """Whether there was any."""
        return any(flags.any() for flags in self.flags)


class Probes:
    """Makes the hooks for one model, and reads what they have sent."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._backend = support.backend()
        self._ops = support.load().ops
        self._buffer = Buffer(last_only=False, drop_oldest=False, max_bytes=sys.maxsize)
        self._buffer.takes_repeats = True
        self._sink = QueueSink(self._buffer)

    def patches(self) -> list[Patch]:
        """Return the hooks on the model's layers, losses and optimizers."""
        model = self._model
        patches = [Patch(model, "compute_loss", self._probing_result(model.compute_loss))]
        for loss in {
            id(each.loss): each.loss for each in keras_private.output_losses(model)
        }.values():
            patches.append(Patch(loss, "call", self._probing_result(loss.call)))
        for name, layer in parts.layers(model).items():
            patches.append(Patch(layer, "call", self._probing_layer(name, layer.call)))
        return patches + observe_updates(model, self._probe_gradients)

    def open_batch(self, batch: Any) -> Any:
        """Probe a batch, and return it as the model's step must get it."""
        data, encoded = rows.take(batch)
        if encoded is not None:
            send(self._sink, {(ROWS, None): [encoded]})
        x, *labels_and_weights = data if isinstance(data, (tuple, list)) else [data]
        self._probe(INPUT, None, x)
        self._probe(LABELS, None, labels_and_weights)
        return data

    def events(self) -> list[Event]:
        """Return what was sent, in order, with the parts of all replicas joined."""
        events = []
        for chunk in self._buffer.take_chunks():
            _, ((what, layer),), _ = chunk.spec
            leaves = [arrays.whole_batches(shards)[0] for shards in chunk.shards_by_leaf()]
            events.append(Event(what, layer, leaves))
        return events

    def _probe(self, what: str, layer: str | None, value: Any) -> None:
        ops = self._ops
        flags = []
        for tensor in self._float_tensors(value):
            non_finite = ops.logical_not(ops.isfinite(tensor))
            # From the last, since on torch, Keras 3.12 removes one axis after the other.
            other_axes = tuple(range(len(tensor.shape) - 1, 0, -1))
            flags.append(ops.any(non_finite, axis=other_axes) if other_axes else non_finite)
        if flags:
            send(self._sink, {(what, layer): flags})

    def _float_tensors(self, value: Any) -> list[Any]:
        return [leaf for leaf in tree.flatten(value)[0] if self._is_dense_float(leaf)]

    def _is_dense_float(self, leaf: Any) -> bool:
        if not self._ops.is_tensor(leaf) or not tensors.is_float(leaf):
            return False
        # Sparse and ragged tensors keep their numbers under one of these names.
        is_composite = hasattr(leaf, "values") or hasattr(leaf, "indices")
        return not leaf.is_sparse if arrays.is_torch(leaf) else not is_composite

    def _probing_result(self, original: Callable[..., Any]) -> Callable[..., Any]:
        def compute(*args: Any, **kwargs: Any) -> Any:
            loss = original(*args, **kwargs)
            self._probe(LOSS, None, loss)
            return loss

        return compute

    def _probing_layer(self, name: str, original: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            if keras_private.building_symbolically():
                return original(*args, **kwargs)
            inputs = args, kwargs
            args, kwargs = self._tapped(inputs, INPUT_GRADIENT, name)
            outputs = original(*args, **kwargs)
            # Both only now, so that they come in a pair, and after those of the layers inside.
            self._probe(LAYER_INPUT, name, inputs)
            self._probe(LAYER_OUTPUT, name, outputs)
            return self._tapped(outputs, OUTPUT_GRADIENT, name)

        return call

    def _tapped(self, value: Any, what: str, layer: str) -> Any:
        """Return a nest with the same values, whose gradients are probed in the backward pass."""

        def identity(tensor: Any) -> Any:
            # Keras passes the upstream gradient by keyword on torch, and else as the only argument.
            def gradient(*args: Any, upstream: Any = None) -> Any:
                upstream = args[0] if upstream is None else upstream
                self._probe(what, layer, tensors.densify(self._backend, upstream))
                return upstream

            # A copy, since torch forbids a later layer to write to the very input of this function.
            return self._ops.copy(tensor), gradient

        def tap(leaf: Any) -> Any:
            if not self._is_dense_float(leaf):
                return leaf
            tapped = self._ops.custom_gradient(identity)(leaf)
            keras_private.copy_attachments(leaf, tapped)
            return tapped

        return support.load().tree.map_structure(tap, value)

    def _probe_gradients(self, update: Update) -> Callable[[], None]:
        owners = parts.owners(self._model)
        for variable, gradient in zip(update.variables, update.gradients, strict=False):
            if gradient is not None:
                whole = self._ops.reshape(tensors.densify(self._backend, gradient), (1, -1))
                self._probe(WEIGHT_GRADIENT, owners.get(id(variable), variable.name), whole)
        return lambda: None
