"""The child process in which onnxruntime loads and runs files. `session` is the parent's side.

A request is the name of a method of `_Server` and its arguments. The answer is the result, and the
text of the error if there was one.
"""

import signal
from collections.abc import Mapping, Sequence
from typing import Any

from .._core.child import channel_to_parent

_FATAL_ONLY = 4  # A log level. Whatever else it would log also comes back as an exception.
_DATA_FOLDER_KEY = "session.model_external_initializers_file_folder_path"


class _Server:
    """Holds one file at a time, on the CPU."""

    def __init__(self) -> None:
        # Here, so that the import overlaps with the parent's work and the parent needs none.
        import onnxruntime

        self._onnxruntime = onnxruntime
        self._session: Any = None

    def load(self, model: str | bytes, data_folder: str | None) -> None:
        options = self._onnxruntime.SessionOptions()
        options.log_severity_level = _FATAL_ONLY
        # The arena would hold on to its peak memory, which is only worth it over many runs.
        options.enable_cpu_mem_arena = False
        # Idle threads would spin while the parent runs the model, and count toward the time limit.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        if data_folder is not None:
            options.add_session_config_entry(_DATA_FOLDER_KEY, data_folder)
        self._session = self._onnxruntime.InferenceSession(
            model, options, providers=["CPUExecutionProvider"]
        )

    def run(self, names: Sequence[str] | None, feeds: Mapping[str, Any], seconds: float) -> Any:
        _limit_cpu_time(seconds)
        try:
            return self._session.run(names, feeds)
        finally:
            _limit_cpu_time(0)

    def unload(self) -> None:
        self._session = None


def _limit_cpu_time(seconds: float) -> None:
    """Die of SIGPROF after that much computing, or never for 0. A busy machine does not count."""
    if hasattr(signal, "setitimer"):  # Windows has none.
        signal.setitimer(signal.ITIMER_PROF, seconds)


def main() -> None:
    channel = channel_to_parent()
    server = _Server()
    while True:
        try:
            method, *arguments = channel.receive()
        except EOFError:
            return
        try:
            channel.send((getattr(server, method)(*arguments), None))
        except Exception as error:  # onnxruntime's errors have no base class of their own.
            channel.send((None, str(error) or type(error).__name__))
