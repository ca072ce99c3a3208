"""An edit is replayed in a recomputation, however the checkpoint around it was set up."""

import inspect

import pytest
import torch
from torch import nn
from torch.autograd.graph import save_on_cpu, saved_tensors_hooks
from torch.distributed._composable import checkpoint as composable_checkpoint
from torch.utils.checkpoint import checkpoint

from trainrig.hooks import edit

from ..helpers import Wired, assert_identical, gradients, mlp

X = torch.linspace(-1, 1, 12).view(3, 4).requires_grad_()


def edited_gradients(model, forward, on="output"):
    """The gradients of a forward pass whose edit is removed before the backward pass."""
    edits = {
        "output": lambda name, output: output + 1,
        "input": lambda name, call: ((call.args[0].sin(),), {}),
    }
    with edit(model, "*fc1", edits[on], on=on):
        loss = forward(X).square().sum()
    return gradients(model, loss)


@pytest.mark.parametrize("reentrant", [False, True])
def test_functions_of_torch_may_have_any_name(monkeypatch, reentrant):
    # From torch 2.14, for one, the frame that runs a checkpoint is called `_checkpoint_impl`.
    for function in inspect.unwrap(checkpoint), torch.utils.checkpoint.CheckpointFunction.forward:
        monkeypatch.setattr(function, "__code__", function.__code__.replace(co_name="renamed"))
    model = mlp()
    got = edited_gradients(model, lambda x: checkpoint(model, x, use_reentrant=reentrant))
    assert_identical(got, edited_gradients(model, model))


@pytest.mark.parametrize("on", ["output", "input"])
@pytest.mark.parametrize("part", ["body", "body.fc1"])
def test_composable_checkpoint_which_leaves_no_frame(part, on):
    model = Wired(lambda self, x: self.body(x), body=mlp())
    want = edited_gradients(model, model, on)
    composable_checkpoint(model.get_submodule(part))
    assert_identical(edited_gradients(model, model, on), want)


@pytest.mark.parametrize("reentrant", [False, True])
def test_saved_tensor_hooks_around_and_inside_the_checkpoint_keep_working(reentrant):
    packed = []

    def body(self, x):
        with saved_tensors_hooks(lambda t: packed.append(t.shape) or t.detach(), lambda t: t):
            x = self.fc1(x)
        return x.tanh()

    def forward(x):
        with save_on_cpu():
            return checkpoint(model, x, use_reentrant=reentrant)

    model = Wired(body, fc1=nn.Linear(4, 4))
    gradients(model, forward(X).sum())
    without_edit = packed.copy()
    packed.clear()
    got = edited_gradients(model, forward)
    assert packed == without_edit != []
    assert_identical(got, edited_gradients(model, model))


@pytest.mark.parametrize("inner", [False, True])
@pytest.mark.parametrize("outer", [False, True])
def test_every_nesting_of_the_two_kinds(outer, inner):
    model = mlp()

    def middle(x):
        return checkpoint(model, x.cos(), use_reentrant=inner).sin()

    want = edited_gradients(model, lambda x: model(x.cos()).sin())
    with pytest.MonkeyPatch.context() as patch:
        # torch warns of a reentrant checkpoint in another, whose inputs have no gradient at first.
        patch.setattr(torch.utils.checkpoint, "check_backward_validity", lambda inputs: None)
        got = edited_gradients(model, lambda x: checkpoint(middle, x, use_reentrant=outer))
    assert_identical(got, want)


def test_another_librarys_copy_of_the_reentrant_checkpoint():
    class Recompute(torch.autograd.Function):
        @staticmethod
        def forward(context, run_function, x):
            context.run_function, context.x = run_function, x.detach().requires_grad_()
            return run_function(x)

        @staticmethod
        def backward(context, gradient):
            with torch.enable_grad():
                context.run_function(context.x).backward(gradient)
            return None, context.x.grad

    model = mlp()
    got = edited_gradients(model, lambda x: Recompute.apply(model, x))
    assert_identical(got, edited_gradients(model, model))
