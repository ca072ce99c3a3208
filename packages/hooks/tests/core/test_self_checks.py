"""When torch changes, each tool gives the right result or an error that says what happened."""

import functools
import json
import os
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch
import torch.utils.checkpoint
from torch import nn

from trainrig.hooks import capture, compare, edit, find_nan, watch
from trainrig.hooks._core import self_checks, torch_private

from ..helpers import assert_identical, checkpointed, gradients, hook_count, mlp

CHECKPOINTED = {"edit non-reentrant", "edit reentrant"}
REPLAYING = {*CHECKPOINTED, "edit", "capture gradients"}
OBSERVING = {*REPLAYING, "attach", "capture", "capture compiled", "capture wrapped"}

# For each name, the uses in renaming.py that must raise without it. All others must be unaffected.
NEEDED_BY = {
    "torch._C:_current_graph_task_id": {*OBSERVING, "find_nan", "watch"},
    "torch._C:_current_autograd_node": {"find_nan"},
    "torch._C:_is_tracing": {"find_nan", "watch"},
    "torch._C:_are_functorch_transforms_active": {"find_nan", "watch"},
    "torch._C:_is_fwd_grad_enabled": {*REPLAYING, "watch"},
    "torch._C._autograd:_top_saved_tensors_default_hooks": {*REPLAYING, "watch"},
    "torch._C._autograd:_pop_saved_tensors_default_hooks": CHECKPOINTED,
    "torch._C._autograd:_push_saved_tensors_default_hooks": CHECKPOINTED,
    "torch._C._autograd:_get_sequence_nr": {"find_nan"},
    "torch._C._functions:CopySlices": {"find_nan"},
    "torch._C._functorch:is_batchedtensor": {"find_nan", "watch"},
    "torch._C._functorch:is_legacy_batchedtensor": {"find_nan", "watch"},
    "torch._C._functorch:is_functorch_wrapped_tensor": {"find_nan", "watch"},
    "torch._C._dynamo.eval_frame:set_code_exec_strategy": {"watch"},
    "torch.autograd.graph:_engine_run_backward": {"find_nan", "watch"},
    "torch.autograd:_make_grads": {"find_nan"},
    "torch.autograd.variable:Variable:_execution_engine": {"find_nan", "watch"},
    "torch.utils.checkpoint:_CheckpointFrame": {"edit non-reentrant"},
    "torch.utils._python_dispatch:TorchDispatchMode": {"compare", "find_nan"},
    "torch._dynamo:reset_code_caches": {"watch"},
    "torch._dynamo.convert_frame:input_codes": {"watch"},
    "torch._dynamo.eval_frame:OptimizedModule": {"capture compiled"},
    "torch._subclasses.functional_tensor:FunctionalTensor": {"watch"},
    "torch.fx.experimental.proxy_tensor:_get_proxies": {"watch"},
    "torch.distributed.algorithms._checkpoint.checkpoint_wrapper:ActivationWrapper": {
        "capture wrapped"
    },
    "torch.jit._script:RecursiveScriptModule": set(),
    "torch.jit._script:ScriptModule": set(),
    "_checkpoint_wrapped_module": {"capture wrapped"},
    "_orig_mod": {"capture compiled"},
    "_modules": {*OBSERVING, "compare", "find_nan", "watch"},
    "_buffers": {"compare", "find_nan"},
    "_forward_hooks": CHECKPOINTED,
    "_forward_cls": {"find_nan"},
    "recompute_fn": {"edit non-reentrant"},
    "run_function": {"edit reentrant"},
    "t_outputs": {"find_nan", "watch"},
}


@pytest.fixture(scope="module")
def outcomes():
    command = [sys.executable, Path(__file__).with_name("renaming.py"), *NEEDED_BY]
    # A process that has used an accelerator cannot fork.
    env = {**os.environ, "CUDA_VISIBLE_DEVICES": ""}
    printed = subprocess.check_output(command, text=True, env=env)
    return dict(map(json.loads, printed.splitlines()))


@pytest.mark.slow
@pytest.mark.parametrize("name", NEEDED_BY)
def test_a_renamed_name_stops_the_tools_that_need_it_and_no_others(outcomes, name):
    assert outcomes[name].keys() == outcomes["nothing"].keys()
    for use, outcome in outcomes[name].items():
        if use in NEEDED_BY[name]:
            tool = use.split()[0]
            expected = f"RuntimeError: trainrig.hooks.{tool} cannot work with torch "
            assert outcome.get("error", "").startswith(expected + torch.__version__), use
        else:
            assert outcome == {"result": outcomes["nothing"][use]["result"]}, use


@pytest.fixture
def first_use(monkeypatch):
    monkeypatch.setattr(self_checks, "_passed", set())


def add_one(model):
    return edit(model, "*.act", lambda name, output: output + 1)


@pytest.mark.usefixtures("first_use")
def test_edit_raises_if_a_checkpoint_recomputes_by_another_route(monkeypatch):
    class Stubborn(torch.utils.checkpoint._CheckpointFrame):
        """Keeps every name, and goes on using the function that it was given first."""

        recompute_fn = property(
            lambda self: self.first, lambda self, fn: vars(self).setdefault("first", fn)
        )

    monkeypatch.setattr(torch.utils.checkpoint, "_CheckpointFrame", Stubborn)
    model = checkpointed(mlp(), reentrant=False)
    with pytest.raises(RuntimeError, match=r"edit .* non reentrant checkpoints"), add_one(model):
        model(torch.ones(4))
    assert hook_count(model) == 0


