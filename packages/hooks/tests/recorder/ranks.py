"""One of two ranks; test_distributed.py starts both. Stores each case's incidents."""

import contextlib
import datetime
import json
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from trainrig.hooks import FlightRecorder, NonFiniteError

from .planted import EXPECTED, Net, batch_at, optimizer_for, step_function, steps_for

AT = 18


def ddp(model):
    return DistributedDataParallel(model, gradient_as_bucket_view=True)


def fsdp2(model):
    fully_shard(model.stem)
    fully_shard(model.head)
    return fully_shard(model)


def without_reduction(model, applies):
    if isinstance(model, DistributedDataParallel):
        return model.no_sync() if applies else contextlib.nullcontext()
    model.set_requires_gradient_sync(not applies)
    return contextlib.nullcontext()


def run(wrap, fault, folder, *, accumulate=1, recorded=True, on_fault="skip"):
    """Only rank 1 has the fault, unless it is the optimizer's."""
    own_fault = fault if rank == 1 or fault == "optimizer" else None
    model = wrap(Net(own_fault, AT))
    optimizer = optimizer_for(model)[0]
    recorder = FlightRecorder(model, optimizer, folder, on_fault=on_fault)
    function = step_function(model)
    with contextlib.suppress(NonFiniteError):
        for step in range(steps_for(fault, AT)):
            batch = batch_at(step, own_fault, AT, seed=rank)
            ends_window = step % accumulate == accumulate - 1
            with without_reduction(model, not ends_window):
                recorder.run(function, batch) if recorded else function(batch)
            if ends_window:
                is_broken = fault == "optimizer" and step == AT
                optimizer.param_groups[0]["lr"] = float("inf") if is_broken else 1e-3
                optimizer.step()
                optimizer.zero_grad()
    return {
        "incidents": [describe(incident) for incident in recorder.incidents],
        "weights": [whole(weight).tolist() for weight in model.parameters()],
        "norms": [record["grad_norm"] for record in recorder.history[:3]],
    }


def whole(weight):
    return weight.full_tensor() if hasattr(weight, "full_tensor") else weight


def describe(incident):
    fields = "step", "kind", "module", "phase", "rank", "rows"
    found = {name: getattr(incident, name) for name in fields}
    return {**found, "path": str(incident.path), "text": str(incident)}


def compressed():
    model = ddp(torch.nn.Linear(2, 1))
    model.register_comm_hook(None, fp16_compress_hook)

    def function(batch):
        loss = model(batch).sum()
        loss.backward()
        return loss

    recorder = FlightRecorder(model, torch.optim.SGD(model.parameters(), 0.1), None)
    try:
        recorder.run(function, torch.full((2, 2), 1e6))
    except NonFiniteError as error:
        return describe(error.incident)


if __name__ == "__main__":
    torch.set_num_threads(1)
    rank, folder = int(sys.argv[1]), Path(sys.argv[2])
    store, limit = dist.FileStore(str(folder / "store"), 2), datetime.timedelta(seconds=120)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2, timeout=limit)
    results = {"compressed": compressed()}
    for wrap in ddp, fsdp2:
        name = wrap.__name__
        for fault in EXPECTED:
            results[f"{name} {fault}"] = run(wrap, fault, folder)
        results[f"{name} unrecorded spike"] = run(wrap, "spike", None, recorded=False)
        results[f"{name} raised"] = run(wrap, "backward", None, on_fault="raise")
        for fault in "forward", "backward":
            results[f"{name} accumulated {fault}"] = run(wrap, fault, None, accumulate=2)
    (folder / f"results-{rank}.json").write_text(json.dumps(results))
    dist.barrier()
    dist.destroy_process_group()
