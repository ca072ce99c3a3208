"""A span around each call of a torch module, named by the module's path in its model."""

import threading
import weakref
from collections.abc import Callable
from typing import Any

from .. import _labels


class Spans:
    """Names modules as they are called, on the thread that made this object.

    A *root* is a module that is called before any that holds it. Its path is its class's name, and
    those of the modules inside it go on from there, as in "GPT2Model.h.0.attn".
    """

    def __init__(self, span: Callable[[str], Any]) -> None:
        self._span = span
        self._thread = threading.get_ident()
        # By id, since a module need not be hashable. The reference tells when an id is reused.
        self._known: dict[int, tuple[weakref.ref[Any], str]] = {}

    def around(self, call: Callable[..., Any], module: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Make one call of a module."""
        if threading.get_ident() != self._thread:
            return call(module, *args, **kwargs)
        if not self._is_named(module):
            self._name_all_in(module)
        with self._span(self._known[id(module)][1]):
            return call(module, *args, **kwargs)

    def _is_named(self, module: Any) -> bool:
        known = self._known.get(id(module))
        return known is not None and known[0]() is module

    def _name_all_in(self, root: Any) -> None:
        for path, module in root.named_modules(prefix=type(root).__name__):
            label = _labels.MODULE + _labels.ascii_only(_labels.escape_name(path))
            self._known[id(module)] = weakref.ref(module), label
