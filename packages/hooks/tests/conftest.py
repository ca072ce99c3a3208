import random

import numpy as np
import pytest
import torch


def pytest_configure(config):
    # torch warns of its own use of TorchScript, as well as of ours in the tests about it.
    config.addinivalue_line("filterwarnings", "ignore:`torch.jit.:DeprecationWarning")
    config.addinivalue_line("filterwarnings", "ignore:`torch.jit.:FutureWarning")
    # Lightning uses a class that torch has deprecated, and asks for workers where cores are free.
    config.addinivalue_line("filterwarnings", "ignore:.*does not have many workers")
    config.addinivalue_line("filterwarnings", "ignore:.*LeafSpec")
    # matplotlib 3.8 calls pyparsing and Pillow in ways that their newer releases deprecate.
    config.addinivalue_line("filterwarnings", "ignore::DeprecationWarning:(matplotlib|pyparsing)")


@pytest.fixture(autouse=True)
def _seeded():
    torch.set_num_threads(1)
    torch.manual_seed(0)
    random.seed(0)
    np.random.seed(0)
