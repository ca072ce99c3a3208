"""What can be known about the CUDA kernels without a GPU, other than their results."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from trainrig.gpu_ops import _cuda, _rule

KINDS = ["flat", "planes", "channels", "transposed", "strided"]
KERNELS = [f"{kind}_{dtype}" for kind in KINDS for dtype in _rule.DTYPES]


def compile_for(architecture, kernels):
    from cupy.cuda import nvrtc

    program = nvrtc.createProgram(_cuda.source(*kernels), "dropout.cu", (), ())
    try:
        # CuPy adds -ftz=true to every compilation.
        options = [*_cuda.OPTIONS, "-ftz=true", f"-arch={architecture}", "--ptxas-options=-v"]
        options.append("--diag-suppress=177")  # the functions of other dtypes go unused
        try:
            nvrtc.compileProgram(program, options)
        except nvrtc.NVRTCError:
            pytest.fail(nvrtc.getProgramLog(program))
        return nvrtc.getCUBIN(program), nvrtc.getPTX(program).decode(), nvrtc.getProgramLog(program)
    finally:
        nvrtc.destroyProgram(program)


# Below sm_80, only the rounding to bfloat16 is other code.
@pytest.mark.parametrize(
    ("architecture", "dtype"), [("sm_75", "bfloat16"), ("sm_80", ""), ("sm_90", "")]
)
@pytest.mark.slow
def test_nvrtc_builds_the_kernels(architecture, dtype):
    kernels = [name for name in KERNELS if name.endswith(dtype)]
    cubin, ptx, log = compile_for(architecture, kernels)
    assert cubin.startswith(b"\x7fELF")
    assert "warning" not in log
    bodies = {body.partition("(")[0]: body for body in ptx.split(".entry ")[1:]}
    assert set(bodies) == set(kernels)
    for name, body in bodies.items():
        assert re.match(rf"{name}\(\s*\.param \.align 8 \.b8 \w+\[488\]\s*\)", body), name
        assert not re.search(r"\.local|fma\.|(mul|add)\.ftz", body), name
        if not name.startswith("strided"):
            for access in ("ld", "st"):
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
