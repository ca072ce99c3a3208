"""Put in the trace the calls for which a framework leaves no event of its own."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any


@contextlib.contextmanager
def marking(
    owner: object,
    name: str,
    label: str,
    span: Callable[[str, str], contextlib.AbstractContextManager[object]],
) -> Iterator[None]:
    """Wrap a class's or a module's function in a span, for the length of the block."""
    original = vars(owner)[name]

    def marked(*args: Any, **kwargs: Any) -> Any:
        with span(label, ""):
            return original(*args, **kwargs)

    setattr(owner, name, marked)
    try:
        yield
    finally:
        setattr(owner, name, original)
