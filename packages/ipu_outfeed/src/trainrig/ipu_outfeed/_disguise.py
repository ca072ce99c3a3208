"""Makes a generated subclass save, pickle and copy as the class it was made from."""

import operator
import weakref
from typing import Any

_originals: "weakref.WeakKeyDictionary[type, type]" = weakref.WeakKeyDictionary()


def disguise(subclass: Any, base: type, keras: Any) -> None:
    original = _originals[subclass] = _originals.get(base, base)
    subclass.__name__, subclass.__qualname__ = original.__name__, original.__qualname__
    subclass.__module__, subclass.__doc__ = original.__module__, original.__doc__
    # Keras stores a built-in class under its public path, which outlives its private one.
    for group in ("losses", "metrics"):
        if getattr(getattr(keras, group), original.__name__, None) is original:
            subclass.__module__ = f"keras.{group}"
    _share_registered_name(subclass, original, keras.utils)

    def reduce(self: Any, protocol: int) -> Any:
        if type(self) is not subclass:  # a user's own subclass of it
            return base.__reduce_ex__(self, protocol)  # type: ignore[call-arg]
        plain: Any = object.__new__(original)
        vars(plain).update(vars(self))
        return operator.getitem, ((plain,), 0)

    subclass.__reduce_ex__ = reduce


def _share_registered_name(subclass: type, original: type, utils: Any) -> None:
    key = utils.get_registered_name(original)
    package, registered, name = key.partition(">")
    if registered:
        # Registering maps the name to the class as well, and that half must stay as it was.
        objects = utils.get_custom_objects()
        loaded_as = objects.pop(key, original)
        utils.register_keras_serializable(package, name)(subclass)
        objects[key] = loaded_as
