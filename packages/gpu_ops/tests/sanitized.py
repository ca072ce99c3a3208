"""Builds and runs native code under AddressSanitizer and UBSan."""

import os
import subprocess
import sys
from pathlib import Path

from trainrig import gpu_ops

FLAGS = [
    *("-fPIC", "-ffp-contract=off", f"-I{Path(gpu_ops.__file__).parent}/kernels"),
    *("-fsanitize=address,undefined", "-fno-sanitize-recover=all"),
]


def run(module, *arguments):
    """Run a module of the tests in a process that has the sanitizers' runtime loaded."""
    runtimes = [
        subprocess.check_output(["gcc", f"-print-file-name={runtime}"], text=True).strip()
        for runtime in ("libasan.so", "libstdc++.so")
    ]
    env = {**os.environ, "LD_PRELOAD": " ".join(runtimes), "ASAN_OPTIONS": "detect_leaks=0"}
    command = [sys.executable, "-m", module, *arguments]
    package = Path(__file__).parents[1]
    return subprocess.run(command, cwd=package, env=env, text=True, capture_output=True)
