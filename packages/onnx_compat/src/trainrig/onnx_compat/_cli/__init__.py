"""The `trainrig-onnx` command.

`command` parses the arguments, runs `export`, `verify` or `doctor`, and turns the outcome into
text or JSON and an exit status. `options` reads what --shape, --inputs and --import name, and
`console` keeps everything but the result off stdout.

TensorFlow takes seconds to load, so nothing imports it until the arguments have been checked.
"""

# The installed script calls `main` here, and the tools read the flags from `parser`.
from .command import main, parser

__all__ = ["main", "parser"]
