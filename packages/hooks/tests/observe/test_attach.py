import pytest
import torch
from torch import nn

from trainrig.hooks import attach, edit

from ..helpers import Fn, Wired, assert_identical, checkpointed, gradients, hook_count, mlp


@pytest.mark.parametrize("on", ["output", "input", "grad"])
def test_what_an_observer_returns_is_ignored(on):
    model, x, names = mlp(), torch.randn(4), []
    want = gradients(model, model(x).sum())
    with attach(model, "fc?", lambda name, value: names.append(name) or torch.zeros(8), on=on):
        assert_identical(gradients(model, model(x).sum()), want)
    assert names == (["fc2", "fc1"] if on == "grad" else ["fc1", "fc2"])


def test_edit_output_and_input():
    model, x = mlp(), torch.randn(4)
    with edit(model, "act", lambda name, output: output * 0):
        assert_identical(model(x), model.fc2.bias)
    with edit(model, "fc2", lambda name, call: ((call.args[0] * 0,), {}), on="input"):
        assert_identical(model(x), model.fc2.bias)


def test_shared_module_is_edited_once_per_call():
    shared = nn.Identity()
    model = nn.Sequential(shared, shared)
    with edit(model, nn.Identity, lambda name, output: output + 1):
        assert model(torch.zeros(())) == 2


@pytest.mark.parametrize("reentrant", [None, False, True])
def test_edit_gradient_of_a_view_that_is_changed_in_place(reentrant):
    model = checkpointed(mlp(nn.ReLU(inplace=True)), reentrant)
    x = torch.randn(2, 3, 4, requires_grad=True)
    w1, b1, w2, b2 = gradients(model, model(x).sum())
    with edit(model, "body.fc1", lambda name, gradient: -gradient, on="grad"):
        loss = model(x).sum()
    assert_identical(gradients(model, loss), [-w1, -b1, w2, b2])


def test_in_place_gradient_edit_does_not_reach_a_sibling_branch():
    model = Wired(lambda self, x: self.b(x) + self.a(x), a=nn.Linear(1, 1), b=nn.Linear(1, 1))
    with edit(model, "a", lambda name, gradient: gradient.zero_(), on="grad"):
        (model(torch.ones(1, 1)) * 2).sum().backward()
    assert (model.a.bias.grad, model.b.bias.grad) == (0, 2)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("removed", [False, True])
@pytest.mark.parametrize("nested", [False, True])
def test_edits_last_through_a_checkpointed_backward(reentrant, removed, nested):
    body, x = mlp(), torch.randn(3, 4, requires_grad=True)
    body.act.register_forward_hook(lambda module, args, output: output - 1)

    def run(model):
        with edit(model, "*.act", lambda name, output: output + 2):
            with (
                edit(model, "*.act", lambda name, output: output * 3),
                edit(model, "*.fc2", lambda name, c: ((c.args[0].sin(),), {}), on="input"),
            ):
                loss = model(x).square().sum()
                if not removed:
                    return gradients(model, loss)
            assert hook_count(model) == 2
            return gradients(model, loss)

    model = checkpointed(checkpointed(body, False) if nested else body, reentrant)
    assert_identical(run(model), run(checkpointed(body, None)))
    assert hook_count(model) == 1


@pytest.mark.parametrize("reentrant", [False, True])
def test_edit_does_not_reach_the_recompute_of_an_earlier_forward(reentrant):
    model, x = checkpointed(mlp(), reentrant), torch.randn(4, requires_grad=True)
    want = gradients(model, model(x).sum())
    loss = model(x).sum()
    with edit(model, "body.fc1", lambda name, output: output + 1):
        model(x)
        assert_identical(gradients(model, loss), want)


def test_edit_under_a_home_made_checkpoint():
    body = Fn(lambda x: x * 2)

    class Recompute(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.x = x.detach().requires_grad_()
            return body(x)

        @staticmethod
        def backward(ctx, gradient):
            with torch.enable_grad():
                return torch.autograd.grad(body(ctx.x), ctx.x, gradient)

    x = torch.ones((), requires_grad=True)
    with edit(body, "", lambda name, output: output * 5):
        Recompute.apply(x).backward()
    assert x.grad == 10


@pytest.mark.parametrize(
    ("on", "fn", "message"),
    [
        ("output", lambda name, value: None, "returned None"),
        ("output", lambda name, value: value[0], "expects a tuple"),
        ("input", lambda name, value: value.args[0], r"pair \(args tuple, kwargs dict\)"),
        ("grad", lambda name, value: value.double(), "return a torch.float32 tensor"),
    ],
)
def test_unfit_edits(on, fn, message):
    model = nn.GRU(2, 2)
    with pytest.raises(TypeError, match=message), edit(model, "", fn, on=on):
        model(torch.ones(1, 2))[0].sum().backward()


def test_bad_arguments():
    model = mlp()
    with pytest.raises(TypeError, match=r"function of \(name, output\)"):
        attach(model, "fc1", lambda module, args, output: None)
    with pytest.raises(ValueError, match="expected on="):
        edit(model, "fc1", print, on="gradient")
    assert hook_count(model) == 0
