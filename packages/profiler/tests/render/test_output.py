import json

import pytest
from playwright.sync_api import sync_playwright

from browser import find_browser
from trainrig.profiler import summarize

from ..analysis.simulator import Job
from ..helpers import HOSTILE, command


def test_text_has_the_budget_first_fits_and_cannot_steer_the_terminal(stalled, capsys):
    status, text, _ = command(capsys, "summary", stalled, "--top", 2)
    assert status == 0
    budget, findings, *_ = text.split("\n\n")
    table, long_steps = budget.split("\nWithout ")
    assert long_steps.startswith("step 7, the mean is 10 ms.")
    assert [line.split()[:6] for line in table.splitlines()] == [
        ["Budget", "of", "the", "mean", "step:", "17"],
        ["Cause", "time", "share", "step", "without", "it"],
        ["other_host", "13.1", "ms", "77%", "3.93", "ms"],
        ["compute", "3.92", "ms", "23%", "13.1", "ms"],
    ]
    assert findings.startswith("Findings\n[input_stall] compute waits on")
    assert all(line.isprintable() and len(line) <= 100 for line in text.split("\n"))
    assert "\\x1b[2J" in text
    assert "outliers: step 7 94 ms" in text
    assert "and 1 more" in text


def test_json_has_the_documented_fields(stalled, capsys):
    result = json.loads(command(capsys, "summary", stalled, "--json", "--top", 1)[1])
    assert result == summarize(stalled).to_dict()
    assert [op["name"] for op in result["ops"]] == ["gemm", HOSTILE, "x" * 500]
    assert result["version"] == 1
    assert list(result)[:3] == ["version", "budget", "what_if"]
    causes = " ".join(f"{entry['cause']}_us" for entry in result["budget"])
    fields = {
        "budget": "cause us share annotation",
        "what_if": "cause step_us gain_us",
        "rank_budgets": f"name trace loop steps step_us {causes}",
        "step_budgets": f"trace number start_us step_us {causes}",
        "framework_ops": "name count total_us self_us flops flops_per_second share_of_peak",
        "findings": "kind message advice cost_us evidence",
        "traces": "name path events duration_us",
        "steps": "name number start_us duration_us period_us busy_us compile_us outlier inferred"
        " trace",
        "devices": "name events span_us busy_us idle_us compute_us communication_us overlap_us"
        " trace",
        "ops": "name count total_us self_us scope source",
        "annotations": "name count total_us self_us",
        "scopes": "name total_us forward_us backward_us",
    }
    assert {key: " ".join(result[key][0]) for key in fields} == fields


@pytest.fixture
def executable():
    path = find_browser()
    if path is None:
        pytest.fail("no browser: run `apt-get install chromium` or `playwright install chromium`")
    return path


@pytest.fixture
def opened(executable, tmp_path, capsys):
    """Opens the report of some traces. The page may load nothing else, and log no complaint."""
    report = tmp_path / "report.html"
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

        def open_report(*arguments):
            assert command(capsys, "report", *arguments, "-o", report)[0] == 0
            page.goto(report.as_uri())
            assert page.locator("img, b").count() == 0
            assert page.evaluate("document.documentElement.scrollWidth") <= 1000
            return page

        yield open_report
        browser.close()
    assert (requests, complaints) == ([report.as_uri()], [])


@pytest.mark.slow
def test_the_report_in_a_browser(opened, stalled):
    page = opened(stalled)
    assert page.title() == "Profile of <b>run.json"
    assert "</script><img src=x" in page.inner_text(".finding")
    assert page.locator("svg rect").count() == 12
    assert page.text_content("rect.outlier") == "step 7: 94 ms"
    totals = page.locator("#ops td:nth-child(3)")
    for order in (["36 ms", "10.8 ms", "240 us"], ["240 us", "10.8 ms", "36 ms"]):
        page.click("#ops th:has-text('total')")
        assert totals.all_inner_texts() == order
    page.click("#ops th:has-text('Op') >> nth=0")
    assert totals.all_inner_texts() == ["10.8 ms", "36 ms", "240 us"]


def two_ranks(folder):
    """Rank 1 loads for 4 ms. Each step keeps a MiB in a module with a hard name, and one fails."""

    def program(_, rank):
        load = ("load", 4000 if rank else 1)
        return [load, ("kernel", 5000), ("all_reduce", 1000), ("sync", 0)]

    paths = []
    for number, rank in enumerate(Job(program, 6, world=2).ranks):
        job = rank.trace
        del job.header["distributedInfo"]
        for index, op in enumerate(
            [event for event in job.events if event["name"] == "aten::mm"][::2]
        ):
            job.host(f"trainrig.module Net.{HOSTILE}", op["ts"], op["dur"], "cpu_op")
            job.events.insert(0, job.events.pop())  # of two equal spans, the first is the outer
            size = {"Bytes": 2**20, "Total Allocated": (index + 1) * 2**20, "Addr": index}
            job.host("[memory]", op["ts"] + 1, 0, "cpu_instant_event", **size)
        job.host("[OutOfMemory]", rank.host - 1, 0, "cpu_instant_event", **size)
        paths.append(job.save(folder / f"<b>{number}.json"))
    return paths


@pytest.mark.slow
def test_the_budget_memory_and_modules_in_a_browser(opened, tmp_path):
    page = opened(*two_ranks(tmp_path))
    headings = ["Step budget", "Findings", "Budget by rank", "Budget by step", "Memory"]
    assert page.locator("h2").all_inner_texts()[:5] == headings
    assert page.locator("#budget td:first-child").all_inner_texts()[0] == "compute"

    def boxes(chart, cause):
        found = page.locator(f"svg[aria-label='{chart}'] path.{cause}").all()
        return [box.bounding_box() for box in found]

    (compute,), (waiting,) = (
        boxes("Budget of the mean step", c) for c in ("compute", "waiting_for_ranks")
    )
    assert compute["width"] / waiting["width"] == pytest.approx(5 / 2, rel=0.02)
    (waiting,), loading = (boxes("Budget of each rank", c) for c in ("waiting_for_ranks", "input"))
    assert waiting["width"] == pytest.approx(loading[1]["width"], rel=0.02)
    assert waiting["y"] < loading[1]["y"]
    assert len(boxes("Budget of each step", "compute")) == 12

    fill = "box => getComputedStyle(box).fill"
    swatch = "box => getComputedStyle(box).backgroundColor"
    colours = set()
    for cause in page.locator(".legend >> nth=0 >> li").all_inner_texts():
        colour = page.locator(f"path.{cause} >> nth=0").evaluate(fill)
        assert colour == page.locator(f".legend .{cause} >> nth=0").evaluate(swatch)
        assert colour not in colours
        colours.add(colour)
    assert len(colours) >= 5

    assert len(boxes("Memory over time", "level")) == page.locator("line.failure").count() == 2
    assert "</script><img src=x" in page.inner_text("#failure-0")
    assert not page.is_visible("#peak-1")
    page.click("summary >> nth=2")
    assert "6 MiB" in page.inner_text("#peak-1")
    assert page.locator("#modules tbody tr >> nth=0 >> td").all_inner_texts()[:2] == [
        "Net",
        "60 ms",
    ]
