"""What the command shows: progress on stderr while it works, and then one result on stdout."""

import contextlib
import importlib
import logging
import os
import signal
import sys
import time
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from .._core.log import logger

_STDERR_DESCRIPTOR = 2


class Output(NamedTuple):
    """The result of a command, in both of its forms."""

    fields: dict[str, Any]
    """What --json prints."""
    text: str


class _Progress(logging.Handler):
    """Prints each record with the time since the start, as in "[  2.4 s] converting"."""

    def __init__(self, stream: TextIO) -> None:
        super().__init__()
        self.stream = stream
        self.start = time.monotonic()

    def emit(self, record: logging.LogRecord) -> None:
        seconds = time.monotonic() - self.start
        print(f"[{seconds:5.1f} s] {record.getMessage()}", file=self.stream, flush=True)


@contextlib.contextmanager
def session(*, progress: bool) -> Iterator[None]:
    """Keep stdout for the result and stderr for progress, and clean up when terminated."""
    with contextlib.ExitStack() as stack:
        # SIGTERM now raises KeyboardInterrupt, so that `export` removes its half-written files.
        previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
        stack.callback(signal.signal, signal.SIGTERM, previous)
        # Our own warnings are in the report.
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        # The user's code, which --import runs, may print.
        stack.enter_context(contextlib.redirect_stdout(sys.stderr))
        if progress:
            stack.enter_context(_showing_progress())
        yield


@contextlib.contextmanager
def _showing_progress() -> Iterator[None]:
    handler = _Progress(sys.stderr)
    level, propagate = logger.level, logger.propagate
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False  # A handler on the root logger would print each line again.
    try:
        yield
    finally:
        logger.propagate = propagate
        logger.setLevel(level)
        logger.removeHandler(handler)


def load_tensorflow() -> None:
    """Import TensorFlow without the notes that it writes before its logging is set up."""
    logger.info("loading TensorFlow")
    # They come from C++, so replacing sys.stderr would not catch them.
    saved = os.dup(_STDERR_DESCRIPTOR)
    try:
        with Path(os.devnull).open("w") as nowhere:
            os.dup2(nowhere.fileno(), _STDERR_DESCRIPTOR)
            # The first tensor makes it look for devices, which writes more.
            importlib.import_module("tensorflow").constant(0)
    finally:
        os.dup2(saved, _STDERR_DESCRIPTOR)
        os.close(saved)

    # These warn of retracing and of missing training settings, and neither bears on an export.
    for name in ("tensorflow", "absl"):
        logging.getLogger(name).setLevel(logging.ERROR)
