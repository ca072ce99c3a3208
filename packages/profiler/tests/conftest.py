def pytest_configure(config):
    for rule in (
        # torch.profiler says this when its own profile() starts.
        "ignore:.*Profiler clears events at the end of each cycle:UserWarning",
        "ignore:.*torch.jit.script.*deprecated:DeprecationWarning",
    ):
        config.addinivalue_line("filterwarnings", rule)
