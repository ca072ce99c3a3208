"""A shard has the mask that it has in the whole tensor."""

import itertools
import os
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.nn import functional

from trainrig.gpu_ops import torch as ours

from .. import layouts, reference
from .tensors import randn, to_numpy, to_torch

parts = torch.ops.trainrig.dropout_parts.default


def test_any_box_of_a_tensor_in_any_layout(device):
    for name, x, p, options, rng in layouts.random_cases(400, seed=3):
        box, axes, first = layouts.random_box(name, x.shape, rng)
        seed, offset = np.array([options["seed"], options["offset"] + first], np.uint64).view(int)
        shard = to_torch(x[box], device)
        got = parts(shard, torch.tensor(seed), int(offset), p, axes, x.shape)
        want = reference.apply(name, x, p, **options)[box]
        reference.assert_same_bits(to_numpy(got), want, (name, x.shape, x.strides, box))


@pytest.mark.filterwarnings("ignore:The .grad attribute of a Tensor that is not a leaf")
def test_opcheck(device):
    inputs = randn(2, 3, 5, device=device), torch.tensor([1, -1]), 7, 0.5, [0, 1], [4, 9]
    assert set(torch.library.opcheck(parts, inputs).values()) == {"SUCCESS"}


def test_the_operator_checks_what_the_kernel_trusts():
    x, seed = torch.ones(2, 3), torch.tensor(1)
    with pytest.raises(TypeError, match="seeds must be int64"):
        parts(x, torch.arange(3), 0, 0.5, [0], [3])
    with pytest.raises(ValueError, match="does not fit"):
        parts(x, seed, 0, 0.5, [0], [2, 2])
    with pytest.raises(ValueError, match="distinct axes"):
        parts(x, seed, 0, 0.5, [2], [2, 3])


@pytest.mark.slow
def test_dtensors_on_four_ranks_equal_the_whole_tensor(tmp_path):
    command = [sys.executable, "-m", "tests.torch_frontend.test_shards", tmp_path]
    package = Path(__file__).parents[2]
    workers = [subprocess.Popen([*command, rank], cwd=package) for rank in "0123"]
    try:
        assert [worker.wait(1800) for worker in workers] == [0] * 4
    finally:
        for worker in workers:
            worker.kill()


def assert_equals_the_whole(function, whole, shard):
    """Every rank is seeded differently, and the result is what the first would compute alone."""
    from torch.distributed.tensor import distribute_tensor

    def own_part(tensor, like):
        return distribute_tensor(tensor, like.device_mesh, like.placements, src_data_rank=None)

    whole, shard = whole.detach().requires_grad_(), shard.detach().requires_grad_()
    torch.manual_seed(dist.get_rank())
    got = function(shard)
    (got_grad,) = torch.autograd.grad(got, shard, got.detach())
    torch.manual_seed(0)
    want = function(whole)
    (want_grad,) = torch.autograd.grad(want, whole, want.detach())
    assert torch.equal(got.to_local(), own_part(want.detach(), got).to_local()), shard.placements
    torch.testing.assert_close(got_grad.to_local(), own_part(want_grad, got_grad).to_local())
    return got


def check_every_placement():
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh

    line, square = init_device_mesh("cpu", (4,)), init_device_mesh("cpu", (2, 2))
    whole = randn(5, 3, 9, 2).detach()
    functions = [
        ours.Dropout(),
        lambda x: ours.dropout2d(x, seed=1),
        lambda x: ours.drop_path(x, seed=2**64 - 1, offset=2**63),
        lambda x: ours.dropout(x * 1, inplace=True, seed=1),
        lambda x: ours.dropout_add(x, x, bias=x, seed=torch.tensor(3)),
    ]
    for mesh in (line, square):
        for placements in itertools.product([Replicate(), *map(Shard, range(4))], repeat=mesh.ndim):
            shard = distribute_tensor(whole, mesh, placements, src_data_rank=None)
            for function in functions[: 5 if mesh is line else 2]:
                assert assert_equals_the_whole(function, whole, shard).placements == placements


