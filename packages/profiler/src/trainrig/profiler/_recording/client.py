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

from .._files import TraceError
from .._formats import schema

_CONNECT_SECONDS = 10.0
# How long a server may take, after the capture, to collect and send its trace.
_COLLECT_SECONDS = 600.0
_POLL_SECONDS = 0.05
_CHANNEL_OPTIONS = [
    ("grpc.max_receive_message_length", -1),  # the default of 4 MB is less than most traces
    ("grpc.enable_http_proxy", 0),
]
_UNREACHABLE = (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.DEADLINE_EXCEEDED)
_HOST_AND_PORT = re.compile(r"(?:[\w.-]+|\[[\w:.%]+\]):([0-9]{1,5})")


def capture(
    targets: list[str], seconds: float, *, python_tracer: bool, on_start: Callable[[], None]
) -> dict[str, bytes | TraceError]:
    """Profile all the HOST:PORT targets at once, and return each one's XSpace or what went wrong.

    Ctrl-C ends the captures early and keeps their data. If a target cannot be reached, this raises
    TraceError before any has begun.
    """
    for target in targets:
        _check_target(target)
    session_id = uuid.uuid4().hex.encode()
    request = _profile_request(session_id, seconds, python_tracer=python_tracer)

    with contextlib.ExitStack() as stack:
        channels = {}
        for target in targets:
            channels[target] = stack.enter_context(grpc.insecure_channel(target, _CHANNEL_OPTIONS))
        _check_reachable(channels, b"probe-" + session_id)

        interrupted = stack.enter_context(_first_interrupt_as_event())
        calls = {}
        for target, channel in channels.items():
            calls[target] = _call(channel, "Profile", request, timeout=seconds + _COLLECT_SECONDS)
        on_start()

        while running := [channels[target] for target in calls if not calls[target].done()]:
            if interrupted.is_set():
                # Asked again and again, since a server may not have begun the first time.
                _terminate(running, session_id)
            time.sleep(_POLL_SECONDS)
        return {target: _result(target, call) for target, call in calls.items()}


def _check_target(target: str) -> None:
    found = _HOST_AND_PORT.fullmatch(target)
    if not found or not 0 < int(found[1]) < 2**16:
        raise TraceError(f"expected HOST:PORT, such as localhost:9999, got {target!r}")


def _profile_request(session_id: bytes, seconds: float, *, python_tracer: bool) -> Any:
    milliseconds = max(round(seconds * 1000), 1)
    return schema.ProfileRequest(
        duration_ms=milliseconds,
        session_id=session_id,
        emit_xspace=True,  # send the trace back, instead of writing it on the server's disk
        options={
            "version": 1,  # without it, a server ignores the other options
            "duration_ms": milliseconds,
            "host_tracer_level": 2,
            "device_tracer_level": 1,
            "python_tracer_level": int(python_tracer),
            "include_dataset_ops": True,
            "enable_hlo_proto": True,
        },
    )


def _call(channel: grpc.Channel, method: str, request: Any, *, timeout: float) -> Any:
    """Start a call, and return its future."""
    stub: Any = channel.unary_unary(f"/{schema.SERVICE}/{method}")
    return stub.future(request.SerializeToString(), timeout=timeout)


def _terminate(channels: list[grpc.Channel], session_id: bytes) -> list[grpc.StatusCode]:
    """Ask all the servers at once to end a session, and return how each one answered."""
    request = schema.TerminateRequest(session_id=session_id)
    calls = [_call(channel, "Terminate", request, timeout=_CONNECT_SECONDS) for channel in channels]
    return [call.code() for call in calls]


def _check_reachable(channels: dict[str, grpc.Channel], unused_id: bytes) -> None:
    """Ending a session that does not exist is harmless, and shows that a server answers."""
    codes = _terminate(list(channels.values()), unused_id)
    missing = [target for target, code in zip(channels, codes, strict=True) if code in _UNREACHABLE]
    if missing:
        raise TraceError(
            f"cannot reach a profiler server at {', '.join(missing)}; the program must call "
            "start_server(port) and keep the result, with host= for another machine"
        )


@contextlib.contextmanager
def _first_interrupt_as_event() -> Iterator[threading.Event]:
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


def _result(target: str, call: Any) -> bytes | TraceError:
    if call.code() != grpc.StatusCode.OK:
        return TraceError(f"the capture from {target} failed: {call.details() or call.code().name}")
    space: bytes = schema.ProfileResponse.FromString(call.result()).xspace
    return space or TraceError(f"{target} recorded nothing; capture while the program is working")
