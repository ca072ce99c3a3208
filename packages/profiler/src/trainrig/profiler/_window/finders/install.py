"""Set up each framework's finder."""

import contextlib
import functools
from collections.abc import Callable, Iterator

from ..._annotations import span
from ..._frameworks import lookup, torch_private
from ..imports import after_imports
from ..window import Window
from .in_jax import JaxFinder
from .in_keras import watch_keras
from .in_tensorflow import TensorFlowFinder
from .in_torch import TorchFinder
from .loops import Loops


@contextlib.contextmanager
def finding_loops(window: Window) -> Iterator[None]:
    """Watch each framework from the moment that the program imports it."""
    with contextlib.ExitStack() as undo:
        loops = Loops(window, undo)
        torch = TorchFinder(loops)
        finders: dict[str, Callable[[], None]] = {
            "jax": JaxFinder(loops).watch,
            "keras": functools.partial(watch_keras, loops),
            "tensorflow": TensorFlowFinder(loops).watch,
            "torch": torch.watch,
            torch_private.COMPILED_MODULES: torch.watch_compiled_modules,
        }
        undo.enter_context(span.watching(loops.around_annotation))
        actions = {name: functools.partial(_or_warn, watch) for name, watch in finders.items()}
        undo.enter_context(after_imports(actions))
        yield


def _or_warn(watch: Callable[[], None]) -> None:
    try:
        watch()
    except RuntimeError as problem:
        lookup.warn(problem)
