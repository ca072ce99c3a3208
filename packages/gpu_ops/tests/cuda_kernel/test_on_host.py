"""The CUDA source and its launch plans, run on the host against the reference."""

import subprocess
from pathlib import Path

import pytest

from .. import sanitized


@pytest.mark.slow
def test_cuda_source_on_the_host(tmp_path):
    library, source = tmp_path / "cuda.so", Path(__file__).with_name("cuda_on_host.cpp")
    command = ["g++", "-std=c++17", "-shared", "-Og", *sanitized.FLAGS, source, "-o", library]
    subprocess.run(command, check=True)
    result = sanitized.run("tests.cuda_kernel.on_host", "check", library)
    assert result.returncode == 0, result.stderr
    result = sanitized.run("tests.cuda_kernel.on_host", "overrun", library)
    assert "heap-buffer-overflow" in result.stderr
