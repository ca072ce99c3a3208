"""Checks that test_sanitizers.py runs in a process with AddressSanitizer loaded."""

import collections
import ctypes
import importlib.util
import mmap
import sys

import numpy as np

from trainrig import gpu_ops
from trainrig.gpu_ops import _cpu, _cuda, _cuda_plan

from .. import layouts, reference


def check_all(cases):
    layouts.check_shapes(gpu_ops)
    layouts.check_random_layouts(gpu_ops, cases)
    layouts.check_fused(gpu_ops, cases)
    layouts.check_special_values(gpu_ops)


def cpu(library):
    spec = importlib.util.spec_from_file_location("_native", library)
    _cpu._native = importlib.util.module_from_spec(spec)
    for name in _cpu.native_kernels:
        _cpu.select(name)
        check_all(300)
        threaded = gpu_ops.dropout(np.ones((1001, 1003), np.float32).T, 0.5, seed=1)
        assert ((threaded != 0) == gpu_ops.keep_mask(threaded.shape, 0.5, seed=1)).all()


class HostGpu:
    """Sends NumPy arrays through the CUDA planner to the CUDA source, built for the host."""

    def __init__(self, library):
        self.library, self.kernels = ctypes.CDLL(library), collections.Counter()
        self.library.launch.restype = ctypes.c_bool
        self.last_blocks, self.seed_pointer = None, 0
        _cuda.launch = self.launch
        _cpu.run = self.run

    def run(self, *call, **cpu_options):
        _cuda.run(*call, device=0, seed_pointer=self.seed_pointer)

    def launch(self, device, stream, kernel, grid, params):
        self.kernels[kernel] += 1
        first = grid - self.last_blocks if self.last_blocks else 0
        size = ctypes.c_size_t(len(params))
        assert self.library.launch(
            self.library[kernel], params, size, grid, _cuda_plan.THREADS_PER_BLOCK, first
        )


def cuda(library):
    gpu = HostGpu(library)
    check_all(400)
    assert len(gpu.kernels) == 20, gpu.kernels
    dropped_planes_are_not_read()
    seed_is_read_through_its_pointer(gpu)
    indices_pass_2_to_the_32(gpu)
    # A grid that is too small for the work strides over it.
    _cuda_plan.MAX_GRID = 2
    _cuda_plan.plan.cache_clear()
    layouts.check_random_layouts(gpu_ops, 50)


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


def indices_pass_2_to_the_32(gpu):
    """Runs only the grid's last blocks, so that only the last pages of the memory are touched."""
    samples, gpu.last_blocks = 2**23 + 3, 4
    memory = np.frombuffer(mmap.mmap(-1, 2 * 513 * samples, mmap.MAP_PRIVATE), np.float16)
    first = memory[: 512 * samples].reshape(samples, 8, 8, 8)
    gaps = memory.reshape(samples, 513)[:, 1:].reshape(samples, 8, 8, 8)
    for x in (first, first.transpose(0, 3, 1, 2), gaps):
        for name, units in (("dropout", 512), ("dropout2d", 8)):
            x[-1] = 1
            want = reference.apply(name, x[-1:], 0.5, seed=1, offset=(samples - 1) * units)
            getattr(gpu_ops, name)(x, 0.5, seed=1, out=x)
            reference.assert_same_bits(x[-1:], want, (name, x.strides))
    gpu.last_blocks = None


def overrun(library):
    """A launch that claims more elements than there are, which the sanitizer has to catch."""
    HostGpu(library)
    x = np.ones(1001, np.float32)
    x = np.lib.stride_tricks.as_strided(x, (1002,))
    gpu_ops.dropout(x, 0.0, seed=1, out=x)


if __name__ == "__main__":
    {"cpu": cpu, "cuda": cuda, "overrun": overrun}[sys.argv[1]](sys.argv[2])
