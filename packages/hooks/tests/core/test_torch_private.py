"""Fails when a private torch API that the package relies on moves or changes its meaning."""

import importlib
import inspect
import subprocess
import sys
import threading

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from trainrig.hooks._core import torch_private
from trainrig.hooks._core.stack import backward_calls, frames


@pytest.mark.parametrize(("home", "name", "attribute"), torch_private.WRAPPERS)
def test_wrappers(home, name, attribute):
    wrapper = getattr(importlib.import_module(home), name)
    assert torch_private.wrapped_attribute(wrapper) == attribute
    assert attribute in inspect.getsource(wrapper)


def test_autograd_engine():
    y = torch.ones(2, requires_grad=True).exp()
    assert torch_private.node_number(y.grad_fn) == torch_private.newest_node_number()
    seen = []

    def hook(gradient):
        seen.extend([torch_private.backward_id() != -1, torch_private.running_node().name()])
        seen.append(bool(backward_calls(threading.get_ident())))
        torch_private.after_backward(lambda: seen.append("end"))

    y.register_hook(hook)
    y.sum().backward()
    assert seen == [True, "ExpBackward0", True, "end"]
    assert (torch_private.backward_id(), torch_private.running_node()) == (-1, None)


def test_ends_of_a_backward_pass():
    x = torch.ones((), requires_grad=True)
    y, seen = x * 2, []
    calls = lambda: backward_calls(threading.get_ident())  # noqa: E731
    y.register_hook(lambda _: seen.extend(map(torch_private.backward_ends, calls())))
    y.backward(retain_graph=True)
    torch.autograd.grad(y, x)
    assert seen == [([y], []), ([y], [x])]


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpoints(reentrant):
    seen = []

    def body(x):
        places = [
            *torch_private.reentrant_checkpoints(frames()),
            *torch_private.non_reentrant_checkpoints(torch_private.pack_hooks()),
        ]
        found = [callable(getattr(*place)) for place in places]
        seen.extend([torch_private.may_be_checkpointed(), found])
        assert torch_private.inside_custom_function() == reentrant
        return x * 2

    checkpoint(body, torch.ones(1, requires_grad=True), use_reentrant=reentrant)
    assert seen == [True, [True]]
    assert not torch_private.may_be_checkpointed()


def test_tensors_and_operators():
    base = torch.ones(2)
    view = base[:1].add_(1)
    assert torch_private.view_base(view) is base
    assert torch_private.version(base) == 1
    assert torch_private.sparse_values(base.to_sparse()).tolist() == [2, 1]
    op = torch.ops.aten.add_.Tensor
    assert torch_private.op_name(op) == "add_"
    assert torch_private.op_arguments(op) == [("self", True), ("other", False), ("alpha", False)]
    assert not torch_private.dispatches_itself(nn.Parameter)
    assert torch_private.dispatches_itself(
        importlib.import_module("torch.distributed.tensor").DTensor
    )
    assert not torch_private.transforming()
    assert torch.vmap(lambda x: x * torch_private.transforming())(base).any()


def test_operator_traits():
    aten = torch.ops.aten
    assert torch_private.written_parameters(aten.add_.Tensor) == ["self"]
    assert torch_private.written_parameters(aten.t_.default) == []
    for op in (aten.native_batch_norm.default, aten.cudnn_batch_norm.default):
        assert torch_private.written_parameters(op) == ["running_mean", "running_var"]
    assert all(map(torch_private.is_collective, torch_private.all_reduce_ops()))
    assert not torch_private.is_collective(aten.add_.Tensor)
    assert not torch_private.makes_tensor_from_python(aten.add_.Tensor)


def test_a_higher_order_operator_has_no_traits():
    cond = torch.ops.higher_order.cond
    assert torch_private.op_tags(cond) == []
    assert torch_private.written_parameters(cond) == []
    assert not torch_private.is_aten(cond)
    assert not torch_private.is_collective(cond)


def test_compiler():
    torch.compile(lambda x: x + 1, backend="eager")(torch.ones(1))
    assert torch_private.compiled_something()
    with torch_private.guarding_on_hooks():
        assert not torch._dynamo.config.skip_nnmodule_hook_guards


def test_entry_of_compiled_code():
    assert torch.compile(lambda: None).__code__ is torch_private.compiled_entry_code()


@pytest.mark.slow
def test_no_tool_turns_off_the_checks_of_distributions_as_the_compiler_does():
    code = """if True:
        import torch
        from trainrig import hooks
        model, x = torch.nn.Linear(2, 2), torch.ones(2)
        hooks.find_nan(model, lambda: model(x))
        hooks.compare(model, model, x)
        with hooks.watch(model), hooks.capture(model, "", grads=True):
            model(x).sum().backward()
        torch.distributions.Categorical(x * torch.nan)
    """
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=False)
    assert "ValueError: Expected parameter probs" in done.stderr


def test_parameters_that_a_collective_fills():
    c10d = torch.ops.c10d
    assert torch_private.receiving_parameters(c10d.allgather_.default) == ["output_tensors"]
    assert torch_private.receiving_parameters(c10d.recv_.default) == ["tensors"]
    assert torch_private.receiving_parameters(c10d.allreduce_.default) == []


def test_tracing_for_autograd():
    seen = []
    note = torch.compiler.allow_in_graph(lambda x: seen.append(torch_private.is_traced(x)))
    torch.compile(lambda x: note(x) or x + 1, backend="aot_eager")(torch.ones(1))
    assert (seen[0], seen[-1]) == (False, True)


@pytest.mark.slow
def test_import_loads_neither_the_compiler_nor_matplotlib():
    code = "import sys, trainrig.hooks; print({'torch._dynamo', 'matplotlib'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
