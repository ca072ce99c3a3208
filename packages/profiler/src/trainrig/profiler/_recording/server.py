"""XLA's ProfilerService, so that a running program can be profiled from outside."""

import concurrent.futures
import contextlib
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any, NoReturn, Self

import grpc

from .._files import TraceError
from .._formats import schema
from .._frameworks.adapter import Options
from . import handover
from .session import Session, choose

# How long a server that is closing gives a capture to collect and send its trace.
_GRACE_SECONDS = 300
_POLL_SECONDS = 0.01
_MOST_CALLS_AT_ONCE = 16
_HIGHEST_PORT = 65535


class _DaemonThreads(concurrent.futures.ThreadPoolExecutor):
    """Runs each call on a daemon thread of its own.

    Python joins an ordinary pool's threads at exit, which would hold the program until a capture
    had run its full length.
    """

    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        future: concurrent.futures.Future[Any] = concurrent.futures.Future()

        def run() -> None:
            try:
                future.set_result(fn(*args, **kwargs))
            except BaseException as error:
                future.set_exception(error)

        threading.Thread(target=run, name="trainrig-profiler", daemon=True).start()
        return future


class _Service:
    """The service's two calls. It has no reference to the `Server`, which can thus be dropped."""

    def __init__(self) -> None:
        # The event that ends each capture in progress, and the session id that its client gave.
        self._captures: dict[threading.Event, bytes] = {}

    def handler(self) -> grpc.GenericRpcHandler:
        """Return what gRPC needs to route the calls here."""
        methods: dict[str, Any] = {
            "Profile": grpc.unary_unary_rpc_method_handler(
                self.profile,
                request_deserializer=schema.ProfileRequest.FromString,
                response_serializer=schema.ProfileResponse.SerializeToString,
            ),
            "Terminate": grpc.unary_unary_rpc_method_handler(
                self.terminate, request_deserializer=schema.TerminateRequest.FromString
            ),
        }
        return grpc.method_handlers_generic_handler(schema.SERVICE, methods)

    def profile(self, request: Any, context: grpc.ServicerContext) -> Any:
        """Record for the time that the client asks, or until it hangs up, and send the trace."""
        ended = threading.Event()
        self._captures[ended] = request.session_id
        if not context.add_callback(ended.set):  # the client has gone already
            ended.set()
        try:
            space = _capture(request, ended)
        except (RuntimeError, TraceError) as error:
            _refuse(context, error)
        finally:
            del self._captures[ended]
        if request.emit_xspace:
            return schema.ProfileResponse(xspace=space)
        # XProf's and TensorBoard's clients save this themselves, so the server writes no file.
        return schema.ProfileResponse(tool_data=[{"name": b"xplane.pb", "data": space}])

    def terminate(self, request: Any, context: grpc.ServicerContext) -> bytes:
        """End a capture early. Its own call still returns the trace."""
        for ended, session_id in self._captures.copy().items():
            if session_id == request.session_id:
                ended.set()
        return b""

    def shut_down(self, server: grpc.Server) -> None:
        """Refuse new calls, end the captures in progress, and wait until they have answered."""
        # Python 3.12.0 to 3.12.2 start no thread at exit. gRPC has begun to stop by the time that
        # it wants one, which only enforces the deadline.
        with contextlib.suppress(RuntimeError):
            server.stop(_GRACE_SECONDS)
        deadline = time.monotonic() + _GRACE_SECONDS
        while self._captures and time.monotonic() < deadline:
            for ended in self._captures.copy():
                ended.set()
            handover.finish_here()  # the training thread may be the one that waits in this loop
            time.sleep(_POLL_SECONDS)
        server.wait_for_termination(_GRACE_SECONDS)


