"""Find the loop of Keras's `fit`."""

import functools
from collections.abc import Callable
from typing import Any

from ..._frameworks import registry
from ..._frameworks.patching import Function
from ..callback import TrainerSteps
from .loops import Loops


def watch_keras(loops: Loops) -> None:
    """A step is a batch of `fit`, on any back end."""
    import keras

    backend = keras.backend.backend()
    steps = TrainerSteps(loops.window, backend if backend in registry.NAMES else None)

    def first(action: Callable[[], None], method: Function) -> Function:
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            action()
            return method(*args, **kwargs)

        return wrapper

    actions = {
        "on_train_batch_begin": steps.begin,
        "on_test_begin": steps.pause,
        "on_epoch_end": steps.pause,
    }
    for name, action in actions.items():
        loops.wrap(f"keras.callbacks:CallbackList.{name}", functools.partial(first, action))
