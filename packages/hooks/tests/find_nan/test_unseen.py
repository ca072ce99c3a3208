"""Work that does not pass through torch's dispatcher: compiled code, kernels and other threads."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

from trainrig.hooks import find_nan

from ..helpers import Fn, mlp, raw


def compiled(what):
    return torch.compile(what, backend="eager")


@pytest.mark.parametrize("part", ["model", "layer", "in place", "function", "loss", "optimizer"])
def test_none_comes_with_a_warning_if_anything_was_compiled(part):
    model, loss = mlp(), torch.sum
    update = torch.optim.SGD(model.parameters()).step
    if part == "model":
        model = compiled(model)
    elif part == "layer":
        model.fc2 = compiled(model.fc2)
    elif part == "in place":
        model.fc2.compile(backend="eager")
    elif part == "function":
        model.act = Fn(compiled(lambda x: x.tanh()))
    elif part == "loss":
        loss = compiled(loss)
    else:
        update = compiled(update)

    def step(x):
        loss(model(x)).backward()
        update()

    with pytest.warns(RuntimeWarning, match="only under torch.compile") as warned:
        assert find_nan(model, lambda: step(torch.ones(4))) is None
    assert warned[0].filename == __file__
    assert find_nan(model, lambda: step(torch.zeros(4).div(0))).op == "div"


def kernel(allocate, factor=2):
    def launch(x):
        result = allocate(x)
        raw(result)[:] = raw(x) * factor
        return result

    return launch


ALLOCATIONS = [torch.empty_like, torch.zeros_like, lambda x: x.new_empty(x.shape)]


@pytest.mark.parametrize("allocate", ALLOCATIONS)
def test_a_nan_is_followed_through_a_kernel(allocate):
    model = nn.Sequential(Fn(torch.sqrt), Fn(kernel(allocate)), nn.Linear(2, 1))
    found = find_nan(model, lambda: model(torch.tensor([1.0, -1.0])))
    assert (found.op, found.module) == ("sqrt", "0")


@pytest.mark.parametrize("allocate", ALLOCATIONS)
def test_a_bad_batch_is_followed_through_a_kernel(allocate):
    model, x = nn.Sequential(Fn(kernel(allocate)), nn.Linear(2, 1)), torch.tensor([1, torch.nan])
    found = find_nan(model, lambda: model(x))
    assert (found.op, found.module, found.phase) == ("input", "0", "data")


def test_a_kernels_own_fault_is_not_called_a_bad_batch():
    model = nn.Sequential(Fn(kernel(torch.zeros_like, torch.nan)), nn.Linear(2, 1))
    found = find_nan(model, lambda: model(torch.ones(2)))
    assert (found.op, found.module, found.phase) == ("custom kernel", "0", "forward")


def test_a_kernel_that_works_in_place():
    def spoil(x):
        raw(x)[0] = torch.nan
        return x

    model = mlp(Fn(spoil))
    found = find_nan(model, lambda: model(torch.ones(4)))
    assert (found.op, found.phase) == ("custom kernel", "forward")


def test_values_that_numpy_spoils_inside_the_model_are_not_called_a_bad_batch():
    model = mlp(Fn(lambda x: torch.from_numpy(x.detach().numpy() * torch.nan)))
    found = find_nan(model, lambda: model(torch.ones(4)))
    assert (found.op, found.module, found.phase) == ("input", "act", "forward")


def test_a_fault_on_another_thread_is_not_called_a_bad_batch():
    def step():
        with ThreadPoolExecutor() as pool:
            return model.fc2(pool.submit(model[:2], torch.ones(4)).result())

    found = find_nan(model := mlp(Fn(torch.log)), step)
    assert (found.op, found.phase) == ("another thread", "forward")
