"""Takes the place of a model's train, test or predict function, and delivers what it captures."""

import weakref
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any, NamedTuple

from . import _keras, _staging
from ._block import Block, Column
from ._keras_private import runs_under_way
from ._runner import Runner
from ._taps import Taps


class Listener(NamedTuple):
    """A recorder's wish to hear of the next execution."""

    names: Sequence[str]
    receive: Callable[[list[Block]], None]
    interrupted: Callable[[], None]


class Transport:
    """Lives on the function that Keras made, so a new `compile` discards both together."""

    def __init__(self, model: Any, kind: str, plain: Any) -> None:
        self.model, self.kind, self.plain = model, kind, plain
        self.attached = False
        self._listeners: dict[object, tuple[Listener, FrameType | None]] = {}
        self._runners: dict[frozenset[str], tuple[Runner, Taps]] = {}
        self._queues: weakref.WeakSet[Any] = weakref.WeakSet()

    @classmethod
    def install(cls, model: Any, kind: str) -> "Transport":
        function = getattr(model, f"{kind}_function")
        if isinstance(function, cls):
            return function
        if "_outfeed_transport" not in vars(function):
            vars(function)["_outfeed_transport"] = cls(model, kind, function)
        transport: Transport = vars(function)["_outfeed_transport"]
        vars(model)[f"{kind}_function"] = transport
        return transport

    def uninstall(self) -> None:
        if getattr(self.model, f"{self.kind}_function") is self:
            vars(self.model)[f"{self.kind}_function"] = self.plain

    def listen_once(self, owner: object, listener: Listener) -> None:
        # Once only, because Keras tells a callback nothing when fit ends in an exception.
        self._listeners[owner] = listener, next(runs_under_way(self.kind), None)

    def _due(self) -> list[Listener]:
        """Take the listeners that wait for this run's execution.

        Before it, another callback can run a batch of its own, or end the run with an error.
        """
        waiting, self._listeners, due = self._listeners, {}, []
        for owner, (listener, run) in waiting.items():
            if run is None or run is next(runs_under_way(self.kind), None):
                due.append(listener)
            elif run in runs_under_way(self.kind):
                self._listeners[owner] = listener, run
        return due

    def __call__(self, *args: Any) -> Any:
        listeners = self._due()
        if not (self.attached or self._listeners):
            self.uninstall()
        if not (self.attached or listeners):
            return self.plain(*args)
        runner, taps = self._runner(frozenset(name for one in listeners for name in one.names))
        blocks: list[Block] = []
        result = None
        try:
            runner.catch_up()
            self._require_room()
            try:
                with _staging.running(_keras.KINDS[self.kind]), taps.installed():
                    result = runner.run(args, blocks)
            finally:
                self._deliver(blocks, listeners)
            self._require_room()
        except StopIteration:  # the end of the data
            raise
        except BaseException:
            runner.abandon(args, result)
            for listener in listeners:
                listener.interrupted()
            raise
        return result

    def _runner(self, names: frozenset[str]) -> tuple[Runner, Taps]:
        if names not in self._runners:
            runner = _runner_class()(self.model, self.kind, self.plain)
            self._runners[names] = runner, Taps(self.model, names)
        return self._runners[names]

    def _deliver(self, blocks: list[Block], listeners: list[Listener]) -> None:
        for block in blocks:
            by_queue: dict[Any, list[Column]] = {}
            for column in block.columns:
                if not isinstance(column.route.sink, str):
                    by_queue.setdefault(column.route.sink, []).append(column)
            for queue, columns in by_queue.items():
                self._queues.add(queue)
                queue._receive(Block(block.steps, columns), _keras.KINDS[self.kind])
        for listener in listeners:
            listener.receive(blocks)

    def _require_room(self) -> None:
        for queue in self._queues:
            queue._require_room()


def _runner_class() -> type[Runner]:
    if _keras.backend() == "tensorflow":
        from ._run_tensorflow import TensorFlowRunner

        return TensorFlowRunner
    if _keras.backend() == "jax":
        from ._run_jax import JaxRunner

        return JaxRunner
    from ._run_torch import TorchRunner

    return TorchRunner
