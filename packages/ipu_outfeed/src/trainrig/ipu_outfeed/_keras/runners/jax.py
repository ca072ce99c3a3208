"""Keras on JAX: the step returns what it enqueued, and the scan stacks it.

On JAX, a step is a pure function from the *state* (the values of all variables) and a batch to its
outputs and the new state. A compiled step is *donated* the old state: it reuses that memory, and
the old arrays can no longer be read.

Under a guard nothing is donated, so undoing a step is keeping the old state. A scan is checked
once, at its end. If it was bad, its steps are taken again one by one, to find which.

A host that waits for each execution's results leaves the device idle until it starts the next. For
a small model that is much of the time, so there the next execution gets a *head start*: it begins
before the wait, on the state that this one will give. Being pure, it can simply be dropped if the
run stops or a callback changes the state.
"""

import contextlib
import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax

from ..._backends import keras_private
from ..._backends.jax.harvest import Harvest, harvest
from ..._backends.jax.private import wait
from ..._backends.keras_batches_private import Lookahead, take_over
from ..._core import delivery
from ..._core.block import Block, Column
from ..._core.patching import Patch, patched
from ..._core.routes import Entry
from .. import support
from ..guard import sent_losses
from ..quantities.names import Request
from .base import Execution, Runner


class _Taken(NamedTuple):
    """What compiled code returns for one step or several."""

    outputs: Any
    state: Any
    entries: Harvest
    """Stacked by step."""
    is_bad: Any
    """None without a guard."""


_Steps = Callable[[Any, Any], _Taken]

# A head start holds up to two more copies of the state, and gains nothing where that is large.
_MAX_STATE_BYTES_FOR_HEAD_START = 16 << 20


class _HeadStart(NamedTuple):
    """An execution that began before Keras asked for it."""

    state_leaves: list[Any]
    batches: Any
    taken: _Taken


