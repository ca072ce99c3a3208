"""What the command shows while it works."""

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
from typing import Any


class _Progress(logging.Handler):
    def __init__(self, stream: Any) -> None:
        super().__init__()
        self.stream, self.start = stream, time.monotonic()

    def emit(self, record: logging.LogRecord) -> None:
        seconds = time.monotonic() - self.start
        print(f"[{seconds:5.1f} s] {record.getMessage()}", file=self.stream, flush=True)


@contextlib.contextmanager
def session(*, progress: bool) -> Iterator[None]:
    """Keep stdout for the result and stderr for progress, and clean up when terminated."""
    logger = logging.getLogger("trainrig.onnx_compat")
    with contextlib.ExitStack() as stack:
        previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
        stack.callback(signal.signal, signal.SIGTERM, previous)
        stack.enter_context(warnings.catch_warnings(action="ignore"))  # The report has ours.
        stack.enter_context(contextlib.redirect_stdout(sys.stderr))
        if progress:
            logger.addHandler(handler := _Progress(sys.stderr))
            stack.callback(logger.removeHandler, handler)
            stack.callback(logger.setLevel, logger.level)
            stack.callback(setattr, logger, "propagate", logger.propagate)
            logger.setLevel(logging.INFO)
            logger.propagate = False
        yield


def load_tensorflow() -> None:
    """Import TensorFlow without the notes that it writes before its logging is set up."""
    logging.getLogger("trainrig.onnx_compat").info("loading TensorFlow")
    saved = os.dup(2)
    try:
        with Path(os.devnull).open("w") as nowhere:
            os.dup2(nowhere.fileno(), 2)
            importlib.import_module("tensorflow").constant(0)
    finally:
        os.dup2(saved, 2)
        os.close(saved)
    # They warn of retracing and of missing training settings, and neither bears on an export.
    for name in ("tensorflow", "absl"):
        logging.getLogger(name).setLevel(logging.ERROR)
