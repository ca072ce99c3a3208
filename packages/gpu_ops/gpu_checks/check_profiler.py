"""The profiler's main path, on the torch device named by the argument."""

import sys
import tempfile
from pathlib import Path

import torch

from trainrig import profiler

STEPS = 6


def main(device):
    model, x = torch.nn.Linear(512, 512, device=device), torch.ones(256, 512, device=device)
    model(x).sum().backward()
    with tempfile.TemporaryDirectory() as folder:
        with profiler.record(Path(folder, "run.json")) as recording:
            for step in range(STEPS):
                with profiler.StepTraceContext("train", step):
                    model(x).sum().backward()
                    profiler.wait(model.weight.grad)
        summary = profiler.summarize(recording.trace)
        print(summary.to_text())

    report = summary.to_dict()
    assert [step["number"] for step in report["steps"]] == list(range(STEPS))
    assert all(0 < step["busy_us"] <= step["duration_us"] for step in report["steps"])
    # Where a trace has no kernels, the summary shows the host's operators in their place.
    host_ops = [op["name"] for op in report["ops"] if op["name"].startswith("aten::")]
    assert bool(host_ops) == (device == "cpu"), report["devices"]


if __name__ == "__main__":
    main(sys.argv[1])