@pytest.mark.usefixtures("first_use")
def test_edit_raises_if_a_checkpoint_gives_no_sign_of_itself(monkeypatch):
    monkeypatch.setattr(torch._C._autograd, "_top_saved_tensors_default_hooks", lambda _: None)
    model = checkpointed(mlp(), reentrant=False)
    for _ in range(2):  # a failure is not remembered as a pass
        with pytest.raises(RuntimeError, match=r"edit .* checkpoint detection"):
            add_one(model)
    assert hook_count(model) == 0


def gone(*args):
    raise AttributeError("renamed")


@pytest.mark.usefixtures("first_use")
@pytest.mark.parametrize(
    ("owner", "name", "tool"),
    [
        # These are members of C classes, or used from C. So they can be hidden, but not renamed.
        (torch.Tensor, "_base", "capture"),
        (torch.Tensor, "_version", "compare"),
        (torch.Tensor, "_values", "find_nan"),
        (torch.Tensor, "_backward_hooks", "watch"),
        (torch._ops.OpOverload, "_schema", "find_nan"),
        (torch._ops.OpOverload, "_opname", "compare"),
    ],
)
def test_a_hidden_member_is_reported(monkeypatch, owner, name, tool):
    model, x = mlp(), torch.ones(4)
    start = {
        "capture": lambda: capture(model, "*", grads=True),
        "compare": lambda: compare(model, model, x),
        "find_nan": lambda: find_nan(model, lambda: model(x)),
        "watch": lambda: watch(model),
    }[tool]
    torch_private.compiler()
    with monkeypatch.context() as patch:
        patch.setattr(owner, name, property(gone), raising=False)
        with pytest.raises(RuntimeError, match=rf"hooks\.{tool} cannot work with torch \d"):
            start()
    assert hook_count(model) == 0


@pytest.mark.usefixtures("first_use")
def test_checks_neither_feel_nor_change_the_callers_state():
    model, x, ops = mlp(), torch.ones(4), []
    random_state = torch.get_rng_state()

    def note(op, types, args, kwargs):
        ops.append(op)
        return op(*args, **kwargs)

    with torch.inference_mode(), torch.device("meta"), torch_private.intercepting_ops(note):
        self_checks.require(
            "edit", self_checks.reentrant_checkpoints, self_checks.non_reentrant_checkpoints
        )
    assert ops == []
    with torch.inference_mode():
        assert find_nan(nn.Tanh(), lambda: model(x)) is None
    assert torch.equal(torch.get_rng_state(), random_state)


def use_every_tool(model, x):
    """Return a result of each tool. `model` checkpoints, so that the checks of that run too."""
    with add_one(model):
        loss = model(x).sum()
    edited = gradients(model, loss)
    with watch(model) as watcher:
        model(x).sum().backward()
    watcher.check()
    assert find_nan(model, lambda: model(x).sum().backward()) is None
    assert compare(model, model, x).culprit is None
    return edited


@pytest.mark.usefixtures("first_use")
@pytest.mark.parametrize(
    "kind", ["forward", "forward_pre", "module_registration", "buffer_registration"]
)
def test_global_module_hooks_see_only_the_users_modules(kind):
    model, seen = checkpointed(mlp(), reentrant=False), set()
    register = getattr(nn.modules.module, f"register_module_{kind}_hook")
    with register(lambda module, *details: seen.add(module)):
        use_every_tool(model, torch.ones(4))
    assert seen <= set(model.modules())


@pytest.mark.usefixtures("first_use")
@pytest.mark.parametrize(
    "replacement",
    [
        functools.partial(torch.utils.checkpoint.checkpoint, use_reentrant=False),
        lambda function, *args, **options: function(*args),
    ],
    ids=["partial", "none"],
)
@pytest.mark.parametrize("before_import", [False, True])
def test_a_program_may_replace_the_checkpoint_function(monkeypatch, replacement, before_import):
    monkeypatch.setattr(torch.utils.checkpoint, "checkpoint", replacement)
    if before_import:
        monkeypatch.setattr(self_checks, "_checkpoint", replacement)
    use_every_tool(checkpointed(mlp(), reentrant=False), torch.ones(4))


@pytest.mark.usefixtures("first_use")
def test_checks_wait_while_no_thread_can_start(monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    model, x = checkpointed(mlp(), reentrant=False), torch.ones(4)
    with monkeypatch.context() as patch:
        patch.setattr(threading.Thread, "start", refuse)
        got = use_every_tool(model, x)
    assert not self_checks._passed
    assert_identical(got, use_every_tool(model, x))


@pytest.mark.usefixtures("first_use")
@pytest.mark.filterwarnings("ignore:The .grad attribute of a Tensor that is not a leaf")
def test_checks_stay_out_of_compiled_autograd():
    model, graphs = mlp(), []
    compiled_autograd = torch_private.compiler().compiled_autograd
    with compiled_autograd._enable(lambda graph: graphs.append(graph) or graph):
        assert find_nan(model, lambda: model(torch.ones(4))) is None
        assert graphs == []
        model(torch.ones(4)).sum().backward()
    assert len(graphs) == 1
