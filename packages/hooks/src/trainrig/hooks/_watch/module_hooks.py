"""The hooks that a watch puts on modules, which work in eager code and under the compiler."""

from typing import Any

import torch
from torch import nn
from torch.compiler import is_compiling

from .._core.attachment import Hook
from .codes import OUTPUT, code_of
from .compiled import GraphWriter
from .step_tracker import StepTracker, WatchedModule


class ModuleHook(Hook, GraphWriter):
    """Runs after each call of a watched module. `depth` watched modules enclose that one."""

    def __init__(self, tracker: StepTracker, number: int, depth: int) -> None:
        super().__init__(tracker.log.report, code_of(number, OUTPUT), depth)
        self.tracker = tracker
        self.watched = WatchedModule(number)

    def __call__(self, module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        if not is_compiling():
            self.tracker.on_call(self.watched, args, kwargs, output)
        elif not torch.compiler.is_exporting():  # an exported program must hold nothing of ours
            # Through the class, since `self.trace_call` would add guards for each hook.
            GraphWriter.trace_call(self, args, kwargs, output)


class UnshardHook(Hook):
    """Finds FSDP2's full weights, which a module has only while it runs.

    Their gradients are this rank's own and not yet the average, so they tell which rank went bad.
    """

    def __init__(self, tracker: StepTracker, number: int) -> None:
        self.tracker = tracker
        self.number = number

    def __call__(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        if not is_compiling():
            self.tracker.add_weights(module, self.number)
