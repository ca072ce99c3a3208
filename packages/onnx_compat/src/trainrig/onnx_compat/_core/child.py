"""A child Python process, and the pickled messages that pass between it and its parent."""

import contextlib
import os
import pickle
import signal
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from typing import IO, Any

_LAST_WORDS = 300  # How many bytes from the end of a dead child's stderr go into the error.


class ChildDied(Exception):
    """The child ended without an answer. The message says how, as in "SIGABRT: bad size"."""


class Channel:
    """One end of the connection."""

    def __init__(self, incoming: IO[bytes], outgoing: IO[bytes]) -> None:
        self._incoming = incoming
        self._outgoing = outgoing

    def send(self, message: Any) -> None:
        pickle.dump(message, self._outgoing, pickle.HIGHEST_PROTOCOL)
        self._outgoing.flush()

    def receive(self) -> Any:
        """Wait for the next message. Raises EOFError once the other end is gone."""
        return pickle.load(self._incoming)


def channel_to_parent() -> Channel:
    """Return the child's end. Call it first, since it takes over stdin and stdout."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # On Ctrl-C, the parent ends the child.
    if sys.platform != "win32":
        import resource

        # An abort here is an expected result, and must leave no core file in the user's folder.
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))

    # Whatever a library prints from now on goes to stderr, where it cannot corrupt a message.
    outgoing = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    return Channel(sys.stdin.buffer, outgoing)


class Child:
    """Runs the function `main` of a module in a new interpreter, with this one's import path."""

    def __init__(self, module: str, environment: Mapping[str, str] | None = None) -> None:
        path = [entry for entry in sys.path if isinstance(entry, str)]
        code = f"import sys; sys.path[:] = {path!r}; from {module} import main; main()"
        self._stderr = tempfile.TemporaryFile()  # noqa: SIM115 - `close` closes it.
        self._process = subprocess.Popen(
            [sys.executable, "-c", code],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._stderr,
            env={**os.environ, **(environment or {})},
        )
        assert self._process.stdin and self._process.stdout
        self._channel = Channel(self._process.stdout, self._process.stdin)
        self._files = (self._process.stdin, self._process.stdout, self._stderr)

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def ask(self, message: Any) -> Any:
        """Send a message and return the answer, or raise ChildDied."""
        try:
            self._channel.send(message)
            return self._channel.receive()
        except (EOFError, BrokenPipeError, pickle.UnpicklingError):
            cause = self._cause_of_death()
            self.close()
            raise ChildDied(cause) from None
        except BaseException:
            self.close()  # The answer may still come, and would be taken for the next one.
            raise

    def close(self) -> None:
        """End the child. Safe to repeat."""
        self._process.kill()
        self._process.wait()
        for file in self._files:
            with contextlib.suppress(BrokenPipeError):  # Part of a message was never sent.
                file.close()

    def _cause_of_death(self) -> str:
        status = self._process.wait()
        how = signal.Signals(-status).name if status < 0 else f"exit status {status}"
        size = self._stderr.seek(0, os.SEEK_END)
        self._stderr.seek(max(size - _LAST_WORDS, 0))
        lines = self._stderr.read().decode(errors="replace").strip().splitlines()
        return f"{how}: {lines[-1].strip()}" if lines else how
