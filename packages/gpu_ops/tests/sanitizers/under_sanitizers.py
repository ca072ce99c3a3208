"""Checks that test_sanitizers.py runs in a process with AddressSanitizer loaded."""

import importlib.util
import sys

import numpy as np
import torch

from trainrig import gpu_ops
from trainrig.gpu_ops import _cpu

from .. import layouts
from ..attention import cases


def check_dropout():
    layouts.check_shapes(gpu_ops)
    layouts.check_random_layouts(gpu_ops, 300)
    layouts.check_fused(gpu_ops, 300)
    layouts.check_special_values(gpu_ops)
    threaded = gpu_ops.dropout(np.ones((1001, 1003), np.float32).T, 0.5, seed=1)
    assert ((threaded != 0) == gpu_ops.keep_mask(threaded.shape, 0.5, seed=1)).all()


def check_attention(dtypes):
    for number in range(1000, 1036):
        cases.check(cases.generate(number, dtypes[number % len(dtypes)]))


def overrun():
    """Attend to keys that claim one more row than their memory has."""
    memory = np.ones((16, 16), np.float32)
    keys = torch.from_numpy(np.lib.stride_tricks.as_strided(memory, (17, 16)))
    cases.scaled_dot_product_attention(torch.ones(4, 16), keys, keys, dropout_p=0.5)


if __name__ == "__main__":
    spec = importlib.util.spec_from_file_location("_native", sys.argv[1])
    _cpu._native = importlib.util.module_from_spec(spec)
    _cpu.native_kernels = _cpu._native.kernels()
    _cpu.attention_kernels = _cpu._native.attention_kernels()
    for name in _cpu.native_kernels:
        _cpu.select(name)
        check_dropout()
    for name in _cpu.attention_kernels:
        _cpu.select(name)
        check_attention([torch.bfloat16] if "bf16" in name else cases.FUSED_DTYPES)
    print(f"clean on {list(_cpu.attention_kernels)}", flush=True)
    overrun()
