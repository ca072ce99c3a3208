"""Every address here is a loopback port that the test has opened."""

import concurrent.futures
import contextlib
import gc
import signal
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

import grpc
import jax
import pytest
import tensorflow as tf
import torch

from trainrig.profiler import (
    StepTraceContext,
    TraceContext,
    TraceError,
    capture,
    load,
    record,
    start_server,
    summarize,
)
from trainrig.profiler._formats import schema
from trainrig.profiler._frameworks import registry, torch_private
from trainrig.profiler._recording import handover
from trainrig.profiler._recording import server as server_module
from trainrig.profiler._recording.session import choose

from ..helpers import command, python, row, until

recording = jax.profiler.TraceAnnotation.is_enabled


@contextlib.contextmanager
def working(step=None):
    """Run a torch job on another thread, without pause."""
    over = threading.Event()

    def job():
        with StepTraceContext("job", 0):
            torch.ones(4).erf()

    def work():
        while not over.wait(0.001):
            (step or job)()

    with concurrent.futures.ThreadPoolExecutor() as pool:
        future = pool.submit(work)
        try:
            yield
        finally:
            over.set()
        future.result()


@pytest.fixture
def only_torch(monkeypatch):
    monkeypatch.setattr(server_module, "choose", lambda: choose(["torch"]))


def start_capture(port, *args):
    command = [sys.executable, "-m", "trainrig.profiler", "capture", f"127.0.0.1:{port}"]
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([*command, "--duration", "3000", *map(str, args)], **options)


@pytest.mark.parametrize("ending", ["ctrl-c", "server closed"])
def test_a_capture_that_ends_early_keeps_its_data(tmp_path, ending):
    with start_server(0) as server, start_capture(server.port, "-o", tmp_path / "t.pb") as client:
        try:
            until(lambda: recording() or client.poll() is not None)
            with TraceContext("job"):
                torch.ones(4).erf()
        finally:
            client.send_signal(signal.SIGINT) if ending == "ctrl-c" else server.close()
        while client.poll() is None:  # torch's profiler stops at this thread's next annotation
            with TraceContext("later"):
                time.sleep(0.01)
        _, err = client.communicate(timeout=600)
    assert (client.returncode, err) == (0, "")
    summary = summarize(tmp_path / "t.pb")
    assert row(summary.annotations, "job")["count"] == row(summary.ops, "aten::erf")["count"] == 1


def test_the_profilers_stop_when_the_client_dies(tmp_path):
    with start_server(0) as server, start_capture(server.port, "-o", tmp_path) as client:
        until(lambda: recording() or client.poll() is not None)
        assert recording()
        client.kill()
        until(lambda: not recording())
    assert not list(tmp_path.iterdir())


def test_tensorboards_client_captures_a_torch_job(tmp_path, only_torch):
    with start_server(0) as server, working():
        tf.profiler.experimental.client.trace(f"grpc://127.0.0.1:{server.port}", str(tmp_path), 1)
    assert {event.name for event in load(tmp_path).events()} >= {"job", "aten::erf"}


def capture_from(server, folder, **options):
    (path,) = capture(f"127.0.0.1:{server.port}", duration=0.02, output=folder, **options)
    return summarize(path)


@pytest.mark.parametrize("boundary", ["optimiser", "model"])
def test_a_program_with_no_annotations_is_captured(tmp_path, only_torch, monkeypatch, boundary):
    monkeypatch.setattr(handover, "_OTHER_THREADS_SECONDS", 0)
    monkeypatch.setattr(torch_private, "has_compiled", lambda: boundary == "optimiser")
    model = torch.nn.Linear(4, 4)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)

    def step():
        model(torch.ones(2, 4)).sum().backward()
        if boundary == "optimiser":
            optimizer.step()

    with start_server(0) as server, working(step):
        for _ in range(2):
            assert row(capture_from(server, tmp_path).ops, "aten::addmm")
    assert not torch.autograd.profiler._is_profiler_enabled


def test_a_capture_holds_whole_steps(tmp_path, only_torch):
    def step():
        with StepTraceContext("train", 0):
            for _ in range(3):
                with TraceContext("part"):
                    time.sleep(0.005)

    with start_server(0) as server, working(step):
        summary = capture_from(server, tmp_path)
    assert row(summary.annotations, "part")["count"] == 3 * len(summary.steps) > 0


def test_a_capture_of_an_idle_program_fails_and_writes_nothing(tmp_path, only_torch, monkeypatch):
    monkeypatch.setattr(handover, "START_SECONDS", 0)
    with start_server(0) as server, pytest.raises(TraceError, match="no thread began a step"):
        capture_from(server, tmp_path)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("then", ["ends", "blocks"])
