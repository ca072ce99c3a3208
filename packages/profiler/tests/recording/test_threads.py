"""torch is recorded on one thread, and a trace says which threads and processes it lacks."""

import concurrent.futures
import threading

import pytest
import torch

from trainrig.profiler import TraceContext, record, summarize

from ..helpers import python
from . import soak


def notes(recording):
    return " ".join(summarize(recording.trace).warnings)


@pytest.mark.parametrize("frameworks", [["torch"], ["jax", "torch"]])
def test_another_threads_annotations_arrive_and_its_ops_are_said_to_be_missing(frameworks):
    def work():
        with TraceContext("decode, é", shard="007", rows=3):
            torch.ones(3).erf()

    with record(frameworks=frameworks) as recording, TraceContext("outer"):
        worker = threading.Thread(target=work, name="dropout loader")
        worker.start()
        worker.join()
    (span,), (outer,) = recording.trace.events("decode, é"), recording.trace.events("outer")
    assert span.metadata == {"shard": "007", "rows": 3}
    assert abs(span.start_us - outer.start_us) < outer.duration_us + 10_000
    assert "lacks any torch ops of other threads (`dropout loader`)" in notes(recording)
    assert not summarize(recording.trace).findings


def test_an_older_thread_is_named_if_it_works():
    with concurrent.futures.ThreadPoolExecutor(thread_name_prefix="pool") as pool:
        pool.submit(int).result()
        with record(frameworks=["torch"]) as recording:
            pool.submit(torch.ones, 3).result()
    assert "`pool_0`" in notes(recording)


def test_a_program_with_one_thread_lacks_nothing():
    with record(frameworks=["torch"]) as recording:
        torch.ones(3)
    assert "lacks" not in notes(recording)


class Data(torch.utils.data.Dataset):
    def __len__(self):
        return 2

    def __getitem__(self, index):
        with TraceContext("decode"):
            return torch.autograd.profiler._is_profiler_enabled


@pytest.mark.filterwarnings("ignore:.*fork")
def test_loader_workers_are_said_to_be_missing_and_record_nothing():
    loader = torch.utils.data.DataLoader(Data(), num_workers=1, multiprocessing_context="fork")
    with record(frameworks=["torch"]) as recording:
        assert not any(list(loader))
    assert "lacks the ops and annotations of worker processes" in notes(recording)


def test_only_the_thread_that_records_torch_can_stop():
    with record(frameworks=["torch"]) as recording, concurrent.futures.ThreadPoolExecutor() as pool:
        with pytest.raises(RuntimeError, match="only by the thread"):
            pool.submit(recording.close).result()
        torch.ones(3).erf()
    assert len(list(recording.trace.events("aten::erf"))) == 1


def test_a_span_that_outlives_its_recording_ends_with_it():
    spans = soak.long_spans()
    for _ in range(3):
        with record(frameworks=["torch"]) as recording:
            next(spans)
        (span,) = recording.trace.events("epoch")
        assert "finished" not in span.metadata
    spans.close()


@pytest.mark.slow
def test_a_busy_program_survives_recordings_and_captures():
    assert (soak.deaths_in_recordings(30), soak.deaths_in_captures(5)) == (0, 0)


@pytest.mark.slow
def test_a_recording_gives_way_to_the_programs_own_profiler(tmp_path):
    """In a process of its own, since a profiler that torch has cancelled kills it."""
    output = python(
        """
        import concurrent.futures, torch
        from trainrig.profiler import load, record

        def ops(trace):
            return [op for op in ("erf", "cos", "tan") if list(trace.events(f"aten::{op}"))]

        with record() as recording:
            torch.ones(2).erf()
            with torch.profiler.profile() as own:
                torch.ones(2).cos()
            torch.ones(2).tan()
        own.export_chrome_trace("own.json")
        print(ops(recording.trace), ops(load("own.json")), *recording.trace.warnings)

        schedule = torch.profiler.schedule(wait=0, warmup=1, active=1, repeat=1)
        with torch.profiler.profile(schedule=schedule) as own:
            try:
                record().__enter__()
            except RuntimeError as error:
                own.step()
                torch.ones(2).cos()
                refusal = error
        own.export_chrome_trace("own.json")
        print(ops(load("own.json")), refusal)

        with record(), concurrent.futures.ThreadPoolExecutor() as pool:
            print(pool.submit(torch.profiler.profile().start).exception())
        """,
        cwd=tmp_path,
    )
    nested, warming_up, elsewhere = output.splitlines()
    assert nested.startswith("['erf'] ['cos'] the trace lacks torch's events from when")
    assert warming_up.startswith("['cos'] torch's profiler is already running")
    assert "only one profiler at a time" in elsewhere
