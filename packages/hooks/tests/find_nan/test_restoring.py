"""What a step writes is put back, however and wherever it writes it."""

import copy
import errno
import random
import tempfile
import threading
import weakref

import pytest
import torch
from torch import nn, optim
from torch.optim import swa_utils

from trainrig.hooks import find_nan

from ..helpers import Fn, assert_identical, mlp, raw


def ruinous_step(model):
    model(torch.ones(4)).mul(0).sqrt().sum().backward()
    optim.SGD(model.parameters(), 0.1).step()


@pytest.mark.parametrize("updates_before", [0, 2])
@pytest.mark.parametrize("multi_avg_fn", [None, swa_utils.get_ema_multi_avg_fn()])
def test_an_averaged_model(multi_avg_fn, updates_before):
    model = mlp()
    average = swa_utils.AveragedModel(model, multi_avg_fn=multi_avg_fn)
    for _ in range(updates_before):
        average.update_parameters(model)
    before = copy.deepcopy(average.state_dict())
    assert find_nan(model, lambda: (ruinous_step(model), average.update_parameters(model)))
    assert_identical(average.state_dict(), before)


def test_an_average_that_rebinds_its_data():
    def step():
        ruinous_step(model)
        for mean, weight in zip(average.parameters(), model.parameters(), strict=True):
            mean.data = mean.data * 0.9 + weight.data * 0.1

    model = mlp()
    average = copy.deepcopy(model)
    assert find_nan(model, step)
    assert_identical(average.state_dict(), model.state_dict())


def test_an_average_that_cannot_be_restored_is_reported():
    def step():
        ruinous_step(model)
        for name, weight in model.state_dict().items():
            average[name] = average[name] * 0.9 + weight * 0.1

    model = mlp()
    average = copy.deepcopy(model.state_dict())
    with pytest.warns(RuntimeWarning, match="could not restore a tensor that the step made"):
        assert find_nan(model, step).op == "sqrt"


def test_a_second_model_with_its_statistics_and_optimizer():
    def step():
        critic(model(torch.randn(5, 4))).square().sum().backward()
        optimizer.step()

    model, critic = mlp(), nn.BatchNorm1d(2)
    optimizer = optim.Adam(critic.parameters())
    step()

    def state():
        gradients = [weight.grad for weight in critic.parameters()]
        return copy.deepcopy((critic.state_dict(), optimizer.state_dict()["state"], gradients))

    before = state()
    assert find_nan(model, step) is None
    assert_identical(state(), before)


@pytest.mark.parametrize("dtype", [torch.bool, torch.int64, torch.bfloat16, torch.complex64])
def test_random_writes_through_overlapping_views(dtype):
    table = torch.randint(2, (700, 900)).to(dtype)  # large enough to go to the disk in blocks

    def step():
        for _ in range(20):
            view = table.T if random.random() < 0.5 else table
            for dim in 0, 1:
                start = random.randrange(view.shape[dim])
                view = view.narrow(dim, start, random.randint(0, view.shape[dim] - start))
            view[:: random.randint(1, 3)].fill_(random.randint(0, 1))
        return torch.ones(1)

    before = table.clone()
    assert find_nan(nn.Identity(), step) is None
    assert_identical(table, before)


def test_weights_that_the_step_replaces():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    originals = list(model.parameters())

    def step():
        model(torch.ones(2)).sum().backward()
        ruined = {name: w - w.grad / 0 for name, w in model.named_parameters()}
        model.load_state_dict(ruined, assign=True)

    assert find_nan(model, step).phase == "optimizer"
    assert all(a is b for a, b in zip(model.parameters(), originals, strict=True))


def test_gradients_that_the_step_frees():
    model = nn.Conv2d(2, 3, 2).to(memory_format=torch.channels_last)
    model(torch.randn(1, 2, 4, 4)).sum().backward()
    before, strides = model.weight.grad.clone(), model.weight.grad.stride()
    find_nan(model, lambda: (model.zero_grad(), model(torch.ones(1, 2, 4, 4)).sum().backward()))
    assert_identical(model.weight.grad, before)
    assert model.weight.grad.stride() == strides


def test_sparse_gradients_that_had_accumulated():
    def step():
        model(torch.tensor([1, 2])).sum().backward()

    model = nn.Embedding(4, 2, sparse=True)
    step()
    before = model.weight.grad.to_dense()
    assert find_nan(model, step) is None
    assert_identical(model.weight.grad.to_dense(), before)


class PointerSGD(optim.Optimizer):
    """Like Apex's fused optimizers, it writes past the dispatcher and counts in its groups."""

    def step(self):
        group = self.param_groups[0]
        group["count"] += 1
        for weight in group["params"]:
            state = self.state[weight].setdefault("sum", torch.zeros_like(weight))
            raw(state)[:] += raw(weight.grad.contiguous())
            raw(weight)[:] -= group["rate"] * raw(state)


@pytest.mark.parametrize("fault", [None, "log", "custom kernel"])
def test_an_optimizer_with_its_own_kernel(fault):
    def step():
        model(torch.ones(4)).sum().backward()
        optimizer.step()

    model = mlp()
    optimizer = PointerSGD(model.parameters(), {"count": 0, "rate": 0.1})
    step()
    if fault == "log":
        model.act = Fn(lambda x: x.log().log())
    elif fault:
        optimizer.param_groups[0]["rate"] = torch.nan
    before = copy.deepcopy((model.state_dict(), optimizer.state_dict()["state"]))
    found = find_nan(model, step)
    assert (found and found.op) == fault
    assert fault != "custom kernel" or found.phase == "optimizer"
    assert_identical((model.state_dict(), optimizer.state_dict()["state"]), before)
    assert optimizer.param_groups[0]["count"] == 1


@pytest.mark.parametrize("with_optimizer", [False, True])
def test_an_update_on_another_thread(with_optimizer):
    def train():
        model(torch.ones(4)).sum().backward()
        if with_optimizer:
            optim.Adam(model.parameters()).step()
        else:
            model.fc1.weight.data -= model.fc1.weight.grad

    def step():
        thread = threading.Thread(target=train)
        thread.start()
        thread.join()

    model = mlp()
    before = copy.deepcopy(model.state_dict())
    with pytest.warns(RuntimeWarning, match="ran on another thread"):
        assert find_nan(model, step) is None
    assert_identical(model.state_dict(), before)
    assert model.fc1.weight.grad is None


def test_a_full_disk_is_reported_before_anything_changes(monkeypatch):
    def refuse(*args, **kwargs):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(tempfile, "TemporaryFile", refuse)
    model = nn.Linear(1000, 1000)
    model.bias.grad = gradient = torch.ones(1000)
    with pytest.raises(OSError, match=r"No space left .* set TMPDIR"):
        find_nan(model, lambda: pytest.fail("the step ran"))
    assert model.bias.grad is gradient


def test_what_an_optimizer_has_let_go_of_is_freed_at_once():
    updates = []

    class Plain(torch.optim.Optimizer):
        @torch.no_grad()
        def step(self):
            for weight in self.param_groups[0]["params"]:
                update = weight.grad / 0
                weight -= update
                updates.append(weakref.ref(update))

    model = nn.Linear(2, 2)

    def step():
        model(torch.ones(2)).sum().backward()
        Plain(model.parameters(), {}).step()
        return [update() is None for update in updates]

    freed = []
    assert find_nan(model, lambda: freed.extend(step())).phase == "optimizer"
    assert freed == [True, True]
