import pytest

from trainrig.gpu_ops import _cpu


@pytest.fixture(params=["avx512_bf16", "avx512", "avx2", "portable"])
def attention_isa(request):
    if request.param not in _cpu.attention_kernels:
        pytest.skip(f"this CPU or compiler has no {request.param}")
    _cpu.select(request.param)
    assert _cpu.attention_name == request.param
    yield request.param
    _cpu.select("")
