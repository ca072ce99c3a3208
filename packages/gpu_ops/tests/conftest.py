import os
import sys

import numpy as np
import pytest

from trainrig.gpu_ops import _cpu


def pytest_configure(config):
    # Several CPU devices, for the tests of sharding; and room on a GPU for torch and CuPy.
    os.environ["JAX_NUM_CPU_DEVICES"] = "4"
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    for warning in (
        # torch 2.13 scripts functions of its own when Inductor or forward-mode AD is first used.
        r"ignore:`torch\.jit\.script(_method)?` is (deprecated|not supported)",
        r"ignore:(?s).*CUDA path could not be detected:UserWarning",
    ):
        config.addinivalue_line("filterwarnings", warning)


@pytest.fixture(autouse=True)
def seeded_generators():
    np.random.seed(0)
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(0)
        if torch.cuda.is_available():
            torch.cuda.manual_seed_all(0)


@pytest.fixture(params=["avx512", "avx2", "portable", "numpy"])
def cpu_kernel(request):
    if (
        request.param.startswith("avx")
        and _cpu.is_native()
        and request.param not in _cpu.native_kernels
    ):
        pytest.skip(f"this CPU has no {request.param}")
    _cpu.select(request.param)
    yield request.param
    _cpu.select(os.environ.get(_cpu.VARIABLE, ""))


@pytest.fixture
def gpu():
    import torch

    if not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    if request.param == "cuda":
        request.getfixturevalue("gpu")
    return request.param
