import codecs
import gzip
import json
import os
import random
import threading

import pytest

from trainrig.profiler import TraceError, load, summarize
from trainrig.profiler._formats import chrome, schema
from trainrig.profiler._formats.planes import PlaneWriter

from ..helpers import Kineto, command, kinds, python, steady

JOB = steady([1_000, 1_100, 900], kernel="naïve_gemm")
TEXT = JOB.text()
ARRAY = json.dumps(JOB.events)


def xspace(op="fusion", warnings=()):
    space = schema.Space(warnings=warnings)
    writer = PlaneWriter(space, "/device:TPU:0")
    events = [writer.event(op, start * 10**6, 10**6, {"flops": 3}) for start in (0, 5, 9)]
    writer.plane.lines.add(name=b"XLA Ops", events=events)
    return space.SerializeToString()


def figures(path):
    result = summarize(path)
    return result.ops, [step["duration_us"] for step in result.steps], result.annotations


FORMS = {
    "gzip": gzip.compress(TEXT.encode()),
    "two gzip members": gzip.compress(TEXT[:99].encode()) + gzip.compress(TEXT[99:].encode()),
    "BOM": codecs.BOM_UTF8 + TEXT.encode(),
    "BOM in gzip": gzip.compress(codecs.BOM_UTF8 + TEXT.encode()),
    "UTF-16": TEXT.encode("utf-16"),
    "UTF-16 with no BOM": TEXT.encode("utf-16-be"),
    "UTF-16 with a stray last byte": TEXT.encode("utf-16") + b"\n",
    "UTF-32": TEXT.encode("utf-32"),
    "CRLF and blank lines": f"\n\n{TEXT}\n\n".replace("\n", "\r\n").encode(),
    "array": ARRAY.encode(),
    "array left open": ARRAY[:-1].encode() + b",\n",
    "array with a last comma": ARRAY[:-1].encode() + b",]",
    "shuffled": json.dumps(random.Random(0).sample(JOB.events, len(JOB.events))).encode(),
    "times as text": json.dumps([{**e, "ts": str(e["ts"])} for e in JOB.events]).encode(),
    "one event a line": "\n".join(map(json.dumps, JOB.events)).encode(),
    "a Windows path": (TEXT[:-1] + ',"traceName": "C:\\users\\x.json" }').encode(),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_json_reads_alike_whatever_its_name(tmp_path, form):
    (tmp_path / "misnamed.xplane.pb").write_bytes(FORMS[form])
    assert figures(tmp_path / "misnamed.xplane.pb") == figures(JOB.save(tmp_path / "clean.json"))


@pytest.mark.parametrize("indent", [None, 1])
@pytest.mark.parametrize(
    "name", ['say "hi"', 'one"', 'd["k"], "x"', "C:\\dir\\x", 'a "b": c', "ends in \\", "a\nb"]
)
def test_names_that_torch_leaves_unquoted(tmp_path, name, indent):
    job = Kineto()
    job.host("NAME", 0, 5, size=1)
    job.host("after", 9, 5)
    job.host("NAME", 20, 5, size=1)
    text = json.dumps({"traceEvents": job.events, "traceName": "t"}, indent=indent)
    (tmp_path / "t").write_text(text.replace("NAME", name))
    events = list(load(tmp_path / "t").events())
    assert [event.name for event in events] == [name, "after", name]
    assert events[0].metadata == {"size": 1}


def test_begin_and_end_pairs_and_what_is_left_out(tmp_path):
    events = [{"ph": p, "name": n, "ts": t} for p, n, t in ("Ba1", "Bb2", "Eb4", "Ea9", "Bc9")]
    events += [{"ph": "X", "name": "no time"}, {"ph": "X", "ts": 1, "dur": -1}, 3, {}]
    (tmp_path / "t").write_text(json.dumps(events))
    summary = summarize(tmp_path / "t")
    assert [(a["name"], a["self_us"]) for a in summary.annotations] == [("a", 6), ("b", 2)]
    assert kinds(summary) == ["truncated_trace"]
    assert summary.warnings[0].startswith("3 events")


def test_xspace_plain_and_gzipped_with_zeros_and_bad_text(tmp_path):
    data = xspace("é").replace("é".encode(), b"\xff\xfe")
    for content in (data, gzip.compress(data)):
        (tmp_path / "t.json").write_bytes(content)
        got = [(e.name, e.start_us, e.metadata) for e in load(tmp_path / "t.json").events()]
        assert got == [(r"\xff\xfe", start, {"flops": 3}) for start in (0, 5, 9)]


def test_a_lone_surrogate_is_spelt_out_when_written(tmp_path):
    (tmp_path / "t").write_bytes(xspace("caf\udce9"))
    assert {event.name for event in load(tmp_path / "t").events()} == {r"caf\udce9"}


def test_xspace_fields_left_out_because_they_are_zero(tmp_path):
    stat = {"int": 4}  # its id is 0
    events = [{}, {"metadata_id": 1, "offset_ps": 10**6, "stats": [stat]}, {"duration_ps": 10**6}]
    plane = {
        "name": b"/host:CPU",
        "lines": [{"events": [schema.Event(**e).SerializeToString() for e in events]}],
        "event_metadata": [{"value": {"name": b"a"}}, {"key": 1, "value": {"name": b"b"}}],
        "stat_metadata": [{"value": {"name": b"step_num"}}],
    }
    (tmp_path / "t").write_bytes(schema.Space(planes=[plane]).SerializeToString())
    got = [event[:3] for event in load(tmp_path / "t").events()]
    assert sorted(got) == [("a", 0, 0), ("a", 0, 1), ("b", 1, 0)]
    assert [step["number"] for step in summarize(tmp_path / "t").steps] == [4]


def test_xspace_with_many_events_programs_and_awkward_times(tmp_path):
    draw, space = random.Random(0), schema.Space()
    writer, expected = PlaneWriter(space, "/host:CPU"), {}
    line = writer.plane.lines.add(name=b"tf_XLAEigen/1")
    for index in range(20_000):
        # The first ten thousand are of one program; 127 ps is the reader's own divider.
        program, picoseconds = draw.randrange(3) * (index > 10_000), draw.choice([0, 127, 5_000])
        stats = {"pad": 1} if index % 3 else {}
        stats |= {"hlo_op": "dot", "program_id": program, "source": f"model.py:{program}"}
        line.events.append(writer.event("dot", index * 10**6, picoseconds, stats))
        expected[stats["source"]] = expected.get(stats["source"], 0) + picoseconds / 1e6
    (tmp_path / "t").write_bytes(space.SerializeToString())
    got = {entry["name"]: entry["total_us"] for entry in summarize(tmp_path / "t").sources}
    assert got == pytest.approx(expected)


BAD = {
    "empty": (b"", "JAX leaves an empty file when a trace passes 2 GB"),
    "blank": (b" \n", "empty"),
    "empty gzip": (gzip.compress(b""), "empty"),
    "no events": (b'{"traceEvents": []}', "no events"),
    "cut JSON": (TEXT[:-300].encode(), "cut off"),
    "cut array": (ARRAY[:-30].encode(), "cut off"),
    "cut gzip": (gzip.compress(TEXT.encode())[:-20], "cut off"),
    "cut XSpace": (xspace()[:-9], "cut-off"),
    "damaged JSON": (TEXT.replace('"ts":', '"ts"', 1).encode(), "invalid in the entry at line 4"),
    "other JSON": (b'{"a": [1, 2]}', "not a trace"),
    "a list of numbers": (b"[1, 2]", "not a trace"),
    "a list of records": (b'[{"a": 1}]', "not a trace"),
    "deep JSON": (b"[" * 100_000, "not a trace"),
    "text": (b"\nepoch,loss\n1,0.5\n", "not a trace"),
    "a picture": (b"\x89PNG\r\n\x1a\n" + bytes(99), "not a trace"),
    "another protobuf": (b"\x12\x03abc", "not a trace"),
}


@pytest.mark.parametrize("case", BAD)
def test_a_bad_file_gets_one_line_and_status_2(tmp_path, capsys, case):
    content, cause = BAD[case]
    (path := tmp_path / "bad.xplane.pb").write_bytes(content)
    for args in (["summary"], ["diff", path], ["report", "-o", tmp_path / "out"]):
        status, out, err = command(capsys, *args, path)
        assert (status, out, err.count("\n")) == (2, "", 1)
        assert cause in err
        assert str(path) in err
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.slow
def test_no_cut_of_a_file_passes_for_a_trace(tmp_path):
    for data in (TEXT.encode(), xspace()):
        for length in [*range(0, len(data), 7), *range(len(data) - 12, len(data))]:
            (tmp_path / "t").write_bytes(data[:length])
            with pytest.raises(TraceError):
                load(tmp_path / "t")


@pytest.mark.slow
def test_damage_anywhere_gives_a_summary_or_a_trace_error(tmp_path):
    draw, outcomes = random.Random(0), set()
    for data in (TEXT.encode(), xspace()) * 150:
        damaged = bytearray(data)
        for _ in range(2):
            damaged[draw.randrange(len(data))] = draw.choice(b'\0\x01\x7f\xff"[]{}-9e ')
        (tmp_path / "t").write_bytes(damaged)
        try:
            outcomes.add(bool(summarize(tmp_path / "t").to_html()))
        except TraceError:
            outcomes.add(False)
    assert outcomes == {True, False}


def test_the_size_limit_counts_unpacked_bytes(tmp_path, monkeypatch):
    with (tmp_path / "sparse").open("wb") as file:
        file.truncate(2**31)
    with pytest.raises(TraceError, match="2 GiB"):
        load(tmp_path / "sparse")
    monkeypatch.setattr("trainrig.profiler._formats.load.MAX_BYTES", 100_000)
    (tmp_path / "small.gz").write_bytes(gzip.compress(ARRAY.encode() + b" " * 100_000))
    with pytest.raises(TraceError, match="2 GiB, unpacked"):
        load(tmp_path / "small.gz")


def test_a_missing_file_and_an_empty_folder(tmp_path, capsys):
    assert "No such file" in command(capsys, "summary", tmp_path / "missing")[2]
    assert "no .xplane.pb" in command(capsys, "summary", tmp_path)[2]


def test_xlas_json_at_its_cap_is_reported_and_an_export_is_not(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(chrome, "_XLA_EVENT_CAP", len(JOB.events))
    (tmp_path / "capped").write_text(json.dumps({"traceEvents": [*JOB.events, {}]}))
    assert kinds(summarize(tmp_path / "capped")) == ["truncated_trace"]
    command(capsys, "export", JOB.save(tmp_path / "whole"), "-o", tmp_path / "exported")
    assert kinds(summarize(tmp_path / "exported")) == []


def test_an_xspace_that_dropped_events(tmp_path):
    (tmp_path / "t").write_bytes(xspace(warnings=[b"Too many activity events, dropped 9"]))
    assert kinds(summarize(tmp_path / "t")) == ["truncated_trace"]


def test_an_xla_log_folder_gives_each_host_of_its_newest_run(tmp_path):
    for run, op in (("2025_02_01_00_00_00", "new"), ("2025_01_01_00_00_00", "old")):
        (folder := tmp_path / "train" / "plugins" / "profile" / run).mkdir(parents=True)
        for host in "ab":
            (folder / f"{host}.xplane.pb").write_bytes(xspace(op))
            (folder / f"{host}.trace.json.gz").write_bytes(FORMS["gzip"])
    (tmp_path / "config.json").write_text("{}")
    summary = summarize(tmp_path)
    assert [(op["name"], op["count"]) for op in summary.ops] == [("new", 6)]
    assert any("newest run" in warning for warning in summary.warnings)
    with pytest.raises(TraceError, match="2 hosts"):
        load(tmp_path)


def test_a_torch_log_folder_gives_each_workers_last_cycle(tmp_path):
    for worker in "ab":
        for stamp, kernel in ((1700, "old"), (1800, "new")):
            steady([900], kernel).save(tmp_path / f"{worker}_1.{stamp}.pt.trace.json")
    assert {op["name"]: op["count"] for op in summarize(tmp_path).ops} == {"new": 2, "relu": 2}


def test_a_folder_for_each_rank(tmp_path):
    for rank in range(2):
        (folder := tmp_path / f"rank{rank}").mkdir()
        steady([900], distributedInfo={"rank": rank}).save(folder / "trace.json")
    assert [trace["name"] for trace in summarize(tmp_path).traces] == ["rank 0", "rank 1"]


def test_the_command_needs_no_framework_and_no_utf8_terminal(tmp_path):
    printed = python(
        """
        import runpy, sys
        sys.modules.update(dict.fromkeys(["jax", "tensorflow", "torch", "grpc"]))
        runpy.run_module("trainrig.profiler", run_name="__main__")
        """,
        "summary",
        JOB.save(tmp_path / "t.json"),
        env={**os.environ, "PYTHONIOENCODING": "ascii"},
    )
    assert "\nNo findings. Memory was not recorded, so a leak would not show.\n" in printed
    assert "na\\xefve_gemm" in printed


def test_a_folder_passes_over_exports_and_other_json_but_not_a_damaged_trace(tmp_path, capsys):
    expected = figures(JOB.save(tmp_path / "run.json"))
    assert command(capsys, "export", tmp_path, "-o", tmp_path / "perfetto.json.gz")[0] == 0
    (tmp_path / "execution_trace.json").write_text('{"schema": "1.1.1", "nodes": []}')
    assert figures(tmp_path) == expected
    (tmp_path / "run.json").unlink()
    assert figures(tmp_path) == expected
    (tmp_path / "rank1_trace.json").touch()
    with pytest.raises(TraceError, match="empty"):
        summarize(tmp_path)


def test_bytes_that_are_not_utf8_are_spelt_out_wherever_they_are(tmp_path):
    job = Kineto(host_name="café")
    job.host("café", 0, 5, größe='say "hi"')
    job.host("cafè", 9, 5)
    (tmp_path / "t").write_bytes(job.text().encode("latin-1"))
    first, second = load(tmp_path / "t").events()
    assert (first.name, second.name) == ("caf\\xe9", "caf\\xe8")
    assert first.metadata == {"gr\\xf6\\xdfe": 'say "hi"'}


@pytest.mark.parametrize(
    ("written", "name"),
    [
        (b'a\\"\\u00e9 \xe9', 'a"é \\xe9'),  # beside JSON's own escapes
        (b'say "\xe9"', 'say "\\xe9"'),  # in a name that torch left unescaped
        (b"C:\\\xe9t", "C:\\\\xe9t"),
        (rb"C:\tools\x86", r"C:\tools\x86"),  # only looks like an invalid byte
    ],
)
def test_an_invalid_byte_is_spelt_one_way_among_backslashes_and_quotes(tmp_path, written, name):
    job = Kineto()
    job.host("NAME", 0, 5)
    job.host("after", 9, 5)
    (tmp_path / "t").write_bytes(job.text().encode().replace(b"NAME", written))
    assert [event.name for event in load(tmp_path / "t").events()] == [name, "after"]


def test_a_folder_does_not_pass_over_a_gzipped_trace_that_is_cut_off(tmp_path):
    JOB.save(tmp_path / "rank0.json")
    (tmp_path / "rank1.json.gz").write_bytes(FORMS["gzip"][:-20])
    with pytest.raises(TraceError, match=r"rank1\.json\.gz: its gzip data is cut off"):
        summarize(tmp_path)


@pytest.mark.parametrize("form", ["array", "gzip"])
def test_a_pipe(tmp_path, form):
    os.mkfifo(tmp_path / "pipe")
    writer = threading.Thread(target=(tmp_path / "pipe").write_bytes, args=[FORMS[form]])
    writer.start()
    assert len(load(tmp_path / "pipe")) == len(JOB.events)
    writer.join()
