"""Keras on TensorFlow: the step returns one record, which is queued just outside XLA.

XLA compiles the single step, and an ordinary graph loops over it. That graph can push each step's
record to a `tf.queue` on the CPU, which the host empties once per execution.
"""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from ..._backends import keras_private
from ..._backends.tensorflow.enqueue import capturing, read_rings
from ..._backends.tensorflow.packing import Codec
from ..._backends.tensorflow.private import wants_xla
from ..._core.block import Block
from ..._core.patching import Patch, patched
from .base import Runner

_UNBOUNDED = -1  # as the capacity of a tf.queue


class TensorFlowRunner(Runner):
    """Runs Keras's own loop, or a leaner one that does the same, around a captured step."""

    def __init__(self, model: Any, kind: str, plain: Any) -> None:
        super().__init__(model, kind, plain)
        strategy = model.distribute_strategy
        if isinstance(strategy, tf.distribute.TPUStrategy):
            raise RuntimeError(
                "TPUStrategy is not supported, as its steps cannot reach a queue on the host; "
                "run without the Recorder and attach"
            )
        # The number of replicas in this process, each of which pushes one record per step.
        self._replicas = 1
        if strategy.num_replicas_in_sync > 1:
            self._replicas = len(strategy.extended.worker_devices)

        self._codec = Codec()
        with tf.init_scope(), tf.device("CPU:0"):
            # Padding lets records of different lengths be taken out in one call.
            self._records = tf.queue.PaddingFIFOQueue(_UNBOUNDED, [tf.uint32], shapes=[[None]])
        self._step = self._capture(getattr(model, f"{kind}_step"))
        self._steps_per_execution = model.steps_per_execution

        self._keras_loop = keras_private.loop_around(model, kind, self._step)
        self._lean_loop = None
        loops_over_xla = self.compiled and self._steps_per_execution > 1
        if loops_over_xla and keras_private.has_stock_tensorflow_loop(model, kind):
            loop = tf.autograph.experimental.do_not_convert(self._many_steps)
            self._lean_loop = tf.function(loop, reduce_retracing=True)

    def catch_up(self) -> None:
        read_rings()

    def run(self, args: Sequence[Any], blocks: list[Block]) -> Any:
        try:
            # Keras looks up predict_step only when it traces.
            with patched([Patch(self.model, f"{self.kind}_step", self._step)]):
                return self._execute(*args)
        finally:
            blocks.extend(self._codec.unpack(self._take_records(), self._replicas))
            read_rings()  # for enqueues inside the step's own loops, which must get this phase

    def _execute(self, data: Any) -> Any:
        if self._lean_loop is None or not isinstance(data, tf.data.Iterator):
            return self._keras_loop(data)
        first = data.get_next_as_optional()
        if not first.has_value():
            raise StopIteration
        return self._lean_loop(first, data)

    def _take_records(self) -> Any:
        """Empty the queue into one array, with a padded row for each record."""
        # The raw ops, which spare each execution the Python of the queue's methods.
        handle = self._records.queue_ref
        count = tf.raw_ops.QueueSizeV2(handle=handle)
        (rows,) = tf.raw_ops.QueueDequeueManyV2(handle=handle, n=count, component_types=[tf.uint32])
        return rows.numpy()

    def _capture(self, step: Any) -> Any:
        """Return a stand-in for the model's step that also pushes the record of its entries."""
        # A step that is a tf.function of its own is traced afresh, so that it can return more.
        is_tf_function = isinstance(step, tf.types.experimental.PolymorphicFunction)
        use_xla = self.compiled or (is_tf_function and wants_xla(step))
        if is_tf_function:
            step = step.python_function

        def step_with_record(data: Any) -> tuple[Any, Any]:
            with capturing() as entries:
                result = step(data)
            return result, self._codec.pack(entries)

        inner = step_with_record
        if use_xla or is_tf_function:
            # Keras does not apply AutoGraph to a step, but the user's own tf.function would have.
            inner = tf.function(
                inner, jit_compile=use_xla, autograph=is_tf_function, reduce_retracing=True
            )

        def step_and_push(data: Any) -> Any:
            result, record = inner(data)
            with tf.device("CPU:0"):
                self._records.enqueue([record])
            return result

        return step_and_push

    def _many_steps(self, first: Any, iterator: Any) -> Any:
        """Take the same steps as Keras's loop, without its two branches in each one.

        A branch costs about as much as pushing a record, so this pays for the capture. Batches
        are `tf.experimental.Optional`s, which are empty once the data has run out; `first` is not.
        """

        def take_step(batch: Any) -> Any:
            return self._step(tf.nest.map_structure(_restore_none, batch.get_value()))

        def has_more(done: Any, _logs: Any, batch: Any) -> Any:
            return tf.logical_and(done < self._steps_per_execution - 1, batch.has_value())

        def step_and_read_ahead(done: Any, _logs: Any, batch: Any) -> tuple[Any, Any, Any]:
            return done + 1, _tensors_in(take_step(batch)), iterator.get_next_as_optional()

        first_logs = take_step(first)
        start = (1, _tensors_in(first_logs), iterator.get_next_as_optional())
        _, logs_so_far, last = tf.while_loop(has_more, step_and_read_ahead, start)

        # The last step is outside the loop, as the batch after it belongs to the next execution.
        logs = tf.cond(last.has_value(), lambda: _tensors_in(take_step(last)), lambda: logs_so_far)
        return _with_tensors(first_logs, logs)


def _restore_none(value: Any) -> Any:
    """A dataset carries None, such as a missing sample weight, as an empty Optional."""
    if isinstance(value, tf.experimental.Optional):
        return None
    return value


def _tensors_in(logs: Any) -> list[Any]:
    """Flatten a step's logs without their Nones, which a loop cannot carry."""
    return [value for value in tf.nest.flatten(logs) if value is not None]


def _with_tensors(logs: Any, tensors: Sequence[Any]) -> Any:
    """Undo `_tensors_in`: return the structure of `logs`, with `tensors` in place of its own."""
    remaining = iter(tensors)
    return tf.nest.map_structure(lambda value: None if value is None else next(remaining), logs)
