"""Puts the transport on a model until it is detached, across any number of compiles."""

from typing import Any, Self

from . import _keras
from ._transport import Transport


class _Maker:
    """Shadows a model's `make_<kind>_function`, to wrap whatever that makes."""

    def __init__(self, model: Any, kind: str) -> None:
        self.model, self.kind, self.name = model, kind, f"make_{kind}_function"
        self.make = getattr(model, self.name)
        self.shadowed = vars(model).get(self.name)
        self.users = 0

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        result = self.make(*args, **kwargs)
        Transport.install(self.model, self.kind).attached = True
        return result

    def remove(self) -> None:
        del vars(self.model)[self.name]
        if self.shadowed is not None:
            vars(self.model)[self.name] = self.shadowed
        function = getattr(self.model, f"{self.kind}_function")
        if isinstance(function, Transport):
            function.attached = False
            function.uninstall()


class Attachment:
    """What `attach` returns. Call `detach()`, or use it in a `with` block."""

    def __init__(self, makers: list[_Maker]) -> None:
        self._makers = makers

    def detach(self) -> None:
        """Give the model its own functions back. Queues keep their entries."""
        makers, self._makers = self._makers, []
        for maker in makers:
            maker.users -= 1
            if not maker.users:
                maker.remove()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.detach()


def attach(model: Any) -> Attachment:
    """Make a compiled Keras 3 model return what its steps enqueue, as results of each step.

    This is the fastest way to a queue, it needs no buffer on the device, and it marks each entry
    with its phase. It lasts through later calls of `compile`, until every handle is detached.
    """
    _keras.check_model(model)
    makers = []
    for kind in _keras.KINDS:
        maker = getattr(model, f"make_{kind}_function")
        if not isinstance(maker, _Maker):
            maker = _Maker(model, kind)
            vars(model)[maker.name] = maker
        maker.users += 1
        makers.append(maker)
    return Attachment(makers)