def _capture(request: Any, ended: threading.Event) -> bytes:
    options = request.options
    # A client can set a start in the future, so that several hosts begin together.
    delay_seconds = options.start_timestamp_ns / 1e9 - time.time()
    duration_seconds = (options.duration_ms or request.duration_ms) / 1e3

    ended.wait(min(delay_seconds, threading.TIMEOUT_MAX))
    torch = handover.Handover()
    session = Session(
        choose(), Options(python_tracer=options.python_tracer_level > 0), start_elsewhere=torch.arm
    )
    # Beside another framework, torch may merely have been imported, so it is not waited for.
    if session.frameworks == ("torch",):
        deadline = time.monotonic() + max(duration_seconds, handover.START_SECONDS)
        while torch.waiting and time.monotonic() < deadline and not ended.wait(_POLL_SECONDS):
            pass
        if torch.waiting:
            session.stop()
            raise TraceError(f"it recorded nothing, since {handover.NO_STEP}")
    ended.wait(min(duration_seconds, threading.TIMEOUT_MAX))
    space = session.stop()
    if session.frameworks == ("torch",) and torch.failure:
        raise TraceError(f"it recorded nothing, since {torch.failure}")
    return space


def _refuse(context: grpc.ServicerContext, error: Exception) -> NoReturn:
    context.abort(grpc.StatusCode.FAILED_PRECONDITION, str(error))


def _address(host: str, port: int) -> str:
    is_bare_ipv6 = ":" in host and not host.startswith("[")
    return f"[{host}]:{port}" if is_bare_ipv6 else f"{host}:{port}"


class Server:
    """What `start_server` returns. It stops when it is closed or no longer referenced.

    It also works in a `with` block.

    Attributes:
        port: The port that it listens on.
    """

    def __init__(self, port: int, host: str) -> None:
        service = _Service()
        server = grpc.server(
            _DaemonThreads(),
            handlers=[service.handler()],
            # By default gRPC would share a taken port, and each server would get some calls.
            options=[("grpc.so_reuseport", 0)],
            maximum_concurrent_rpcs=_MOST_CALLS_AT_ONCE,
        )
        address = _address(host, port)
        try:
            self.port: int = server.add_insecure_port(address)
        except RuntimeError:
            raise OSError(
                f"cannot listen on {address}: the port is taken or the host is not this machine; "
                "choose another port, or 0 for any free one"
            ) from None
        server.start()
        # A finalizer runs once: on `close`, when this object is dropped, or at exit.
        self._stop = weakref.finalize(self, service.shut_down, server)

    def close(self) -> None:
        """Stop serving. A capture in progress ends early and keeps what it has."""
        self._stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        self.close()


def start_server(port: int, *, host: str = "127.0.0.1") -> Server:
    """Serve captures of this program to `trainrig-profile capture`, XProf and TensorBoard.

    >>> with start_server(0) as server:
    ...     server.port > 0
    True

    A capture records every imported framework, with torch's shapes. It ends early, and keeps its
    data, when the server closes or the program exits. The trace goes back over the connection, so
    the server writes no file that a client names.

    JAX's and TensorFlow's profilers start at once. torch's is started and stopped by the training
    thread itself, the next time that it enters an annotation, ends an optimiser's step or calls a
    model. A step in a `StepTraceContext` is left to end first, for up to 10 s. For this, one global
    hook is registered on torch's optimisers, and stays for the life of the process.

    Args:
        port: The port to listen on, or 0 for any free one.
        host: The address to listen on. There is no authentication, so anyone who can reach it can
            slow the program down and read its traces.

    Returns:
        The running server. Keep it in a variable, since a server that is dropped stops.

    Raises:
        OSError: If the port is taken, or the host is not this machine.
        ValueError: If `port` is not an integer from 0 to 65535.
    """
    if isinstance(port, bool) or not isinstance(port, int) or not 0 <= port <= _HIGHEST_PORT:
        raise ValueError(f"port must be an integer from 0 to {_HIGHEST_PORT}, got {port!r}")
    handover.prepare()
    return Server(port, host)
