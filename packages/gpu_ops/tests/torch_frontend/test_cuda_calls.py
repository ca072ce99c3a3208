"""What the torch functions hand to a GPU's launcher, from CPU tensors that claim to be on one."""

import contextlib
import ctypes

import pytest
import torch

from trainrig.gpu_ops import _cpu, _cuda
from trainrig.gpu_ops import torch as ours
from trainrig.gpu_ops.torch import _private

from .tensors import randn


@contextlib.contextmanager
def on_a_pretended_gpu(capturing=False):
    """Yield the seed pointer of each launch, which the CPU's kernel carries out."""
    pointers, guarded = [], []

    @contextlib.contextmanager
    def guard(device):
        guarded.append(device)
        yield
        guarded.pop()

    def run(job, seed, offset, operands, *, device, stream, seed_pointer, stride_bytes):
        assert (device, stream, guarded) == (3, 103, [3])
        seed = ctypes.c_uint64.from_address(seed_pointer).value if seed_pointer else seed
        arrays = [a and (a[0], tuple(stride_bytes * stride for stride in a[1])) for a in operands]
        _cpu.run(job, seed, offset, tuple(arrays), threads=1, is_torch=False, new_output=False)
        pointers.append(seed_pointer)

    with pytest.MonkeyPatch.context() as patch:
        for name, value in (("is_cpu", False), ("is_cuda", True), ("get_device", lambda _: 3)):
            patch.setattr(torch.Tensor, name, value)
        patch.setattr(torch.cuda, "device", guard)
        patch.setattr(torch.cuda, "current_device", lambda: guarded[-1] if guarded else 0)
        patch.setattr(torch.cuda, "is_current_stream_capturing", lambda: capturing)
        patch.setattr(_private, "current_stream", lambda device: 100 + device)
        patch.setattr(_cuda, "run", run)
        yield pointers


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_values_and_gradients_equal_the_cpus(dtype):
    def step():
        out = ours.dropout_add(x.mT, residual, 0.3, bias=bias, offset=5, seed=2**64 - 1)
        return out, *torch.autograd.grad(out.square().sum(), (x, residual, bias))

    x, residual, bias = (randn(*shape, dtype=dtype) for shape in ((3, 8, 5), (3, 1, 8), (8,)))
    with on_a_pretended_gpu() as pointers:
        got = step()
    assert pointers == [0, 0]
    torch.testing.assert_close(got, step(), rtol=0, atol=0)


def test_a_seed_tensor_is_read_on_the_device_and_copied_only_for_a_backward_pass():
    x, seed = torch.ones(64, requires_grad=True), torch.tensor(-1)
    with on_a_pretended_gpu() as pointers:
        plain = ours.dropout(x.detach(), seed=seed)
        recorded = torch.ops.trainrig.dropout(x, None, None, seed, 0, 0, 0.5, [0])
        out = ours.dropout(x, seed=seed)
        seed += 1
        out.sum().backward()
    assert pointers[0] == pointers[1] == seed.data_ptr() != pointers[2] == pointers[3] != 0
    for got in (plain, recorded, out, x.grad):
        assert torch.equal(got, ours.dropout(x, seed=2**64 - 1))


@pytest.mark.parametrize("capturing", [False, True])
def test_a_drawn_seed_is_on_the_device_only_while_a_graph_is_captured(capturing):
    x = torch.ones(64, requires_grad=True)
    with on_a_pretended_gpu(capturing) as pointers:
        out = ours.dropout(x)
        out.sum().backward()
    assert [bool(pointer) for pointer in pointers] == [capturing] * 2
    assert torch.equal(x.grad, out)
