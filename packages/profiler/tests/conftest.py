import os
import sys

import pytest

from .helpers import HOSTILE, Kineto

# On a busy machine, torch's threads spend far longer waiting for each other than computing.
os.environ.setdefault("OMP_NUM_THREADS", "1")


def pytest_configure(config):
    for rule in (
        # torch.profiler says this when its own profile() starts.
        "ignore:.*Profiler clears events at the end of each cycle:UserWarning",
        "ignore:.*torch.jit.script.*deprecated:DeprecationWarning",
    ):
        config.addinivalue_line("filterwarnings", rule)


@pytest.fixture(autouse=True)
def nothing_compiled():
    """Once torch has compiled anything, a recording names no modules."""
    if dynamo := sys.modules.get("torch._dynamo.utils"):
        dynamo.clear_compilation_metrics()


@pytest.fixture
def stalled(tmp_path):
    """The file of a job with an input stall, an outlier, and names that are hard to show."""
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
