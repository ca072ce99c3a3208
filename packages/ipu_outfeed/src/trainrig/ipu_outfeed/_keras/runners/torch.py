"""Keras on torch: its loop is Python, so each step is collected as it runs."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from ..._core import delivery
from ..._core.block import Block, Column
from ..._core.routes import Entry
from .. import support
from ..guard import Backup
from .base import Execution, Runner


class TorchRunner(Runner):
    """Calls Keras's own function on one batch at a time."""

    def _run(self, args: Sequence[Any], execution: Execution) -> Any:
        (batches,) = args
        phase = support.PHASE_OF_KIND[self.kind]
        finished_steps: list[list[Entry]] = []
        with delivery.collecting(phase) as collected:
            try:
                if self.kind == "predict":  # whose function joins the outputs of the steps
                    return self.plain(list(map(self.hooks.begin_step, batches)))
                logs: Any = {}
                for batch in batches:
                    collected.entries = []
                    logs, undone = self._step(batch)
                    finished_steps.append(collected.entries)
                    if undone:
                        execution.undone_batch = batch
                        break
                return logs
            finally:
                execution.buffers |= collected.buffers
                for _, alike in itertools.groupby(finished_steps, _signature):
                    execution.blocks.append(_stack_steps(list(alike)))

    def _step(self, batch: Any) -> tuple[Any, bool]:
        """Return a step's logs, and whether it was undone."""
        guard = self.guard
        backup = None if guard is None else guard.back_up()
        logs = self.plain([self.hooks.begin_step(batch)])
        self.hooks.end_step(logs)
        if guard is None or backup is None:
            return logs, False
        if not guard.is_bad(self.hooks.kept_losses, logs, guard.weights()):
            return logs, False
        _restore(backup)
        return logs, True

    def rehearse(self, batch: Any, prepare: Callable[[Any], Any]) -> list[Any]:
        assert self.guard is not None
        backup = self.guard.back_up()
        # Layers of torch's own draw from its global generator, which is no variable of the model.
        with torch.compiler.set_stance("force_eager"), torch.random.fork_rng():
            try:
                self.model.train_step(prepare(batch))
                return self.guard.non_finite(self.guard.weights())
            finally:
                _restore(backup)


def _restore(backup: Backup) -> None:
    for variable, value in backup.items():
        variable.assign(value)


def _signature(step: list[Entry]) -> list[Any]:
    """Return what must be equal for two steps to be stacked."""
    signature = []
    for route, leaves in step:
        signature.append((route, [(leaf.shape, leaf.dtype, leaf.device) for leaf in leaves]))
    return signature


def _stack_steps(steps: list[list[Entry]]) -> Block:
    """Stack steps of one signature on their device, so that each leaf costs one transfer."""
    columns = []
    for entries in zip(*steps, strict=True):  # the same enqueue, in each step
        leaves_by_step = [entry.leaves for entry in entries]
        stacked = list(map(_stack_leaf, zip(*leaves_by_step, strict=True)))
        columns.append(Column(entries[0].route, [stacked]))
    return Block(len(steps), columns)


def _stack_leaf(values: tuple[Any, ...]) -> Any:
    if torch.is_tensor(values[0]):
        return torch.stack(values)
    return np.stack(values)
