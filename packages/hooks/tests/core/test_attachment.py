"""What holds for every tool that attaches."""

import contextvars
import copy
import gc
import io
import weakref

import pytest
import torch
from torch import nn

from trainrig.hooks import UnfiredHookWarning, attach, capture, edit, watch

from ..helpers import assert_identical, gradients, hook_count, mlp, script, sequential

TOOLS = {
    "attach": lambda model: attach(model, "*", lambda name, value: None, on="grad"),
    "edit": lambda model: edit(model, "*", lambda name, value: value + 1),
    "capture": lambda model: capture(model, "*", grads=True, inputs=True),
    "watch": watch,
}
each_tool = pytest.mark.parametrize("tool", TOOLS.values(), ids=TOOLS)


@each_tool
@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_hooks_come_off_after_an_exception(tool, error):
    model = mlp()
    attributes = [set(vars(module)) for module in model.modules()]
    with pytest.raises(error), tool(model):
        raise error
    assert hook_count(model) == 0
    assert [set(vars(module)) for module in model.modules()] == attributes


@each_tool
def test_remove_is_idempotent_final_and_frees_the_tool(tool):
    model = mlp()
    handle = tool(model)
    model(torch.ones(4)).sum().backward()
    handle.remove()
    handle.remove()
    assert hook_count(model) == 0
    with pytest.raises(RuntimeError, match="removed"), handle:
        pass
    alive = weakref.ref(handle)
    del handle
    gc.collect()
    assert alive() is None


@each_tool
def test_close_is_remove(tool):
    model = mlp()
    handle = tool(model)
    with pytest.warns(UnfiredHookWarning) as caught:
        handle.close()
    assert (hook_count(model), caught[0].filename) == (0, __file__)
    handle.close()
    handle.remove()


@each_tool
def test_a_cycle_leaves_nothing_for_the_garbage_collector(tool):
    model = mlp(nn.ReLU(inplace=True))

    def cycle():
        with tool(model):
            model(torch.ones(2, 3, 4, requires_grad=True)).sum().backward()

    cycle()
    gc.collect()
    gc.disable()
    try:
        cycle()
        assert gc.collect() == 0
    finally:
        gc.enable()


@each_tool
def test_cycles_leave_no_context_variables_behind(tool):
    model, sizes = mlp(), []
    for _ in range(3):
        with tool(model):
            model(torch.ones(4))
        sizes.append(len(contextvars.copy_context()))
    assert sizes[1] == sizes[2]


@each_tool
def test_interrupted_installation_leaves_nothing(tool):
    class Interrupting(nn.Tanh):
        def register_forward_hook(self, *args, **kwargs):
            raise KeyboardInterrupt

    model = mlp(Interrupting())
    with pytest.raises(KeyboardInterrupt):
        tool(model)
    assert hook_count(model) == 0


@each_tool
def test_copies_and_saved_models_have_no_live_hooks(tool):
    model, x, file = mlp(), torch.ones(4), io.BytesIO()
    want = model(x)
    with pytest.warns(UnfiredHookWarning), tool(model):
        torch.save(model, file)
        file.seek(0)
        for other in copy.deepcopy(model), torch.load(file, weights_only=False):
            assert_identical(other(x), want)


@pytest.mark.parametrize("name", ["attach", "capture", "watch"])
def test_observing_changes_no_bit(name):
    model, x = mlp(nn.Sequential(nn.ReLU(inplace=True), nn.Dropout())), torch.randn(2, 3, 4)

    def step():
        torch.manual_seed(1)
        output = model(x)
        return output, gradients(model, output.square().sum())

    want = step()
    with TOOLS[name](model):
        assert_identical([step(), step()], [want, want])


def test_hook_that_never_fires_is_reported():
    model, x = nn.MultiheadAttention(4, 2), torch.ones(3, 4)
    with pytest.warns(UnfiredHookWarning, match="fired on out_proj") as caught, capture(model, "*"):
        model(x, x, x)
    assert caught[0].filename == __file__


def test_torchscript_is_reported():
    model = sequential(plain=nn.Tanh(), scripted=script(mlp()))
    with pytest.warns(UnfiredHookWarning, match=r"scripted\.fc1"), capture(model, "*") as run:
        model(torch.ones(4))
    assert len(run.outputs["plain"]) == 1
    with pytest.raises(TypeError, match="TorchScript"):
        capture(model, "scripted.fc1")


def test_hooks_added_after_a_compiled_call_fire_and_cause_no_recompile():
    graphs, runs = [], []

    def backend(graph, inputs):
        graphs.append(graph)
        return lambda *args: runs.append(1) or graph(*args)

    torch.compiler.reset()
    model, x = torch.compile(mlp(), backend=backend), torch.ones(4)
    model(x)
    first, second = capture(model, "fc1"), capture(model, "fc2")
    model(x)
    first.remove()  # out of order
    model(x)
    second.remove()
    model(x)
    assert (len(first.outputs["fc1"]), len(second.outputs["fc2"])) == (1, 2)
    assert (len(graphs), len(runs)) == (1, 2)
