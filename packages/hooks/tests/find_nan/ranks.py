"""One of two ranks; test_distributed.py starts both. Prints what find_nan found in each case."""

import datetime
import json
import sys
import warnings

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

from trainrig.hooks import find_nan

from ..helpers import Fn, sequential

FAULTS = {
    "healthy": torch.tanh,
    "forward": lambda x: (-1 - x.abs()).sqrt(),
    "backward": lambda x: x + (x - x.detach()).sqrt(),
}


def shard(model, **options):
    for layer in model.up, model.down:
        fully_shard(layer, **options)
    return fully_shard(model, **options)


def split_tensors(model):
    plan = {"up": ColwiseParallel(), "down": RowwiseParallel()}
    return parallelize_module(model, init_device_mesh("cpu", (2,)), plan)


def compressing(model):
    model = DistributedDataParallel(model)
    model.register_comm_hook(None, fp16_compress_hook)
    return model


WRAPPERS = {
    "ddp": DistributedDataParallel,
    "ddp views": lambda model: DistributedDataParallel(model, gradient_as_bucket_view=True),
    "ddp hook": compressing,
    "fsdp2": shard,
    "tensor parallel": split_tensors,
}


def describe(found):
    return found and [found.op, found.phase, found.module]


def train(wrap, fault, *, investigates, loss_factor=1):
    """Take three steps, and between the first two one under find_nan with the fault on rank 1."""
    torch.manual_seed(0)
    switch = Fn(torch.tanh)
    model = wrap(sequential(up=nn.Linear(4, 6), switch=switch, down=nn.Linear(6, 4)))
    optimizer = torch.optim.AdamW(model.parameters())

    def step(factor=1):
        (model(torch.ones(2, 4)).sum() * factor).backward()
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)

    step()
    found = None
    if investigates:
        switch.fn = FAULTS[fault if dist.get_rank() == 1 else "healthy"]
        found = find_nan(model, lambda: step(loss_factor))
        switch.fn = torch.tanh
    step()
    step()
    return describe(found), model(torch.ones(4)).tolist()


def in_place(collective):
    def run(x):
        collective(x)
        return x

    return run


def into(collective, length):
    def run(x):
        output = torch.empty(length)
        collective(output, x)
        return output

    return run


def gather_list(x):
    parts = [torch.zeros(2), torch.zeros(2)]
    dist.all_gather(parts, x)
    return torch.cat(parts)


COLLECTIVES = {
    "all_reduce": in_place(dist.all_reduce),
    "async": in_place(lambda x: dist.all_reduce(x, async_op=True).wait()),
    "broadcast": in_place(lambda x: dist.broadcast(x, 1)),
    "send": in_place(lambda x: dist.send(x, 0) if dist.get_rank() else dist.recv(x, 1)),
    "all_gather": gather_list,
    "all_to_all": into(dist.all_to_all_single, 2),
    "functional": lambda x: functional.all_reduce(x, "sum", dist.group.WORLD) + 0,
}


def exchange(collective, fn):
    model = sequential(own=Fn(fn), exchange=Fn(collective))
    return describe(find_nan(model, lambda: model(torch.full((2,), 1.0 - 2 * dist.get_rank()))))


def main():
    results = {}
    for name, wrap in WRAPPERS.items():
        _, untouched = train(wrap, None, investigates=False)
        for fault in FAULTS:
            found, output = train(wrap, fault, investigates=True)
            results[f"{name} {fault}"] = found if output == untouched else "training changed"
    for name, collective in COLLECTIVES.items():
        results[name] = exchange(collective, torch.sqrt)
    results["sum overflows"] = exchange(COLLECTIVES["all_reduce"], lambda x: x.abs() * 3e38)

    policy = MixedPrecisionPolicy(reduce_dtype=torch.float16)
    casts = {"ddp": compressing, "fsdp2": lambda model: shard(model, mp_policy=policy)}
    for name, wrap in casts.items():
        results[f"{name} cast"], _ = train(wrap, "healthy", investigates=True, loss_factor=1e6)
    return results


if __name__ == "__main__":
    warnings.filterwarnings("error", "find_nan")
    torch.set_num_threads(1)
    rank, store = int(sys.argv[1]), dist.FileStore(sys.argv[2], 2)
    timeout = datetime.timedelta(minutes=5)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2, timeout=timeout)
    print(json.dumps(main()), flush=True)
    dist.barrier()
    dist.destroy_process_group()
