"""Handlers for the ops that tf2onnx lacks or gets wrong, one module per family."""

from . import (
    activations,
    arithmetic,
    convolution,
    einsum,
    image,
    indexing,
    linalg,
    lists,
    lookup,
    quantization,
    recurrent,
    resize,
    scatter,
    search,
    special,
    text,
)
from .lowering import with_handlers
from .registry import HANDLERS

__all__ = [
    "HANDLERS",
    "activations",
    "arithmetic",
    "convolution",
    "einsum",
    "image",
    "indexing",
    "linalg",
    "lists",
    "lookup",
    "quantization",
    "recurrent",
    "resize",
    "scatter",
    "search",
    "special",
    "text",
    "with_handlers",
]
