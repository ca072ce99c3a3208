"""What each back end's way of running one execution has in common."""

import abc
import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from ..._core.block import Block
from ..._core.buffer import Buffer
from ..._core.patching import patched
from ..guard import Guard
from ..quantities.hooks import QuantityHooks
from ..quantities.names import Request


@dataclass
class Execution:
    """What a runner is told of one execution, and what it finds out."""

    runner: "Runner"
    read_at_once: bool
    """Whether the host will wait for the results before it starts the next execution."""
    blocks: list[Block] = field(default_factory=list)
    """The steps that ran."""
    buffers: set[Buffer] = field(default_factory=set)
    """The queues that they fed."""
    undone_batch: Any = None
    """If the guard undid the last of those steps, its batch."""
    result: Any = None
    """What Keras's own function would return; None until the execution has ended well."""


class Runner(abc.ABC):
    """Does the work of `plain`, a model's train, test or predict function, and captures each step.

    For each execution, the caller uses `catch_up`, then `run`, and after any error `abandon`.
    """

    def __init__(self, model: Any, kind: str, plain: Any, request: Request) -> None:
        self.model = model
        self.kind = kind
        self.plain = plain
        self.compiled = bool(model.jit_compile and not model.run_eagerly)
        self.hooks = QuantityHooks(model, kind, request)
        self.guard = None if request.guard is None else Guard(model, request.guard)
        self._guard_patches = [] if self.guard is None else self.guard.patches()

    def catch_up(self) -> None:  # noqa: B027
        """Deliver what earlier code enqueued, so that it does not get this execution's phase."""

    def run(self, args: Sequence[Any], execution: Execution) -> None:
        """Do as `plain(*args)` does. `execution` gets the finished steps even on an error."""
        with self.hooks.installed(), patched(self._guard_patches):
            execution.result = self._run(args, execution)

    @abc.abstractmethod
    def _run(self, args: Sequence[Any], execution: Execution) -> Any:
        """The same, with the hooks in place. Return what `plain` would."""

    def abandon(self, args: Sequence[Any], execution: Execution) -> None:  # noqa: B027
        """Leave the model usable after an error."""

    @contextlib.contextmanager
    def variables_in_place(self, execution: Execution) -> Iterator[None]:
        """Let a block read and write the model's variables, after an execution that ended well."""
        yield

    @abc.abstractmethod
    def rehearse(self, batch: Any, prepare: Callable[[Any], Any]) -> list[Any]:
        """Take a guarded step on `prepare(batch)` with nothing compiled, and then undo it.

        Return the weights that it made non-finite. Use this within `variables_in_place`.
        """
