"""Whose event is it, what kind of op is it, and what does the summary say that it did not read?"""

import gzip
import json
import os

import pytest

from trainrig.profiler import TraceError, load, summarize
from trainrig.profiler._formats import schema
from trainrig.profiler._formats.planes import PlaneWriter
from trainrig.profiler._formats.trace import parse_trace, table_of

from ..helpers import Kineto, XlaCpu, budget, kinds, notes, only, row, steady


def training(kernel="gemm", op="aten::mm", cat="kernel", **args):
    """Five steps, each of which launches one kernel of 2 ms from `encoder`."""
    job = Kineto()
    for number in range(5):
        now = number * 2100
        job.step(number, now, 2100)
        job.host("encoder", now + 10, 100)
        job.host(op, now + 15, 80, "cpu_op")
        job.kernel(kernel, now + 50, 2000, cat=cat, launched=now + 20, **args)
    return job


def changed(job, where, **fields):
    for event in job.events:
        if where in (None, event["cat"]):
            event.update(fields)
    return job


def device_of(job):
    (device,) = summarize(job.trace()).devices
    return device


def xspace(planes):
    """From {plane: {line: [(name, start, duration, stats)]}}."""
    space = schema.Space()
    for plane, lines in planes.items():
        writer = PlaneWriter(space, plane)
        for line, events in lines.items():
            written = [writer.event(n, at * 10**6, us * 10**6, s) for n, at, us, s in events]
            writer.plane.lines.add(name=line.encode(), events=written)
    return parse_trace(space.SerializeToString(), "built")


# Host or device


@pytest.mark.parametrize("ids", [{"pid": 1}, {"pid": 0, "tid": 7}])
def test_the_host_and_a_gpu_may_share_their_ids(ids):
    job = changed(training(), None, **ids)
    job.host("threading.py(9): wait", 0, 10_000, "python_function")
    job.events[-1].update(pid=0, tid=7)
    summary = summarize(job.trace())
    assert ([op["name"] for op in summary.ops], len(summary.steps)) == (["gemm"], 5)
    assert (summary.devices[0]["busy_us"], summary.warnings) == (10_000, [])


def test_any_runtimes_launch_links_a_kernel_to_its_scope():
    job = changed(training(), "cuda_runtime", cat="xpu_runtime", name="urEnqueueKernelLaunch")
    scopes = summarize(job.trace()).scopes
    assert [(entry["name"], entry["total_us"]) for entry in scopes] == [("encoder", 10_000)]


def test_an_unknown_category_is_a_devices_if_it_was_launched_and_is_named_either_way():
    job = changed(training(cat="npu_task"), "cuda_runtime", cat="npu_runtime", name="enqueue")
    job.events.append({"ph": "M", "name": "process_labels", "pid": 0, "args": {"labels": "NPU 0"}})
    job.host("gc", 0, 5, "collector")
    summary = summarize(job.trace())
    assert [(d["name"], d["busy_us"]) for d in summary.devices] == [("/device:NPU:0", 10_000)]
    device, host = summary.warnings
    assert device.startswith("5 events (19%)")
    assert "(`npu_task`), and were read as a device's" in device
    assert "(`collector`), and were read as the host's" in host


@pytest.mark.parametrize(
    ("name", "cat"), [("Stream Wait Event", "cuda_sync"), ("anything", "cuda_profiler_range")]
)
def test_what_is_drawn_on_a_stream_and_does_nothing_is_no_op(name, cat):
    job = training()
    job.kernel(name, 0, 10_500, cat=cat)
    assert device_of(job)["busy_us"] == 10_000


def test_an_xspaces_device_with_no_known_lines_is_named():
    lines = {"XLA Ops": [("fusion", 0, 10, {})]}
    trace = xspace({"/device:TPU:0": lines, "/device:IPU:0": {"Tiles": [("conv", 0, 5, {})]}})
    assert "1 events (50%)" in notes(summarize(trace))
    assert "not analysed: /device:IPU:0" in notes(summarize(trace))


