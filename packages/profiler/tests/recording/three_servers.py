"""Capture from JAX's, TensorFlow's and this package's server. Run it in a new network namespace."""

import fcntl
import signal
import socket
import struct
import subprocess
import sys
import time

SIOCSIFFLAGS, IFF_UP = 0x8914, 1
OURS = """
import sys, time, jax
from trainrig.profiler import TraceContext, start_server
server = start_server(9003)
print(flush=True)
while not jax.profiler.TraceAnnotation.is_enabled():
    time.sleep(0.01)
with TraceContext("job"):
    pass
print(flush=True)
sys.stdin.read()
"""

assert [name for _, name in socket.if_nameindex() if name.startswith(("en", "eth", "wl"))] == []
with socket.socket() as control:
    fcntl.ioctl(control, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))

pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
with subprocess.Popen([sys.executable, "-c", OURS], **pipes) as ours:
    import jax
    import tensorflow as tf
    from tensorflow.python.profiler import trace

    from trainrig.profiler import TraceContext

    server = jax.profiler.start_server(9001)
    tf.profiler.experimental.server.start(9002)
    ours.stdout.readline()
    targets = [f"127.0.0.1:{port}" for port in (9001, 9002, 9003)]
    capture = ["-m", "trainrig.profiler", "capture", *targets, "--duration", "3000"]
    client = subprocess.Popen([sys.executable, *capture, "-o", sys.argv[1]])
    while not (jax.profiler.TraceAnnotation.is_enabled() and trace.enabled()):
        assert client.poll() is None
        time.sleep(0.01)
    with TraceContext("job"):
        pass
    ours.stdout.readline()
    client.send_signal(signal.SIGINT)
    assert client.wait() == 0
