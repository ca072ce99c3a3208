"""The public torch functions on a GPU, against torch's own and against a copy."""

import itertools
import sys
from functools import partial

import torch
import torch.nn.functional as F

from benchlib import interleave, print_setup, print_table
from trainrig.gpu_ops import torch as ours

P = 0.1
# The last two are far larger than the second-level cache, and long enough to hide the launch.
SHAPES = [(32, 64, 56, 56), (128, 512, 7, 7), (512, 64, 56, 56), (4096, 512, 7, 7)]
measure = partial(interleave, calls=20, warmup=3, sync=torch.cuda.synchronize)


def row(label, x, mine, theirs, passes=2):
    times = measure({"ours": mine, "torch": theirs, "copy": x.clone})
    bandwidth = (times["copy"] / times["ours"]).median * passes / 2
    verdict = "meets" if bandwidth >= 0.9 else "MISSES"
    speed = (times["torch"] / times["ours"]).at_least(1)
    return [label, times["ours"], f"{bandwidth:.0%}, {verdict} 90%", speed]


def rows():
    layouts = {"NCHW": torch.contiguous_format, "channels_last": torch.channels_last}
    for dtype in (torch.float32, torch.bfloat16):
        kind = str(dtype).removeprefix("torch.")
        for name, shape, layout in itertools.product(("dropout", "dropout2d"), SHAPES, layouts):
            x = torch.randn(shape, device="cuda").to(dtype, memory_format=layouts[layout])
            label = f"{name} {'x'.join(map(str, shape))} {layout} {kind}"
            yield row(label, x, *(partial(getattr(module, name), x, P) for module in (ours, F)))
        yield fused_row(kind, *torch.randn(2, 32, 1024, 4096, device="cuda", dtype=dtype))


def fused_row(kind, x, residual):
    bias = x[0, 0].clone()
    return row(
        f"dropout_add 32x1024x4096 {kind}",
        x,
        lambda: ours.dropout_add(x, residual, P, bias=bias),
        lambda: residual + F.dropout(x + bias, P),
        passes=3,
    )


if __name__ == "__main__":
    if not torch.cuda.is_available():
        print("The CUDA benchmark did not run: torch sees no GPU.")
        sys.exit()
    print_setup(f"Dropout in PyTorch on {torch.cuda.get_device_name()}", "torch")
    print_table(["forward", "ours", "of a copy's bandwidth", "speed vs torch"], list(rows()))