def check_the_unusual():
    from torch.distributed.tensor import (
        DTensor,
        Partial,
        Shard,
        distribute_tensor,
        init_device_mesh,
    )
    from torch.distributed.tensor.placement_types import _StridedShard

    line, square = init_device_mesh("cpu", (4,)), init_device_mesh("cpu", (2, 2))
    whole, weight = randn(8, 13).detach(), randn(3, 13)
    partial = DTensor.from_local(whole * (dist.get_rank() == 2), line, [Partial()])
    assert_equals_the_whole(ours.Dropout(), whole, partial)
    strided = distribute_tensor(whole, square, [_StridedShard(0, split_factor=2), Shard(0)])
    assert assert_equals_the_whole(ours.Dropout(), whole, strided).placements == strided.placements

    columns = distribute_tensor(whole, line, [Shard(1)])
    transposed = assert_equals_the_whole(ours.Dropout(), whole.T, columns.T)
    assert transposed.stride() == columns.T.stride()
    compiled = torch.compile(ours.Dropout(), fullgraph=True, backend="aot_eager")
    assert_equals_the_whole(compiled, whole, columns)
    no_budget = torch._functorch.config.patch(activation_memory_budget=0.0)
    with no_budget, pytest.raises(Exception, match="pass `seed`"):
        torch.compile(ours.dropout, fullgraph=True, backend="aot_eager")(columns)

    sharded_weight = distribute_tensor(weight.detach(), line, [Shard(1)]).requires_grad_()
    ours.dropout_linear(columns, sharded_weight, seed=1).sum().backward()
    ours.dropout_linear(whole, weight, seed=1).sum().backward()
    torch.testing.assert_close(sharded_weight.grad.full_tensor(), weight.grad)

    misplaced = DTensor.from_local(whole[:1], line, [Shard(0)], shape=(8, 13), stride=(13, 1))
    with pytest.raises(ValueError, match=r"where torch.chunk gives \(2, 13\)"):
        ours.dropout(misplaced)


def check_attention_and_the_switch():
    from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

    def attend(function, x, **options):
        return function(x, x, x, dropout_p=0.5, **options)

    def assert_close_to_the_whole(function, shard):
        results = []
        for x, seed in ((shard, dist.get_rank()), (whole, 0)):
            x = x.detach().requires_grad_()
            torch.manual_seed(seed)
            out = function(x)
            results.append([out, *torch.autograd.grad(out.square().sum(), x)])
        got, want = results
        torch.testing.assert_close(
            [tensor.full_tensor() for tensor in got], want, rtol=0, atol=1e-3
        )

    whole, line = randn(4, 4, 8, 8).detach(), init_device_mesh("cpu", (4,))
    padding = torch.arange(8) < 6
    fused, torchs = ours.scaled_dot_product_attention, functional.scaled_dot_product_attention
    # torch 2.11 refuses a batched product of tensors that are split by head.
    for axis in (0, 1, 2) if torch.__version__ >= "2.13" else (0, 2):
        shard = distribute_tensor(whole, line, [Shard(axis)])
        assert_close_to_the_whole(lambda x: attend(fused, x, is_causal=True), shard)
        assert_close_to_the_whole(lambda x: attend(fused, x, attn_mask=padding), shard)
        with ours.enable() as handle:
            assert_equals_the_whole(functional.dropout, whole, shard)
            assert_equals_the_whole(
                lambda x: functional.dropout2d(x * 1, inplace=True), whole, shard
            )
            assert handle.declined == {}
            assert_close_to_the_whole(lambda x: attend(torchs, x), shard)

    with ours.enable() as handle, warnings.catch_warnings(action="ignore"):
        torch.compile(lambda x: functional.dropout(x), fullgraph=True, backend="aot_eager")(shard)
    assert list(handle.declined) == ["dropout: a DTensor under torch.compile or torch.export"]


if __name__ == "__main__":
    # Otherwise gloo listens wherever the machine's host name resolves.
    os.environ["GLOO_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"
    dist.init_process_group(
        "gloo", f"file://{sys.argv[1]}/store", rank=int(sys.argv[2]), world_size=4
    )
    check_every_placement()
    check_the_unusual()
    check_attention_and_the_switch()
    dist.destroy_process_group()