# Kinds of op


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("communication", {"op": "symm_mem::multimem_all_reduce_"}),
        ("communication", {"op": "record_param_comms"}),
        ("communication", {"op": "_C_custom_ar::all_reduce"}),
        ("communication", {"Collective name": "allreduce"}),
        ("communication", {"kernel": "void (anonymous namespace)::two_shot_all_reduce<16>(int)"}),
        ("communication", {"kernel": "void vllm::cross_device_reduce_1stage<half, 8>()"}),
        ("compute", {"kernel": "triton_poi_fused_all_reduce_mul_3"}),
        ("compute", {"kernel": "void softmax<WarpAllReduce>(float*)"}),
        ("compute", {"kernel": "SyncBatchNormKernel"}),
        ("copies", {"cat": "gpu_memcpy", "kernel": "H2D"}),
        ("copies", {"kernel": "__amd_rocclr_copyBuffer"}),
    ],
)
def test_a_kernels_kind(kind, options):
    assert budget(summarize(training(**options).trace()))[kind] == 2000


def test_an_op_inside_a_collectives_call_keeps_its_own_kernels():
    job = training()
    for number in range(5):
        job.host("symm_mem::fused_all_gather_matmul", number * 2100 + 12, 90, "cpu_op")
    assert device_of(job)["compute_us"] == 10_000


def test_xlas_kernels_are_told_by_their_stream_and_their_instruction():
    lines = {
        "Stream #1(MemcpyOther)": [("Transfer", 0, 100, {})],
        "Stream #2(Compute,Memset)": [
            ("fusion", 100, 20, {"hlo_op": "fusion.1"}),
            ("one_shot", 120, 3, {"hlo_op": "all-reduce-start.2"}),
        ],
    }
    figures = budget(summarize(xspace({"/device:GPU:0": lines})))
    assert [figures[cause] for cause in ("copies", "compute", "communication")] == [100, 20, 3]


def test_a_tpus_collective_that_compute_hides():
    ops = [
        ("all-gather-start", 0, 1, {}),
        ("fusion", 1, 800, {}),
        ("all-gather-done", 801, 199, {}),
    ]
    background = [("all-gather-start", 0, 1000, {}), ("copy-start", 0, 5000, {})]
    summary = summarize(xspace({"/device:TPU:0": {"XLA Ops": ops, "Async XLA Ops": background}}))
    (device,) = summary.devices
    assert (device["events"], device["communication_us"], device["overlap_us"]) == (3, 1000, 800)
    assert budget(summary)["communication"] == 200


# Launches and kernels


def without_kernels(job, count):
    lost = [event for event in job.events if event["cat"] == "kernel"][-count:]
    job.events = [event for event in job.events if event not in lost]
    return job


def test_a_gpu_run_without_kernels_is_not_a_cpu_run():
    summary = summarize(without_kernels(training(), 5).trace())
    assert (summary.devices, summary.ops, summary.what_if) == ([], [], [])
    assert "launched 5 kernels, but the trace has no kernel events" in notes(summary)
    assert "shows only the host" in summary.to_text().splitlines()[0]


def test_nor_is_one_that_recorded_only_the_cpu():
    job = Kineto(deviceProperties=[{"name": "NVIDIA L4"}])
    job.host("aten::mm", 0, 10, "cpu_op")
    assert "accelerator (NVIDIA L4) that left no events" in notes(summarize(job.trace()))
    assert table_of(job.trace()).columns.hardware == []
    job.host("[memory]", 1, 0, "cpu_instant_event", **{"Device Type": 1, "Bytes": 512})
    assert summarize(job.trace()).devices == []


def test_launches_without_a_kernel_are_reported_with_their_share():
    summary = summarize(without_kernels(training(), 2).trace())
    assert "2 of 5 launches (40%) have no kernel" in only(summary, "truncated_trace").message
    summary = summarize(without_kernels(steady([1000] * 50), 1).trace())
    assert kinds(summary) == []
    assert "1 of 100 launches (1%)" in notes(summary)


def test_a_drivers_launch_inside_the_runtimes_is_one_launch():
    job = training()
    for number in range(5):
        job.host("cudaLaunchKernel", number * 2100 + 19, 5, "cuda_runtime", correlation=-number - 1)
    summary = summarize(job.trace())
    assert (summary.findings, summary.warnings) == ([], [])


