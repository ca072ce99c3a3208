"""Write the files that a user of the installed release might have stored.

Run it once for each release, as `python write.py VERSION`, and commit the folder that it fills.
Every later release must open them. Paths are relative and the names of the host and its processor
are replaced, so that the files say nothing about the machine that wrote them.
"""

import contextlib
import os
import pickle
import socket
import subprocess
import sys
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import torch

from trainrig import profiler
from trainrig.profiler.lightning import ProfilerCallback

FUNCTIONS = (
    "StepTraceContext",
    "TraceContext",
    "capture",
    "diff",
    "export",
    "load",
    "record",
    "start_server",
    "summarize",
    "trace_function",
    "wait",
)


def record_jax(path):
    """Four steps, of which the third meets a new shape and recompiles."""

    @jax.jit
    def train_step(x):
        with profiler.TraceContext("encoder"):
            return (x @ x.T).sum()

    train_step(np.ones((8, 4), "float32"))
    with profiler.record(path, frameworks=["jax"]) as recording:
        for number, rows in enumerate([8, 8, 5, 8]):
            with profiler.StepTraceContext("train", number):
                with profiler.TraceContext("load", shard="007", rows=rows):
                    batch = np.ones((rows, 4), "float32")
                profiler.wait(train_step(batch))
    return recording


def record_torch(path, ops):
    with profiler.record(path, frameworks=["torch"]) as recording:
        for number in range(3):
            with profiler.StepTraceContext("train", number):
                with profiler.TraceContext("forward", shard="007"):
                    for _ in range(ops):
                        torch.ones(4).erf()
                profiler.wait(None)
    return recording


def record_model(path):
    """Two steps of one layer, with its module, its shapes and its memory."""
    layer = torch.nn.Linear(4, 3, bias=False)
    with profiler.record(path, frameworks=["torch"], modules=True, memory=True), torch.no_grad():
        for number in range(2):
            with profiler.StepTraceContext("train", number):
                layer(torch.ones(2, 4))


def command(*words):
    return subprocess.check_output([sys.executable, "-m", "trainrig.profiler", *words])


def write():
    record_jax("jax.xplane.pb")
    record_torch("torch.xplane.pb", ops=1)
    record_torch("torch_slower.xplane.pb", ops=3)
    record_model("model.xplane.pb")
    for name in ("jax", "torch", "model"):
        Path(f"{name}.summary.json").write_bytes(command("summary", f"{name}.xplane.pb", "--json"))
    runs = "torch.xplane.pb", "torch_slower.xplane.pb"
    Path("torch.diff.json").write_bytes(command("diff", *runs, "--json"))
    command("export", "torch.xplane.pb", "-o", "torch.export.json")

    summary = profiler.summarize("jax.xplane.pb")
    try:
        profiler.load("missing.xplane.pb")
    except profiler.TraceError as raised:
        error = raised
    # In 0.1.0, a name that is used again without metadata gives an object of another class.
    for _ in range(3):
        shared_span = profiler.TraceContext("shared")
    callback = ProfilerCallback("fit.xplane.pb", skip=1, steps=2)
    callback.summary = profiler.summarize("model.xplane.pb")
    objects = {
        "callback": callback,
        "trace": profiler.load("model.xplane.pb"),
        "summary": summary,
        "finding": summary.findings[0],
        "diff": profiler.diff(*runs, fail_above=10),
        "event": next(profiler.load("jax.xplane.pb").events("load")),
        "recording": record_torch(None, ops=1),
        "span": profiler.TraceContext("load", shard="007"),
        "step_span": profiler.StepTraceContext("train", 7, epoch=2),
        "shared_span": shared_span,
        "error": error,
        "functions": {name: getattr(profiler, name) for name in FUNCTIONS},
    }
    for name, value in objects.items():
        Path(f"{name}.pickle").write_bytes(pickle.dumps(value))


if __name__ == "__main__":
    folder = Path(__file__).with_name(sys.argv[1])
    folder.mkdir(exist_ok=True)
    jax.config.update("jax_hlo_source_file_canonicalization_regex", f".*{os.sep}")
    jax.config.update("jax_traceback_in_locations_limit", 1)
    with (
        contextlib.chdir(folder),
        mock.patch.object(socket, "gethostname", lambda: "host"),
        mock.patch("trainrig.profiler._recording.machine.cpu", lambda: "processor"),
    ):
        write()
