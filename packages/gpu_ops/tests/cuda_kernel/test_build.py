"""What can be known about the CUDA kernels without a GPU, other than their results."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from trainrig.gpu_ops import _cuda
from trainrig.gpu_ops._cuda_plan import Kernel, Options

from .nvrtc import compile_for

ADDENDS = Options.HAS_BIAS | Options.HAS_RESIDUAL
# Every kind, dtype, option and width of index, each at least once.
KERNELS = [
    Kernel("flat", "bfloat16", 32, 1, Options(0)),
    Kernel("flat", "float64", 64, 1, Options.TAIL | Options.STRADDLE | ADDENDS),
    Kernel("rows", "float16", 32, 3, Options.GATHER_BIAS | Options.GATHER_RESIDUAL | ADDENDS),
    Kernel("rows", "float32", 64, 2, Options.SHARED),
    Kernel("planes", "float32", 32, 1, Options.TAIL | Options.STRADDLE),
    Kernel("channels", "float64", 32, 3, Options(0)),
    Kernel("transposed", "float32", 32, 3, Options.GATHER_X),
    Kernel("strided", "bfloat16", 32, 8, Options.STRADDLE | ADDENDS),
]


# Below sm_80, only the rounding to 16 bits is other code.
@pytest.mark.parametrize(("architecture", "dtype"), [("sm_75", "16"), ("sm_90", "")])
@pytest.mark.slow
def test_nvrtc_builds_the_kernels(architecture, dtype):
    kernels = {kernel.name: kernel for kernel in KERNELS if kernel.dtype.endswith(dtype)}
    cubin, ptx, log = compile_for(architecture, *kernels.values())
    assert cubin.startswith(b"\x7fELF")
    assert "warning" not in log
    assert set(re.findall(r"(\d+) bytes spill", log)) == {"0"}
    bodies = {body.partition("(")[0]: body for body in ptx.split(".entry ")[1:]}
    assert set(bodies) == set(kernels)
    for name, body in bodies.items():
        size = _cuda.PARAMS_BYTES
        assert re.match(rf"{name}\(\s*\.param \.align 8 \.b8 \w+\[{size}\]\s*\)", body), name
        assert not re.search(r"\.local|fma\.|(mul|add)\.ftz|(div|rem)\.", body), name
        if kernels[name].kind != "strided":
            for access in ["st"] if Options.GATHER_X in kernels[name].options else ["ld", "st"]:
                assert re.search(rf"{access}\.global\.(v4\.[ubf]32|v2\.[ubf]64)", body), name


def test_cupy_compiles_and_launches_on_a_stand_in_driver():
    result = subprocess.run(
        [sys.executable, "-m", "tests.cuda_kernel.cupy_without_gpu"],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"CUPY_CACHE_IN_MEMORY": "1"},
        text=True,
        capture_output=True,
    )
    assert (result.returncode, result.stdout) == (0, "checked\n"), result.stderr
    assert "Traceback" not in result.stderr  # ctypes only prints an error in a callback