def test_a_training_thread_that_does_no_more_steps(tmp_path, only_torch, monkeypatch, then):
    captured = threading.Event()

    def train():
        until(lambda: registry.watchers)
        while not torch.autograd.profiler._is_profiler_enabled:
            with StepTraceContext("train", 0):
                torch.ones(4).erf()
        if then == "blocks":
            captured.wait()

    thread = threading.Thread(target=train)
    thread.start()
    try:
        with start_server(0) as server:
            if then == "ends":
                assert row(capture_from(server, tmp_path).ops, "aten::erf")
            else:
                monkeypatch.setattr(handover, "_STOP_SECONDS", 0)
                monkeypatch.setattr(handover, "START_SECONDS", 600)
                with pytest.raises(TraceError, match="no further step"):
                    capture_from(server, tmp_path)
    finally:
        captured.set()
        thread.join()
    assert not registry.watchers
    with record(frameworks=["torch"]):
        pass


def test_capture_refuses_bad_arguments():
    with pytest.raises(TypeError, match="at least one"):
        capture()
    with pytest.raises(ValueError, match="duration"):
        capture("localhost", duration=float("nan"))


def test_the_server_writes_nothing_where_the_client_says(tmp_path):
    folder = str(tmp_path).encode()
    request = schema.ProfileRequest(duration_ms=1, session_id=folder).SerializeToString()
    # Field 5 is repository_root, which this package does not even declare.
    request += schema.Stat(text=folder).SerializeToString()
    with start_server(0) as server, grpc.insecure_channel(f"127.0.0.1:{server.port}") as channel:
        response = channel.unary_unary(f"/{schema.SERVICE}/Profile")(request)
    assert schema.ProfileResponse.FromString(response).tool_data[0].name == b"xplane.pb"
    assert not list(tmp_path.iterdir())


def listeners(port):
    """Return the addresses, in the kernel's notation, on which a port of this machine listens."""
    tables = [path for name in ("tcp", "tcp6") if (path := Path("/proc/net", name)).exists()]
    rows = [line.split() for table in tables for line in table.read_text().splitlines()[1:]]
    return [r[1].partition(":")[0] for r in rows if r[1].endswith(f":{port:04X}") and r[3] == "0A"]


@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's table of sockets")
def test_it_binds_loopback_until_it_is_closed_or_dropped():
    closed, dropped = start_server(0), start_server(0)
    ports = closed.port, dropped.port
    for port in ports:
        assert listeners(port) in (["0100007F"], ["0000000000000000FFFF00000100007F"])
    closed.close()
    closed.close()
    del dropped
    gc.collect()
    until(lambda: not any(map(listeners, ports)))


def test_a_taken_port_is_an_error():
    with start_server(0) as ours, socket.create_server(("127.0.0.1", 0), reuse_port=True) as other:
        for port in (ours.port, other.getsockname()[1]):
            with pytest.raises(OSError, match="port is taken"):
                start_server(port)
    with pytest.raises(ValueError, match="0 to 65535"):
        start_server(70_000)


def test_an_unreachable_or_busy_server_gets_one_line(tmp_path, capsys):
    with socket.socket() as silent, start_server(0) as server, record():
        silent.bind(("127.0.0.1", 0))  # held, but not listening
        cases = {
            f"127.0.0.1:{silent.getsockname()[1]}": "cannot reach",
            f"127.0.0.1:{server.port}": "already running",
            "no port": "expected HOST:PORT",
        }
        for target, cause in cases.items():
            status, _, err = command(capsys, "capture", target, "-o", tmp_path)
            assert (status, err.count("\n")) == (2, 1)
            assert cause in err
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_a_program_exits_in_mid_capture_and_the_client_keeps_the_data(tmp_path):
    python(
        """
        import subprocess, sys, time, jax
        from trainrig.profiler import TraceContext, start_server
        server = start_server(0)
        subprocess.Popen([sys.executable, "-m", "trainrig.profiler", "capture",
                          f"127.0.0.1:{server.port}", "--duration", "3000", "-o", sys.argv[1]])
        while not jax.profiler.TraceAnnotation.is_enabled():
            time.sleep(0.01)
        with TraceContext("last words"):
            pass
        """,
        tmp_path / "t.pb",
    )
    assert len(list(load(tmp_path / "t.pb").events("last words"))) == 1


@pytest.mark.slow
def test_capture_from_jaxs_tensorflows_and_our_server_at_once(tmp_path):
    # Theirs listen on every interface, so they run in a network that has only loopback.
    isolate = ["unshare", "--map-root-user", "--net"]
    try:
        subprocess.run([*isolate, "true"], check=True, capture_output=True)
    except (OSError, subprocess.CalledProcessError):
        pytest.skip("this machine gives no network namespace to confine the frameworks' servers")
    program = Path(__file__).with_name("three_servers.py")
    done = subprocess.run(
        [*isolate, sys.executable, program, tmp_path], capture_output=True, text=True, timeout=900
    )
    assert done.returncode == 0, done.stderr[-3000:]
    summary = summarize(tmp_path)
    assert len(summary.traces) == 3
    assert row(summary.annotations, "job")["count"] == 3
