"""Turns batches and other values into what `torch.load(weights_only=True)` accepts, and back.

A container becomes a tuple of a tag and its parts. A class is stored as its name, and reading never
imports one: if the reader has not loaded it, a plain stand-in with the same items takes its place.
"""

import collections
import enum
import importlib
import sys
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

_SCALARS = (type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device)
_SEQUENCES = {"list": list, "tuple": tuple, "set": set, "frozenset": frozenset, "size": torch.Size}
_TAGS: dict[type, str] = {kind: tag for tag, kind in _SEQUENCES.items()}
# An object nested deeper is no batch. It may also contain itself.
_MOST_LEVELS = 16


class UnstorableError(TypeError):
    """A value has a part that cannot be encoded."""


def encode(value: Any, store_tensor: Callable[[Tensor], Tensor], level: int = 0) -> Any:
    """Return `value` in plain types, with `store_tensor(tensor)` for each tensor."""
    if type(value) in _SCALARS:
        return value
    if isinstance(value, Tensor):
        return "tensor", store_tensor(value), value.device.type != "cpu", value.requires_grad
    if level > _MOST_LEVELS:
        raise UnstorableError(f"a {type(value).__name__} that is nested too deeply")

    def encode_all(items: Any) -> list[Any]:
        return [encode(item, store_tensor, level + 1) for item in items]

    if type(value) in _TAGS:
        return _TAGS[type(value)], encode_all(value)
    numpy = sys.modules.get("numpy")
    if numpy and isinstance(value, numpy.ndarray | numpy.generic):
        return _encode_array(value)
    return _encode_object(value, encode_all)


def _encode_array(value: Any) -> Any:
    if value.dtype.hasobject or value.dtype.names:
        raise UnstorableError(f"a NumPy array of {value.dtype}")
    is_scalar = isinstance(value, sys.modules["numpy"].generic)
    # Bytes go in a tensor, since `weights_only` reads a `bytes` object slowly.
    raw = torch.tensor(sys.modules["numpy"].frombuffer(value.tobytes(), "uint8"), device="cpu")
    return "array", raw, value.dtype.str, list(value.shape), is_scalar


def _encode_object(value: Any, encode_all: Callable[[Any], list[Any]]) -> Any:
    name = [type(value).__module__, type(value).__qualname__]
    if isinstance(value, enum.Enum):
        return "enum", name, encode_all([value.value])
    if isinstance(value, Mapping):
        return "mapping", name, encode_all(value.keys()), encode_all(value.values())
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return "namedtuple", name, list(value._fields), encode_all(value)
    # With any other way of pickling, an object's attributes are not all that it is.
    pickler: object = type(value).__reduce__
    is_plain = not callable(value) and (
        pickler is object.__reduce__ or type(value) is SimpleNamespace
    )
    if is_plain and hasattr(value, "__dict__") and not isinstance(value, list | tuple | str):
        return "object", name, list(vars(value)), encode_all(vars(value).values())
    slots = getattr(value, "__dataclass_fields__", None)
    if slots:
        return "object", name, list(slots), encode_all(getattr(value, slot) for slot in slots)
    raise UnstorableError(f"a {type(value).__name__}")


def decode(encoded: Any, accelerator: torch.device) -> Any:
    """Undo `encode`. Tensors that were not on the CPU go to `accelerator`."""
    if not isinstance(encoded, tuple):
        return encoded

    def decode_all(items: list[Any]) -> list[Any]:
        return [decode(item, accelerator) for item in items]

    match encoded:
        case "tensor", tensor, was_on_accelerator, requires_grad:
            device = accelerator if was_on_accelerator else "cpu"
            return tensor.to(device, copy=True).requires_grad_(requires_grad)
        case "array", raw, dtype, shape, is_scalar:
            numpy = importlib.import_module("numpy")
            values = numpy.frombuffer(raw.numpy().tobytes(), dtype).reshape(shape).copy()
            return values[()] if is_scalar else values
        case "enum", name, items:
            kind = _loaded_class(name, enum.Enum)
            (value,) = decode_all(items)
            return kind(value) if kind else value
        case tag, name, keys, items:
            return _decode_object(
                tag, name, dict(zip(decode_all(keys), decode_all(items), strict=True))
            )
        case tag, items:
            return _SEQUENCES[tag](decode_all(items))
    raise ValueError(f"the file has a value of an unknown form, {encoded[:1]}")


def _decode_object(tag: str, name: list[str], items: dict[Any, Any]) -> Any:
    if tag == "mapping":
        kind = _loaded_class(name, dict | collections.UserDict)
        if kind is None or issubclass(kind, collections.defaultdict):
            return items
        return kind(items)
    if tag == "namedtuple":
        kind = _loaded_class(name, tuple) or collections.namedtuple("Batch", list(items))
        return tuple.__new__(kind, items.values())

    kind = _loaded_class(name, object)
    if kind is None or kind is SimpleNamespace:
        return SimpleNamespace(**items)
    instance = object.__new__(kind)
    for key, item in items.items():
        object.__setattr__(instance, key, item)  # a dataclass may be frozen
    return instance


def _loaded_class(name: list[str], base: Any) -> Any:
    home, qualified_name = name
    found: Any = sys.modules.get(home)
    for part in qualified_name.split("."):
        found = getattr(found, part, None)
    return found if isinstance(found, type) and issubclass(found, base) else None
