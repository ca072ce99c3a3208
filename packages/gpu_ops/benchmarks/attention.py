"""Attention with dropout on the CPU, forward and backward, against torch's with and without it.

Without dropout torch has a fused kernel, which is the one to match. With --avx2, both torch and we
use nothing newer.
"""

from _avx2 import ONLY_AVX2  # noqa: F401  # isort: skip

from functools import partial

import torch
from torch.nn import functional

from benchlib import interleave, print_setup, print_table
from trainrig.gpu_ops.torch import attention_kernel, scaled_dot_product_attention

# The shape as (batch, heads, length, width), the key heads, the mask and the dtype.
CASES = [
    ((2, 8, 512, 64), 8, "none", torch.float32),
    ((2, 8, 512, 64), 8, "none", torch.bfloat16),
    ((2, 8, 512, 64), 8, "none", torch.float16),
    ((8, 8, 128, 64), 8, "none", torch.float32),
    ((8, 8, 128, 64), 8, "none", torch.bfloat16),
    ((64, 4, 32, 32), 4, "none", torch.float32),
    ((2, 8, 512, 64), 8, "padding", torch.float32),
    ((2, 8, 512, 64), 8, "bias", torch.float32),
    ((1, 12, 1024, 64), 12, "causal", torch.float32),
    ((1, 8, 512, 128), 1, "causal", torch.bfloat16),
    ((1, 1, 4096, 64), 1, "none", torch.float32),
]


def mask_options(kind, shape, dtype):
    batch, heads, length, _ = shape
    if kind == "padding":
        lengths = torch.linspace(length, length // 2, batch).view(-1, 1, 1, 1)
        return {"attn_mask": torch.arange(length) < lengths}
    if kind == "bias":
        return {"attn_mask": torch.randn(1, heads, length, length, dtype=dtype)}
    return {"is_causal": kind == "causal"}


def measure(shape, key_heads, mask, dtype):
    batch, heads, length, width = shape
    # As in a model, the heads are a transposed view of each projection.
    *inputs, out_grad = (
        torch.randn(batch, length, count, width, dtype=dtype).transpose(1, 2).requires_grad_()
        for count in (heads, key_heads, key_heads, heads)
    )
    options = mask_options(mask, shape, dtype) | {"enable_gqa": key_heads != heads}

    def both_passes(function, p):
        torch.autograd.grad(function(*inputs, dropout_p=p, **options), inputs, out_grad)

    variants = {
        "ours": partial(both_passes, scaled_dot_product_attention, 0.1),
        "dropout": partial(both_passes, functional.scaled_dot_product_attention, 0.1),
        "fused": partial(both_passes, functional.scaled_dot_product_attention, 0.0),
    }
    times = interleave(variants, rounds=7)
    label = f"{'x'.join(map(str, shape))} {str(dtype).removeprefix('torch.')}"
    if mask != "none":
        label += f", {mask}"
    if key_heads != heads:
        label += f", {key_heads} key head"
    against_fused = times["ours"] / times["fused"]
    return [label, times["ours"], times["dropout"] / times["ours"], against_fused]


if __name__ == "__main__":
    torch.manual_seed(0)
    kernels = f"{attention_kernel()} against {torch.backends.cpu.get_cpu_capability()}"
    print_setup(f"Attention with a dropout of 0.1: {kernels}", "torch")
    header = ["case", "ours", "speed against torch", "time against torch with no dropout"]
    print_table(header, [measure(*case) for case in CASES])
