"""`health` with FP8 scaling, against real casts of one block at a time."""

import io
import math
import pickle
import random

import pytest
import torch
from torch import nn

from trainrig.hooks import capture, watch
from trainrig.hooks._health import scaling as scaling_module

from ..helpers import mlp

FP8 = [torch.float8_e4m3fn, torch.float8_e5m2]
SCALINGS = ["tensor", "block", "mx"]


def scaled_cast(group, dtype, scaling):
    largest = max(group.abs().max().item(), 2.0**-110)
    scale = torch.finfo(dtype).max / largest
    if scaling == "mx":
        scale = 2.0 ** math.floor(math.log2(scale))
    return (group * torch.tensor(scale)).to(dtype).float()


def shares(tensors, dtype, scaling, *, is_weight=False):
    flushed = zeros = 0
    for tensor in tensors:
        tensor = tensor.detach().float()
        is_square = is_weight and tensor.ndim > 1
        matrix = tensor.flatten(1) if is_square else torch.atleast_2d(tensor).flatten(0, -2)
        sizes = {"tensor": matrix.shape, "block": (128 if is_weight else 1, 128), "mx": (1, 32)}
        height, width = sizes[scaling]
        for band in matrix.split(height):
            for group in band.split(width, 1):
                cast = scaled_cast(group, dtype, scaling)
                assert cast.isfinite().all()
                flushed += int(((cast == 0) & (group != 0)).sum())
                zeros += int((group == 0).sum())
    count = sum(tensor.numel() for tensor in tensors)
    shares = {"overflow": 0, "flush": flushed / count, "zero": zeros / count, "non_finite": 0}
    return {"count": count, **shares}


def reported(watcher, dtype, scaling, module, kind):
    for record in watcher.health(dtype, scaling=scaling).records:
        if (record.pop("module"), record.pop("kind")) == (module, kind):
            return record
    raise KeyError((module, kind))


def spread_values(shape, generator):
    """Values over some range of exponents, many of them right at a threshold of flushing."""
    low = generator.randint(-149, 60)
    exponents = torch.randint(low, low + generator.choice([20, 40, 60]), shape)
    mantissas = torch.tensor([0, 1.75, -1.75, 1.75 + 2**-23, 1, 1 + 2**-23, 1.3])
    values = mantissas[torch.randint(len(mantissas), shape)].double() * 2.0 ** exponents.double()
    return values.to(generator.choice([torch.float32, torch.float32, torch.bfloat16]))


@pytest.mark.parametrize(
    "shape", [(), (1,), (700,), (3, 1), (5, 129), (2, 3, 97), (130, 131), (4, 3, 7, 7)], ids=str
)
@pytest.mark.parametrize("chunk_size", [1 << 20, 1 << 14])
def test_shares_equal_those_of_real_scaled_casts(shape, chunk_size, monkeypatch):
    monkeypatch.setattr(scaling_module, "CHUNK_SIZE", chunk_size)
    values = spread_values(shape, random.Random(f"{shape} {chunk_size}"))
    model = nn.Identity()
    model.weight = nn.Parameter(values)
    with watch(model) as watcher:
        model(values)
    for dtype in FP8:
        for scaling in SCALINGS:
            for kind in "activation", "weight":
                want = shares([values], dtype, scaling, is_weight=kind == "weight")
                assert reported(watcher, dtype, scaling, "", kind) == want, (dtype, scaling, kind)


@pytest.mark.parametrize("scaling", SCALINGS)
def test_gradients_and_each_tensor_with_a_scale_of_its_own(scaling):
    model, dtype = mlp(), torch.float8_e4m3fn
    with watch(model) as watcher, capture(model, "fc1", grads=True) as run:
        x = torch.randn(9, 4) * 10.0 ** torch.randint(-9, 2, (4,))
        (model(x) * 10.0 ** -torch.arange(9)[:, None]).sum().backward()
    gradients = [model.fc1.weight.grad, model.fc1.bias.grad]
    want = shares(gradients, dtype, scaling, is_weight=True)
    assert reported(watcher, dtype, scaling, "fc1", "weight_gradient") == want
    want = shares(run.grads["fc1"], dtype, scaling)
    assert reported(watcher, dtype, scaling, "fc1", "gradient") == want
    assert (want["flush"] > 0) == (scaling == "tensor")


def test_an_outlier_harms_only_the_values_that_share_its_scale():
    model, values = nn.Identity(), torch.full((2, 256), 1e-30)
    values[0, 0], values[1, :2] = 1e38, torch.tensor([torch.nan, -torch.inf])
    with watch(model) as watcher:
        model(values)
    for scaling, neighbours in {"tensor": 509, "block": 127, "mx": 31}.items():
        record = reported(watcher, torch.float8_e5m2, scaling, "", "activation")
        assert (record["flush"], record["non_finite"]) == (neighbours / 512, 2 / 512)


def test_table_plot_and_pickle_name_the_scaling():
    with watch(model := mlp()) as watcher:
        model(torch.ones(4)).sum().backward()
    health = pickle.loads(pickle.dumps(watcher)).health(torch.float8_e4m3fn, scaling="block")
    assert (health.scaling, health.loss_scale) == ("block", None)
    assert str(health).startswith("Step 1 in float8_e4m3fn with block scaling\n")
    figure = health.plot()
    figure.savefig(io.BytesIO())
    assert figure.get_suptitle().endswith("float8_e4m3fn with block scaling")
