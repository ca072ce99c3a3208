"""The command's exit statuses, and its one-line messages."""

import sys

from .._render.wording import printable

PROGRAM = "trainrig-profile"

SUCCESS = 0
REGRESSION = 1
ERROR = 2
INCONCLUSIVE = 3
# These two are what a shell reports for a death by SIGINT and by SIGPIPE.
INTERRUPTED = 130
BROKEN_PIPE = 141


def say(message: str) -> None:
    """Print a line that is not part of the command's result."""
    print(f"{PROGRAM}: {printable(message)}", file=sys.stderr, flush=True)


def fail(message: str) -> int:
    """Print an error, and return its status."""
    say(f"error: {message}")
    return ERROR
