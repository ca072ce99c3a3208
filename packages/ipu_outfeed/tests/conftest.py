import gc
import os
import sys

import pytest

from trainrig.ipu_outfeed import OutfeedQueue

from .moving import later_release

# Two devices for the tests of replicas. The frameworks read this when they are first imported.
os.environ["JAX_NUM_CPU_DEVICES"] = "2"
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
os.environ.setdefault("MPLBACKEND", "agg")
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("TF_NUM_INTRAOP_THREADS", "1")
# Tracing makes millions of objects, and Python's default would walk through them again and again.
gc.set_threshold(100_000, 20, 20)

THIRD_PARTY_WARNINGS = [
    # matplotlib 3.9 calls pyparsing and Pillow in ways that their newer releases deprecate.
    ":DeprecationWarning:(matplotlib|pyparsing)",
    # Keras 3.16 calls np.array on torch tensors.
    "__array__ implementation doesn't accept a copy keyword:DeprecationWarning",
    # torch 2.13 imports its own deprecated modules when it compiles.
    "`torch.jit.script_method` is deprecated:DeprecationWarning",
    # After a graph break, as Keras 3.12 causes, it reads .grad of the next graph's inputs.
    "The .grad attribute of a Tensor that is not a leaf:UserWarning",
    # Keras 3.16 builds a model from int64 data with shapes that JAX 0.12 warns about.
    "Explicitly requested dtype int64 requested in ShapeDtypeStruct:UserWarning",
]

BACKEND = os.environ.get("KERAS_BACKEND", "tensorflow")

if BACKEND != "tensorflow":
    # These back ends must work without TensorFlow, which Keras would spend seconds importing.
    sys.modules["tensorflow"] = None
    # The tests of replicas start every back end themselves, so once is enough.
    collect_ignore_glob = ["*/test_tensorflow*.py", "*/test_tf_keras.py", "*/test_replicas.py"]


def pytest_addoption(parser):
    parser.addoption(
        "--inductor", action="store_true", help="let torch.compile generate code, which is slow"
    )


def pytest_configure(config):
    for warning in THIRD_PARTY_WARNINGS:
        config.addinivalue_line("filterwarnings", f"ignore:{warning}")


def pytest_collection_finish():
    gc.freeze()  # the frameworks' modules, which no later collection need look at


@pytest.fixture
def compiles_reference(request):
    """Whether a compiled model's twin must be compiled too, to get the same bits.

    torch.compile takes many seconds for each model, and without generated code it runs the very
    kernels of eager torch.
    """
    return BACKEND != "torch" or request.config.getoption("--inductor")


@pytest.fixture
def queue():
    return OutfeedQueue()


@pytest.fixture
def moved():
    """Like `monkeypatch`, for taking a framework's private names away."""
    with later_release() as patch:
        yield patch


@pytest.fixture(autouse=True)
def torch_compiler(request):
    """For Keras on torch, start each test with no compiled code, and generate none unless asked."""
    if BACKEND != "torch":
        yield
        return
    import torch

    torch.compiler.reset()
    backend = None if request.config.getoption("--inductor") else "aot_eager"
    with torch.compiler.set_stance(force_backend=backend):
        yield
