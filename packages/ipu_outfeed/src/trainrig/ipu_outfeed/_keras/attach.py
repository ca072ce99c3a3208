"""Captures a model's steps until it is detached, across any number of compiles.

`compile` discards the model's train, test and predict functions, and Keras makes new ones through
`make_<kind>_function` when it next needs them. So it is those three methods that are hooked.
"""

from typing import Any, Self

from . import support
from .step_function import StepFunction


class _Maker:
    """Shadows a model's `make_<kind>_function`, to capture whatever function that makes."""

    def __init__(self, model: Any, kind: str) -> None:
        self.model = model
        self.kind = kind
        self.name = f"make_{kind}_function"
        self.make = getattr(model, self.name)
        # Someone else's stand-in for the same method, to be put back afterwards.
        self.shadowed = vars(model).get(self.name)
        # The number of attachments that share this hook.
        self.users = 0

    @classmethod
    def acquire(cls, model: Any, kind: str) -> "_Maker":
        """Return the model's hook, which is installed first if no other attachment holds it."""
        maker = getattr(model, f"make_{kind}_function")
        if not isinstance(maker, cls):
            maker = cls(model, kind)
            vars(model)[maker.name] = maker
        maker.users += 1
        return maker

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        result = self.make(*args, **kwargs)
        StepFunction.install(self.model, self.kind).attached = True
        return result

    def release(self) -> None:
        """Undo one `acquire`. The last one gives the model its own method and function back."""
        self.users -= 1
        if self.users:
            return
        del vars(self.model)[self.name]
        if self.shadowed is not None:
            vars(self.model)[self.name] = self.shadowed

        function = StepFunction.installed(self.model, self.kind)
        if function is not None:
            function.attached = False
            function.uninstall()


class Attachment:
    """What `attach` returns. Call `close()` or `detach()`, or use it in a `with` block.

    A copy or a pickle of it is a closed one.
    """

    def __init__(self, makers: list[_Maker]) -> None:
        self._makers = makers

    def detach(self) -> None:
        """Give the model its own functions back. Queues keep their entries."""
        makers, self._makers = self._makers, []
        for maker in makers:
            maker.release()

    def close(self) -> None:
        """The same as `detach`. A second call of either does nothing."""
        self.detach()

    def __reduce__(self) -> tuple[Any, ...]:
        # A copied or loaded model is not attached, so a copy of its handle is a closed one.
        return type(self), ([],)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.detach()


def attach(model: Any) -> Attachment:
    """Make a compiled Keras 3 model return what its steps enqueue, as results of each step.

    This is the fastest way to a queue, it needs no buffer on the device, and it marks each entry
    with its phase. It lasts through later calls of `compile`, until every handle is detached.

    Raises:
        ValueError: The model is not compiled.
        TypeError: It is no Keras 3 model.
    """
    support.check_model(model, tool="attach")
    return Attachment([_Maker.acquire(model, kind) for kind in support.PHASE_OF_KIND])
