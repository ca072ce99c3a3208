"""What each back end's way of running one execution has in common."""

import abc
from collections.abc import Sequence
from typing import Any

from ..._core.block import Block


class Runner(abc.ABC):
    """Does the work of `plain`, a model's train, test or predict function, and captures each step.

    For each execution, the caller uses `catch_up`, then `run`, and after any error `abandon`.
    """

    def __init__(self, model: Any, kind: str, plain: Any) -> None:
        self.model = model
        self.kind = kind
        self.plain = plain
        self.compiled = bool(model.jit_compile and not model.run_eagerly)

    def catch_up(self) -> None:  # noqa: B027
        """Deliver what earlier code enqueued, so that it does not get this execution's phase."""

    @abc.abstractmethod
    def run(self, args: Sequence[Any], blocks: list[Block]) -> Any:
        """Do as `plain(*args)` does, and add the finished steps to `blocks`, even on an error."""

    def abandon(self, args: Sequence[Any], result: Any) -> None:  # noqa: B027
        """Leave the model usable after an error; `result` is None unless `run` returned it."""
