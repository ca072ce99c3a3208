"""Keras on TensorFlow: the step returns one record, which is queued just outside XLA.

XLA compiles the single step, and an ordinary graph loops over it. That graph can push each step's
record to a `tf.queue` on the CPU, which the host empties once per execution.

Under a guard, a step that was bad ends by undoing itself; see `tensorflow_undo`.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tensorflow as tf

from ..._backends import keras_private
from ..._backends.dispatch import send
from ..._backends.tensorflow.enqueue import capturing, read_rings
from ..._backends.tensorflow.packing import Codec
from ..._backends.tensorflow.private import no_autograph, wants_xla
from ..._core.patching import Patch, patched
from ..._core.routes import Entry
from ..guard import sent_losses
from ..quantities import reading
from ..quantities.names import UNDONE, Request
from .base import Execution, Runner
from .tensorflow_undo import Undo

_UNBOUNDED = -1  # as the capacity of a tf.queue


class TensorFlowRunner(Runner):
    """Runs Keras's own loop, or a leaner one that does the same, around a captured step."""

    def __init__(self, model: Any, kind: str, plain: Any, request: Request) -> None:
        super().__init__(model, kind, plain, request)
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
        self._step_with_verdict = self._capture(getattr(model, f"{kind}_step"))
        self._steps_per_execution = model.steps_per_execution

        self._keras_loop = keras_private.loop_around(model, kind, self._step)
        self._lean_loop = None
        # Keras's loop cannot stop at a bad step.
        wants_lean = self.compiled or (self.guard is not None and not model.run_eagerly)
        loops = self._steps_per_execution > 1
        if wants_lean and loops and keras_private.has_stock_tensorflow_loop(model, kind):
            loop = tf.autograph.experimental.do_not_convert(self._many_steps)
            self._lean_loop = tf.function(loop, reduce_retracing=True)

    def catch_up(self) -> None:
        read_rings()

    def _run(self, args: Sequence[Any], execution: Execution) -> Any:
        (data,) = args
        try:
            # Keras looks up predict_step only when it traces.
            with patched([Patch(self.model, f"{self.kind}_step", self._step)]):
                if self._lean_loop is not None and isinstance(data, tf.data.Iterator):
                    return self._run_lean_loop(data, execution)
                if self.guard is not None:
                    return self._run_one_by_one(data, execution)
                logs = self._keras_loop(data)
                self._add_blocks(execution)
                return logs
        except BaseException:
            self._add_blocks(execution)
            raise
        finally:
            read_rings()  # for enqueues inside the step's own loops, which must get this phase

    def _run_lean_loop(self, iterator: Any, execution: Execution) -> Any:
        first = iterator.get_next_as_optional()
        if not first.has_value():
            raise StopIteration
        assert self._lean_loop is not None
        logs, last_batch = self._lean_loop(first, iterator)
        if self._add_blocks(execution):
            execution.undone_batch = _opened(last_batch)
        return logs

    def _run_one_by_one(self, data: Any, execution: Execution) -> Any:
        logs = None
        for batch in itertools.islice(_batches(data), self._steps_per_execution):
            logs = self._keras_loop([batch])
            if self._add_blocks(execution):
                execution.undone_batch = tf.nest.map_structure(_restore_none, batch)
                break
        if logs is None and not execution.blocks:
            raise StopIteration
        return logs

    def _add_blocks(self, execution: Execution) -> bool:
        """Add the steps that have run since the last call; return whether the last was undone."""
        execution.blocks += self._codec.unpack(self._take_records(), self._replicas)
        return self.guard is not None and reading.ends_undone(execution.blocks)

    def rehearse(self, batch: Any, prepare: Callable[[Any], Any]) -> list[Any]:
        guard = self.guard
        assert guard is not None
        non_finite = []

        @no_autograph
        def on_one_replica(data: Any) -> None:
            undo = Undo(guard.back_up())
            try:
                self.model.train_step(prepare(data))
                non_finite.extend(guard.non_finite(guard.weights()))
            finally:
                undo.apply(is_bad=True)

        was_eager = tf.config.functions_run_eagerly()
        tf.config.run_functions_eagerly(run_eagerly=True)
        try:
            self.model.distribute_strategy.run(on_one_replica, args=(batch,))
        finally:
            tf.config.run_functions_eagerly(was_eager)
        return non_finite

    def _take_records(self) -> Any:
        """Empty the queue into one array, with a padded row for each record."""
        # The raw ops, which spare each execution the Python of the queue's methods.
        handle = self._records.queue_ref
        count = tf.raw_ops.QueueSizeV2(handle=handle)
        (rows,) = tf.raw_ops.QueueDequeueManyV2(handle=handle, n=count, component_types=[tf.uint32])
        return rows.numpy()

    def _step(self, data: Any) -> Any:
        """Stand in for the model's step."""
        result, _ = self._step_with_verdict(data)
        return result

    def _capture(self, step: Any) -> Callable[[Any], tuple[Any, Any]]:
        """Return a function that takes a step, pushes its record, and gives `(result, is_bad)`."""
        # A step that is a tf.function of its own is traced afresh, so that it can return more.
        is_tf_function = isinstance(step, tf.types.experimental.PolymorphicFunction)
        use_xla = self.compiled or (is_tf_function and wants_xla(step))
        if is_tf_function:
            step = step.python_function

        def step_with_record(data: Any) -> tuple[Any, Any, Any]:
            with capturing() as entries:
                undo = self._prepare_undo()
                result = step(self.hooks.begin_step(data))
                is_bad = self._end_step(result, entries, undo)
            return result, is_bad, self._codec.pack(entries)

        # Under a strategy, a step that reduces over the replicas cannot be a function of its own.
        has_strategy = self.model.distribute_strategy.num_replicas_in_sync > 1
        guards_one_replica = self.guard is not None and not has_strategy
        # Otherwise a guarded one is, or the lean loop would trace it three times.
        traces_once = guards_one_replica and not self.model.run_eagerly

        inner = step_with_record
        if use_xla or is_tf_function or traces_once:
            # Keras does not apply AutoGraph to a step, but the user's own tf.function would have.
            inner = tf.function(
                inner, jit_compile=use_xla, autograph=is_tf_function, reduce_retracing=True
            )

        # Keras makes many variables within the first step, too late for that step to back them up.
        # A trace that is never run makes them beforehand. Under a strategy, Keras does that itself.
        must_build = guards_one_replica

        def step_and_push(data: Any) -> tuple[Any, Any]:
            nonlocal must_build
            if must_build and not tf.executing_eagerly():
                tf.function(step_with_record, autograph=is_tf_function).get_concrete_function(data)
                must_build = False
            result, is_bad, record = inner(data)
            with tf.device("CPU:0"):
                self._records.enqueue([record])
            return result, is_bad

        return step_and_push

    @no_autograph
    def _prepare_undo(self) -> Undo | None:
        if self.guard is None:
            return None
        self.guard.find_variables()
        return Undo(self.guard.back_up())

    @no_autograph
    def _end_step(self, logs: Any, entries: Sequence[Entry], undo: Undo | None) -> Any:
        """Undo the step if it was bad, and return whether it was; None without a guard."""
        self.hooks.end_step(logs)
        if self.guard is None or undo is None:
            return None
        is_bad = self.guard.is_bad(sent_losses(entries), logs, self.guard.weights())
        undo.apply(is_bad=is_bad)
        send(UNDONE, is_bad)
        return is_bad

    def _many_steps(self, first: Any, iterator: Any) -> tuple[Any, Any]:
        """Take the same steps as Keras's loop, without its two branches in each one.

        A branch costs about as much as pushing a record, so this pays for the capture. Batches
        are `tf.experimental.Optional`s, which are empty once the data has run out; `first` is not.
        Return the last step's logs and, under a guard, its batch.
        """

        def take_step(batch: Any) -> tuple[Any, list[Any]]:
            """Return the logs, and what the loop must carry: their tensors, and the verdict."""
            logs, is_bad = self._step_with_verdict(_opened(batch))
            return logs, [_tensors_in(logs), () if is_bad is None else (is_bad, batch)]

        def can_take(outcome: list[Any], batch: Any) -> Any:
            _, verdict = outcome
            return batch.has_value() & ~verdict[0] if verdict else batch.has_value()

        def has_more(done: Any, outcome: list[Any], batch: Any) -> Any:
            return tf.logical_and(done < self._steps_per_execution - 1, can_take(outcome, batch))

        def step_and_read_ahead(done: Any, _outcome: Any, batch: Any) -> tuple[Any, Any, Any]:
            return done + 1, take_step(batch)[1], iterator.get_next_as_optional()

        first_logs, outcome = take_step(first)
        start = (1, outcome, iterator.get_next_as_optional())
        _, so_far, last = tf.while_loop(has_more, step_and_read_ahead, start)

        # The last step is outside the loop, as the batch after it belongs to the next execution.
        logs, verdict = tf.cond(can_take(so_far, last), lambda: take_step(last)[1], lambda: so_far)
        return _with_tensors(first_logs, logs), verdict[1] if verdict else None


def _batches(data: Any) -> Iterator[Any]:
    """Yield the batches that Keras has passed, in a way that logs nothing when they run out."""
    if not isinstance(data, (tf.data.Iterator, tf.distribute.DistributedIterator)):
        yield from data
        return
    while (batch := data.get_next_as_optional()).has_value():
        yield batch.get_value()


def _opened(batch: Any) -> Any:
    return tf.nest.map_structure(_restore_none, batch.get_value())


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
