"""Warns of the layers that Keras computes otherwise on torch or JAX than on TensorFlow.

A saved model does not say which back end trained it. If that was another one, a file that matches
the model as TensorFlow loads it does not match what the user trained.
"""

from .._model.dataflow import Node
from .._model.tracing import describe
from .checker import Checker


def backend_warnings(checker: Checker) -> list[str]:
    source = checker.source
    if not source.is_loaded or not source.layers:
        return []
    warnings = []
    for node in checker.facts.flow.nodes:
        layer = checker.trace.layer_of(node.name) if _depends_on_backend(node) else None
        if layer is not None:
            warnings.append(
                f"{describe(layer)} gives other results on Keras's other back ends, and the file "
                "follows TensorFlow's. If the model was trained on torch or JAX, export it there, "
                "or give the command --backend"
            )
    return list(dict.fromkeys(warnings))


def _depends_on_backend(node: Node) -> bool:
    """These are the differences that the survey's image and signal cases show."""
    if node.type == "DepthwiseConv2dNative":  # Sobel edges, which differ at the border.
        return node.operands[0].type == "MirrorPad" and node.operands[1].type == "Const"
    return node.type.startswith(("ResizeBicubic", "ImageProjectiveTransform"))