def test_kernels_without_a_launch_are_reported_with_their_share():
    job = training()
    job.kernel("gemm", -10_000, 10_000)
    summary = summarize(job.trace())
    assert "50% of the ops' time has no launch" in notes(summary)
    assert row(summary.framework_ops, "(no op)")["self_us"] == 10_000


# Damage


TEXT = steady([1000] * 50).text()


@pytest.mark.parametrize("first", [TEXT, json.dumps(steady([1000] * 50).events, indent=1)])
def test_what_follows_the_json_is_reported(tmp_path, first):
    (tmp_path / "t").write_bytes(gzip.compress(first.encode()) * 2)
    trace = load(tmp_path / "t")
    assert len(trace) == 300
    assert trace.warnings[0].startswith("50% of the file follows the end of its JSON")


def test_a_block_of_zeros_is_reported():
    start, end = (TEXT.index(f"ProfilerStep#{number}") + 5 for number in (10, 30))
    trace = parse_trace((TEXT[:start] + "\0" * (end - start) + TEXT[end:]).encode(), "t")
    assert trace.warnings[0].startswith("40% of the file is zero bytes")


def in_quotes(value):
    if isinstance(value, dict):
        return {key: in_quotes(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(in_quotes, value))
    return str(value)


def product(dims):
    return {"Input Dims": dims, "Input type": ["float", "float"]}


@pytest.mark.parametrize("on_gpu", [False, True])
def test_numbers_in_quotes_read_as_numbers(on_gpu):
    job = Kineto(distributedInfo={"rank": 1, "world_size": 2})
    for number in range(5):
        now = number * 1000
        job.step(number, now, 1000)
        job.host("aten::mm", now + 10, 80, "cpu_op", **product([[2, 3], [3, 4]]))
        job.host("aten::dot", now + 100, 80, "cpu_op", **product([[7], [7]]))
        block = {"Bytes": 512, "Total Allocated": 512 * (number + 1), "Addr": number}
        device = {"Device Type": int(on_gpu), "Device Id": 0}
        job.host("[memory]", now + 15, 0, "cpu_instant_event", **block, **device)
        if on_gpu:
            job.kernel("gemm", now + 50, 300, launched=now + 20)
            job.kernel("dot", now + 400, 300, launched=now + 120)
    plain = summarize(job.trace())
    job.header, job.events = in_quotes(job.header), in_quotes(job.events)
    quoted = summarize(job.trace())
    assert quoted.flops[0]["flops_per_step"] == 48 + 14
    assert quoted.memory[0]["peak_bytes"] == 5 * 512
    assert quoted.to_dict() == plain.to_dict()


def test_an_xla_ops_cost_in_quotes():
    job = Kineto()
    job.kernel("fusion", 0, 100, flops="600", bytes_accessed="80", hlo_op="fusion")
    for event in job.events:
        del event["cat"]
    for kind, name in (("process_name", "/device:TPU:0"), ("thread_name", "XLA Ops")):
        job.events.append({"ph": "M", "name": kind, "pid": 0, "tid": 7, "args": {"name": name}})
    assert summarize(job.trace()).flops[0]["flops_per_step"] == 600


def test_shapes_that_cannot_be_read_are_reported():
    job = Kineto()
    job.host("aten::mm", 0, 80, "cpu_op", **product([["n/a", 3], [3, 4]]))
    assert "no FLOPs could be counted: `aten::mm`" in notes(summarize(job.trace()))


def test_entries_that_are_no_spans_are_counted():
    job = steady([1000])
    job.events += [{"ph": "E", "ts": 5}, {"ph": "P", "ts": 5}, {"ph": "C"}, {"ph": "s"}]
    assert job.trace().warnings == [
        "1 events with no valid phase or time were left out, 10% of all entries",
        "1 ends of spans that never begin were left out, 10% of all entries",
    ]


@pytest.mark.parametrize("field", ["id", "local", "global"])
def test_async_spans_pair_by_any_kind_of_id(field):
    events = []
    for phase, ts, key in (("b", 0, "0x1"), ("b", 10, "0x2"), ("e", 20, "0x1"), ("e", 100, "0x2")):
        ids = {"id": key} if field == "id" else {"id2": {field: key}}
        events.append({"ph": phase, "cat": "io", "name": "read", "pid": 1, "ts": ts, **ids})
    trace = parse_trace(json.dumps(events).encode(), "t")
    assert [event.duration_us for event in trace.events()] == [20, 90]


def test_an_annotations_metadata_may_be_called_cat():
    job = Kineto()
    job.host("load", 0, 10)
    job.host("trainrig.metadata#cat=images,rows=3#", 1, 1)
    assert next(job.trace().events("load")).metadata == {"cat": "images", "rows": 3}


@pytest.mark.parametrize("content", ["", "\0" * 4096, '{"schemaVersion": 1, '])
def test_a_ranks_ruined_file_is_not_passed_over(tmp_path, content):
    for rank in range(3):
        (tmp_path / f"rank{rank}.json").write_text(content if rank == 1 else TEXT)
    with pytest.raises(TraceError, match=r"rank1\.json"):
        summarize(tmp_path)


# Ranks and runs

DAY_NS = 86_400 * 10**9


@pytest.mark.parametrize(
    "headers",
    [
        [{"baseTimeNanoseconds": DAY_NS}, {"baseTimeNanoseconds": 2 * DAY_NS}],
        [{"distributedInfo": {"rank": 0}}] * 2,
        [{"distributedInfo": {"rank": rank, "world_size": 2 + rank}} for rank in (0, 1)],
    ],
)
def test_separate_runs_are_not_ranks(tmp_path, headers):
    old = steady([2000] * 10, **headers[0]).save(tmp_path / "box_9.1700000000000.pt.trace.json")
    new = steady([1000] * 10, **headers[1]).save(tmp_path / "box_7.1700000900000.pt.trace.json")
    os.utime(new, (0, 0))  # as after a copy, the names know better

    in_folder, given = summarize(tmp_path), summarize(old, new)
    assert [trace["path"] for trace in in_folder.traces] == [str(new)]
    assert "1 other traces there were not read" in notes(in_folder)
    assert "2 separate runs" in notes(given)
    for summary in (in_folder, given):
        assert kinds(summary) == []
        assert sum(budget(summary).values()) == pytest.approx(1000)


def test_ranks_that_were_profiled_together_need_not_work_at_the_same_moment():
    def rank(works_at_us):
        job = XlaCpu()
        job.op("dot", works_at_us, 10)
        facts = PlaneWriter(job.space, "Task Environment")
        window = {"profile_start_time": DAY_NS, "profile_stop_time": DAY_NS + 10**9}
        facts.add_stats(facts.plane.stats, window)
        return job.trace()

    assert "separate runs" not in notes(summarize(rank(100), rank(500_000)))


def test_a_restarted_job_gives_all_the_ranks_of_its_last_run(tmp_path):
    for day in (1, 2):
        for rank in (0, 1):
            job = steady([1000], baseTimeNanoseconds=day * DAY_NS, distributedInfo={"rank": rank})
            job.save(tmp_path / f"box_{day}{rank}.17000{day}0000{rank}.pt.trace.json")
    paths = [trace["path"] for trace in summarize(tmp_path).traces]
    assert [path.rpartition("box_")[2][:2] for path in paths] == ["20", "21"]


def test_a_trace_that_has_no_launches_at_all_says_so():
    job = training()
    assert "no op has a launch" not in notes(summarize(job.trace()))
    job.events = [event for event in job.events if event["cat"] != "cuda_runtime"]
    assert "no op has a launch" in notes(summarize(job.trace()))


def test_the_idle_time_that_lost_kernels_leave_is_no_unexplained_cause():
    job = training()
    kernels = [event for event in job.events if event["cat"] == "kernel"]
    job.events = [event for event in job.events if event not in kernels[1:]]
    summary = summarize(job.trace())
    assert kinds(summary)[0] == "truncated_trace"
    assert "no finding covers" not in notes(summary)
