"""The time that the host spends on one CUDA launch. This needs no GPU.

The real CuPy runs on the tests' stand-in for the driver, whose launch here does nothing. The torch
functions get CPU tensors that claim to be on a GPU. So the times include the output's allocation
and the draw of a seed, and leave out the driver.
"""

import os
import sys
from functools import partial
from pathlib import Path

import torch

from benchlib import interleave, print_setup, print_table
from trainrig.gpu_ops import _cuda, _job, _rule
from trainrig.gpu_ops import torch as ours
from trainrig.gpu_ops.torch import _private

sys.path.append(str(Path(__file__).parents[1]))

from tests.cuda_kernel import cupy_without_gpu as stand_in


def pretend_to_have_a_gpu():
    stand_in.install()
    import cupy

    cupy.cuda.driver.launchKernel = lambda *arguments: None
    cupy.cuda.runtime.getDevice = lambda: 0
    torch.Tensor.is_cpu, torch.Tensor.is_cuda = False, True
    torch.Tensor.get_device = lambda _: 0
    torch.cuda.current_device = lambda: 0
    torch.cuda.is_current_stream_capturing = lambda: False
    _private.current_stream = lambda device: 0


def variants():
    x, bias = torch.ones(8, 128, 64), torch.ones(64)
    job = _job.describe(_rule.DTYPES.index("float32"), x.shape, (0, 1, 2), 0.1)
    operands = *[(x.data_ptr(), x.stride())] * 2, None, None
    return {
        "the launch alone": partial(
            _cuda.run, job, 1, 0, operands, device=0, stream=0, stride_bytes=4
        ),
        "dropout": partial(ours.dropout, x, 0.1),
        "dropout, requires_grad": partial(ours.dropout, x.clone().requires_grad_(), 0.1),
        "dropout_add with a bias": partial(ours.dropout_add, x, x, 0.1, bias=bias),
    }


if __name__ == "__main__":
    print_setup("Python's share of a CUDA launch, without a GPU", "cupy-cuda13x", "torch")
    pretend_to_have_a_gpu()
    rows = []
    # The allocation alone shows how fast this machine runs Python at the moment.
    allocate = partial(torch.empty_like, torch.ones(8, 128, 64))
    timings = interleave(variants() | {"allocate": allocate}, calls=500, rounds=41)
    allocation = timings.pop("allocate")
    for name, timing in timings.items():
        rows.append([name, timing, timing / allocation])
    print_table(["call", "time", "against torch.empty_like"], rows)
    os._exit(0)  # CuPy's destructors would outlive the stand-ins
