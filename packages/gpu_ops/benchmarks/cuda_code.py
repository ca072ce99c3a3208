"""The CUDA kernels' machine code, and the Python in front of it. This needs no GPU.

Each case is planned as a real call would be, compiled by NVRTC with CuPy's options, and counted in
the output of nvdisasm. The kernels have no loop, so the count is that of the longest path through
one. It is divided by the bytes that a thread reads and writes on average, so idle threads count.
"""

import functools
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from cuda.pathfinder import find_nvidia_binary_utility

from benchlib import print_setup, print_table
from trainrig.gpu_ops import _cuda_plan, _rule

PACKAGE = Path(__file__).parents[1]
sys.path.append(str(PACKAGE))

from tests.cuda_kernel.nvrtc import compile_for  # noqa: E402

ARCHITECTURES = ("sm_80", "sm_90", "sm_100")
DTYPES = (torch.bfloat16, torch.float32)


def cases(dtype):
    """Yield a label, x, and the other arguments of `plan`."""

    def empty(*shape):
        return torch.empty(shape, dtype=dtype, device="meta")

    def channels_last(*shape):
        return empty(*shape).to(memory_format=torch.channels_last)

    tokens, channels = empty(8, 512, 768), {"unit_axes": 2}
    yield "dense", tokens, {}
    yield "dense, with a last partial pack", empty(1001, 1001), {}
    yield "dense, offset 3", tokens, {"offset": 3}
    yield "dense, with a residual", tokens, {"residual": tokens}
    yield "with a bias and a residual", tokens, {"residual": tokens, "bias": empty(768)}
    yield "a third of each row", empty(8, 512, 2304)[..., :768], {}
    yield "heads before tokens", empty(8, 512, 12, 64).transpose(1, 2), {}
    yield "every other element", empty(8, 512, 1536)[..., ::2], {}
    yield "a broadcast scalar", empty().expand(8, 512, 768), {}
    yield "197 of each row's 200", empty(96, 197, 200)[..., :197], {}
    yield "a transposed 1001 x 1001", empty(1001, 1001).T, {}
    yield "3 channels last", channels_last(32, 3, 224, 224), {}
    yield "3 channels last, by channel", channels_last(32, 3, 224, 224), channels
    yield "channels last", channels_last(32, 64, 56, 56), {}
    yield "channels last, by channel", channels_last(32, 64, 56, 56), channels
    yield "7 x 7, channels last", channels_last(128, 512, 7, 7), {}
    yield "56 x 56 planes", empty(32, 64, 56, 56), channels
    yield "7 x 7 planes", empty(128, 512, 7, 7), channels


def plan(x, unit_axes=None, offset=0, bias=None, residual=None):
    """Return the launch, and the bytes that a thread moves. A bias counts as none."""
    arrays = [torch.empty_like(x), x, bias, residual]
    strides = tuple(None if array is None else array.expand(x.shape).stride() for array in arrays)
    units = _rule.unit_strides(x.shape, tuple(range(x.ndim))[:unit_axes])
    dtype = _rule.DTYPES.index(str(x.dtype).removeprefix("torch."))
    launch = _cuda_plan.plan(dtype, x.shape, units, strides, (0, 0, 0, 0, offset), x.itemsize)
    moved = x.numel() * x.itemsize * (2 if residual is None else 3)
    return launch, moved / (launch.grid * _cuda_plan.THREADS_PER_BLOCK)


def disassemble(cubin):
    """Return the kernel's labels and instructions, a line each."""
    with tempfile.NamedTemporaryFile() as file:
        Path(file.name).write_bytes(cubin + b"\0")  # CuPy cuts this off, as if it were text
        command = [find_nvidia_binary_utility("nvdisasm"), "--print-code", file.name]
        listing = subprocess.check_output(command, text=True)
    pattern = r"^(\.L\w+:)|^\s+/\*[0-9a-f]{4}\*/\s+(.*?)\s*;"
    return [label or code for label, code in re.findall(pattern, listing, re.MULTILINE)]


def longest_path(lines):
    """Return the most instructions that a thread can issue. A loop or a call is an error."""
    from_label, remaining = {}, 0
    last_exit = max(index for index, line in enumerate(lines) if line == "EXIT")
    for line in reversed(lines[: last_exit + 1]):
        if line.endswith(":"):
            from_label[line[:-1]] = remaining
            continue
        if "CALL" in line:
            raise ValueError(f"cannot count past {line}")
        if line == "EXIT":
            remaining = 0
        elif branch := re.search(r"BRA.*`\((.+)\)", line):
            taken = from_label[branch[1]]
            remaining = taken if line.startswith("BRA `") else max(taken, remaining)
        remaining += 1
    return remaining


@functools.cache
def measure(kernel, architecture):
    """Return the kernel's instructions, registers and spills: its accesses to local memory."""
    cubin, _, log = compile_for(architecture, kernel)
    lines = disassemble(cubin)
    registers = int(re.search(r"Used (\d+) registers", log)[1])
    return longest_path(lines), registers, sum("LDL" in line or "STL" in line for line in lines)


def machine_code(dtype):
    rows = []
    for label, x, options in cases(dtype):
        launch, bytes_per_thread = plan(x, **options)
        found = [measure(launch.kernel, architecture) for architecture in ARCHITECTURES]
        counts, registers, spills = zip(*found, strict=True)
        per_byte = [count / bytes_per_thread for count in counts]
        figures = [f"{figure:.1f}" for figure in per_byte]
        rows.append([label, launch.kernel.kind, *figures, max(registers), sum(spills)])
    header = [f"{dtype}: instructions per byte", "kernel", *ARCHITECTURES]
    print_table([*header, "registers", "spills"], rows)


if __name__ == "__main__":
    print_setup("The CUDA kernels, without a GPU", "nvidia-cuda-nvrtc", "torch")
    for dtype in DTYPES:
        machine_code(dtype)
