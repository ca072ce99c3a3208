import os
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist

from trainrig.gpu_ops import torch as ours

BATCH = 6


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.convolution = torch.nn.Conv2d(2, 5, 1, dtype=torch.float64)

    def forward(self, x, first_sample):
        x = self.convolution(x)
        x = ours.dropout(x, 0.3, offset=first_sample * x[0].numel())
        return ours.dropout2d(x, 0.3, offset=first_sample * x.shape[1])


def step(wrap, rank, ranks):
    torch.manual_seed(0)
    model, x = wrap(Model()), torch.randn(BATCH, 2, 3, 3, dtype=torch.float64)
    out = model(x.chunk(ranks)[rank], rank * BATCH // ranks)
    out.square().mean().backward()
    return out.detach(), [parameter.grad for parameter in model.parameters()]


@pytest.mark.slow
def test_two_ddp_ranks_with_offsets_equal_the_whole(tmp_path):
    workers = [subprocess.Popen([sys.executable, __file__, rank, tmp_path]) for rank in "01"]
    try:
        assert [worker.wait(1800) for worker in workers] == [0, 0]
    finally:
        for worker in workers:
            worker.kill()
    out, grads = step(lambda model: model, 0, 1)
    for rank in range(2):
        torch.testing.assert_close(torch.load(tmp_path / f"{rank}.pt"), (out.chunk(2)[rank], grads))


if __name__ == "__main__":
    rank, folder = int(sys.argv[1]), sys.argv[2]
    # Otherwise gloo listens wherever the machine's host name resolves.
    os.environ["GLOO_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    torch.save(step(torch.nn.parallel.DistributedDataParallel, rank, 2), f"{folder}/{rank}.pt")
    dist.destroy_process_group()
