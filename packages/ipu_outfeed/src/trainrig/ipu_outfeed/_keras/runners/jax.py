"""Keras on JAX: the step returns what it enqueued, and the scan stacks it.

On JAX, a step is a pure function from the *state* (the values of all variables) and a batch to its
outputs and the new state. A compiled step is *donated* the old state: it reuses that memory, and
the old arrays can no longer be read.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax

from ..._backends import keras_private
from ..._backends.jax.harvest import Harvest, harvest
from ..._backends.jax.private import wait
from ..._core import delivery
from ..._core.block import Block, Column
from ..._core.patching import Patch, patched
from .. import support
from .base import Runner

# From a state and data to the outputs, the new state, and the entries stacked by step.
_Steps = Callable[[Any, Any], tuple[Any, Any, Harvest]]


class JaxRunner(Runner):
    """Scans over a full execution in one call, and leaves anything less to Keras's own loop."""

    def __init__(self, model: Any, kind: str, plain: Any) -> None:
        super().__init__(model, kind, plain)
        if jax.process_count() > 1:
            raise RuntimeError("JAX on several hosts is not supported; run in one process")
        self._model_step = getattr(model, f"{kind}_step")
        self._steps_per_execution = model.steps_per_execution
        # Set only if Keras hands over the batches of an execution stacked, ready for a scan.
        self._partial_batch_type: Any = None
        if self._steps_per_execution > 1:
            self._partial_batch_type = keras_private.jax_partial_batch_type()

        self._jitted: dict[_Steps, _Steps] = {}
        self._keras_loop = keras_private.loop_around(model, kind, self._captured_step)
        # Where the execution under way puts its blocks, and the newest state that it has reached.
        self._blocks: list[Block] = []
        self._state: Any = None

    def catch_up(self) -> None:
        self._state = None
        wait()

    def run(self, args: Sequence[Any], blocks: list[Block]) -> Any:
        self._blocks = blocks
        self._state, iterator = args
        try:
            result = self._execute(self._state, iterator)
        finally:
            wait()  # for enqueues inside loops, whose host callbacks must get this phase
        self._state = None
        return result

    def abandon(self, args: Sequence[Any], result: Any) -> None:
        # Keras has emptied the variables for the length of its loop, and will not refill them
        # after an error. Only the newest state can, since the earlier ones have been donated.
        if result:
            _, state = result
        elif self._state:
            state = self._state
        else:
            state, _ = args
        self._state = None
        if not any(leaf.is_deleted() for leaf in jax.tree.leaves(state)):
            keras_private.restore_jax_state(self.model, self.kind, state)

    def _execute(self, state: Any, iterator: Iterator[Any]) -> Any:
        if self.compiled and self._partial_batch_type is not None:
            batches = next(iterator)
            if self._is_full_execution(batches):
                return self._call(self._scan, state, batches, steps=self._steps_per_execution)
            iterator = iter([batches])
        # Keras looks up predict_step only when it runs.
        with patched([Patch(self.model, f"{self.kind}_step", self._captured_step)]):
            return self._keras_loop(state, iterator)

    def _is_full_execution(self, batches: Any) -> bool:
        """Whether these are the stacked batches of all steps, and not the rest of an epoch."""
        if isinstance(batches, self._partial_batch_type):
            return False
        return bool(len(jax.tree.leaves(batches)[0]) == self._steps_per_execution)

    def _captured_step(self, state: Any, data: Any) -> Any:
        """Stand in for the model's step in Keras's loop, and add a block for it."""
        if self.compiled:
            outputs, state = self._call(self._single_step, state, data, steps=1)
        else:
            with delivery.collecting() as entries:
                outputs, state = self._step(state, data)
            self._blocks.append(Block.of_one_step(entries))
            self._state = state
        if self.kind == "predict":
            _, non_trainable = state
            return outputs, non_trainable
        return outputs, state

    def _call(self, function: _Steps, state: Any, data: Any, *, steps: int) -> tuple[Any, Any]:
        """Run `function` compiled, add its block, and return its outputs and the new state."""
        if function not in self._jitted:
            self._jitted[function] = self._jit(function, state)
        outputs, self._state, taken = self._jitted[function](state, data)

        columns = []
        for route, leaves in zip(taken.routes, taken.leaves, strict=True):
            columns.append(Column(route, [leaves]))  # the arrays are whole, as of one replica
        self._blocks.append(Block(steps, columns))
        return outputs, self._state

    def _jit(self, function: _Steps, state: Any) -> _Steps:
        """Compile as Keras does: the state is donated, and keeps its sharding."""
        shardings = None
        if support.load().distribution.distribution() is not None:
            state_shardings = jax.tree.map(lambda array: array.sharding, state)
            shardings = (None, state_shardings, None)
        # Around predict_step, Keras keeps using the trainable variables that it passed in.
        donated = () if self.kind == "predict" else (0,)
        return jax.jit(function, donate_argnums=donated, out_shardings=shardings)

    def _step(self, state: Any, data: Any) -> tuple[Any, Any]:
        """Take the model's own step, and return its outputs and the whole new state."""
        outputs, new_state = self._model_step(state, data)
        if self.kind == "predict":  # which returns only the non-trainable variables
            trainable, _ = state
            return outputs, (trainable, new_state)
        return outputs, new_state

    def _single_step(self, state: Any, data: Any) -> tuple[Any, Any, Harvest]:
        (outputs, state), taken = harvest(self._step, state, data)
        with_step_axis = jax.tree.map(lambda array: array[None], taken)
        return outputs, state, with_step_axis

    def _scan(self, state: Any, batches: Any) -> tuple[Any, Any, Harvest]:
        def body(state: Any, data: Any) -> tuple[Any, Any]:
            (outputs, state), taken = harvest(self._step, state, data)
            return state, (outputs, taken)

        state, (outputs, taken) = jax.lax.scan(body, state, batches)
        if self.kind == "predict":
            all_rows = jax.tree.map(lambda array: array.reshape(-1, *array.shape[2:]), outputs)
            return all_rows, state, taken
        last_logs = jax.tree.map(lambda array: array[-1], outputs)
        return last_logs, state, taken
