"""The C and CUDA sources, built for the host with AddressSanitizer and UBSan."""

import os
import platform
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from trainrig import gpu_ops
from trainrig.gpu_ops import _cuda

from ..cuda_kernel.test_build import KERNELS

pytestmark = pytest.mark.slow

PACKAGE = Path(__file__).parents[2]
FLAGS = [
    *("-O1", "-fPIC", "-ffp-contract=off", f"-I{gpu_ops.__path__[0]}/kernels"),
    *("-fsanitize=address,undefined", "-fno-sanitize-recover=all"),
]


def run_checks(name, library):
    runtimes = [
        subprocess.check_output(["gcc", f"-print-file-name={runtime}"], text=True).strip()
        for runtime in ("libasan.so", "libstdc++.so")
    ]
    env = {**os.environ, "LD_PRELOAD": " ".join(runtimes), "ASAN_OPTIONS": "detect_leaks=0"}
    command = [sys.executable, "-m", "tests.sanitizers.under_sanitizers", name, library]
    return subprocess.run(command, cwd=PACKAGE, env=env, text=True, capture_output=True)


def test_cuda_source_on_the_host(tmp_path):
    library = tmp_path / "cuda.so"
    (tmp_path / "kernels.cu").write_text(_cuda.source(*KERNELS))
    inputs = [f"-I{tmp_path}", Path(__file__).with_name("cuda_on_host.cpp")]
    subprocess.run(["g++", "-std=c++17", "-shared", *FLAGS, *inputs, "-o", library], check=True)
    result = run_checks("cuda", library)
    assert result.returncode == 0, result.stderr
    assert "heap-buffer-overflow" in run_checks("overrun", library).stderr


def test_c_source(tmp_path):
    flags, sources = [*FLAGS, f"-I{sysconfig.get_path('include')}"], set(PACKAGE.glob("csrc/*.c"))
    sources.remove(avx2 := PACKAGE / "csrc/isa_avx2.c")
    if platform.machine() == "x86_64":
        flags.append("-DTRAINRIG_X86")
        sources.add(built := tmp_path / "avx2.o")
        subprocess.run(["gcc", *flags, "-mavx2", "-mf16c", "-c", avx2, "-o", built], check=True)
    subprocess.run(["gcc", "-shared", *flags, *sources, "-o", tmp_path / "cpu.so"], check=True)
    result = run_checks("cpu", tmp_path / "cpu.so")
    assert result.returncode == 0, result.stderr
