import gc
import threading
import weakref
from collections import UserDict
from dataclasses import dataclass
from typing import NamedTuple

import pytest
import torch
from torch import nn

from trainrig.hooks import capture

from ..helpers import Fn, Wired, assert_identical, checkpointed, hook_count, mlp


@pytest.mark.parametrize("shape", [(3, 4), (2, 3, 4)], ids=["tensor", "view"])
def test_in_place_ops_change_neither_outputs_nor_gradients(shape):
    model, x = mlp(nn.ReLU(inplace=True)), torch.randn(shape)
    hidden = model.fc1(x)
    (want,) = torch.autograd.grad(model.fc2(hidden.relu()).sum(), hidden)
    with capture(model, "fc1", grads=True) as run:
        model(x).sum().backward()
    assert_identical(run.outputs["fc1"], [hidden.detach()])
    assert_identical(run.grads["fc1"], [want])


def test_view_that_is_used_before_and_after_a_write():
    def wiring(self, x):
        view = self.pick(x * 1)
        return (view * 2).sum() + view.mul_(5).sum()

    model = Wired(wiring, pick=Fn(lambda x: x.t()[1:]))
    with capture(model, "pick", grads=True) as run:
        model(torch.ones(2, 3, requires_grad=True)).backward()
    assert_identical(run.grads["pick"], [torch.full((2, 2), 7.0)])


def test_view_gradient_leaves_out_other_uses_of_the_base():
    model = Wired(lambda self, x: self.flat(x).sum() + (x * 10).sum(), flat=nn.Flatten())
    with capture(model, "flat", grads=True) as run:
        model(torch.ones(2, 3, 2, requires_grad=True) * 1).backward()
    assert_identical(run.grads["flat"], [torch.ones(2, 6)])


class Pair(NamedTuple):
    used: torch.Tensor
    unused: torch.Tensor


@dataclass(frozen=True)
class Result:
    pair: Pair
    extra: UserDict


def test_nested_outputs_keep_their_structure():
    model = Fn(lambda x: Result(Pair(*(x * 2).unbind()), UserDict(top=x.max(0), text="a")))
    with capture(model, "", grads=True) as run:
        live = model(torch.ones(2, 3, requires_grad=True))
        (live.pair.used * 3).sum().backward()
    (output,), (gradient,) = run.outputs[""], run.grads[""]
    assert_identical(output.pair.unused, torch.full((3,), 2.0))
    assert output.extra["top"].indices.tolist() == [0, 0, 0]
    assert output.extra["text"] == "a"
    assert live.extra["top"].values.requires_grad
    assert_identical(gradient.pair.used, torch.full((3,), 3.0))
    assert gradient.pair.unused is None


def test_frozen_layer_and_keyword_only_call():
    model = Wired(lambda self, x: self.net.fc2(self.net.fc1(input=x)), net=mlp())
    model.net.fc1.requires_grad_(False)
    x = torch.randn(4)
    with capture(model, "net.fc?", grads=True, inputs=True) as run:
        model(x).sum().backward()
    assert run.grads["net.fc1"] == [None]
    assert run.inputs["net.fc1"][0].args == ()
    assert_identical(run.inputs["net.fc1"][0].kwargs, {"input": x})


def test_inputs_are_taken_before_an_in_place_module_runs():
    model = nn.ReLU(inplace=True)
    with capture(model, "", inputs=True) as run:
        model(-torch.ones(2))
    assert run.inputs[""][0].args[0].tolist() == [-1, -1]


@pytest.mark.parametrize("reentrant", [None, False, True])
def test_shared_module_has_one_entry_per_call_also_under_checkpointing(reentrant):
    double = Fn(lambda x: x * x.new_tensor(2))
    model = checkpointed(nn.Sequential(double, double, nn.Identity()), reentrant)
    with capture(model, ["body.0", "body.1"], grads=True) as run:
        loss = model(torch.ones(1, requires_grad=True)).sum()
    loss.backward()
    for name in "body.0", "body.1":
        assert [t.item() for t in run.outputs[name]] == [2, 4]
        assert [t.item() for t in run.grads[name]] == [2, 1]
    assert hook_count(model) == 0


