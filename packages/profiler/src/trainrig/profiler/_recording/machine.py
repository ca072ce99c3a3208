"""What the machine is, and how busy: by these, `diff` tells a slow machine from a slow program."""

import contextlib
import functools
import os
import platform
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple


class ThreadTimes(NamedTuple):
    """How long a thread has run, and how long it was ready to run and had no core."""

    running_ns: int = 0
    waiting_ns: int = 0


@functools.cache
def cpu() -> str:
    """Return the processor's model and its number of cores."""
    model = platform.machine()
    with contextlib.suppress(OSError):  # only Linux has this file
        if found := re.search(r"^model name\s*: (.+)", Path("/proc/cpuinfo").read_text(), re.M):
            model = found[1].strip()
    return f"{model}, {os.cpu_count()} cores"


def thread_times() -> dict[int, ThreadTimes]:
    """Return the times of this process's threads by their native ids. Only Linux tells them."""
    times = {}
    for folder in Path("/proc/self/task").glob("*"):
        with contextlib.suppress(OSError):  # the thread has ended
            running, waiting, *_ = map(int, (folder / "schedstat").read_bytes().split())
            if running:  # some kernels do not count
                times[int(folder.name)] = ThreadTimes(running, waiting)
    return times


@contextlib.contextmanager
def measuring_wait(facts: dict[str, object]) -> Iterator[None]:
    """Set "cpu_wait": the time that threads wait for a core, over their time on one."""
    before = thread_times()
    yield
    running_ns = waiting_ns = 0
    for thread_id, now in thread_times().items():
        then = before.get(thread_id, ThreadTimes())
        running_ns += now.running_ns - then.running_ns
        waiting_ns += now.waiting_ns - then.waiting_ns
    if running_ns > 0:
        facts["cpu_wait"] = waiting_ns / running_ns
