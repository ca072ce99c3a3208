import pytest

from trainrig.gpu_ops.torch._enable import _switch


@pytest.fixture(autouse=True)
def untouched_dispatcher():
    """Leave no kernel behind, though the switch keeps them after compiling or checkpointing."""
    yield
    switch = _switch.switch
    assert not switch._handles
    if switch._remove_kernels is not None:
        switch._remove_kernels()
    switch.__init__()
