"""Says why an op has no handler, and what the user can do about it.

Each reason completes the sentence "cannot export layer 'x': its op Svd ...".
"""

from ..._core.types import FIRST_OPSET
from .registry import HANDLERS

NO_HANDLER = "has no ONNX handler"

_ITERATIVE = "is an iterative decomposition, which ONNX has no operator for"
_HASH = "hashes bytes, which ONNX has no operator for; hash before the model, or use a lookup"
_TEXT = "processes text, which ONNX has no operator for; tokenize before the model"
_PYTHON = "calls back into Python; write it with Keras or TensorFlow ops"
_RANDOM = "draws random numbers at inference"

# The keys are starts of op types. The first match counts, so "StringToHash" is above "String".
_REASONS = {
    ("Svd", "Eig", "MatrixSquareRoot", "MatrixLogarithm"): _ITERATIVE,
    ("StringToHash", "SparseCross", "Fingerprint"): _HASH,
    ("String", "Regex", "StaticRegex", "Unicode", "Substr"): _TEXT,
    ("PyFunc", "EagerPyFunc"): _PYTHON,
    ("StatelessRandom", "StatelessTruncated"): _RANDOM,
}


def missing_handler_reason(op_type: str, opset: int) -> str:
    """Explain an op that our handlers left in the graph, and that tf2onnx does not know.

    >>> missing_handler_reason("Erfc", 12)
    'needs opset 13 or later, not 12'
    >>> missing_handler_reason("StatelessRandomUniformV2", 18)
    'draws random numbers at inference'
    """
    if opset < FIRST_OPSET and op_type in HANDLERS:
        return f"needs opset {FIRST_OPSET} or later, not {opset}"
    for prefixes, reason in _REASONS.items():
        if op_type.startswith(prefixes):
            return reason
    return NO_HANDLER
