"""The quick conversion of Kineto's JSON, against the plain reader of the same text."""

import json
import random

import pytest
import torch

from trainrig.profiler import TraceContext
from trainrig.profiler._formats import from_kineto
from trainrig.profiler._formats.trace import parse_trace


def events(data):
    trace, found = parse_trace(data, "trace"), []
    for event in trace.events():
        if event.process in ("Spans", "Traces", ""):
            continue
        metadata = {
            key: value if isinstance(value, int | float) else str(value)
            for key, value in event.metadata.items()
            if key not in from_kineto._BOOKKEEPING and value is not None
        }
        start_ns = trace.origin_ns + round(event.start_us * 1000)
        found.append(
            (event.name, event.thread, start_ns, round(event.duration_us * 1000), metadata)
        )
    return found


def assert_converts(data):
    got, want = events(from_kineto.from_kineto(data)), events(data)
    assert len(got) == len(want) > 0
    for pair in zip(got, want, strict=True):
        (*names, start_ns, duration_ns, metadata), expected = pair
        assert (*names, duration_ns, metadata) == (*expected[:2], *expected[3:])
        assert abs(start_ns - expected[2]) <= 1  # the reader's times are floats


@pytest.mark.parametrize(
    "options", [{}, {"record_shapes": True, "profile_memory": True}, {"with_stack": True}]
)
def test_what_torch_writes_is_converted_whole_and_by_the_quick_way(tmp_path, options):
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.GELU("tanh"))
    with torch.profiler.profile(**options) as profile:
        for step in range(3):
            with TraceContext("step", index=step), torch.profiler.record_function("a {b}, c"):
                model(torch.ones(2, 4)).sum().backward()
    profile.export_chrome_trace(str(tmp_path / "trace.json"))
    data = (tmp_path / "trace.json").read_bytes()
    assert_converts(data)
    _, repeated = from_kineto._cut_out_repeats(data)
    assert len(repeated.kind) > 0.9 * len(events(data))
    # An argument that differs from step to step must not make each event a kind of its own.
    assert repeated.kind.max() < len(repeated.kind) / 3
    assert_converts(json.dumps(json.loads(data)).encode())  # another layout


def test_generated_gpu_events(monkeypatch):
    monkeypatch.setattr(from_kineto, "_PIECE_BYTES", 1000)
    draw, entries = random.Random(0), []
    for index in range(300):
        on_gpu = draw.random() < 0.5
        args = {"External id": index, "stream": 7, "device": 0} if on_gpu else {}
        for key in draw.sample(from_kineto._COUNTERS, 2):
            args[key] = draw.choice([0, 127, 128, -5, 2**59, 2**63, 1.5, "7", [1]])
        name = draw.choice(["gemm", "void f<{lambda(int)#1}>()", 'Bytes\\": 3'])
        entries.append(
            f'{{\n    "ph": "X",\n    "cat": "{"kernel" if on_gpu else "cuda_runtime"}",\n'
            f'    "name": "{name}",\n    "pid": {0 if on_gpu else 9},\n'
            f'    "tid": {7 if on_gpu else 9},\n    "ts": {draw.uniform(7e12, 7e12 + 1e7):.3f},\n'
            f'    "dur": {draw.choice([0, 0.001, 12345.678]):.3f}\n    ,\n'
            f'    "args": {{\n      {json.dumps(args)[1:-1]}\n    }}\n  }}'
        )
    data = ('{"traceEvents": [\n  ' + ",\n  ".join(entries) + "]}").encode()
    assert len(from_kineto._cut_out_repeats(data)[1].kind) == 299
    assert_converts(data)
