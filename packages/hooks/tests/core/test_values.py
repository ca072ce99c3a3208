"""The numbers inside tensors of unusual kinds."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard

from trainrig.hooks._core.values import floats, is_distributed


def test_a_method_named_to_local_does_not_make_a_dtensor():
    class Remote(torch.Tensor):
        def to_local(self):
            return torch.zeros(1)

    tensor = torch.ones(2).as_subclass(Remote)
    assert floats(tensor).tolist() == [1, 1]
    assert not is_distributed(tensor)


@pytest.fixture
def mesh():
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", rank=0, world_size=2, store=FakeStore())
    yield init_device_mesh("cpu", (2,))
    dist.destroy_process_group()


def test_a_dtensor_gives_its_local_shard(mesh):
    tensor = DTensor.from_local(torch.tensor([1.0, 2.0]), mesh, [Shard(0)])
    assert is_distributed(tensor)
    assert is_distributed(torch.nn.Parameter(tensor))
    assert type(floats(tensor)) is torch.Tensor
    assert floats(tensor).tolist() == [1, 2]
