"""The public torch functions on the CPU, against torch's own and against a copy."""

import itertools
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F

from benchlib import interleave, print_setup, print_table
from trainrig import gpu_ops
from trainrig.gpu_ops import torch as ours

P = 0.1
SHAPES = [(32, 64, 56, 56), (128, 512, 7, 7)]
LAYOUTS = {"NCHW": torch.contiguous_format, "channels_last": torch.channels_last}
DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16}


def cases():
    for shape, layout, dtype in itertools.product(SHAPES, LAYOUTS, DTYPES):
        x = torch.randn(shape).to(DTYPES[dtype], memory_format=LAYOUTS[layout])
        yield f"{'x'.join(map(str, shape))} {layout} {dtype}", x


def forward(name, x, **options):
    variants = {
        "ours": partial(getattr(ours, name), x, P),
        "torch": partial(getattr(F, name), x, P),
    }
    return interleave(variants | {"copy": x.clone}, **options)


def with_backward(name, x, **options):
    x, grad = x.detach().requires_grad_(), torch.randn_like(x)

    def step(module):
        torch.autograd.grad(getattr(module, name)(x, P), x, grad)

    return interleave({"ours": partial(step, ours), "torch": partial(step, F)}, **options)


def faults(timings):
    return "/".join(f"{sorted(t.faults)[len(t.faults) // 2]:.0f}" for t in timings.values())


def elementwise():
    rows = []
    for label, x in cases():
        one, both = forward("dropout", x, rounds=11), with_backward("dropout", x, rounds=9)
        rows.append(
            [
                label,
                one["ours"],
                one["torch"] / one["ours"],
                one["ours"] / one["copy"],
                both["torch"] / both["ours"],
                faults(one),
            ]
        )
    header = ["dropout", "ours", "speed vs torch", "time vs copy", "with backward, vs torch"]
    print_table([*header, "faults: ours/torch/copy"], rows)


def channels():
    rows = []
    for label, x in cases():
        one = forward("dropout2d", x, rounds=41)
        speed = one["torch"] / one["ours"]
        rows.append([label, one["ours"], speed, one["ours"] / one["copy"], faults(one)])
    print_table(["dropout2d", "ours", "speed vs torch", "time vs copy", "faults"], rows)


def extremes():
    big, tiny = torch.randn(64, 64, 56, 56), torch.randn(8, 16, 8, 8)
    rows = []
    for name in ("dropout", "dropout2d"):
        for label, timings in (
            ("fresh 51 MB output", forward(name, big, rounds=9)),
            ("8x16x8x8", forward(name, tiny, calls=200)),
            ("8x16x8x8, requires_grad", forward(name, tiny.clone().requires_grad_(), calls=200)),
        ):
            speed = timings["torch"] / timings["ours"]
            rows.append([f"{name}, {label}", timings["ours"], speed, faults(timings)])
    x, residual, bias = torch.randn(16, 256, 768), torch.randn(16, 256, 768), torch.randn(768)
    fused = interleave(
        {
            "ours": lambda: ours.dropout_add(x, residual, P, bias=bias),
            "torch": lambda: residual + F.dropout(x + bias, P),
        }
    )
    rows.append(
        ["dropout_add, 16x256x768", fused["ours"], fused["torch"] / fused["ours"], faults(fused)]
    )
    print_table(["forward, float32", "ours", "speed vs torch", "faults"], rows)


def saved_bytes(function, x):
    sizes = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.nbytes), lambda t: t):
        function(x, P)
    return sum(sizes)


if __name__ == "__main__":
    print_setup("Dropout in PyTorch on the CPU", "torch")
    setting = Path("/sys/kernel/mm/transparent_hugepage/enabled")
    pages = setting.read_text().strip() if setting.exists() else "none"
    print(f"kernel {gpu_ops.kernel()}, {torch.get_num_threads()} threads, huge pages: {pages}\n")
    elementwise()
    channels()
    extremes()
    x = torch.randn(SHAPES[0], requires_grad=True)
    print(
        f"Tensors saved for backward on {SHAPES[0]}: ours {saved_bytes(ours.dropout, x)} bytes "
        f"beside the 8-byte seed, torch {saved_bytes(F.dropout, x):,} bytes"
    )
