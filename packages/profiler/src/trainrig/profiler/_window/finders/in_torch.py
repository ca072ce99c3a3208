"""Find the loops of a torch program."""

import contextlib
import functools
import inspect
import threading
from typing import Any

from ..._frameworks import lookup, patching, torch_boundaries, torch_private
from ..._frameworks.patching import Function
from ..loop import Evidence, Loop
from .loops import TOOL, Loops, caller, name_of


class TorchFinder:
    """A step ends with an optimiser's step; failing that with `backward`, or a call of a model."""

    def __init__(self, loops: Loops) -> None:
        self._loops = loops
        # Within a compiled function, `ending` lists the loops whose step ends when that returns.
        self._this_thread = threading.local()
        self._optimizer_classes: set[type] = set()
        # Watching modules slows each call, and compiled code would come to depend on it.
        self._modules = contextlib.ExitStack()

    def watch(self) -> None:
        loops = self._loops
        torch_private.in_backward()  # if that has moved, raise here and not in the program
        loops.wrap("torch.optim:Optimizer.__init__", self._wrap_init)
        loops.wrap("torch:compile", self._wrap_compile)

        loops.undo.enter_context(self._modules)
        self._modules.enter_context(
            patching.wrapped("torch:Tensor.backward", TOOL, self._wrap_backward)
        )
        watching = torch_boundaries.outermost_modules(self._loop_of_model, self._end_call, TOOL)
        self._modules.enter_context(watching)

    def watch_compiled_modules(self) -> None:
        def wrap(call: Function) -> Function:
            is_compiling = lookup.find("torch.compiler:is_compiling", TOOL)
            end_call = torch_private.not_compiled(self._end_call)

            def wrapper(module: Any, /, *args: Any, **kwargs: Any) -> Any:
                result = call(module, *args, **kwargs)
                if not is_compiling():
                    end_call(module)
                return result

            return wrapper

        self._loops.wrap(torch_private.COMPILED_MODULE_CALL, wrap)

    def _wrap_compile(self, compile_: Function) -> Function:
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            self._modules.close()
            compiled = compile_(*args, **kwargs)
            # Given no function, it returns a decorator, which comes back here.
            if (args or kwargs.get("model")) and inspect.isfunction(compiled):
                return self._wrap_compiled(compiled)
            return compiled

        return wrapper

    def _wrap_compiled(self, compiled: Function) -> Function:
        """A compiled function may hold the optimiser's step. The step then ends with the call."""
        is_compiling = lookup.find("torch.compiler:is_compiling", TOOL)
        enter = torch_private.not_compiled(self._enter_compiled)
        leave = torch_private.not_compiled(self._leave_compiled)
        name = name_of(compiled)

        @functools.wraps(compiled)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if is_compiling() or not enter(name):
                return compiled(*args, **kwargs)
            done = 0
            try:
                result = compiled(*args, **kwargs)
                done = 1
            finally:
                leave(done)
            return result

        return wrapper

    def _enter_compiled(self, name: str) -> bool:
        """Return whether this is the outermost call."""
        if getattr(self._this_thread, "ending", None) or torch_private.in_backward():
            return False
        loop = self._loops.get(("torch", name), name, f"a call of {name}", "torch", Evidence.CALL)
        self._this_thread.ending = [loop]
        return True

    def _leave_compiled(self, done: int) -> None:
        ending, self._this_thread.ending = self._this_thread.ending, None
        if done:
            for loop in dict.fromkeys(ending):
                self._loops.end_step(loop)

    def _end_step(self, loop: Loop) -> None:
        if ending := getattr(self._this_thread, "ending", None):
            ending.append(loop)
        else:
            self._loops.end_step(loop)

    def _wrap_init(self, init: Function) -> Function:
        watch = torch_private.not_compiled(self._watch_optimizer)

        def wrapper(optimizer: Any, /, *args: Any, **kwargs: Any) -> None:
            init(optimizer, *args, **kwargs)
            watch(optimizer)

        return wrapper

    def _watch_optimizer(self, optimizer: Any) -> None:
        """Wrap its class's `step`. A hook would run inside a span that a step must hold whole."""
        if type(optimizer) not in self._optimizer_classes:
            self._optimizer_classes.add(type(optimizer))
            wrapping = patching.wrapped_attribute(type(optimizer), "step", self._wrap_step)
            self._loops.undo.enter_context(wrapping)
        self._loop_of_optimizer(optimizer)

    def _wrap_step(self, step: Function) -> Function:
        enter = torch_private.not_compiled(self._enter_step)
        leave = torch_private.not_compiled(self._leave_step)

        def wrapper(optimizer: Any, /, *args: Any, **kwargs: Any) -> Any:
            loop, done = enter(optimizer), 0
            try:
                result = step(optimizer, *args, **kwargs)
                done = 1
            finally:
                leave(loop, done)
            return result

        return wrapper

    def _enter_step(self, optimizer: Any) -> Loop | None:
        """Return the loop that this call belongs to. One optimiser's call of another has none."""
        if self._loops.current is not None or torch_private.in_backward():
            return None
        self._loops.current = self._loop_of_optimizer(optimizer)
        return self._loops.current

    def _leave_step(self, loop: Loop | None, done: int) -> None:
        if loop is not None:
            self._loops.current = None
            if done:
                self._end_step(loop)

    def _loop_of_optimizer(self, optimizer: Any) -> Loop:
        description = f"a call of {type(optimizer).__name__}.step"
        key = type(optimizer), id(optimizer)
        return self._loops.get(key, "train", description, "torch", Evidence.OPTIMIZER)

    def _wrap_backward(self, backward: Function) -> Function:
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            result = backward(*args, **kwargs)
            self._end_backward(caller(1))
            return result

        return wrapper

    def _end_backward(self, line: str) -> None:
        if not torch_private.in_backward():
            description = f"a call of backward at {line}"
            loop = self._loops.get(line, "train", description, "torch", Evidence.GRADIENT)
            self._loops.end_step(loop)

    def _loop_of_model(self, model: Any) -> Loop:
        name = type(model).__name__
        loop = self._loops.get(type(model), name, f"a call of {name}", "torch", Evidence.CALL)
        if not loop.done:
            loop.size = sum(1 for _ in model.parameters())
        return loop

    def _end_call(self, model: Any) -> None:
        if not torch_private.in_backward():
            self._end_step(self._loop_of_model(model))
