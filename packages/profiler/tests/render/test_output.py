import json
import os

import pytest
from playwright.sync_api import sync_playwright

from browser import find_browser
from trainrig.profiler import summarize

from ..helpers import HOSTILE, command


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


@pytest.fixture
def executable():
    """The path of Chromium. CI must have one, so that the report is never left untested there."""
    path = find_browser()
    if path is None:
        reason = "no browser: run `apt-get install chromium` or `playwright install chromium`"
        if "CI" in os.environ:
            pytest.fail(reason)
        pytest.skip(reason)
    return path


@pytest.mark.slow
def test_the_report_in_a_browser(executable, stalled, tmp_path, capsys):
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
