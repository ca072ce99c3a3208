"""Find the loops of a TensorFlow program."""

import functools
from typing import Any

from ..._frameworks import compilers_private, tensorflow_private
from ..._frameworks.patching import Function
from ..loop import Evidence
from .loops import Loops, caller, name_of


class TensorFlowFinder:
    """A step is a gradient, or a call of the tf.function that takes one; or else of any."""

    def __init__(self, loops: Loops) -> None:
        self._loops = loops

    def watch(self) -> None:
        self._loops.wrap(tensorflow_private.FUNCTION_CALL, self._wrap_call)
        self._loops.wrap("tensorflow:GradientTape.gradient", self._wrap_gradient)

    def _wrap_call(self, call: Function) -> Function:
        @compilers_private.run_as_is
        def wrapper(function: Any, /, *args: Any, **kwargs: Any) -> Any:
            bound = functools.partial(call, function, *args, **kwargs)
            if self._loops.is_nested():
                return bound()
            name = name_of(function)
            fields = name, f"a call of {name}", "tensorflow", Evidence.CALL
            return self._loops.call(self._loops.get(("tensorflow", name), *fields), bound)

        return wrapper

    def _wrap_gradient(self, gradient: Function) -> Function:
        @compilers_private.run_as_is
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            bound = functools.partial(gradient, *args, **kwargs)
            if self._loops.current is not None:
                self._loops.current.evidence = Evidence.GRADIENT
            if self._loops.is_nested():
                return bound()
            line = caller(1)
            fields = "train", f"a gradient at {line}", "tensorflow", Evidence.GRADIENT
            return self._loops.call(self._loops.get(line, *fields), bound)

        return wrapper