class JaxRunner(Runner):
    """Scans over a full execution in one call, and leaves anything less to Keras's own loop."""

    def __init__(self, model: Any, kind: str, plain: Any, request: Request) -> None:
        if jax.process_count() > 1:
            raise RuntimeError("JAX on several hosts is not supported; run in one process")
        super().__init__(model, kind, plain, request)
        self._model_step = getattr(model, f"{kind}_step")
        self._steps_per_execution = model.steps_per_execution
        # Set only if Keras hands over the batches of an execution stacked, ready for a scan.
        self._partial_batch_type: Any = None
        if self._steps_per_execution > 1:
            self._partial_batch_type = keras_private.jax_partial_batch_type()

        self._jitted: dict[tuple[_Steps, bool], _Steps] = {}  # with whether it is donated
        self._keras_loop = keras_private.loop_around(model, kind, self._captured_step)
        # The execution under way, its batches, its last outputs and its newest state.
        self._execution: Any = None
        self._lookahead: Lookahead | None = None
        self._outputs: Any = None
        self._state: Any = None
        # The id of the last iterator that could not be taken over, so as not to try again.
        self._plain_iterator_id = 0
        self._head_start: _HeadStart | None = None
        # The id of the last iterator in whose epoch a callback changed the state.
        self._changing_iterator_id = 0

    @functools.cached_property
    def _variables(self) -> list[list[Any]]:
        return keras_private.jax_state_variables(self.model, self.kind)

    @functools.cached_property
    def _is_small(self) -> bool:
        """Whether the state is. Use this during an execution."""
        size = sum(array.nbytes for array in jax.tree.leaves(self._state))
        return bool(size <= _MAX_STATE_BYTES_FOR_HEAD_START)

    def catch_up(self) -> None:
        self._state = None
        wait()

    def _run(self, args: Sequence[Any], execution: Execution) -> Any:
        self._execution = execution
        self._state, iterator = args
        iterator = self._taken_over(iterator)
        # Keras makes the next batches while the device works, unless the host waits for the device.
        # So a host that is going to wait makes them first.
        if isinstance(iterator, Lookahead) and (execution.read_at_once or self.guard is not None):
            self._lookahead = iterator
        try:
            result = self._execute(self._state, iterator)
        finally:
            self._execution = self._lookahead = self._outputs = None
            wait()  # for enqueues inside loops, whose host callbacks must get this phase
        self._state = None
        return result

    def _taken_over(self, iterator: Any) -> Any:
        if isinstance(iterator, Lookahead) or id(iterator) == self._plain_iterator_id:
            return iterator
        replacement = take_over(self.kind, iterator, compiled=self.compiled)
        self._plain_iterator_id = id(iterator) if replacement is iterator else 0
        return replacement

    def abandon(self, args: Sequence[Any], execution: Execution) -> None:
        # Keras has emptied the variables for the length of its loop, and will not refill them
        # after an error. Only the newest state can, since the earlier ones have been donated.
        if execution.result:
            _, state = execution.result
        elif self._state:
            state = self._state
        else:
            state, _ = args
        if not any(leaf.is_deleted() for leaf in jax.tree.leaves(state)):
            keras_private.restore_jax_state(self.model, self.kind, state)

    @contextlib.contextmanager
    def variables_in_place(self, execution: Execution) -> Iterator[None]:
        outputs, state = execution.result
        keras_private.lend_jax_state(self.model, self._variables, state)
        try:
            yield
        finally:
            state = keras_private.take_back_jax_state(self.model, self._variables, state)
            execution.result = outputs, state

    def rehearse(self, batch: Any, prepare: Callable[[Any], Any]) -> list[Any]:
        assert self.guard is not None
        state = tuple([variable.value for variable in group] for group in self._variables)
        batch = jax.tree.map(jax.device_put, batch)  # compiled code may have had it in NumPy
        with jax.disable_jit():
            _, state = self._model_step(state, prepare(batch))
        return self.guard.non_finite(self._checked_weights(state))

    # One execution

    def _execute(self, state: Any, iterator: Iterator[Any]) -> Any:
        if not self.compiled or self._partial_batch_type is None:
            return self._step_by_step(state, iterator)
        batches = next(iterator)
        if not self._is_full_execution(batches):
            return self._step_by_step(state, iter([batches]))

        taken = self._claim_head_start(state, batches) or self._call(self._scan, state, batches)
        self._add_block(taken, steps=self._steps_per_execution)
        self._give_head_start(taken)
        if taken.is_bad is None or not taken.is_bad:
            return taken.outputs, taken.state
        self._execution.blocks.pop()
        self._state = state
        wait()
        with delivery.repeating():  # the scan has made the host callbacks of these steps already
            result = self._step_by_step(state, iter([batches]))
            wait()
        return result

    def _give_head_start(self, taken: _Taken) -> None:
        lookahead = self._lookahead
        if lookahead is None or not (self._is_small and taken.entries.is_pure):
            return
        batches = lookahead.peek()
        if batches is None or id(lookahead) == self._changing_iterator_id:
            return
        if self._is_full_execution(batches):
            early = self._call(self._scan, taken.state, batches)
            self._head_start = _HeadStart(jax.tree.leaves(taken.state), batches, early)

    def _claim_head_start(self, state: Any, batches: Any) -> _Taken | None:
        """Return the execution that has begun, if it is on this very state and these batches."""
        early, self._head_start = self._head_start, None
        if early is None or early.batches is not batches:
            return None
        if all(map(operator.is_, early.state_leaves, jax.tree.leaves(state))):
            return early.taken
        self._changing_iterator_id = id(self._lookahead)  # it would probably happen again
        return None

    def _is_full_execution(self, batches: Any) -> bool:
        """Whether these are the stacked batches of all steps, and not the rest of an epoch."""
        if isinstance(batches, self._partial_batch_type):
            return False
        return bool(len(jax.tree.leaves(batches)[0]) == self._steps_per_execution)

    def _step_by_step(self, state: Any, iterator: Iterator[Any]) -> Any:
        # Keras looks up predict_step only when it runs.
        with patched([Patch(self.model, f"{self.kind}_step", self._captured_step)]):
            return self._keras_loop(state, iterator)

    def _captured_step(self, state: Any, data: Any) -> Any:
        """Stand in for the model's step in Keras's loop, and add a block for it."""
        if self._execution.undone_batch is not None:
            return self._outputs, state
        if self.compiled:
            taken = self._call(self._single_step, state, data)
            self._add_block(taken, steps=1)
            self._outputs, is_bad = taken.outputs, taken.is_bad
        else:
            is_bad = self._eager_step(state, data)
        if is_bad is not None and is_bad:
            self._state = state
            self._execution.undone_batch = data

        if self.kind == "predict":
            _, non_trainable = self._state
            return self._outputs, non_trainable
        return self._outputs, self._state

    def _eager_step(self, state: Any, data: Any) -> Any:
        with delivery.collecting(support.PHASE_OF_KIND[self.kind]) as collected:
            self._outputs, self._state = self._step(state, data)
        self._execution.buffers |= collected.buffers
        self._execution.blocks.append(Block.of_one_step(collected.entries))
        return self._is_bad(collected.entries, self._outputs, self._state)

    def _call(self, function: _Steps, state: Any, data: Any) -> _Taken:
        """Start `function` compiled."""
        # Around predict_step, Keras keeps using the trainable variables that it passed in.
        may_start_early = self._lookahead is not None and self._is_small
        donates = not (self.kind == "predict" or self.guard is not None or may_start_early)
        if (function, donates) not in self._jitted:
            self._jitted[function, donates] = _jit(function, state, donates=donates)
        return self._jitted[function, donates](state, data)

    def _add_block(self, taken: _Taken, *, steps: int) -> None:
        self._state = taken.state
        columns = []
        for route, leaves in zip(taken.entries.routes, taken.entries.leaves, strict=True):
            columns.append(Column(route, [leaves]))  # the arrays are whole, as of one replica
        self._execution.blocks.append(Block(steps, columns))
        if self._lookahead is not None:
            self._lookahead.peek()

    # What is compiled

    def _step(self, state: Any, data: Any) -> tuple[Any, Any]:
        """Take the model's own step, and return its outputs and the whole new state."""
        outputs, new_state = self._model_step(state, self.hooks.begin_step(data))
        self.hooks.end_step(outputs)
        if self.kind == "predict":  # which returns only the non-trainable variables
            trainable, _ = state
            return outputs, (trainable, new_state)
        return outputs, new_state

    def _single_step(self, state: Any, data: Any) -> _Taken:
        (outputs, state), taken = harvest(self._step, state, data)
        with_step_axis = jax.tree.map(lambda array: array[None], taken)
        return _Taken(outputs, state, with_step_axis, self._is_bad(_entries(taken), outputs, state))

    def _scan(self, state: Any, batches: Any) -> _Taken:
        def body(state: Any, data: Any) -> tuple[Any, Any]:
            (outputs, state), taken = harvest(self._step, state, data)
            return state, (outputs, taken)

        state, (outputs, taken) = jax.lax.scan(body, state, batches)
        if self.kind == "predict":
            all_rows = jax.tree.map(lambda array: array.reshape(-1, *array.shape[2:]), outputs)
            return _Taken(all_rows, state, taken, is_bad=None)
        last_logs = jax.tree.map(lambda array: array[-1], outputs)
        # A weight that is NaN after one step still is after the last.
        return _Taken(last_logs, state, taken, self._is_bad(_entries(taken), outputs, state))

    def _is_bad(self, entries: Sequence[Entry], logs: Any, state: Any) -> Any:
        if self.guard is None:
            return None
        return self.guard.is_bad(sent_losses(entries), logs, self._checked_weights(state))

    def _checked_weights(self, state: Any) -> list[Any]:
        """Return the values in `state` of the variables that the guard checks."""
        assert self.guard is not None
        values: dict[int, Any] = {}
        for variables, group in zip(self._variables, state, strict=True):
            values.update(zip(map(id, variables), group, strict=False))
        self.guard.check_only(values)
        return [values[id(variable)] for variable in self.guard.checked]


def _jit(function: _Steps, state: Any, *, donates: bool) -> _Steps:
    """Compile as Keras does, so that the state keeps its sharding."""
    shardings = None
    if support.load().distribution.distribution() is not None:
        state_shardings = jax.tree.map(lambda array: array.sharding, state)
        shardings = _Taken(None, state_shardings, None, None)  # type: ignore[arg-type]
    return jax.jit(function, donate_argnums=(0,) if donates else (), out_shardings=shardings)


def _entries(taken: Harvest) -> list[Entry]:
    return list(map(Entry, taken.routes, taken.leaves))
