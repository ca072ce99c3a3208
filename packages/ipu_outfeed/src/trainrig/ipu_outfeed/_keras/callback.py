"""What this package's Keras callbacks share: asking for executions, and knowing the epoch.

Importing this loads Keras.
"""

from typing import Any

from .._backends.keras_private import has_own_step, runs_under_way
from . import support
from .step_function import Listener, StepFunction

keras = support.load()


class CapturingCallback(keras.callbacks.Callback):  # type: ignore[name-defined, misc]
    """A callback that listens to the executions of the runs that it is passed to.

    One may serve several runs at once, as when another callback evaluates in the middle of an
    epoch, perhaps on another model. So it keeps a model for each kind of step.
    """

    # The attributes that tie it to a model and to open files. A copy starts without them.
    _NOT_COPIED: tuple[str, ...] = ("_models",)

    def __init__(self) -> None:
        super().__init__()
        self._epoch: int | None = None  # None outside `fit`
        self._start_without_model()

    def _start_without_model(self) -> None:
        super().set_model(None)
        # On JAX, each use of `self.model` would copy the whole state into the variables.
        self._models: dict[str, Any] = {}

    def __getstate__(self) -> dict[str, Any]:
        # Tuners and scikit-learn's clone copy their callbacks, for use with another model.
        twin = object.__new__(type(self))
        twin.__dict__.update(self.__dict__)
        keras.callbacks.Callback.set_model(twin, None)  # Keras knows where it keeps the model
        return {name: value for name, value in vars(twin).items() if name not in self._NOT_COPIED}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self._start_without_model()

    def set_model(self, model: Any) -> None:
        """Check the model, at the start of each run."""
        tool = next(base for base in type(self).__mro__ if base.__module__.startswith("trainrig."))
        support.check_model(model, tool=tool.__name__)
        super().set_model(model)
        self._models["test"] = model
        if "train" not in self._models or not _evaluating_inside_fit():
            self._models["train"] = model
            self._epoch = None

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._epoch = epoch

    def on_test_end(self, logs: Any = None) -> None:
        # In `fit`, Keras validates without showing the callbacks the model again.
        self._models["test"] = self._models["train"]

    def on_train_end(self, logs: Any = None) -> None:
        self._epoch = None

    def _listen(self, kind: str, listener: Listener) -> None:
        """Ask for the execution that is about to start."""
        StepFunction.install(self._models[kind], kind).listen_once(self, listener)

    def _take_rows_out_of_validation(self) -> None:
        """Keras's own step takes numbered data as it is, whereas the user's needs capturing."""
        if has_own_step(self._models["test"], "test"):
            self._listen("test", Listener())

    def _stop_listening(self) -> None:
        for kind, model in self._models.items():
            function = StepFunction.installed(model, kind)
            if function is not None:
                function.stop_listening(self)


def _evaluating_inside_fit() -> bool:
    return all(next(runs_under_way(kind), None) for kind in ("test", "train"))
