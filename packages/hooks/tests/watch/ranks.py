"""One of two ranks; test_distributed.py starts both. Prints what `check` raised in each case."""

import datetime
import json
import sys
from collections import OrderedDict
from functools import partial

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

from trainrig.hooks import NonFiniteError, capture, find_nan, watch


class Fault(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(4))
        self.kind = None

    def forward(self, x):
        x = x + (self.weight * (self.kind != "weight")).sqrt()
        if self.kind == "backward":
            return (x - x.detach()).sqrt()
        return x * torch.nan if self.kind == "forward" else x


def build():
    torch.manual_seed(0)
    return nn.Sequential(OrderedDict(first=nn.Linear(4, 4), fault=Fault(), last=nn.Linear(4, 4)))


def shard(model, **options):
    for layer in model:
        fully_shard(layer, **options)
    return fully_shard(model, **options)


def compress(model):
    wrapped = DistributedDataParallel(model)
    wrapped.register_comm_hook(None, fp16_compress_hook)
    return wrapped


def verdict(watcher):
    try:
        watcher.check()
    except NonFiniteError as error:
        return error.module, error.phase, error.rank, error.step
    return None


def outcome(wrap, kind, *, watch_first=False):
    """Rank 1 has a fault in step 1, after evaluations that the ranks run unevenly."""
    inner = build()
    watcher = watch(inner) if watch_first else None
    model = wrap(inner)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def step():
        model(torch.full((2, 4), torch.nan if inner.fault.kind == "data" else 1.0)).sum().backward()

    found = find_nan(model, step) if kind is None else None
    with watcher or watch(model) as watcher, capture(model, "last"):
        with torch.no_grad():
            for _ in range(5 if wrap is not shard and dist.get_rank() == 1 else 0):
                inner(torch.ones(2, 4))
        for number in range(3):
            inner.fault.kind = kind if number == 1 and dist.get_rank() == 1 else None
            optimizer.zero_grad()
            step()
            optimizer.step()
    return verdict(watcher) or (found and str(found))


def communication(wrap, later_steps):
    """Each rank's own gradients are finite, and too large for float16."""
    model = wrap(build())
    optimizer = torch.optim.SGD(model.parameters(), 1e-9)
    with watch(model) as watcher:
        for number, factor in enumerate([1, 1e6] + [1] * later_steps):
            if number:
                optimizer.step()
                optimizer.zero_grad()
            (model(torch.ones(2, 4)).sum() * factor).backward()
        return verdict(watcher)[1::2]


def by_hand():
    model = build()
    with watch(model) as watcher:
        (model.last(torch.ones(4)).sum() * 3e38).backward()
        dist.all_reduce(model.last.bias.grad)
        return verdict(watcher)


def behind_a_skipped_step(wrap):
    """Rank 0 has bad gradients that are dropped. Later, rank 1 has some that are applied."""
    inner = build()
    model = wrap(inner)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with watch(model) as watcher:
        for number in range(6):
            inner.fault.kind = "backward" if (dist.get_rank(), number) in [(0, 1), (1, 3)] else None
            optimizer.zero_grad()
            model(torch.ones(2, 4)).sum().backward()
            if number != 1:
                optimizer.step()
        return verdict(watcher)


def tensor_parallel():
    model = nn.Sequential(OrderedDict(up=nn.Linear(4, 8), fault=Fault(), down=nn.Linear(8, 4)))
    plan = {"up": ColwiseParallel(), "down": RowwiseParallel()}
    parallelize_module(model, init_device_mesh("cpu", (2,)), plan)
    with watch(model) as watcher:
        for number in range(3):
            model.fault.kind = "forward" if number == 2 and dist.get_rank() == 1 else None
            model(torch.ones(2, 4)).sum().backward()
        return verdict(watcher)


def run_cases():
    results = {}
    for name, wrap in {"ddp": DistributedDataParallel, "fsdp2": shard}.items():
        for kind in None, "data", "forward", "backward", "weight":
            results[f"{name} {kind}"] = outcome(wrap, kind)
        results[f"{name} wrapped later"] = outcome(wrap, "weight", watch_first=True)
        results[f"{name} skipped"] = behind_a_skipped_step(wrap)

    in_float16 = partial(shard, mp_policy=MixedPrecisionPolicy(reduce_dtype=torch.float16))
    for name, wrap in {"ddp": compress, "fsdp2": in_float16}.items():
        for later_steps in 0, 2:
            results[f"{name} communication {later_steps}"] = communication(wrap, later_steps)
    results["by hand"] = by_hand()
    results["tensor parallel"] = tensor_parallel()

    if dist.get_rank() == 0:
        with watch(alone := nn.Tanh()) as watcher:
            alone(torch.ones(1))
            results["local"] = watcher.check(local=True)
    return results


if __name__ == "__main__":
    torch.set_num_threads(1)
    rank, store = int(sys.argv[1]), dist.FileStore(sys.argv[2], 2)
    timeout = datetime.timedelta(minutes=15)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2, timeout=timeout)
    print(json.dumps(run_cases()), flush=True)
    dist.barrier()
    dist.destroy_process_group()
