import gzip
import itertools
import json

import pytest

from trainrig.profiler import TraceError, load, summarize

from ..helpers import Kineto, command, steady


def test_export_keeps_every_event_as_strict_json(stalled, tmp_path, capsys):
    target = tmp_path / "out.json.gz"
    assert command(capsys, "export", stalled, "-o", target)[0] == 0
    exported = json.loads(gzip.decompress(target.read_bytes()))
    assert sum(event["ph"] == "X" for event in exported["traceEvents"]) == 60
    assert list(load(target).events()) == list(load(stalled).events())
    assert summarize(target).findings == summarize(stalled).findings


def test_export_of_overlapping_spans_odd_values_and_several_ranks(tmp_path, capsys):
    job = Kineto(baseTimeNanoseconds=5_000_000)
    job.host("a", 0, 10, ratio=float("nan"), big=2**60)
    job.host("b", 5, 10)
    job.host("c", 6, 2)
    files = job.save(tmp_path / "late"), steady([900]).save(tmp_path / "early")
    command(capsys, "export", *files, "-o", tmp_path / "out.json")
    events = json.loads((tmp_path / "out.json").read_text())["traceEvents"]
    by_name = {event["name"]: event for event in events}
    assert by_name["a"]["tid"] == by_name["c"]["tid"] != by_name["b"]["tid"]
    assert by_name["a"]["args"] == {"ratio": "nan", "big": str(2**60)}
    assert by_name["a"]["pid"] != by_name["forward"]["pid"]
    assert by_name["a"]["ts"] - by_name["ProfilerStep#0"]["ts"] == 4_000


def test_exported_spans_that_touch_do_not_overlap_in_whole_nanoseconds(tmp_path, capsys):
    job = Kineto()
    for index in range(50):
        job.kernel("gemm", index * 1.0006, 1.0006)
    command(capsys, "export", job.save(tmp_path / "t"), "-o", tmp_path / "out.json")
    spans = [e for e in json.loads((tmp_path / "out.json").read_text())["traceEvents"] if "ts" in e]
    assert len({span["tid"] for span in spans}) == 1
    for span, following in itertools.pairwise(spans):
        assert round(span["ts"] * 1000) + round(span["dur"] * 1000) == round(following["ts"] * 1000)


def test_an_export_from_a_later_version_is_refused(tmp_path):
    with pytest.raises(TraceError, match="upgrade"):
        load(steady([900], trainrigExport=2).save(tmp_path / "t"))
