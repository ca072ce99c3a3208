"""Ask profiler servers for a trace: this package's, JAX's or TensorFlow's."""

import contextlib
import re
import signal
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from typing import Any

import grpc

from . import _schema
from ._files import TraceError

_CONNECT_SECONDS = 10.0
_COLLECT_SECONDS = 600.0
_OPTIONS = [("grpc.max_receive_message_length", -1), ("grpc.enable_http_proxy", 0)]


def _method(channel: grpc.Channel, name: str) -> Any:
    return channel.unary_unary(f"/{_schema.SERVICE}/{name}")


def _terminate(channel: grpc.Channel, session_id: bytes) -> Any:
    request = _schema.TerminateRequest(session_id=session_id).SerializeToString()
    return _method(channel, "Terminate").future(request, timeout=_CONNECT_SECONDS)


@contextlib.contextmanager
def _interruptions() -> Iterator[threading.Event]:
    """Turn the first Ctrl-C into an event. The second one interrupts as usual."""
    pressed = threading.Event()

    def handle(number: int, frame: object) -> None:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        pressed.set()

    previous = signal.signal(signal.SIGINT, handle)
    try:
        yield pressed
    finally:
        signal.signal(signal.SIGINT, previous)


def _check_reachable(channels: dict[str, grpc.Channel], session_id: bytes) -> None:
    """Ending a session that does not exist is harmless, and shows that a server answers."""
    calls = {target: _terminate(channel, session_id) for target, channel in channels.items()}
    down = (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.DEADLINE_EXCEEDED)
    if missing := [target for target, call in calls.items() if call.code() in down]:
        raise TraceError(
            f"cannot reach a profiler server at {', '.join(missing)}; the program must call "
            "start_server(port) and keep the result, with host= for another machine"
        )


def capture(
    targets: list[str], seconds: float, python_tracer: bool, started: Callable[[], None]
) -> dict[str, bytes | TraceError]:
    """Profile all the targets at once, and return each one's XSpace or what went wrong."""
    for target in targets:
        found = re.fullmatch(r"(?:[\w.-]+|\[[\w:.%]+\]):([0-9]{1,5})", target)
        if not found or not 0 < int(found[1]) < 65536:
            raise TraceError(f"expected HOST:PORT, such as localhost:9999, got {target!r}")
    milliseconds, session_id = max(round(seconds * 1000), 1), uuid.uuid4().hex.encode()
    request = _schema.ProfileRequest(
        duration_ms=milliseconds,
        session_id=session_id,
        emit_xspace=True,
        options={
            "version": 1,
            "duration_ms": milliseconds,
            "host_tracer_level": 2,
            "device_tracer_level": 1,
            "python_tracer_level": int(python_tracer),
            "include_dataset_ops": True,
            "enable_hlo_proto": True,
        },
    ).SerializeToString()
    with contextlib.ExitStack() as stack:
        channels = {t: stack.enter_context(grpc.insecure_channel(t, _OPTIONS)) for t in targets}
        _check_reachable(channels, b"probe-" + session_id)
        pressed = stack.enter_context(_interruptions())
        calls = {
            target: _method(channel, "Profile").future(request, timeout=seconds + _COLLECT_SECONDS)
            for target, channel in channels.items()
        }
        started()
        while running := [target for target, call in calls.items() if not call.done()]:
            # Asked again and again, since a server may not have begun the first time.
            for ending in [
                _terminate(channels[t], session_id) for t in running if pressed.is_set()
            ]:
                ending.code()
            time.sleep(0.05)
        return {target: _result(target, call) for target, call in calls.items()}


def _result(target: str, call: Any) -> bytes | TraceError:
    if call.code() != grpc.StatusCode.OK:
        return TraceError(f"the capture from {target} failed: {call.details() or call.code().name}")
    space: bytes = _schema.ProfileResponse.FromString(call.result()).xspace
    return space or TraceError(f"{target} recorded nothing; capture while the program is working")
