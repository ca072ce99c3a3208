"""Faults between the backward pass and the new weights: accumulation, clipping and optimizers."""

import copy
from functools import partial
from math import inf

import pytest
import torch
from torch import nn, optim

from trainrig.hooks import find_nan

from ..helpers import Fn, assert_identical, mlp, sequential


def with_large_gradients(size):
    model, x = sequential(fc=nn.Linear(3, 2)), torch.tensor([[size, size, 1.0]])
    return model, lambda: model(x).sum().backward()


@pytest.mark.parametrize(
    "make",
    [
        *(optim.Adam, optim.AdamW, optim.NAdam, optim.RAdam, optim.RMSprop, optim.Adagrad),
        *(optim.Adadelta, optim.Adafactor),
        partial(optim.Adam, foreach=True),
        partial(optim.Adam, fused=True),
        partial(optim.Adagrad, foreach=True),
    ],
)
def test_an_overflow_in_any_optimizers_state(make):
    model, backward = with_large_gradients(1e22)
    optimizer, before = make(model.parameters()), copy.deepcopy(model.state_dict())
    found = find_nan(model, lambda: (backward(), optimizer.step()))
    assert (found.phase, found.module) == ("optimizer", None)
    assert f"in {type(optimizer).__name__}" in str(found)
    assert_identical(model.state_dict(), before)


def test_an_inf_that_was_in_the_state_before():
    model, backward = with_large_gradients(1.0)
    optimizer = optim.Adam(model.parameters())
    backward()
    optimizer.step()
    optimizer.state[model.fc.bias]["exp_avg_sq"][0] = inf
    optimizer.state[model.fc.weight]["best_loss"] = torch.tensor(inf)
    found = find_nan(model, optimizer.step)
    assert (found.op, found.phase) == ("optimizer state", "optimizer")
    assert found.reached == "Adam's exp_avg_sq of fc.bias"
    optimizer.state[model.fc.bias]["exp_avg_sq"][0] = 1
    assert find_nan(model, optimizer.step) is None


def test_the_state_of_a_handwritten_update():
    model, backward = with_large_gradients(1e22)
    squares = torch.zeros(2, 3)

    def step():
        backward()
        weight = model.fc.weight
        squares.addcmul_(weight.grad, weight.grad)
        weight.data -= weight.grad / squares.sqrt()

    found = find_nan(model, step)
    assert (found.op, found.phase) == ("addcmul_", "optimizer")
    assert not squares.any()


def clip_with_python_numbers(weights):
    norm = sum(weight.grad.norm().item() ** 2 for weight in weights) ** 0.5
    for weight in weights:
        weight.grad *= min(1, 1 / norm)


def clip_each(weights):
    for weight in weights:
        weight.grad = weight.grad / weight.grad.square().sum().sqrt().clamp(min=1)


@pytest.mark.parametrize(
    "clip",
    [
        partial(nn.utils.clip_grad_norm_, max_norm=1),
        partial(nn.utils.clip_grad_norm_, max_norm=1, foreach=False),
        partial(nn.utils.clip_grad_norm_, max_norm=1, error_if_nonfinite=True),
        clip_with_python_numbers,
        clip_each,
    ],
)
def test_an_overflow_in_any_clipping(clip):
    def step():
        backward()
        clip(list(model.parameters()))
        optim.SGD(model.parameters()).step()
        model.zero_grad()

    model, backward = with_large_gradients(1e3)
    assert find_nan(model, step) is None
    model, backward = with_large_gradients(1e20)
    found = find_nan(model, step)
    assert (found.phase, found.chain[0].value) == ("optimizer", "Inf")
    assert "norm" in found.op or found.op == "pow"


def test_clipping_gradients_of_zero_divides_by_zero_harmlessly():
    def step():
        (model(torch.ones(4)).sum() * 0).backward()
        for weight in model.parameters():
            weight.grad *= (1 / weight.grad.norm()).clamp(max=1)

    model = mlp()
    assert find_nan(model, step) is None


def test_an_overflow_in_the_forward_pass_that_zeroes_gradients():
    model = mlp(Fn(lambda x: (x * 1e20) / (x * 1e20).norm()))
    found = find_nan(model, lambda: model(torch.ones(4)).sum().backward())
    assert (found.op, found.module) == ("linalg_vector_norm", "act")
    assert found.reached.endswith("and made it zero")


def test_a_sum_of_micro_batches_that_overflows():
    model, x = sequential(fc=nn.Linear(2, 1, bias=False)).half(), torch.full((1, 2), 4e4).half()
    model.fc.weight.data.fill_(0.1)

    def step():
        model(x).sum().backward()

    assert find_nan(model, step) is None
    step()
    found = find_nan(model, step)
    assert (found.op, found.module, found.phase) == ("AccumulateGrad", "fc", "backward")
    assert_identical(model.fc.weight.grad, x)


@pytest.mark.parametrize("set_to_none", [False, True])
def test_bad_gradients_that_the_step_clears_need_no_warning(set_to_none):
    model, backward = with_large_gradients(1.0)
    model.fc.bias.grad = torch.tensor([inf, 0])
    assert find_nan(model, lambda: (model.zero_grad(set_to_none), backward())) is None
    assert model.fc.bias.grad.tolist() == [inf, 0]


@pytest.mark.parametrize("make", [optim.SGD, optim.LBFGS])
@pytest.mark.parametrize("by_keyword", [False, True])
def test_a_closure_is_not_the_optimizer(make, by_keyword):
    def closure():
        loss = model(torch.ones(4)).abs().neg().log().sum()
        loss.backward()
        return loss

    model = mlp()
    step = make(model.parameters()).step
    found = find_nan(model, partial(step, closure=closure) if by_keyword else lambda: step(closure))
    assert (found.op, found.phase) == ("log", "forward")


def test_find_nan_inside_an_optimizers_step():
    model, found = mlp(), []

    @torch.no_grad()
    def closure():
        found.append(find_nan(model, lambda: model(torch.ones(4)).abs().neg().log()))

    optim.SGD(model.parameters()).step(closure)
    assert found[0].phase == "forward"


def test_a_second_step_has_a_forward_pass_again():
    def step():
        model(torch.ones(4)).sum().backward()
        optim.SGD(model.parameters()).step()
        with torch.no_grad():
            return model(torch.ones(4)).abs().neg().log()

    model = mlp()
    assert find_nan(model, step).phase == "forward"


def test_an_optimizer_that_steps_in_the_backward_pass():
    model = nn.Linear(3, 1, bias=False).half()
    optimizer = optim.Adam(model.parameters())
    model.weight.register_post_accumulate_grad_hook(lambda weight: optimizer.step())
    found = find_nan(model, lambda: model(torch.zeros(3).half()).sum().backward())
    assert (found.op, found.phase) == ("addcdiv_", "optimizer")


def test_unscaling_that_overflows():
    def step():
        scaler.scale(model(torch.full((4,), 1e30)).sum() * 1e10).backward()
        scaler.step(optim.SGD(model.parameters()))

    model, scaler = nn.Linear(4, 1), torch.amp.GradScaler("cpu", init_scale=2.0**-30)
    nn.init.zeros_(model.weight)
    assert find_nan(model, step).phase == "optimizer"
