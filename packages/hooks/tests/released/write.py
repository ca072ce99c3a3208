"""Writes what users of a release may have stored: `python write.py FOLDER`, with that release.

The files of a release are written once. Every later release must open them.
"""

import copy
import gzip
import io
import pickle
import sys
import tempfile
import warnings
from collections import OrderedDict
from pathlib import Path

import torch
from torch import nn

from trainrig import hooks

X = torch.tensor([[1.0, -2.0], [3.0, 0.5]])


def network():
    model = nn.Sequential(OrderedDict(fc1=nn.Linear(2, 2), act=nn.ReLU(), fc2=nn.Linear(2, 1)))
    for parameter in model.parameters():
        nn.init.constant_(parameter, 0.5)
    return model


def hooked_models():
    tools = {
        "attach": lambda model: hooks.attach(model, "*", lambda name, call: None, on="input"),
        "edit": lambda model: hooks.edit(model, "*", lambda name, output: output + 1),
        "capture": lambda model: hooks.capture(model, "*", grads=True, inputs=True),
        "watch": hooks.watch,
    }
    for name, tool in tools.items():
        model = network()
        with tool(model):
            model(X).sum().backward()
            yield f"model_under_{name}", model


def removed_handles():
    model = network()
    with hooks.attach(model, "fc2", print) as observer, hooks.edit(model, "fc2", slice) as editor:
        model(X)
    yield "callbacks", [observer, editor]

    with hooks.capture(model, "fc?", grads=True, inputs=True) as everything:
        model(X).sum().backward()
    with hooks.capture(model, "fc1", reduce=torch.sum, device="cpu") as reduced:
        model(X)
    yield "captures", [everything, reduced]

    # The fault is still unchecked. After twenty more steps it sits in another part of the log.
    for name, later_steps in ("watch_recent_fault", 0), ("watch_old_fault", 20):
        model = network()
        with hooks.watch(model) as watcher:
            for x in [X, X * torch.nan, *[X] * later_steps]:
                model(x).sum().backward()
        yield name, watcher

    model = network()
    with hooks.watch(model) as watcher:
        torch.compile(model, backend="aot_eager")(X * torch.nan)
    yield "watch_compiled_fault", watcher


def results():
    model = network()
    # Compiled under a relative name, so that the finding holds no path of the writer's machine.
    source = "lambda: (lambda e: e / e)((model(X) * 100).exp()).sum().backward()"
    step = eval(compile(source, "train.py", "eval"), {"model": model, "X": X})
    yield "finding", hooks.find_nan(model, step)

    candidate = copy.deepcopy(model)
    candidate.fc1.weight.data *= 1.5
    candidate.act.extra = nn.Tanh()
    yield "comparison", hooks.compare(model, candidate, X)

    with hooks.watch(model) as watcher:
        (model(X).sum() * 1e-9).backward()
        yield "health", watcher.health(torch.float16)
        model(X * torch.nan)
    try:
        watcher.check()
    except hooks.NonFiniteError as error:
        yield "error", error

    with warnings.catch_warnings(record=True, action="always") as caught:
        hooks.capture(model, "fc1").remove()
    yield "warning", caught[0].message


def others():
    manager = hooks.HookManager()
    manager.register_hook(print).remove()
    handle = manager.register_hook(print)
    manager("fills the snapshot")
    yield "manager_handle", handle
    yield "public_names", {name: getattr(hooks, name) for name in hooks.__all__}


# Compiled under a relative name, so that no incident holds a path of the writer's machine.
LOOP = """
def forward_backward(batch):
    loss = model(batch["x"]).exp().mean()
    loss.backward()
    return loss

def train(recorder, optimizer, batches):
    for x in batches:
        recorder.run(forward_backward, {"x": x})
        optimizer.step()
        optimizer.zero_grad()
"""
OUTLIER = X * torch.tensor([[1], [1000]])


def loop_of(model):
    names = {"model": model}
    exec(compile(LOOP, "train.py", "exec"), names)
    return names


def failed_run(folder, batches, eps=1e-8):
    model = network()
    optimizer = torch.optim.Adam(model.parameters(), eps=eps)
    try:
        loop_of(model)["train"](hooks.FlightRecorder(model, optimizer, folder), optimizer, batches)
    except hooks.NonFiniteError as error:
        return error


def incident_files():
    with tempfile.TemporaryDirectory() as folder:
        yield "incident_of_step", failed_run(folder, [X, OUTLIER]).incident.path.read_bytes()
        # ReLU silences this batch, so with no eps Adam divides 0 by 0.
        yield "incident_of_update", failed_run(folder, [-X.abs()], eps=0).incident.path.read_bytes()


def results_since_0_2_0():
    yield "recorder_error", failed_run(None, [X, OUTLIER])
    model = network()
    with hooks.watch(model) as watcher:
        (model(X).sum() * 1e-9).backward()
    yield "scaled_health", watcher.health(torch.float8_e4m3fn, scaling="tensor")


def main(folder):
    folder.mkdir(exist_ok=True)
    for group in hooked_models, removed_handles:
        for name, value in group():
            saved = io.BytesIO()
            torch.save(value, saved)
            (folder / f"{name}.pt.gz").write_bytes(gzip.compress(saved.getvalue(), mtime=0))
    for name, stored in incident_files():
        (folder / f"{name}.pt.gz").write_bytes(gzip.compress(stored, mtime=0))
    for group in results, results_since_0_2_0, others:
        for name, value in group():
            (folder / f"{name}.pickle.gz").write_bytes(gzip.compress(pickle.dumps(value), mtime=0))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
