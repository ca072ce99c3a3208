"""The tests in this folder run once for each value of KERAS_BACKEND."""

import keras
import pytest


@pytest.fixture(autouse=True)
def torch_compiler(request):
    if keras.backend.backend() != "torch":
        yield
        return
    import torch

    torch.compiler.reset()
    backend = None if request.config.getoption("--inductor") else "aot_eager"
    with torch.compiler.set_stance(force_backend=backend):
        yield
