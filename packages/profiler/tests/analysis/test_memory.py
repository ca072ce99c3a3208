"""Memory on built traces, against a plain allocator that keeps a dictionary."""

import collections
import random

import pytest

from trainrig.profiler import summarize

from ..helpers import Kineto, XlaCpu, kinds, only

MIB = 2**20


class Allocator:
    """Writes torch's events. `live` has each block's (module, bytes) by its address."""

    def __init__(self, earlier=0):
        self.job, self.now, self.level, self.live = Kineto(), 0, earlier, {}

    def event(self, name, size, **args):
        args |= {"Bytes": size, "Total Allocated": self.level, "Device Type": 1, "Device Id": 0}
        self.job.host(name, self.now + 3, 0, "cpu_instant_event", **args)
        self.now += 10

    def allocate(self, module, size):
        address = min(set(range(len(self.live) + 1)) - set(self.live))  # addresses are reused
        self.live[address] = module, size
        self.level += size
        self.job.host(f"trainrig.module Net.{module}", self.now, 9, "cpu_op")
        self.job.host("aten::linear", self.now + 1, 7, "cpu_op")
        self.job.host("aten::empty", self.now + 2, 5, "cpu_op")
        self.event("[memory]", size, Addr=address)
        return address

    def release(self, address):
        _, size = self.live.pop(address)
        self.level -= size
        self.event("[memory]", -size, Addr=address)

    def holders(self):
        sizes = collections.Counter()
        for module, size in self.live.values():
            sizes[f"Net.{module}"] += size
        return dict(sizes)


def by_name(holders):
    return {holder["name"]: holder["bytes"] for holder in holders}


@pytest.mark.parametrize("seed", range(10))
def test_the_peak_and_what_is_live_at_it_and_at_a_failure(seed):
    draw, memory = random.Random(seed), Allocator(earlier=777)
    history = []
    for index in range(800):
        if memory.live and draw.random() < 0.48:
            memory.release(draw.choice(list(memory.live)))
        else:
            memory.allocate(draw.choice("abcd"), draw.randint(1, MIB))
        history.append((memory.level, {**memory.holders(), "(allocated before the trace)": 777}))
        if index == 500:
            memory.event("[OutOfMemory]", 99 * MIB)

    summary = summarize(memory.job.trace())
    (pool,) = summary.memory
    peak, holders = max(history, key=lambda entry: entry[0])
    assert (pool["peak_bytes"], by_name(pool["holders"])) == (peak, holders)
    assert pool["holders"][0]["op"] == "aten::linear"
    assert max(level for _, level in pool["timeline"]) == peak
    assert pool["timeline"][-1][1] == memory.level

    failure = only(summary, "out_of_memory").evidence
    assert (failure["allocated_bytes"], by_name(failure["holders"])) == history[500]
    assert "could not allocate 99 MiB" in summary.to_text()


def loop(kept_in_step):
    """Each step makes and frees an activation, and keeps what the function says."""
    memory, kept = Allocator(earlier=100 * MIB), []
    for number in range(16):
        start = memory.now
        activation = memory.allocate("encoder", 50 * MIB)
        while len(kept) < kept_in_step(number):
            kept.append(memory.allocate("head", MIB))
        while len(kept) > kept_in_step(number):
            memory.release(kept.pop())
        memory.release(activation)
        memory.job.step(number, start, memory.now - start)
    return summarize(memory.job.trace())


@pytest.mark.parametrize("every", [1, 4])
def test_memory_that_grows_is_a_finding_that_names_its_holder(every):
    evidence = only(loop(lambda number: number // every), "memory_growth").evidence
    assert evidence["bytes_per_step"] == pytest.approx(MIB / every, rel=0.15)
    assert [holder["name"] for holder in evidence["holders"]] == ["Net.head"]


@pytest.mark.parametrize(
    "kept_in_step",
    [
        lambda number: 0,
        lambda number: 20,  # the optimiser's state
        lambda number: 5 * min(number, 4),  # a cache that fills
        lambda number: 9 * (number % 5),  # gradient accumulation
        lambda number: random.Random(number).randrange(30),  # batches of any length
    ],
)
def test_memory_that_settles_or_swings_is_none(kept_in_step):
    assert kinds(loop(kept_in_step)) == []


def test_running_out_of_memory_comes_before_what_costs_time():
    memory = Allocator()
    memory.allocate("head", MIB)
    memory.event("[OutOfMemory]", 99 * MIB)
    memory.job.kernel("ncclKernel_AllReduce", 100, 5000, launched=50)
    memory.job.kernel("gemm", 5100, 100, launched=60)
    assert kinds(summarize(memory.job.trace())) == ["out_of_memory", "exposed_communication"]


def test_an_old_trace_with_no_totals_says_that_it_counts_from_its_start():
    job = Kineto()
    for at, size in enumerate([-100, 300, 400, -300]):
        job.host("[memory]", at, 0, "cpu_instant_event", Bytes=size)
    summary = summarize(job.trace())
    (pool,) = summary.memory
    assert (pool["peak_bytes"], pool["counted_from_start"], pool["holders"]) == (700, True, [])
    assert "allocated or released during the trace" in summary.to_text()


def test_xlas_allocators():
    job = XlaCpu()
    for at, (event, allocator, size, level, address, op) in enumerate(
        [
            ("MemoryAllocation", "GPU_0_bfc", 100, 1100, 1, "model/dense/MatMul"),
            ("MemoryAllocation", "GPU_1_bfc", 7, 7, 1, ""),
            ("MemoryAllocation", "GPU_0_bfc", 50, 1150, 2, "gradient_tape/model/dense/Mul"),
            ("MemoryDeallocation", "GPU_0_bfc", 100, 1050, 1, ""),
        ]
    ):
        stats = {"allocation_bytes": size, "bytes_allocated": level, "addr": address, "tf_op": op}
        job.add(event, at, allocator_name=allocator, **stats)
    first, second = summarize(job.trace()).memory
    assert (first["name"], first["peak_bytes"], second["peak_bytes"]) == ("GPU_0_bfc", 1150, 7)
    assert first["holders"][1:] == [
        {"name": "model/dense", "op": "MatMul", "bytes": 100},
        {"name": "model/dense (backward)", "op": "Mul", "bytes": 50},
    ]
