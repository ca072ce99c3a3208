"""The harness behind every benchmark: interleaved rounds, ratios with their spread, one table."""

import gc
import importlib.metadata
import os
import platform
import random
import resource
import statistics
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path


@dataclass(frozen=True)
class Ratio:
    """The median of per-round ratios, with their first and third quartiles."""

    median: float
    low: float
    high: float

    def __str__(self) -> str:
        return f"{self.median:.2f}x ({self.low:.2f}-{self.high:.2f})"


@dataclass
class Timing:
    """Seconds and page faults per call, one entry per round. `a / b` is their `Ratio`."""

    seconds: list[float] = field(default_factory=list)
    faults: list[float] = field(default_factory=list)

    @property
    def median(self) -> float:
        return statistics.median(self.seconds)

    def __truediv__(self, other: "Timing") -> Ratio:
        ratios = [a / b for a, b in zip(self.seconds, other.seconds, strict=True)]
        low, median, high = statistics.quantiles(ratios, n=4, method="inclusive")
        return Ratio(median, low, high)

    def __str__(self) -> str:
        for unit, size in (("s", 1.0), ("ms", 1e-3), ("us", 1e-6)):
            if self.median >= size:
                return f"{self.median / size:.3g} {unit}"
        return f"{self.median * 1e9:.3g} ns"


def interleave(
    variants: Mapping[str, Callable[[], object]],
    *,
    rounds: int = 15,
    calls: int = 1,
    warmup: int = 1,
    sync: Callable[[], object] = lambda: None,
) -> dict[str, Timing]:
    """Time `calls` calls of each variant in each round, in a new order every round.

    `sync` waits for the device; it runs before each reading of the clock.
    """
    for variant in variants.values():
        for _ in range(warmup):
            variant()
    timings = {name: Timing() for name in variants}
    order = random.Random(0)
    gc.collect()
    for _ in range(rounds):
        for name in order.sample(list(variants), len(variants)):
            variant = variants[name]
            sync()
            faults = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
            start = time.perf_counter()
            for _ in range(calls):
                variant()
            sync()
            timings[name].seconds.append((time.perf_counter() - start) / calls)
            faults = resource.getrusage(resource.RUSAGE_SELF).ru_minflt - faults
            timings[name].faults.append(faults / calls)
    return timings


def peak_memory(usage: resource.struct_rusage | None = None) -> int:
    """Return the peak resident bytes of this process, or of a child whose `usage` is given."""
    peak = (usage or resource.getrusage(resource.RUSAGE_SELF)).ru_maxrss
    return peak if sys.platform == "darwin" else peak * 1024


def print_setup(title: str, *distributions: str) -> None:
    """Print a heading, the machine, and the versions of the named distributions."""
    cpu = platform.processor() or platform.machine()
    if (info := Path("/proc/cpuinfo")).exists():
        lines = (line for line in info.read_text().splitlines() if line.startswith("model name"))
        cpu = next(lines, cpu).rpartition(": ")[2]
    versions = [f"{name} {importlib.metadata.version(name)}" for name in distributions]
    machine = [cpu, f"{os.cpu_count()} cores", f"Python {platform.python_version()}"]
    print(f"\n## {title}\n\n{', '.join(machine + versions)}\n", flush=True)


def print_table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    """Print a Markdown table, ready for the docs."""
    cells = [[str(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    for row in cells:
        print("| " + " | ".join(map(str.ljust, row, widths)) + " |")
    print(flush=True)
