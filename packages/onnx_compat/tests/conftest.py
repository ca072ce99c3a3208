import os

os.environ["KERAS_BACKEND"] = "tensorflow"
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

import pytest

THIRD_PARTY_WARNINGS = [
    # Keras's recurrent layers say this about the masks that they have just used.
    "ignore:Layer '.*' .* was passed an input with a mask:UserWarning",
]


def pytest_configure(config):
    for rule in THIRD_PARTY_WARNINGS:
        config.addinivalue_line("filterwarnings", rule)


@pytest.fixture(autouse=True)
def seeded():
    import keras

    keras.utils.set_random_seed(0)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.onnx"