def test_nested_reentrant_checkpoints():
    model = checkpointed(checkpointed(mlp(), True), True)
    with capture(model, "*.fc2", grads=True) as run:
        model(torch.ones(4, requires_grad=True)).sum().backward()
    assert_identical(run.grads["body.body.fc2"], [torch.ones(2)])


def test_module_that_returns_its_parameter():
    model = Wired(lambda self: self.table, table=nn.Parameter(torch.ones(2)))
    with capture(model, "", grads=True) as run:
        for scale in 2, 3:
            (model() * scale).sum().backward()
        model()
    assert_identical(run.grads[""][:2], [torch.full((2,), 2.0), torch.full((2,), 3.0)])
    assert hook_count(model) == 0


def test_reduce_keeps_only_its_result():
    model = mlp(nn.ReLU(inplace=True))
    x = torch.randn(100, 4)
    with capture(model, "fc1", grads=True, reduce=lambda t: t[-1], device="cpu") as run:
        model(x).sum().backward()
    assert_identical(run.outputs["fc1"], [model.fc1(x)[-1].detach()])
    assert run.outputs["fc1"][0].untyped_storage().nbytes() == 8 * 4
    assert run.grads["fc1"][0].shape == (8,)


def test_device():
    model = mlp()
    with capture(model, "fc1", device="meta") as run, torch.inference_mode():
        model(torch.ones(4))
    assert run.outputs["fc1"][0].is_meta


def test_keeps_no_activation_alive():
    model = nn.Linear(4, 4)
    with capture(model, "", grads=True, reduce=torch.mean):
        output = model(torch.ones(2, 3, 4))
        memory = weakref.ref(output.untyped_storage())
        loss = output.sum()
        del output
        gc.collect()
        assert memory() is None
        loss.backward()


def test_missing_keys_say_what_to_do():
    model = mlp()
    with capture(model, "fc1") as run:
        model(torch.ones(4))
    with pytest.raises(KeyError, match="pass grads=True"):
        run.grads["fc1"]
    with pytest.raises(KeyError, match="matched"):
        run.outputs["fc2"]


def paired(run):
    calls = zip(run.inputs[""], run.outputs[""], strict=False)
    return [(inputs.args[0].item(), output.item()) for inputs, output in calls]


def test_calls_on_two_threads_keep_their_inputs_outputs_and_gradients_together():
    inside, finish = threading.Event(), threading.Event()

    def times_ten(x):
        if x == 1:
            inside.set()
            finish.wait()
        return x * 10

    def train(number):
        (model(torch.tensor(number, requires_grad=True)) * number).backward()

    with capture(model := Fn(times_ten), "", grads=True, inputs=True) as run:
        slow = threading.Thread(target=train, args=[1.0])
        slow.start()
        inside.wait()
        train(2.0)
        finish.set()
        slow.join()
    assert paired(run) == [(2, 20), (1, 10)]
    assert run.grads[""] == [2, 1]


def test_a_module_that_calls_itself_keeps_its_inputs_with_its_outputs():
    model = Fn(lambda x: x * 10 if x == 0 else model(x - 1) + 10)
    with capture(model, "", inputs=True) as run:
        model(torch.tensor(2.0))
    assert paired(run) == [(0, 0), (1, 10), (2, 20)]


def test_the_inputs_of_a_call_that_raised_come_last():
    with capture(model := Fn(lambda x: x * (10 // int(x))), "", inputs=True) as run:
        with pytest.raises(ZeroDivisionError):
            model(torch.tensor(0.0))
        model(torch.tensor(1.0))
    assert paired(run) == [(1, 10)]
    assert run.inputs[""][-1].args == (0,)
