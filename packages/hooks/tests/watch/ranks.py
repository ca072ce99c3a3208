"""One of two ranks; test_distributed.py starts both. Prints what `check` raised in each case."""

import datetime
import json
import sys
from collections import OrderedDict

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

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


def shard(model):
    for layer in model:
        fully_shard(layer)
    return fully_shard(model)


def outcome(wrap, kind):
    layers = OrderedDict(first=nn.Linear(4, 4), fault=Fault(), last=nn.Linear(4, 4))
    model = wrap(nn.Sequential(layers))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def step():
        model(torch.randn(2, 4)).sum().backward()

    found = find_nan(model, step) if kind is None else None
    with watch(model) as watcher, capture(model, "last"):
        for number in range(3):
            layers["fault"].kind = kind if number == 1 and dist.get_rank() == 1 else None
            optimizer.zero_grad()
            step()
            optimizer.step()
    try:
        watcher.check()
    except NonFiniteError as error:
        return error.module, error.phase, error.rank
    return found and str(found)


if __name__ == "__main__":
    torch.set_num_threads(1)
    rank, store = int(sys.argv[1]), dist.FileStore(sys.argv[2], 2)
    torch.manual_seed(rank)
    timeout = datetime.timedelta(minutes=15)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2, timeout=timeout)
    results = {
        f"{name} {kind}": outcome(wrap, kind)
        for name, wrap in {"ddp": nn.parallel.DistributedDataParallel, "fsdp2": shard}.items()
        for kind in (None, "forward", "backward", "weight")
    }
    if rank == 0:
        with watch(alone := nn.Tanh()) as watcher:
            alone(torch.ones(1))
            results["local"] = watcher.check(local=True)
    print(json.dumps(results), flush=True)
    dist.barrier()
    dist.destroy_process_group()
