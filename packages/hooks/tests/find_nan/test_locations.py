"""The module and line that a finding names, where the stack alone does not show them."""

import inspect

import pytest
import torch
from torch import nn

from trainrig.hooks import capture, edit, find_nan, watch

from ..helpers import Fn, mlp


class Spiky(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient / 0


class WithoutOps(Spiky):
    @staticmethod
    def forward(ctx, x):
        return x


class WithSetupContext(Spiky):
    @staticmethod
    def forward(x):
        return x.clone()

    @staticmethod
    def setup_context(ctx, inputs, output):
        pass


class Decorated(Spiky):
    @staticmethod
    @torch.amp.custom_fwd(device_type="cpu")
    def forward(ctx, x):
        return x.clone()


def apply_without_a_frame(function):
    """From torch 2.14, `Function.apply` is this C code."""
    return torch._C._FunctionBase.__dict__["apply"].__get__(None, function)


@pytest.mark.parametrize("get_apply", [lambda function: function.apply, apply_without_a_frame])
@pytest.mark.parametrize("function", [Spiky, WithoutOps, WithSetupContext, Decorated])
def test_custom_function_is_named_at_the_line_that_applies_it(function, get_apply):
    apply = get_apply(function)
    model = mlp(Fn(lambda x: apply(x)))
    found = find_nan(model, lambda: model(torch.ones(4)).sum().backward())
    assert (found.module, found.op, found.phase) == ("act", function.__name__, "backward")
    assert (found.filename, found.lineno) == (__file__, model.act.fn.__code__.co_firstlineno)
    assert f"div in {function.__name__}Backward at {__file__}:" in found.chain[0].note


def test_custom_function_belongs_to_its_caller_and_not_to_a_module_inside_it():
    class Around(Spiky):
        @staticmethod
        def forward(ctx, x):
            return model.act.inner(x)

    model = mlp(Fn(Around.apply))
    model.act.inner = nn.Tanh()
    found = find_nan(model, lambda: model(torch.ones(4)).sum().backward())
    assert (found.module, found.op) == ("act", "Around")


def test_hook_on_a_gradient_is_named_at_its_own_line():
    def spoil(name, gradient):
        return gradient / 0

    with edit(model := mlp(), "act", spoil, on="grad"):
        found = find_nan(model, lambda: model(torch.ones(4)).sum().backward())
    assert (found.filename, found.lineno) == (__file__, inspect.getsourcelines(spoil)[1] + 1)
    assert "in a hook on a gradient" in found.chain[0].note


@pytest.mark.parametrize("tool", [watch, lambda model: capture(model, "*", inputs=True)])
def test_a_line_of_another_tool_is_never_taken_for_the_users(tool):
    model, x = nn.Identity(), torch.tensor([torch.nan])  # which the tool's hook is first to read

    def step():
        return model(x)

    with tool(model):
        found = find_nan(model, step)
    assert (found.op, found.filename) == ("input", __file__)
    assert found.lineno == step.__code__.co_firstlineno + 1
