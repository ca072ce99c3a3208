"""Weights, buffers, gradients and optimizer state that go bad between the passes."""

import copy
import gc
import weakref
from math import inf, nan

import pytest
import torch
from torch import nn

from trainrig.hooks import NonFiniteError, watch

from ..helpers import Fn, hook_count, mlp, sequential
from .parts import RootOfWeight, caught, caught_at, error_of, steep


def train(model, optimizer, x):
    optimizer.zero_grad()
    model(x).sum().backward()
    optimizer.step()


@pytest.mark.parametrize("backend", [None, "aot_eager"])
@pytest.mark.parametrize("later_steps", [0, 3])
def test_weights_that_the_optimizer_ruined(later_steps, backend):
    # In float16, Adam's eps is 0, and so a gradient of 0 gives 0/0.
    model = sequential(fc=nn.Linear(3, 1)).half()
    optimizer = torch.optim.Adam(model.parameters())
    with watch(model) as watcher:
        run = torch.compile(model, backend=backend) if backend else model
        for _ in range(1 + later_steps):
            train(run, optimizer, torch.zeros(2, 3).half())
        error = error_of(watcher)
    assert (error.module, error.phase, error.step) == ("fc", "optimizer", 0)
    assert "'weight'" in str(error)


@pytest.mark.parametrize("value", [nan, inf, -inf])
@pytest.mark.parametrize("pattern", ["*", "fc1"])
def test_update_by_hand_that_leaves_no_trace_in_the_version(value, pattern):
    model = mlp()
    with watch(model, pattern) as watcher:
        for step in range(5):
            model(torch.ones(4)).sum().backward()
            if step == 2:
                model.fc2.bias.data[0] = value
    assert caught_at(watcher) == ("fc2", "optimizer", 2)


def test_no_check_passes_while_a_weight_is_bad():
    model = mlp()
    model.spare = nn.Embedding(3, 2).requires_grad_(False)
    with watch(model) as watcher:
        model.fc1(torch.ones(4))
        watcher.check()
        model.spare.weight[2] = nan
        assert [error_of(watcher).module for _ in range(2)] == ["spare", "spare"]
        model.spare.weight[2] = 0
        watcher.check()


def test_weights_whose_norm_overflows_are_still_finite():
    model = mlp()
    model.spare = nn.Parameter(torch.tensor([3e38, -3e38]))
    with watch(model) as watcher:
        model(torch.ones(4)).sum().backward()
    assert watcher.check() is None


def test_weight_that_was_loaded_bad():
    model = mlp()
    nn.init.constant_(model.fc2.bias, nan)
    with watch(model) as watcher:
        model(torch.ones(4))
    assert str(error_of(watcher)).startswith("NaN in the parameter 'bias' of fc2, before any")


def test_running_statistics_that_overflow_behind_finite_outputs():
    model = sequential(norm=nn.BatchNorm1d(1))
    with watch(model) as watcher:
        for size in 1, 1e30, 1:
            output = model(torch.tensor([[size], [-size]], dtype=torch.float32))
            output.sum().backward()
            assert output.isfinite().all()
    error = error_of(watcher)
    assert (error.module, error.step) == ("norm", 1)
    assert "'running_var'" in str(error)


def test_infinities_that_a_model_starts_with_are_on_purpose():
    model = mlp()
    model.act.register_buffer("lowest_seen", torch.tensor(inf))
    model.act.transitions = nn.Parameter(torch.tensor([0.5, -inf]))
    with watch(model) as watcher:
        model(torch.ones(4)).sum().backward()
        model.act.register_buffer("mask", torch.full((2, 2), -inf).triu(1))
        watcher.check()
        model.act.transitions.data[0] = nan
        assert caught(watcher) == ("act", "optimizer")


@pytest.mark.parametrize("value", [nan, inf])
def test_running_statistics_that_were_loaded_bad(value):
    model = sequential(norm=nn.BatchNorm1d(2))
    model.norm.running_var[0] = value
    with watch(model) as watcher:
        model(torch.eye(2)).sum().backward()
    assert "in the buffer 'running_var' of norm" in str(error_of(watcher))


def test_a_buffer_that_starts_as_nan_is_left_out_with_a_warning():
    model = mlp()
    model.act.register_buffer("best", torch.tensor(nan))
    with pytest.warns(RuntimeWarning, match="'best' of a Tanh holds NaN already"):
        watcher = watch(model)
    with watcher:
        model(torch.ones(4))
    assert watcher.check() is None


def test_first_moment_that_hides_behind_its_sign():
    class Lion(torch.optim.Optimizer):
        def step(self):
            for weight in self.param_groups[0]["params"]:
                self.state[weight]["exp_avg"] = weight.grad * 1e30
                weight.data -= self.state[weight]["exp_avg"].sign()

    model = sequential(fc=nn.Linear(2, 1))
    with watch(model) as watcher:
        optimizer = Lion(model.parameters(), {})
        train(model, optimizer, torch.tensor([1e22, 1]))
        assert "the optimizer's exp_avg for" in str(error_of(watcher))


