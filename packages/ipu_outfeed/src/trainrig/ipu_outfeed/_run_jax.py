"""Keras on JAX: the step returns what it enqueued, and the scan stacks it."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jax

from . import _keras, _keras_private, _staging
from ._block import Block, Column
from ._jax_private import harvest, wait
from ._patching import patched
from ._runner import Runner


class JaxRunner(Runner):
    def __init__(self, model: Any, kind: str, plain: Any) -> None:
        super().__init__(model, kind, plain)
        if jax.process_count() > 1:
            raise RuntimeError("JAX on several hosts is not supported; run in one process")
        self._original = getattr(model, f"{kind}_step")
        self._steps = model.steps_per_execution
        self._partial_batch = _keras_private.jax_partial_batch_type() if self._steps > 1 else None
        self._blocks: list[Block] = []
        self._state: Any = None  # the newest, since the earlier ones have been donated
        self._jitted: dict[str, Any] = {}
        self._loop = _keras_private.loop_around(model, kind, self._step)

    def catch_up(self) -> None:
        self._state = None
        wait()

    def run(self, args: Sequence[Any], blocks: list[Block]) -> Any:
        self._blocks = blocks
        self._state, iterator = args
        try:
            result = self._execute(self._state, iterator)
        finally:
            wait()
        self._state = None
        return result

    def abandon(self, args: Sequence[Any], result: Any) -> None:
        state, self._state = result[1] if result else self._state or args[0], None
        if not any(leaf.is_deleted() for leaf in jax.tree.leaves(state)):
            _keras_private.restore_jax_state(self.model, self.kind, state)

    def _execute(self, state: Any, iterator: Iterator[Any]) -> Any:
        if self.compiled and self._partial_batch is not None:
            batch = next(iterator)
            leftover = isinstance(batch, self._partial_batch)
            if not leftover and len(jax.tree.leaves(batch)[0]) == self._steps:
                return self._call("_scan", self._steps, state, batch)
            iterator = iter([batch])
        # Keras looks up predict_step only when it runs.
        with patched([(self.model, f"{self.kind}_step", self._step)]):
            return self._loop(state, iterator)

    def _step(self, state: Any, data: Any) -> Any:
        if self.compiled:
            outputs, state = self._call("_once", 1, state, data)
        else:
            with _staging.collecting() as entries:
                outputs, state = self._plain_step(state, data)
            self._blocks.append(Block.of_one_step(entries))
            self._state = state
        return (outputs, state[1]) if self.kind == "predict" else (outputs, state)

    def _call(self, name: str, steps: int, state: Any, data: Any) -> tuple[Any, Any]:
        if name not in self._jitted:
            shardings = None
            if _keras.load().distribution.distribution() is not None:
                shardings = (None, jax.tree.map(lambda x: x.sharding, state), None)
            # Around predict_step, Keras keeps using the trainable variables that it passed in.
            donated = () if self.kind == "predict" else (0,)
            jit = functools.partial(jax.jit, donate_argnums=donated, out_shardings=shardings)
            self._jitted[name] = jit(getattr(self, name))
        outputs, self._state, taken = self._jitted[name](state, data)
        pairs = zip(taken.routes, taken.leaves, strict=True)
        self._blocks.append(Block(steps, [Column(route, [leaves]) for route, leaves in pairs]))
        return outputs, self._state

    def _plain_step(self, state: Any, data: Any) -> tuple[Any, Any]:
        outputs, new_state = self._original(state, data)
        return outputs, (state[0], new_state) if self.kind == "predict" else new_state

    def _once(self, state: Any, data: Any) -> tuple[Any, Any, Any]:
        (outputs, state), taken = harvest(self._plain_step, state, data)
        return outputs, state, jax.tree.map(lambda x: x[None], taken)

    def _scan(self, state: Any, batches: Any) -> tuple[Any, Any, Any]:
        def body(state: Any, data: Any) -> tuple[Any, Any]:
            (outputs, state), taken = harvest(self._plain_step, state, data)
            return state, (outputs, taken)

        state, (outputs, taken) = jax.lax.scan(body, state, batches)
        if self.kind == "predict":
            return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), outputs), state, taken
        return jax.tree.map(lambda x: x[-1], outputs), state, taken
