"""The server and `capture` with no framework, so that they also run on the oldest grpcio."""

import types

from trainrig.profiler import start_server, summarize
from trainrig.profiler._recording import server as server_module

from ..helpers import XlaCpu, command


def test_a_trace_larger_than_grpcs_default_limit_arrives_whole(tmp_path, capsys, monkeypatch):
    job = XlaCpu()
    job.op("dot", 0, 7)
    job.add("padding", 0, blob=bytes(5 << 20))
    session = types.SimpleNamespace(frameworks=("jax",), stop=job.space.SerializeToString)
    monkeypatch.setattr(server_module, "choose", dict)
    monkeypatch.setattr(server_module, "Session", lambda *args, **options: session)
    with start_server(0) as server:
        target = f"127.0.0.1:{server.port}"
        assert command(capsys, "capture", target, "--duration", "1ms", "-o", tmp_path)[0] == 0
    assert [(op["name"], op["total_us"]) for op in summarize(tmp_path).ops] == [("dot", 7)]
