"""Maps what the user gave, one array or a list or a dict, to the parameters of a function."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from .structures import is_array_like, is_shape

VARIADIC = "*"
"""Stands for `*args` in a list of parameter names."""


class Arguments(NamedTuple):
    """The arguments of one call of a model. Each may be a nested structure."""

    positional: Sequence[Any]
    named: Mapping[str, Any]


def parameter_names(function: Callable[..., Any]) -> list[str]:
    """Name the parameters that can take an input by position.

    >>> parameter_names(lambda x, mask=None, training=False: x)
    ['x', 'mask']
    """
    names = []
    for parameter in inspect.signature(function).parameters.values():
        is_keyword = parameter.kind in (parameter.KEYWORD_ONLY, parameter.VAR_KEYWORD)
        if is_keyword or parameter.name == "training":
            break
        if parameter.kind is parameter.VAR_POSITIONAL:
            names.append(VARIADIC)
        else:
            names.append(parameter.name)
    return names


def required_names(function: Callable[..., Any]) -> list[str]:
    """Name those of `parameter_names` that have no default."""
    parameters = inspect.signature(function).parameters
    required = []
    for name in parameter_names(function):
        if name == VARIADIC or parameters[name].default is inspect.Parameter.empty:
            required.append(name)
    return required


def as_arguments(given: Any, function: Callable[..., Any], built: Sequence[Any]) -> Arguments:
    """Decide whether a list or dict holds the arguments of `function`, or is the only one.

    `[a, b]` means `call(a, b)` for `call(x, y)`, and `call([a, b])` for `call(inputs)`. `built`
    has the shapes that a Keras model was built with, one entry per parameter, and may be empty.
    """
    if is_array_like(given):
        return Arguments([given], {})
    if isinstance(given, Mapping):
        return _from_dict(given, function, built)
    if _is_one_per_parameter(given, function, built):
        return Arguments(list(given), {})
    return Arguments([given], {})


def _from_dict(
    given: Mapping[str, Any], function: Callable[..., Any], built: Sequence[Any]
) -> Arguments:
    required = required_names(function)
    fits_parameters = set(required) <= set(given) <= set(inspect.signature(function).parameters)
    # A model that was built on a dict with these keys takes it whole, whatever its parameters.
    was_built_on_it = bool(built) and isinstance(built[0], Mapping) and set(built[0]) == set(given)
    if was_built_on_it or not fits_parameters:
        return Arguments([dict(given)], {})

    optional = dict(given)
    positional = [optional.pop(name) for name in required]
    return Arguments(positional, optional)


def _is_one_per_parameter(
    given: Sequence[Any], function: Callable[..., Any], built: Sequence[Any]
) -> bool:
    names = parameter_names(function)
    if len(required_names(function)) > 1 or VARIADIC in names:
        return True
    if not built:
        return len(given) == 1
    # `call(x, mask=None)` could take [a, b] either way. If `x` was built on one tensor rather
    # than on a list, `b` is the mask.
    return is_shape(built[0]) and len(given) <= len(names)
