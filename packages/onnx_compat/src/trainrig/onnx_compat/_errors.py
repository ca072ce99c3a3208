"""What the package raises and warns with."""

from typing import Any, TypeVar

_Class = TypeVar("_Class", bound=type)


def _public(error_class: _Class) -> _Class:
    """Give an error that can reach users the public package as its module.

    Tracebacks then show the name to catch, and pickles do not depend on which file defines it.
    """
    error_class.__module__ = "trainrig.onnx_compat"
    return error_class


@_public
class ExportError(RuntimeError):
    """The model was refused: it has no faithful ONNX form.

    Attributes:
        layer: The name of the Keras layer at fault, or None if that is not known.
        op: The type of the operator at fault, or None if that is not known.
    """

    def __init__(self, message: str, *, layer: str | None = None, op: str | None = None) -> None:
        super().__init__(message)
        self.layer = layer
        self.op = op


@_public
class VerificationError(ExportError):
    """An ONNX file is invalid, or does not compute what the model does."""


@_public
class ExportWarning(UserWarning):
    """The file passed, but with a caveat: a weak check, a lower precision, a skipped pass."""


@_public
class IncompatibleFramework(ExportError):
    """The installed version of a framework lacks an internal name that this package relies on."""


@_public
class NodeError(ExportError, ValueError):
    """One TensorFlow node cannot be converted. Callers that know its layer say so instead.

    `reason` continues the sentence "its op Zeta ...", as in "has no ONNX handler". It is a
    ValueError too, since that is what the callers of tf2onnx catch, and `patch_tf2onnx` raises it.
    """

    def __init__(self, node: str, op: str = "", reason: str = "") -> None:
        super().__init__(f"cannot export node {node!r}: its op {op} {reason}", op=op)
        self.node = node
        self.reason = reason

    def __setstate__(self, state: dict[str, Any] | None) -> None:
        # Unpickling passes the whole message to the constructor as `node`, and the attributes here.
        self.args = (self.node,)
        super().__setstate__(state)


@_public
class UnknownObject(ValueError):
    """A saved model uses classes or functions that Keras has not been told about.

    `names` lists them in the order of the file, and `name` is the first.
    """

    name: str
    names: tuple[str, ...] = ()


class Unsupported(Exception):
    """Raised by a handler, with the reason why its operator cannot be converted."""


def summary(error: BaseException, limit: int = 400) -> str:
    r"""Put a framework's error, which may run to pages, on one line of about `limit` characters.

    >>> summary(ValueError("bad shape:\n    (2, 3)"))
    'bad shape: (2, 3)'
    """
    # Keras sets part of a message in bold, and appends every argument of the failed call.
    text = str(error).replace("\x1b[1m", "").replace("\x1b[0m", "")
    text = text.partition("Arguments received by")[0]

    line = " ".join(text.split()) or type(error).__name__
    if len(line) <= limit:
        return line
    # The start says what failed and the end says why, so it is the middle that goes.
    return f"{line[: limit // 2]} ... {line[-limit // 2 :]}"
