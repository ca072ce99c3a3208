"""Runs a model without the remarks that only our own calls of it provoke."""

import contextlib
import logging
import warnings
from collections.abc import Iterator

from .swap import LOCK


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Hide Python's warnings, and TensorFlow's about tracing a function for many shapes.

    They are about inputs that the user never chose, or repeat what building the model said.
    """

    def is_wanted(record: logging.LogRecord) -> bool:
        return "retracing" not in record.getMessage()

    logger = logging.getLogger("tensorflow")
    # Both settings are global, so threads take turns.
    with LOCK, warnings.catch_warnings(action="ignore"):
        logger.addFilter(is_wanted)
        try:
            yield
        finally:
            logger.removeFilter(is_wanted)
