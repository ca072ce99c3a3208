"""Opens ONNX files in onnxruntime, quietly and on the CPU."""

from pathlib import Path
from typing import Any

import onnxruntime

_FATAL_ONLY = 4  # A log level. Whatever else it would log also comes back as an exception.
_DATA_FOLDER_KEY = "session.model_external_initializers_file_folder_path"


def open_session(model: str | bytes, data_folder: Path | None = None) -> Any:
    """Load a model from a path, or from bytes whose external data is in `data_folder`."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level = _FATAL_ONLY
    # The arena would hold on to its peak memory, which is only worth it over many runs.
    options.enable_cpu_mem_arena = False
    if data_folder is not None:
        options.add_session_config_entry(_DATA_FOLDER_KEY, str(data_folder))
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
