"""Takes the place of a model's train, test or predict function, and delivers what it captures."""

import contextlib
import weakref
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any, NamedTuple

from .._backends.keras_private import runs_under_way
from .._core import delivery
from .._core.buffer import Buffer
from . import support
from .quantities.names import Request
from .runners.base import Execution, Runner

# The attribute of Keras's function that holds its `StepFunction`.
_ATTRIBUTE = "_outfeed_step_function"


def _do_nothing(*_: object) -> None:
    pass


class Listener(NamedTuple):
    """A callback's request for the next execution. By default, it only has rows taken out."""

    request: Request = Request()
    receive: Callable[[Execution], None] = _do_nothing
    """Takes the steps that finished, even if the execution then failed."""
    interrupted: Callable[[], None] = _do_nothing
    """Called after `receive` if the execution ended in an error."""
    reads_at_once: bool = False
    """Whether `receive` waits for the values."""
    uses_model: bool = False
    """Whether `receive` may read or write the model's variables."""


class _Waiting(NamedTuple):
    listener: Listener
    run: FrameType | None
    """The call of `fit` or its kin in which it asked, or None in a loop of the user's own."""


class StepFunction:
    """Stands in for `plain`, the function that Keras made, while anyone wants its steps captured.

    It is stored on that function, so what it has compiled is reused by later runs, and a new
    `compile` discards both together.
    """

    def __init__(self, model: Any, kind: str, plain: Any) -> None:
        self.model = model
        self.kind = kind
        self.plain = plain
        # Whether `attach` wants every execution captured, with or without a listener.
        self.attached = False

        self._phase = support.PHASE_OF_KIND[kind]
        self._waiting: dict[object, _Waiting] = {}  # by callback
        self._runners: dict[Request, Runner] = {}
        # The buffers of the queues that earlier executions fed, and so the next one probably will.
        self._buffers: weakref.WeakSet[Buffer] = weakref.WeakSet()

    @classmethod
    def installed(cls, model: Any, kind: str) -> "StepFunction | None":
        """Return the stand-in that the model has now, if it has one."""
        function = getattr(model, f"{kind}_function")
        if isinstance(function, cls):
            return function
        return None

    @classmethod
    def install(cls, model: Any, kind: str) -> "StepFunction":
        """Put a stand-in in the place of the model's function, unless one is there; return it."""
        function = getattr(model, f"{kind}_function")
        if isinstance(function, cls):
            return function
        if _ATTRIBUTE not in vars(function):
            vars(function)[_ATTRIBUTE] = cls(model, kind, function)
        stand_in: StepFunction = vars(function)[_ATTRIBUTE]
        vars(model)[f"{kind}_function"] = stand_in
        return stand_in

    def uninstall(self) -> None:
        """Give the model its plain function back, unless it has got another one meanwhile."""
        if getattr(self.model, f"{self.kind}_function") is self:
            vars(self.model)[f"{self.kind}_function"] = self.plain

    def listen_once(self, owner: object, listener: Listener) -> None:
        """Hand the next execution of the current run to `listener`.

        It is once only because Keras tells a callback nothing when `fit` ends in an exception. A
        lasting listener would then go on to record later runs that it was never passed to.
        """
        run = next(runs_under_way(self.kind), None)
        self._waiting[owner] = _Waiting(listener, run)

    def stop_listening(self, owner: object) -> None:
        """Withdraw a request whose execution never came."""
        self._waiting.pop(owner, None)
        self._uninstall_if_unwanted()

    def __call__(self, *args: Any) -> Any:
        """Take one execution, and return what the plain function would."""
        listeners = self._take_due_listeners()
        self._uninstall_if_unwanted()
        if not (self.attached or listeners):
            return self.plain(*args)

        runner = self._runner_for(listeners)
        execution = Execution(runner, any(listener.reads_at_once for listener in listeners))
        try:
            self._run(args, execution, listeners)
            self._require_room()
        except StopIteration:  # the end of the data, which is no error
            raise
        except BaseException:
            runner.abandon(args, execution)
            for listener in listeners:
                listener.interrupted()
            raise
        return execution.result

    def _run(self, args: Sequence[Any], execution: Execution, listeners: list[Listener]) -> None:
        runner = execution.runner
        runner.catch_up()
        self._require_room()  # a queue that is still full stops the run before another step
        try:
            with delivery.running(self._phase):
                runner.run(args, execution)
        except BaseException:
            if execution.blocks:
                runner.abandon(args, execution)  # first, as a listener may use the model
            self._deliver(execution, listeners)
            raise

        uses_model = any(listener.uses_model for listener in listeners)
        needs_variables = uses_model or execution.undone_batch is not None
        with runner.variables_in_place(execution) if needs_variables else contextlib.nullcontext():
            self._deliver(execution, listeners)

    def _take_due_listeners(self) -> list[Listener]:
        """Remove and return the listeners that wait for this execution.

        Other callbacks run between a recorder's request and the execution that it means. If one
        calls `test_on_batch` during `evaluate`, that is an inner run, and the recorder waits on. If
        one raises, the recorder's run is over, and its request is dropped at the next execution.
        """
        if not self._waiting:
            return []
        # One walk of the stack serves all listeners. It usually stops at the innermost run.
        runs = runs_under_way(self.kind)
        this_run = next(runs, None)

        due = []
        of_other_runs = {}
        for owner, waiting in self._waiting.items():
            if waiting.run is None or waiting.run is this_run:
                due.append(waiting.listener)
            else:
                of_other_runs[owner] = waiting

        self._waiting = {}
        if of_other_runs:
            outer_runs = list(runs)
            for owner, waiting in of_other_runs.items():
                if waiting.run in outer_runs:
                    self._waiting[owner] = waiting
        return due

    def _uninstall_if_unwanted(self) -> None:
        if not (self.attached or self._waiting):
            self.uninstall()

    def _runner_for(self, listeners: list[Listener]) -> Runner:
        """Return the runner whose step is compiled for what these listeners want."""
        request = Request.union([listener.request for listener in listeners])
        if request not in self._runners:
            self._runners[request] = _runner_class()(self.model, self.kind, self.plain, request)
        return self._runners[request]

    def _deliver(self, execution: Execution, listeners: list[Listener]) -> None:
        for block in execution.blocks:
            for buffer, chunks in delivery.chunks_by_queue(block).items():
                execution.buffers.add(buffer)
                buffer.receive(chunks, self._phase)
        self._buffers.update(execution.buffers)
        for listener in listeners:
            listener.receive(execution)

    def _require_room(self) -> None:
        for buffer in self._buffers:
            buffer.require_room()


def _runner_class() -> type[Runner]:
    """Import the runner of Keras's back end, and no other framework."""
    if support.backend() == "tensorflow":
        from .runners.tensorflow import TensorFlowRunner

        return TensorFlowRunner
    if support.backend() == "jax":
        from .runners.jax import JaxRunner

        return JaxRunner
    from .runners.torch import TorchRunner

    return TorchRunner
