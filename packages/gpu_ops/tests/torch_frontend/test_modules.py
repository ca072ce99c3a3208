import copy
import pickle
import types
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from trainrig.gpu_ops import torch as ours

from .tensors import randn


def varying_axes(module, rank):
    """Along which axes the mask changes, and whether there was a warning."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        masks = torch.stack([module(torch.ones((3,) * rank)) for _ in range(20)])
    return [bool(masks.diff(dim=axis + 1).any()) for axis in range(rank)], bool(caught)


@pytest.mark.parametrize("name", ["Dropout", "Dropout1d", "Dropout2d", "Dropout3d"])
@pytest.mark.parametrize("rank", range(1, 7))
def test_modules_read_every_rank_as_torch_does(name, rank):
    torch.manual_seed(0)
    try:
        want = varying_axes(getattr(nn, name)(), rank)
    except RuntimeError:
        with pytest.raises(ValueError, match="expected"):
            getattr(ours, name)()(torch.ones((3,) * rank))
    else:
        assert varying_axes(getattr(ours, name)(), rank) == want


def test_modules_take_a_seed_and_follow_their_mode():
    for name, function in (
        ("Dropout", "dropout"),
        ("Dropout2d", "dropout2d"),
        ("DropPath", "drop_path"),
    ):
        module, x = getattr(ours, name)(0.3), randn(9, 3, 2, 2)
        assert torch.equal(
            module(x, seed=1, offset=2), getattr(ours, function)(x, 0.3, seed=1, offset=2)
        )
        assert module.eval()(x) is x
        assert repr(module) == f"{name}(p=0.3, inplace=False)"


def test_swap_keeps_everything_but_the_kernel():
    shared, calls = nn.Dropout(0.2, inplace=True), []
    model = nn.Sequential(
        nn.Conv2d(1, 4, 1), nn.Sequential(nn.Dropout2d(0.3).eval(), shared), shared
    )
    before, text = copy.deepcopy(model.state_dict()), repr(model)
    with shared.register_forward_hook(lambda *_: calls.append(1)):
        assert ours.swap(ours.swap(model)) is model
        out = model(torch.ones(2, 1, 3, 3))
    assert "SeededDropout" in out.grad_fn.name()
    assert (len(calls), repr(model), model[1][0].training) == (2, text, False)
    assert model[2] is model[1][1]
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert type(pickle.loads(pickle.dumps(model))[1][0]) is ours.Dropout2d


def test_swap_says_what_it_left_alone():
    class AlwaysOn(nn.Dropout):
        def forward(self, x):
            return F.dropout(x, self.p)

    with pytest.warns(UserWarning, match=r"left \['1'\] alone"):
        model = ours.swap(nn.Sequential(nn.Dropout(), AlwaysOn()))
    assert [type(module) for module in model] == [ours.Dropout, AlwaysOn]
    with pytest.warns(UserWarning, match="no dropout module in Linear"):
        ours.swap(nn.Linear(1, 1))


def test_swap_leaves_a_module_whose_forward_was_replaced():
    module = nn.Dropout()
    module.forward = types.MethodType(nn.Dropout.forward, module)
    with pytest.warns(UserWarning, match="alone"):
        ours.swap(nn.Sequential(module))
