"""Runs the real CuPy, NVRTC included, on a stand-in for a driver with two devices.

CuPy's compiled modules reach CUDA through the function tables of two of them, which this fills in
before the others are imported. So it needs a process of its own. Device memory is the host's, and a
launch is recorded, not run.
"""

import collections
import ctypes
import os
import struct
from concurrent.futures import ThreadPoolExecutor
from ctypes import c_int, c_size_t, c_ssize_t, c_void_p, py_object
from types import SimpleNamespace

import numpy as np
import pytest
from cupy_backends.cuda.api import driver, runtime

from trainrig import gpu_ops
from trainrig.gpu_ops import _cuda, _job, _rule, graph

Launch = collections.namedtuple("Launch", "kernel grid block device stream params")
CAPABILITY_MAJOR = 75  # cudaDevAttrComputeCapabilityMajor

gpu = SimpleNamespace(device=0, modules=[], functions=[], launches=[], alive=[])


def python_api(name, *types):
    return ctypes.PYFUNCTYPE(*types)((name, ctypes.pythonapi))


def replace(module, name, result, arguments, function):
    """Replace a function for both Cython and Python. Cython's own last argument is ignored."""
    callback = ctypes.PYFUNCTYPE(result, *arguments)(function)
    signature = python_api("PyCapsule_GetName", c_void_p, py_object)(module.__pyx_capi__[name])
    capsule = python_api("PyCapsule_New", py_object, c_void_p, c_void_p, c_void_p)
    gpu.alive += callback, module.__pyx_capi__[name]
    module.__pyx_capi__[name] = capsule(ctypes.cast(callback, c_void_p), signature, None)
    setattr(module, name, function)


def handle(items, item):
    items.append(item)
    return len(items)


def malloc(size):
    gpu.alive.append(memory := np.zeros(size + 512, np.uint8))
    return memory.ctypes.data + -memory.ctypes.data % 512


def load_module(cubin):
    return handle(gpu.modules, (gpu.device, cubin))


def get_function(module, name):
    device, cubin = gpu.modules[module - 1]
    assert f".text.{name}\0".encode() in cubin
    return handle(gpu.functions, (device, name))


def launch(function, *arguments):
    *sizes, _, stream, pointers, _ = arguments
    device, name = gpu.functions[function - 1]
    assert device == gpu.device
    params = ctypes.string_at(c_void_p.from_address(pointers).value, _cuda.PARAMS_BYTES)
    gpu.launches.append(Launch(name, sizes[:3], sizes[3:], device, stream, params))


def attribute(which, device):
    return 9 if which == CAPABILITY_MAJOR else 0


def install():
    pointer = c_ssize_t
    for replacement in (
        (runtime, "getDeviceCount", c_int, [], lambda: 2),
        (runtime, "getDevice", c_int, [], lambda: gpu.device),
        (runtime, "setDevice", py_object, [c_int], lambda index: setattr(gpu, "device", index)),
        (runtime, "deviceGetAttribute", c_int, [c_int, c_int], attribute),
        (runtime, "_ensure_context", py_object, [], lambda: None),
        (runtime, "malloc", pointer, [c_size_t], malloc),
        (runtime, "free", py_object, [pointer], lambda address: None),
        (driver, "moduleLoadData", pointer, [py_object], load_module),
        (driver, "moduleUnload", py_object, [pointer], lambda module: None),
        (driver, "moduleGetFunction", pointer, [pointer, py_object], get_function),
    ):
        replace(*replacement)
    check_the_bindings_arguments()
    driver.launchKernel = launch


def check_the_bindings_arguments():
    """The real launchKernel takes as many arguments as the stand-in does."""
    with pytest.raises(TypeError, match="exactly 11 positional"):
        driver.launchKernel()


class Stream(int):
    """Another library's stream."""

    def __cuda_stream__(self):
        return 0, int(self)


def check_an_array_on_another_device(cupy):
    with cupy.cuda.Device(1):
        x = cupy.empty((4, 16, 16, 8), np.float32).transpose(0, 3, 1, 2)
    out = gpu_ops.dropout2d(x, 0.75, seed=2**64 - 1, offset=5)
    assert (gpu_ops.kernel(out), out.device.id, out.strides) == ("cuda", 1, x.strides)
    *where, params = gpu.launches.pop()
    assert where == [
        "dropout_channels_float32_index32_rank3_straddle",
        [1, 1, 1],
        [256, 1, 1],
        1,
        0,
    ]
    fields = (out.data.ptr, x.data.ptr, 0, 0, 0, 2**64 - 1, 5, 4.0, 4.0, 49152, 256, 256)
    assert struct.unpack_from("7QdfI2q", params) == fields
    assert gpu.device == 0


def check_streams(cupy):
    x = cupy.empty((4, 16, 16, 8), np.float32).transpose(0, 3, 1, 2)
    node = graph.dropout2d_op(graph.placeholder_op("x"), 0.5)
    job = _job.describe(_rule.DTYPES.index("float32"), x.shape, axes=(0, 1), p=0.5)
    operands = *[(x.data.ptr, x.strides)] * 2, None, None
    with cupy.cuda.Stream.from_external(Stream(100)):
        for stream in (None, 0, 200):  # CuPy's current one, then torch's default and another
            _cuda.run(job, 0, 0, operands, device=0, stream=stream)
        for stream in (Stream(300), cupy.cuda.Stream.from_external(Stream(400)), None):
            node.compute([x], x, stream)
    assert [launch.stream for launch in gpu.launches] == [100, 0, 200, 300, 400, 100]
    gpu.launches.clear()
    with pytest.raises(TypeError, match="expected a CUDA stream, got int"):
        node.compute([x], x, 300)


def check_what_launches_nothing(cupy):
    assert gpu_ops.dropout(cupy.empty((0, 3)), 0.5, seed=1).shape == (0, 3)
    x = cupy.empty(10)
    with cupy.cuda.Device(1):
        far = cupy.empty(9)
    for out, message in (
        (np.empty(9), "out is on the CPU but x is on cuda:0"),
        (far, "out is on cuda:1 but x is on cuda:0"),
        (x[1:], "partly overlaps x"),
    ):
        with pytest.raises(ValueError, match=message):
            gpu_ops.dropout(x[:9], 0.5, seed=1, out=out)
    assert not gpu.launches


def check_that_another_thread_gets_a_context_and_its_own_arguments(cupy):
    x, devices_set = cupy.empty(64), []
    gpu_ops.dropout(x, 0.5, seed=1, out=x)
    with pytest.MonkeyPatch.context() as patch, ThreadPoolExecutor(1) as other:
        patch.setattr(cupy.cuda.runtime, "setDevice", devices_set.append)
        other.submit(gpu_ops.dropout, x, 0.5, seed=2, out=x).result()
    assert devices_set == [0]
    assert bytes(_cuda._thread.params) == gpu.launches[0].params != gpu.launches[1].params


def check_a_moved_name(cupy):
    del cupy.cuda.driver.launchKernel
    with pytest.raises(RuntimeError, match=f"CuPy {cupy.__version__}.*launchKernel"):
        gpu_ops.dropout(cupy.empty(64, np.float16), 0.5, seed=1)


if __name__ == "__main__":
    install()
    import cupy

    check_an_array_on_another_device(cupy)
    check_streams(cupy)
    check_what_launches_nothing(cupy)
    check_that_another_thread_gets_a_context_and_its_own_arguments(cupy)
    check_a_moved_name(cupy)
    print("checked", flush=True)
    os._exit(0)  # CuPy's destructors would outlive the callbacks
