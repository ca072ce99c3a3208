"""The public torch functions on a GPU, against torch's own and against a copy.

`--rehearse` runs the same code on the CPU with small batches, where its figures mean nothing.
"""

import argparse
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
LAYOUTS = {"NCHW": torch.contiguous_format, "channels_last": torch.channels_last}


class Benchmark:
    def __init__(self, device):
        self.device = device
        self.measure = partial(interleave, calls=20, warmup=3, sync=torch.cuda.synchronize)
        if device == "cpu":
            self.measure = partial(interleave, rounds=2, warmup=0)

    def randn(self, batch, *sizes, dtype):
        batch = 1 if self.device == "cpu" else batch
        return torch.randn(batch, *sizes, device=self.device, dtype=dtype)

    def row(self, label, x, mine, theirs, passes=2):
        dense = x.contiguous()
        times = self.measure({"ours": mine, "torch": theirs, "copy": dense.clone})
        bandwidth = (times["copy"] / times["ours"]).median * passes / 2
        return [label, times["ours"], f"{bandwidth:.0%}", times["torch"] / times["ours"]]

    def plain_row(self, label, name, x):
        return self.row(
            label, x, partial(getattr(ours, name), x, P), partial(getattr(F, name), x, P)
        )

    def kernels(self, dtype):
        randn = partial(self.randn, dtype=dtype)
        for name, shape, layout in itertools.product(("dropout", "dropout2d"), SHAPES, LAYOUTS):
            x = randn(*shape).to(memory_format=LAYOUTS[layout])
            yield self.plain_row(f"{name} {'x'.join(map(str, shape))} {layout}", name, x)
        for label, x in (
            ("a third of each row", randn(128, 1024, 2304)[..., :768]),
            ("197 of each row's 200", randn(3072, 197, 200)[..., :197]),
            ("3 channels last", randn(512, 3, 224, 224).to(memory_format=torch.channels_last)),
            ("one launch, 8x16x8x8", randn(8, 16, 8, 8)),
        ):
            yield self.plain_row(f"dropout, {label}", "dropout", x)

        x, residual = randn(128, 256, 4096), randn(128, 256, 4096)
        bias = x[0, 0].clone()
        yield self.row(
            "dropout_add 128x256x4096",
            x,
            lambda: ours.dropout_add(x, residual, P, bias=bias),
            lambda: residual + F.dropout(x + bias, P),
            passes=3,
        )

    def step(self):
        """Whether `enable` gains anything on a GPU."""
        options = {"device": self.device, "dtype": torch.bfloat16}
        layer = torch.nn.TransformerEncoderLayer(256, 4, 1024, batch_first=True, **options)
        x = self.randn(512, 256, 256, dtype=torch.bfloat16)

        def steps():
            """Several at a time, so that the cost of switching does not count."""
            for _ in range(1 if self.device == "cpu" else 20):
                layer(x).sum().backward()

        def enabled_steps():
            with ours.enable(cuda=True):
                steps()

        times = self.measure({"torch": steps, "ours": enabled_steps}, calls=1)
        speed = times["torch"] / times["ours"]
        print(f"A transformer layer's step with enable(cuda=True), against torch: {speed}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rehearse", action="store_true")
    rehearse = parser.parse_args().rehearse
    if not rehearse and not torch.cuda.is_available():
        print("The CUDA benchmark did not run: torch sees no GPU.")
        sys.exit()
    where = "the CPU, as a rehearsal" if rehearse else torch.cuda.get_device_name()
    print_setup(f"Dropout in PyTorch on {where}", "torch")
    benchmark = Benchmark("cpu" if rehearse else "cuda")
    for dtype in (torch.bfloat16, torch.float32):
        header = [f"forward, {dtype}", "ours", "of a copy's bandwidth", "speed vs torch"]
        print_table(header, list(benchmark.kernels(dtype)))
    benchmark.step()
