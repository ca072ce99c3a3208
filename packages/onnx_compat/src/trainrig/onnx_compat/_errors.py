"""What the package raises and warns with."""


class ExportError(RuntimeError):
    """The model was refused: it has no faithful ONNX form.

    `layer` is the name of the Keras layer at fault and `op` the type of the operator at fault.
    Either is None when it is not known.
    """

    def __init__(self, message: str, *, layer: str | None = None, op: str | None = None) -> None:
        super().__init__(message)
        self.layer = layer
        self.op = op


class VerificationError(ExportError):
    """An ONNX file is invalid, or does not compute what the model does."""


class ExportWarning(UserWarning):
    """The file passed, but with a caveat: a weak check, a lower precision, a skipped pass."""


class UnknownObject(ValueError):
    """A saved model uses a class or function, `name`, that Keras has not been told about."""

    name: str


class Unsupported(Exception):
    """Raised by a handler, with the reason why its operator cannot be converted."""


class NodeError(ExportError):
    """One TensorFlow node cannot be converted. Callers that know its layer say so instead."""

    def __init__(self, node: str, op: str, reason: str) -> None:
        super().__init__(f"cannot export node {node!r}: its op {op} {reason}", op=op)
        self.node = node
        self.reason = reason


def summary(error: BaseException, limit: int = 400) -> str:
    """Put a framework's error, which may run to pages, on one line."""
    text = str(error).replace("\x1b[1m", "").replace("\x1b[0m", "")
    text = " ".join(text.partition("Arguments received by")[0].split()) or type(error).__name__
    return text if len(text) <= limit else f"{text[: limit // 2]} ... {text[-limit // 2 :]}"
