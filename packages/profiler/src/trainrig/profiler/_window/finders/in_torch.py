"""Find the loops of a torch program."""

import contextlib
import functools
from typing import Any

from ..._frameworks import lookup, patching, torch_boundaries, torch_private
from ..._frameworks.patching import Function
from ..loop import Evidence, Loop
from .loops import TOOL, Loops, caller


class TorchFinder:
    """A step ends with an optimiser's step; failing that with `backward`, or a call of a model."""

    def __init__(self, loops: Loops) -> None:
        self._loops = loops
        # Watching modules slows each call, and compiled code would come to depend on it.
        self._modules = contextlib.ExitStack()

    def watch(self) -> None:
        loops = self._loops
        # torch.compile must run these as they are, and not trace them.
        self._optimizer_loop = torch_private.not_compiled(self._loop_of_optimizer)
        self._after_step = torch_private.not_compiled(self._end_optimizer_step)
        loops.wrap("torch.optim:Optimizer.__init__", self._wrap_init)
        # An optimiser's own hooks run inside its span, which a step's span must hold whole.
        loops.wrap("torch.optim:Optimizer.profile_hook_step", self._wrap_step_decorator)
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

        self._loops.wrap(f"{torch_private.COMPILED_MODULES}:OptimizedModule.__call__", wrap)

    def _wrap_compile(self, compile_: Function) -> Function:
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            self._modules.close()
            return compile_(*args, **kwargs)

        return wrapper

    def _wrap_init(self, init: Function) -> Function:
        def wrapper(optimizer: Any, /, *args: Any, **kwargs: Any) -> None:
            init(optimizer, *args, **kwargs)
            self._optimizer_loop(optimizer)

        return wrapper

    def _wrap_step_decorator(self, decorate: Function) -> Function:
        def wrapper(step: Function) -> Function:
            step = decorate(step)

            @functools.wraps(step)
            def step_and_count(*args: Any, **kwargs: Any) -> Any:
                result = step(*args, **kwargs)
                self._after_step(args[0])
                return result

            return step_and_count

        return wrapper

    def _loop_of_optimizer(self, optimizer: Any) -> Loop:
        description = f"a call of {type(optimizer).__name__}.step"
        return self._loops.get(id(optimizer), "train", description, "torch", Evidence.OPTIMIZER)

    def _end_optimizer_step(self, optimizer: Any) -> None:
        if not torch_private.in_backward():
            self._loops.end_step(self._loop_of_optimizer(optimizer))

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
            self._loops.end_step(self._loop_of_model(model))
