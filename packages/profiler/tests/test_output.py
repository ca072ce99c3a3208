import gzip
import itertools
import json
import shutil

import pytest
from playwright.sync_api import sync_playwright

from trainrig.profiler import TraceError, load, summarize

from .helpers import Kineto, command, steady

BROWSERS = ("chromium", "chromium-browser", "google-chrome", "chrome")
HOSTILE = '</script><img src=x onerror="document.title=1">\x1b[2J\u202e\n`&amp;'


@pytest.fixture
def stalled(tmp_path):
    job, now = Kineto(), 0
    for number in range(12):
        wait = 90_000 if number == 7 else 6_000
        job.step(number, now, wait + 4_000)
        job.host(HOSTILE, now, wait)
        job.kernel("gemm", now + wait, 3_000)
        job.kernel(HOSTILE, now + wait + 3_000, 900)
        job.kernel("x" * 500, now + wait + 3_900, 20)
        now += wait + 4_000
    return job.save(tmp_path / "<b>run.json")


def test_text_has_findings_first_fits_and_cannot_steer_the_terminal(stalled, capsys):
    status, text, _ = command(capsys, "summary", stalled, "--top", 2)
    assert status == 0
    assert text.startswith("Findings\n[input_stall] compute waits on")
    assert all(line.isprintable() and len(line) <= 100 for line in text.split("\n"))
    assert "\\x1b[2J" in text
    assert "outliers: step 7 94 ms" in text
    assert "and 1 more" in text


def test_json_has_the_documented_fields(stalled, capsys):
    result = json.loads(command(capsys, "summary", stalled, "--json", "--top", 1)[1])
    assert result == summarize(stalled).to_dict()
    assert [op["name"] for op in result["ops"]] == ["gemm", HOSTILE, "x" * 500]
    assert result["version"] == 1
    fields = {
        "findings": "kind message advice cost_us evidence",
        "traces": "name path events duration_us",
        "steps": "name number start_us duration_us busy_us compile_us outlier inferred trace",
        "devices": "name events span_us busy_us idle_us compute_us communication_us overlap_us"
        " trace",
        "ops": "name count total_us self_us scope source",
        "annotations": "name count total_us self_us",
        "scopes": "name total_us forward_us backward_us",
    }
    assert {key: " ".join(result[key][0]) for key in fields} == fields


def test_the_report_in_a_browser(stalled, tmp_path, capsys):
    executable = next(filter(None, map(shutil.which, BROWSERS)), None)
    assert executable, "no browser is on PATH: install Chromium (apt-get install chromium)"
    report = tmp_path / "report.html"
    assert command(capsys, "report", stalled, "-o", report)[0] == 0
    requests, complaints = [], []
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=executable,
            args=["--host-resolver-rules=MAP * ~NOTFOUND"],
            timeout=0,
        )
        page = browser.new_page(viewport={"width": 1000, "height": 800})
        page.set_default_timeout(600_000)
        page.on("request", lambda request: requests.append(request.url))
        page.on("console", complaints.append)
        page.on("pageerror", complaints.append)
        page.goto(report.as_uri())
        assert page.title() == "Profile of <b>run.json"
        assert "</script><img src=x" in page.inner_text(".finding")
        assert page.locator("img, b").count() == 0
        assert page.locator("svg rect").count() == 12
        assert page.text_content("rect.outlier") == "step 7: 94 ms"
        totals = page.locator("#ops td:nth-child(3)")
        for order in (["36 ms", "10.8 ms", "240 us"], ["240 us", "10.8 ms", "36 ms"]):
            page.click("#ops th:has-text('total')")
            assert totals.all_inner_texts() == order
        page.click("#ops th:has-text('Op') >> nth=0")
        assert totals.all_inner_texts() == ["10.8 ms", "36 ms", "240 us"]
        assert page.evaluate("document.documentElement.scrollWidth") <= 1000
        browser.close()
    assert (requests, complaints) == ([report.as_uri()], [])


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


def test_a_bad_argument_gets_one_line(capsys):
    with pytest.raises(SystemExit, match="2"):
        command(capsys, "diff", "a", "b", "--fail-above", "ten")
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("trainrig-profile: error: argument --fail-above: expected a percentage")


def test_an_export_from_a_later_version_is_refused(tmp_path):
    with pytest.raises(TraceError, match="upgrade"):
        load(steady([900], trainrigExport=2).save(tmp_path / "t"))


@pytest.mark.parametrize("name", ["export", "report"])
def test_output_never_replaces_the_trace_or_a_folder(stalled, capsys, name):
    before = stalled.read_bytes()
    for target in (stalled, stalled.parent):
        status, _, err = command(capsys, name, stalled, "-o", target)
        assert (status, err.count("\n")) == (2, 1)
    assert stalled.read_bytes() == before
