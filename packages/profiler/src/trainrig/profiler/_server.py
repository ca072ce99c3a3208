"""XLA's ProfilerService, so that a running program can be profiled from outside."""

import concurrent.futures
import contextlib
import threading
import time
import weakref
from collections.abc import Callable
from typing import Any, NoReturn, Self

import grpc

from . import _schema
from ._files import TraceError
from ._record import Session, choose

_GRACE_SECONDS = 300


class _DaemonThreads(concurrent.futures.ThreadPoolExecutor):
    """Python joins a pool's threads at exit, which would hold the program until a capture ends."""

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
    def __init__(self) -> None:
        self._captures: dict[threading.Event, bytes] = {}

    def profile(self, request: Any, context: grpc.ServicerContext) -> Any:
        done = threading.Event()
        self._captures[done] = request.session_id
        if not context.add_callback(done.set):  # the client has gone
            done.set()
        try:
            options = request.options
            done.wait(min(options.start_timestamp_ns / 1e9 - time.time(), threading.TIMEOUT_MAX))
            session = Session(choose(), python_tracer=options.python_tracer_level > 0)
            done.wait(
                min((options.duration_ms or request.duration_ms) / 1e3, threading.TIMEOUT_MAX)
            )
            space = session.stop()
        except (RuntimeError, TraceError) as error:
            _refuse(context, error)
        finally:
            del self._captures[done]
        if request.emit_xspace:
            return _schema.ProfileResponse(xspace=space)
        # XProf's and TensorBoard's clients save this themselves, so the server writes no file.
        return _schema.ProfileResponse(tool_data=[{"name": b"xplane.pb", "data": space}])

    def terminate(self, request: Any, context: grpc.ServicerContext) -> bytes:
        for done, session_id in self._captures.copy().items():
            if session_id == request.session_id:
                done.set()
        return b""

    def shut_down(self, server: grpc.Server) -> None:
        # Python 3.12.0 to 3.12.2 start no thread at exit. gRPC has begun to stop by the time that
        # it wants one, which only enforces the deadline.
        with contextlib.suppress(RuntimeError):
            server.stop(_GRACE_SECONDS)  # a capture in progress still gets its answer
        deadline = time.monotonic() + _GRACE_SECONDS
        while self._captures and time.monotonic() < deadline:
            for done in self._captures.copy():
                done.set()
            time.sleep(0.01)
        server.wait_for_termination(_GRACE_SECONDS)


def _refuse(context: grpc.ServicerContext, error: Exception) -> NoReturn:
    context.abort(grpc.StatusCode.FAILED_PRECONDITION, str(error))


class Server:
    """A running profiler server on `port`. It stops when it is closed or no longer referenced."""

    def __init__(self, port: int, host: str) -> None:
        service = _Service()
        methods: dict[str, Any] = {
            "Profile": grpc.unary_unary_rpc_method_handler(
                service.profile,
                _schema.ProfileRequest.FromString,
                _schema.ProfileResponse.SerializeToString,
            ),
            "Terminate": grpc.unary_unary_rpc_method_handler(
                service.terminate, _schema.TerminateRequest.FromString
            ),
        }
        server = grpc.server(
            _DaemonThreads(),
            handlers=[grpc.method_handlers_generic_handler(_schema.SERVICE, methods)],
            # By default gRPC would share a taken port, and each server would get some calls.
            options=[("grpc.so_reuseport", 0)],
            maximum_concurrent_rpcs=16,
        )
        address = f"[{host}]:{port}" if ":" in host and host[0] != "[" else f"{host}:{port}"
        try:
            self.port: int = server.add_insecure_port(address)
        except RuntimeError:
            raise OSError(
                f"cannot listen on {address}: the port is taken or the host is not this machine; "
                "choose another port, or 0 for any free one"
            ) from None
        server.start()
        self._stop = weakref.finalize(self, service.shut_down, server)

    def close(self) -> None:
        """Stop serving. A capture in progress ends early and keeps what it has."""
        self._stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        self.close()


def start_server(port: int, *, host: str = "127.0.0.1") -> Server:
    """Serve captures to `trainrig-profile capture`, XProf and TensorBoard. Keep the result.

    Port 0 picks a free one. There is no authentication: anyone who can reach `host` can slow the
    program down and read its traces.

    >>> with start_server(0) as server:
    ...     server.port > 0
    True
    """
    if isinstance(port, bool) or not isinstance(port, int) or not 0 <= port <= 65535:
        raise ValueError(f"port must be an integer from 0 to 65535, got {port!r}")
    return Server(port, host)
