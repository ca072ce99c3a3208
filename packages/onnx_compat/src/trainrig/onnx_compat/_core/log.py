"""The logger that reports progress, at level INFO. The command shows its records on stderr."""

import logging

logger = logging.getLogger("trainrig.onnx_compat")
