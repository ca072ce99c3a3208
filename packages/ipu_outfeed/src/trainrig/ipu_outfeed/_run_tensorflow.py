"""Keras on TensorFlow: the step returns one record, which is queued just outside XLA."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from . import _keras, _tensorflow
from ._block import Block
from ._packing import Codec
from ._runner import Runner
from ._tensorflow_private import wants_xla


class TensorFlowRunner(Runner):
    def __init__(self, model: Any, kind: str, plain: Any) -> None:
        super().__init__(model, kind, plain)
        strategy = model.distribute_strategy
        if isinstance(strategy, tf.distribute.TPUStrategy):
            raise RuntimeError("TPUStrategy is not supported: its steps cannot reach a host queue")
        replicated = strategy.num_replicas_in_sync > 1
        self._replicas = len(strategy.extended.worker_devices) if replicated else 1
        self._codec = Codec()
        with tf.init_scope(), tf.device("CPU:0"):
            self._records = tf.queue.PaddingFIFOQueue(-1, [tf.uint8], shapes=[[None]])
        self._step = self._capture(getattr(model, f"{kind}_step"))
        self._loop = _keras.loop_around(model, kind, self._step)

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

    def run(self, args: Sequence[Any], blocks: list[Block]) -> Any:
        try:
            # Keras looks up predict_step only when it traces.
            with _keras.patched([(self.model, f"{self.kind}_step", self._step)]):
                return self._loop(*args)
        finally:
            with tf.device("CPU:0"):
                records = self._records.dequeue_many(self._records.size()).numpy()
            blocks.extend(self._codec.unpack(records, self._replicas))
            _tensorflow.read_rings()
