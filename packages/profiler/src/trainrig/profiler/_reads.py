"""Put in the trace the reads of a value for which a framework leaves no event."""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from . import _labels


def mark_reads(
    owner: type, method: str, shown: str, span: Callable[[str, str], AbstractContextManager[object]]
) -> Callable[[], None]:
    """Wrap a method in a span, and return the function that undoes it."""
    original = vars(owner)[method]

    @functools.wraps(original)
    def marked(*args: Any, **kwargs: Any) -> Any:
        with span(_labels.READ + shown, ""):
            return original(*args, **kwargs)

    setattr(owner, method, marked)
    return functools.partial(setattr, owner, method, original)
