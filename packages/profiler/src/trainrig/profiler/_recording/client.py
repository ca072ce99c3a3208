"""Ask profiler servers for a trace: this package's, JAX's or TensorFlow's."""

import contextlib
import os
import re
import signal
import threading
import time
import uuid
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import grpc

from .._files import TraceError, check_writable, replacing
from .._formats import schema

LONGEST_SECONDS = 24 * 60 * 60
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
    *targets: str,
    duration: float = 2.0,
    output: str | os.PathLike[str] = "profiles",
    python_tracer: bool = False,
) -> list[Path]:
    """Record running programs, all at once, through their profiler servers.

    Call it from another process or thread than the one that trains. On the main thread, Ctrl-C ends
    the capture early and keeps its data.

    Args:
        *targets: The "HOST:PORT" of each server, from `start_server`, JAX or TensorFlow.
        duration: How long to record, in seconds.
        output: A log folder, which gets a new run in XProf's layout. For one target, it may
            also be a `.pb` file.
        python_tracer: Add every Python call, which slows call-heavy code severalfold.

    Returns:
        The file of each target.

    Raises:
        TraceError: If a target is malformed or cannot be reached, in which case nothing is
            recorded. Also if some captures fail, once the others' files have been written.
        ValueError: If `duration` is not above 0 and at most a day.
        OSError: If `output` cannot be written.
        TypeError: If there is no target.
    """
    if not targets:
        raise TypeError("capture() needs at least one target, such as 'localhost:9999'")
    if not 0 < duration <= LONGEST_SECONDS:
        raise ValueError(f"duration must be over 0 seconds and at most a day, got {duration}")
    files = capture_files(targets, duration, Path(output), python_tracer=python_tracer)
    return list(files)


def capture_files(
    targets: Iterable[str],
    seconds: float,
    output: Path,
    *,
    python_tracer: bool,
    on_start: Callable[[], object] = bool,
) -> Iterator[Path]:
    """Do what `capture` does, and yield each file once it is written."""
    targets = list(dict.fromkeys(targets))
    for target in targets:
        _check_target(target)
    paths = _paths(targets, output)
    check_writable(paths[targets[0]])

    results = _request(targets, seconds, python_tracer=python_tracer, on_start=on_start)
    # One host's failure must not cost the traces of the others.
    failures = []
    for target, result in results.items():
        if isinstance(result, TraceError):
            failures.append(str(result))
            continue
        with replacing(paths[target]) as file:
            file.write(result)
        yield paths[target]
    if failures:
        raise TraceError("; ".join(failures))


def _paths(targets: list[str], output: Path) -> dict[str, Path]:
    """Return each target's file. In a folder, that is a new run, laid out as XProf expects."""
    if output.suffix == ".pb":
        if len(targets) > 1:
            raise TraceError(f"{output} can hold one host's trace; give a folder for several")
        return {targets[0]: output}

    runs = output / "plugins" / "profile"
    while (run := runs / time.strftime("%Y_%m_%d_%H_%M_%S")).exists():
        time.sleep(0.2)  # the last capture began within this second
    paths = {}
    for target in targets:
        host = re.sub(r"[^\w.-]", "_", target)
        paths[target] = run / f"{host}.xplane.pb"
    return paths


def _request(
    targets: list[str], seconds: float, *, python_tracer: bool, on_start: Callable[[], object]
) -> dict[str, bytes | TraceError]:
    """Profile all the HOST:PORT targets at once, and return each one's XSpace or what went wrong.

    Ctrl-C ends the captures early and keeps their data. If a target cannot be reached, this raises
    TraceError before any has begun.
    """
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
    if threading.current_thread() is not threading.main_thread():  # only that one gets signals
        yield pressed
        return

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
    planes = schema.Space.FromString(space).planes
    if not any(line.events for plane in planes for line in plane.lines):
        return TraceError(f"{target} recorded nothing; capture while the program is working")
    return space
