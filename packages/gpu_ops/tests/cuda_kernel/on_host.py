"""Checks of the CUDA source that test_on_host.py runs in a process with AddressSanitizer loaded."""

import ctypes
import itertools
import mmap
import sys

import numpy as np

from trainrig import gpu_ops
from trainrig.gpu_ops import _cpu, _cuda, _cuda_plan, _job, _rule

from .. import layouts, reference

KINDS = ["flat", "rows", "planes", "channels", "transposed", "strided"]


class Launch(ctypes.Structure):
    _fields_ = (
        ("kind", ctypes.c_char_p),
        ("params", ctypes.c_char_p),
        ("params_size", ctypes.c_size_t),
        ("rank", ctypes.c_int),
        ("options", ctypes.c_uint),
        ("grid", ctypes.c_uint),
        ("first_block", ctypes.c_uint),
    )


class HostGpu:
    """Sends NumPy arrays through the CUDA planner to the CUDA source, built for the host."""

    def __init__(self, library):
        self.library, self.kernels = ctypes.CDLL(library), set()
        self.last_blocks, self.seed_pointer = None, 0
        _cuda.launch = self.launch
        _cpu.run = self.run

    def run(self, *call, **cpu_options):
        _cuda.run(*call, device=0, seed_pointer=self.seed_pointer)

    def launch(self, device, stream, kernel, grid, params):
        self.kernels.add(kernel)
        first = max(grid - self.last_blocks, 0) if self.last_blocks else 0
        launch = Launch(
            kernel.kind.encode(), params, len(params), kernel.rank, kernel.options, grid, first
        )
        function = self.library[f"run_{kernel.dtype}_{kernel.index_bits}"]
        function.restype = ctypes.c_bool
        assert function(ctypes.byref(launch))


def check(library):
    gpu = HostGpu(library)
    layouts.check_shapes(gpu_ops)
    layouts.check_special_values(gpu_ops)
    any_layout(400)
    ran = {(kernel.kind, kernel.dtype) for kernel in gpu.kernels}
    assert ran == set(itertools.product(KINDS, _rule.DTYPES)), ran
    assert {option for kernel in gpu.kernels for option in kernel.options} == set(
        _cuda_plan.Options
    )

    dropped_planes_are_not_read()
    seed_is_read_through_its_pointer(gpu)
    indices_at_and_past_32_bits(gpu)
    _cuda_plan.MAX_SHORT_DISTANCE = 0
    _cuda_plan.plan.cache_clear()
    any_layout(150)
    assert {kernel.kind for kernel in gpu.kernels if kernel.index_bits == 64} == set(KINDS)


def any_layout(cases):
    layouts.check_random_layouts(gpu_ops, cases)
    layouts.check_fused(gpu_ops, cases)
    layouts.check_whole_packs(gpu_ops, cases)
    any_box(cases)


def any_box(cases):
    """A shard's units have gaps."""
    for name, x, p, options, rng in layouts.random_cases(cases, seed=3):
        box, axes, first = layouts.random_box(name, x.shape, rng)
        shard = x[box]
        out = np.empty_like(shard)
        job = _job.describe(_rule.DTYPES.index(x.dtype.name), x.shape, tuple(axes), p)
        operands = (out.ctypes.data, out.strides), (shard.ctypes.data, shard.strides), None, None
        _cpu.run(
            job._replace(shape=out.shape), options["seed"], options["offset"] + first, operands
        )
        reference.assert_same_bits(out, reference.apply(name, x, p, **options)[box], (x.shape, box))


def dropped_planes_are_not_read():
    x, sanitizer = reference.values((3, 16, 4, 6)), ctypes.CDLL(None)
    want = reference.apply("dropout2d", x, 0.5, seed=1)
    for plane in np.argwhere(~reference.keep_mask((3, 16), 0.5, seed=1)):
        region = ctypes.c_void_p(x[tuple(plane)].ctypes.data), ctypes.c_size_t(x[0, 0].nbytes)
        sanitizer.__asan_poison_memory_region(*region)
    reference.assert_same_bits(gpu_ops.dropout2d(x, 0.5, seed=1), want)
    sanitizer.__asan_unpoison_memory_region(
        ctypes.c_void_p(x.ctypes.data), ctypes.c_size_t(x.nbytes)
    )


def seed_is_read_through_its_pointer(gpu):
    x, seed = reference.values(100), np.array([-1], np.int64)
    gpu.seed_pointer = seed.ctypes.data
    want = reference.apply("dropout", x, 0.5, seed=2**64 - 1)
    reference.assert_same_bits(gpu_ops.dropout(x, 0.5, seed=0), want)
    gpu.seed_pointer = 0


def indices_at_and_past_32_bits(gpu):
    """Runs only the grid's last blocks, so that only the last pages of the memory are touched."""
    gpu.last_blocks = 4
    largest_short = _cuda_plan.MAX_SHORT_DISTANCE // 512 - 1
    for samples in (largest_short, 2**22 + 3, 2**23 + 3):
        memory = np.frombuffer(mmap.mmap(-1, 2 * 513 * samples, mmap.MAP_PRIVATE), np.float16)
        first = memory[: 512 * samples].reshape(samples, 8, 8, 8)
        gaps = memory.reshape(samples, 513)[:, 1:].reshape(samples, 8, 8, 8)
        odd = memory[: 507 * samples].reshape(samples, 3, 13, 13)
        for x in (first, first.transpose(0, 3, 1, 2), gaps, odd):
            for name, units in (("dropout", x[0].size), ("dropout2d", x.shape[1])):
                x[-1] = 1
                want = reference.apply(name, x[-1:], 0.5, seed=1, offset=(samples - 1) * units)
                getattr(gpu_ops, name)(x, 0.5, seed=1, out=x)
                reference.assert_same_bits(x[-1:], want, (name, x.shape, x.strides))
    gpu.last_blocks = None


def overrun(library):
    """A launch that claims more elements than there are, which the sanitizer has to catch."""
    HostGpu(library)
    x = np.ones(1001, np.float32)
    x = np.lib.stride_tricks.as_strided(x, (1002,))
    gpu_ops.dropout(x, 0.0, seed=1, out=x)


if __name__ == "__main__":
    {"check": check, "overrun": overrun}[sys.argv[1]](sys.argv[2])
