import pytest
import torch


@pytest.fixture(autouse=True)
def _fresh_compiler():
    yield
    torch.compiler.reset()
