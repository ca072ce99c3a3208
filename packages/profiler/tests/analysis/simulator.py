"""Run an imagined training job on imagined GPUs, and write the traces that torch would.

A step is a list of actions, each a kind and its microseconds. Every rank does the same kinds in the
same order. The host never waits unless it syncs, and each GPU has one stream for compute and copies
and one for collectives. So the time that a job takes comes from running it, and from no formula.
"""

from trainrig.profiler import summarize

from ..helpers import Kineto

LOADER = "enumerate(DataLoader)#_SingleProcessDataLoaderIter.__next__"
HOST_ACTIONS = {"load": LOADER, "log": "log", "compile": "_compile.compile_inner (dynamo_timed)"}
LATENCY = 3


class Rank:
    def __init__(self, number, world):
        self.trace = Kineto(distributedInfo={"rank": number, "world_size": world})
        self.host = self.stream = self.collectives = 0

    def launch(self, host_us):
        """Spend the host's time on one launch, and return when its call began."""
        self.trace.host("aten::mm", self.host, host_us, "cpu_op")
        self.host += host_us
        return self.host - 2

    def run(self, kind, us, host_us=10):
        if kind in HOST_ACTIONS:
            self.trace.host(HOST_ACTIONS[kind], self.host, us)
            self.host += us
        elif kind == "join":
            self.stream = max(self.stream, self.collectives)
        elif kind == "sync":
            waited = max(self.stream, self.collectives, self.host) + LATENCY - self.host
            self.trace.host("aten::item", self.host, waited + 2, "cpu_op")
            self.trace.host("cudaStreamSynchronize", self.host + 1, waited, "cuda_runtime")
            self.host += waited + 2
        else:
            launched = self.launch(host_us)
            start = max(self.stream, self.host + LATENCY)
            category = {"kernel": "kernel", "copy": "gpu_memcpy"}[kind]
            self.trace.kernel(kind, start, us, cat=category, launched=launched)
            self.stream = start + us


def all_reduce(ranks, us):
    launched = [rank.launch(10) for rank in ranks]
    starts = [max(rank.stream, rank.collectives, rank.host + LATENCY) for rank in ranks]
    for rank, at, start in zip(ranks, launched, starts, strict=True):
        rank.collectives = max(starts) + us
        rank.trace.kernel("ncclKernel_AllReduce", start, rank.collectives - start, 9, launched=at)


class Job:
    """`program(step, rank)` gives the actions. `step_us` is the mean step, with its work."""

    def __init__(self, program, steps=12, world=1):
        self.ranks = ranks = [Rank(number, world) for number in range(world)]
        for step in range(steps):
            starts = [rank.host for rank in ranks]
            for actions in zip(*(program(step, number) for number in range(world)), strict=True):
                if actions[0][0] == "all_reduce":
                    all_reduce(ranks, actions[0][1])
                else:
                    for rank, action in zip(ranks, actions, strict=True):
                        rank.run(*action)
            for rank, start in zip(ranks, starts, strict=True):
                rank.trace.step(step, start, rank.host - start)
        self.step_us = max(max(rank.host, rank.stream, rank.collectives) for rank in ranks) / steps

    def summary(self):
        return summarize(*(rank.trace.trace() for rank in self.ranks))
