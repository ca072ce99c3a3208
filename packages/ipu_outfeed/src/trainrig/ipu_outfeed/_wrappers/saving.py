"""Makes a generated subclass save, pickle and copy as the class it was made from.

A wrapper's subclass is defined inside a function and holds a queue, so nothing could load it again.
A model with a wrapped `MeanSquaredError` is therefore stored as one with a plain
`MeanSquaredError`, and loads even where this package is not installed.
"""

import operator
import weakref
from typing import Any

# From each generated subclass to the user's class, beneath however many wrappers.
_originals: "weakref.WeakKeyDictionary[type, type]" = weakref.WeakKeyDictionary()


def save_as_original(subclass: Any, base: type, keras: Any) -> None:
    """Make Keras, `pickle` and `copy` take `subclass` for `base`, or for what `base` wraps."""
    original = _originals.get(base, base)
    _originals[subclass] = original
    _copy_names(subclass, original, keras)
    _share_registered_name(subclass, original, keras.utils)

    def reduce(self: Any, protocol: int) -> Any:
        if type(self) is not subclass:  # a user's own subclass of it
            return base.__reduce_ex__(self, protocol)  # type: ignore[call-arg]
        plain: Any = object.__new__(original)
        vars(plain).update(vars(self))
        # The result must be a call, and this one gives `plain` back without naming this package.
        return operator.getitem, ((plain,), 0)

    subclass.__reduce_ex__ = reduce


def _copy_names(subclass: type, original: type, keras: Any) -> None:
    """Give `subclass` the names that Keras writes to a model's config."""
    subclass.__name__ = original.__name__
    subclass.__qualname__ = original.__qualname__
    subclass.__doc__ = original.__doc__
    subclass.__module__ = original.__module__
    # Keras stores a built-in class under its public path, which outlives its private one.
    for module_name in ("losses", "metrics"):
        public_module = getattr(keras, module_name)
        if getattr(public_module, original.__name__, None) is original:
            subclass.__module__ = f"keras.{module_name}"


def _share_registered_name(subclass: type, original: type, utils: Any) -> None:
    """If the user registered `original` as serializable, save `subclass` under the same name."""
    registered_name = utils.get_registered_name(original)
    if ">" not in registered_name:  # a registered class has the name "package>Class"
        return
    package, _, name = registered_name.partition(">")

    # Registering maps the class to the name, for saving, and the name to the class, for loading.
    # The second half must stay as it was.
    classes_by_name = utils.get_custom_objects()
    loaded_as = classes_by_name.pop(registered_name, original)
    utils.register_keras_serializable(package, name)(subclass)
    classes_by_name[registered_name] = loaded_as
