"""Keras on TensorFlow: the step returns one record, which is queued just outside XLA."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from . import _keras_private, _tensorflow
from ._block import Block
from ._packing import Codec
from ._patching import patched
from ._runner import Runner
from ._tensorflow_private import wants_xla


class TensorFlowRunner(Runner):
    def __init__(self, model: Any, kind: str, plain: Any) -> None:
        super().__init__(model, kind, plain)
        strategy = model.distribute_strategy
        if isinstance(strategy, tf.distribute.TPUStrategy):
            raise RuntimeError(
                "TPUStrategy is not supported, as its steps cannot reach a queue on the host; "
                "run without the Recorder and attach"
            )
        replicated = strategy.num_replicas_in_sync > 1
        self._replicas = len(strategy.extended.worker_devices) if replicated else 1
        self._codec = Codec()
        with tf.init_scope(), tf.device("CPU:0"):
            self._records = tf.queue.PaddingFIFOQueue(-1, [tf.uint32], shapes=[[None]])
        self._step = self._capture(getattr(model, f"{kind}_step"))
        self._loop = _keras_private.loop_around(model, kind, self._step)
        self._steps = model.steps_per_execution
        self._lean_loop = None
        if (
            self.compiled
            and self._steps > 1
            and _keras_private.has_stock_tensorflow_loop(model, kind)
        ):
            loop = tf.autograph.experimental.do_not_convert(self._many_steps)
            self._lean_loop = tf.function(loop, reduce_retracing=True)

    def _capture(self, step: Any) -> Any:
        # A step that is a tf.function of its own is traced afresh, so that it can return more.
        decorated = hasattr(step, "python_function")
        use_xla = self.compiled or (decorated and wants_xla(step))
        if decorated:
            step = step.python_function

        def step_with_record(data: Any) -> tuple[Any, Any]:
            with _tensorflow.harvesting() as entries:
                result = step(data)
            return result, self._codec.pack(entries)

        inner = step_with_record
        if use_xla or decorated:
            inner = tf.function(
                inner, jit_compile=use_xla, autograph=decorated, reduce_retracing=True
            )

        def step_and_push(data: Any) -> Any:
            result, record = inner(data)
            with tf.device("CPU:0"):
                self._records.enqueue([record])
            return result

        return step_and_push

    def _many_steps(self, first: Any, iterator: Any) -> Any:
        """Take the same steps as Keras's loop, without its two branches in each one.

        A branch costs about as much as pushing a record, so this pays for the capture.
        """

        def step(batch: Any) -> Any:
            return self._step(tf.nest.map_structure(_restore_none, batch.get_value()))

        def tensors(logs: Any) -> list[Any]:  # a loop cannot carry None
            return [x for x in tf.nest.flatten(logs) if x is not None]

        logs = step(first)
        # Read ahead for all steps but the last, whose successor belongs to the next execution.
        _, latest, last = tf.while_loop(
            lambda done, _, batch: tf.logical_and(done < self._steps - 1, batch.has_value()),
            lambda done, _, batch: (
                done + 1,
                tensors(step(batch)),
                iterator.get_next_as_optional(),
            ),
            (1, tensors(logs), iterator.get_next_as_optional()),
        )
        final = tf.cond(last.has_value(), lambda: tensors(step(last)), lambda: latest)
        values = iter(final)
        return tf.nest.map_structure(lambda x: None if x is None else next(values), logs)

    def _execute(self, data: Any) -> Any:
        if self._lean_loop is None or not isinstance(data, tf.data.Iterator):
            return self._loop(data)
        first = data.get_next_as_optional()
        if not first.has_value():
            raise StopIteration
        return self._lean_loop(first, data)

    def catch_up(self) -> None:
        _tensorflow.read_rings()

    def run(self, args: Sequence[Any], blocks: list[Block]) -> Any:
        try:
            # Keras looks up predict_step only when it traces.
            with patched([(self.model, f"{self.kind}_step", self._step)]):
                return self._execute(*args)
        finally:
            # The raw ops, which spare each execution the Python of the queue's methods.
            handle = self._records.queue_ref
            count = tf.raw_ops.QueueSizeV2(handle=handle)
            (words,) = tf.raw_ops.QueueDequeueManyV2(
                handle=handle, n=count, component_types=[tf.uint32]
            )
            records = words.numpy()
            blocks.extend(self._codec.unpack(records, self._replicas))
            _tensorflow.read_rings()


def _restore_none(value: Any) -> Any:
    # A dataset carries None as an empty Optional.
    return None if isinstance(value, tf.experimental.Optional) else value