def test_weight_that_goes_bad_between_a_check_and_the_next_step():
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with watch(model) as watcher:
        train(model, optimizer, torch.ones(4))
        watcher.check()
        nn.init.constant_(model.fc2.bias, nan)
        train(model, optimizer, torch.ones(4))
        assert caught_at(watcher) == ("fc2", "optimizer", 0)


def test_second_moment_that_overflows_and_stops_a_weight():
    model = sequential(fc=nn.Linear(2, 1))
    optimizer = torch.optim.Adam(model.parameters())
    with watch(model) as watcher:
        train(model, optimizer, torch.tensor([1e22, 1]))
    assert model.fc.weight.isfinite().all()
    error = error_of(watcher)
    assert (error.module, error.phase, error.step) == ("fc", "optimizer", None)
    assert "the optimizer's exp_avg_sq for the parameter 'weight' of fc" in str(error)


def test_checks_in_the_middle_of_each_step_come_to_the_optimizers_state_too():
    model = sequential(fc=nn.Linear(2, 1))
    optimizer = torch.optim.Adam(model.parameters())
    with watch(model) as watcher:
        train(model, optimizer, torch.tensor([1e22, 1]))
        with pytest.raises(NonFiniteError, match="exp_avg_sq"):
            for _ in range(16):
                model(torch.ones(2)).sum().backward()
                watcher.check()
                optimizer.step()


@pytest.mark.parametrize("updates", [False, True])
def test_gradient_that_goes_bad_after_backward(updates):
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with watch(model) as watcher:
        train(model, optimizer, torch.ones(4))
        model(torch.ones(4)).sum().backward()
        model.fc2.weight.grad /= 0
        if updates:
            optimizer.step()
            train(model, optimizer, torch.ones(4))
        error = error_of(watcher)
    assert (error.module, error.phase, error.step) == ("fc2", "optimizer", 1)
    assert ("after the update" if updates else "after its backward pass") in str(error)


def test_check_between_backward_and_the_update():
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with watch(model) as watcher:
        train(model, optimizer, torch.ones(4))
        model(torch.ones(4)).sum().backward()
        nn.init.constant_(model.fc1.bias, nan)
        assert caught(watcher) == ("fc1", "optimizer")
        nn.init.zeros_(model.fc1.bias)

        # Such a check goes by versions, and the one after it reads everything.
        model(torch.ones(4)).sum().backward()
        watcher.check()
        model.fc2.bias.grad.data[0] = nan
        assert caught(watcher) == ("fc2", "optimizer")


def test_another_models_optimizer_is_left_alone():
    model, other = mlp(), mlp(Fn(steep))
    with watch(model) as watcher:
        model(torch.ones(4))
        train(other, torch.optim.Adam(other.parameters()), torch.ones(4))
    assert watcher.check() is None


def assign(model):
    model.load_state_dict(copy.deepcopy(model.state_dict()), assign=True)


def new_weight(model):
    for _ in range(2):  # the second may get the id of the original
        model.act.weight = nn.Parameter(torch.zeros(()))


def new_module(model):
    model.act = RootOfWeight()


@pytest.mark.parametrize("backend", [None, "aot_eager"])
@pytest.mark.parametrize("replace", [assign, new_weight, new_module])
def test_weights_that_were_replaced(replace, backend):
    model = mlp(RootOfWeight())
    with watch(model) as watcher:
        replace(model)
        run = torch.compile(model, backend=backend) if backend else model
        run(torch.ones(4)).sum().backward()
        assert caught(watcher) == ("act", "backward")
    assert hook_count(model) == 0


def test_modules_that_are_added_moved_and_removed():
    model = mlp()
    removed = model.fc2
    with watch(model, ["act*", removed]) as watcher:
        model(torch.ones(4)).sum().backward()
        model.act = sequential(base=model.act, bad=Fn(steep), last=nn.Tanh())
        model.fc2 = nn.Linear(8, 2)
        model(torch.ones(4)).sum().backward()
        assert caught_at(watcher) == ("act.bad", "backward", 1)
        assert hook_count(removed) == 0
    assert hook_count(model) == 0


def test_lazy_and_meta_models_that_get_their_weights_later():
    with torch.device("meta"):
        model = sequential(lazy=nn.LazyLinear(4, device="cpu"), bad=RootOfWeight())
    with watch(model) as watcher:
        model.bad.load_state_dict({"weight": torch.zeros(())}, assign=True)
        model(torch.ones(4)).sum().backward()
    assert caught(watcher) == ("bad", "backward")


def test_weights_can_still_be_swapped_and_freed():
    model = mlp()
    with watch(model):
        model(torch.ones(4)).sum().backward()
        torch.utils.swap_tensors(model.fc1.weight, nn.Parameter(torch.ones(8, 4)))
        old = weakref.ref(model.fc2.weight)
        model.fc2.weight = nn.Parameter(torch.ones(2, 8))
        gc.collect()
        assert old() is None


def test_weight_that_cannot_be_read_is_reported_once():
    model = mlp()
    packed = torch.zeros(2, dtype=torch.uint8).view(torch.float4_e2m1fn_x2)
    model.act.packed = nn.Parameter(packed, requires_grad=False)
    with pytest.warns(RuntimeWarning, match="cannot read .*float4") as warned, watch(model):
        model(torch.ones(4))
    assert len(warned) == 1
