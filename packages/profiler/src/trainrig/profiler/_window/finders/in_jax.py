"""Find the loops of a JAX program."""

import collections
import functools
import operator
import types
from typing import Any

from ..._frameworks.patching import Function
from ..loop import Evidence
from .loops import Loops, name_of


class JaxFinder:
    """A step is a call of the jitted function that updates the most arrays, or of a gradient."""

    def __init__(self, loops: Loops) -> None:
        self._loops = loops

    def watch(self) -> None:
        for name in ("jit", "pmap"):
            self._loops.wrap(f"jax:{name}", self._wrap_compiler)
        for name in ("grad", "value_and_grad"):
            self._loops.wrap(f"jax:{name}", self._wrap_gradient)
        self._loops.wrap("jax.stages:Compiled.__call__", self._wrap_compiled)

    def _wrap_compiler(self, compile_: Function) -> Function:
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if not args and "fun" not in kwargs:  # @jax.jit(static_argnums=1)
                return functools.partial(wrapper, **kwargs)
            compiled = compile_(*args, **kwargs)
            name = name_of(args[0] if args else kwargs["fun"])
            return _Jitted(compiled, functools.partial(self._call, name, Evidence.CALL))

        return wrapper

    def _wrap_gradient(self, differentiate: Function) -> Function:
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            gradient = differentiate(*args, **kwargs)
            name = f"grad({name_of(gradient)})"

            @functools.wraps(gradient)
            def counted(*args: Any, **kwargs: Any) -> Any:
                return self._call(name, Evidence.GRADIENT, gradient, args, kwargs)

            return counted

        return wrapper

    def _wrap_compiled(self, call: Function) -> Function:
        def wrapper(compiled: Any, /, *args: Any, **kwargs: Any) -> Any:
            bound = functools.partial(call, compiled)
            return self._call("Compiled", Evidence.CALL, bound, args, kwargs)

        return wrapper

    def _call(
        self, name: str, evidence: Evidence, function: Function, args: Any, kwargs: Any
    ) -> Any:
        if self._loops.is_nested():
            return function(*args, **kwargs)
        # By name, since a function that is jitted anew in every step is still one loop.
        loop = self._loops.get(("jax", name), name, f"a call of {name}", "jax", evidence)

        def call() -> Any:
            result = function(*args, **kwargs)
            if not loop.done:
                loop.size = (_array_types((args, kwargs)) & _array_types(result)).total()
            return result

        return self._loops.call(loop, call)


def _array_types(tree: Any) -> collections.Counter[Any]:
    """Count the arrays of each shape. A training step returns those that it was given."""
    import jax

    leaves = jax.tree.leaves(tree)
    return collections.Counter(leaf.shape for leaf in leaves if isinstance(leaf, jax.Array))


class _Jitted:
    """A jitted function whose calls are seen. JAX's own has no hook around a call."""

    def __init__(self, function: Any, call: Function) -> None:
        functools.update_wrapper(self, function, updated=())
        self.__wrapped__ = getattr(function, "__wrapped__", function)
        self._jitted_function, self._jitted_call = function, call

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._jitted_call(self._jitted_function, args, kwargs)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._jitted_function, name)

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.getitem, ([self._jitted_function], 0)  # a copy is JAX's own function

    def __repr__(self) -> str:
        return repr(self._jitted_function)

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # for `isinstance`
        return type(self._jitted_function)
