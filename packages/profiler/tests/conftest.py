import os

# On a busy machine, torch's threads spend far longer waiting for each other than computing.
os.environ.setdefault("OMP_NUM_THREADS", "1")


def pytest_configure(config):
    for rule in (
        # torch.profiler says this when its own profile() starts.
        "ignore:.*Profiler clears events at the end of each cycle:UserWarning",
        "ignore:.*torch.jit.script.*deprecated:DeprecationWarning",
    ):
        config.addinivalue_line("filterwarnings", rule)
