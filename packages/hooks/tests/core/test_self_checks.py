"""When torch changes, each tool gives the right result or an error that says what happened."""

import copy
import functools
import json
import os
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.utils.checkpoint
from torch import nn

from trainrig.hooks import capture, compare, edit, find_nan, watch
from trainrig.hooks._core import self_checks, torch_private

from ..helpers import assert_identical, checkpointed, gradients, hook_count, mlp
from .renaming import renamed, torch_functions_using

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
    "torch._C._functorch:is_batchedtensor": {"compare", "find_nan", "watch"},
    "torch._C._functorch:is_legacy_batchedtensor": {"compare", "find_nan", "watch"},
    "torch._C._functorch:is_functorch_wrapped_tensor": {"find_nan", "watch"},
    "torch._C._dynamo.eval_frame:set_code_exec_strategy": {"watch"},
    "torch.autograd.graph:_engine_run_backward": {"find_nan", "watch"},
    "torch.autograd:_make_grads": {"find_nan"},
    "torch.autograd.variable:Variable:_execution_engine": {"find_nan", "watch"},
    "torch.utils.checkpoint:_CheckpointFrame": {"edit non-reentrant"},
    "torch.utils.checkpoint:CheckpointFunction": {"edit reentrant"},
    "torch.utils.checkpoint:_checkpoint_without_reentrant_generator": set(),
    "torch._ops:OpOverload:namespace": {"find_nan"},
    "torch._ops:OpOverload:tags": {"find_nan"},
    "torch.utils._python_dispatch:TorchDispatchMode": {"compare", "find_nan"},
    "torch._dynamo:reset_code_caches": {"watch"},
    "torch._dynamo.eval_frame:_TorchDynamoContext": {"compare", "find_nan"},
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
    "_buffers": {"compare", "find_nan", "watch"},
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
    for record in ("_passed", "_given_up", "_warnings_given"):
        monkeypatch.setattr(self_checks, record, set())


@pytest.fixture
def wrapped_checkpoint(monkeypatch):
    """Wrap `checkpoint` as a library might have before our import, without `functools.wraps`."""
    original = torch.utils.checkpoint.checkpoint

    def wrapper(*args, **kwargs):
        return original(*args, **kwargs)

    monkeypatch.setattr(torch.utils.checkpoint, "checkpoint", wrapper)
    monkeypatch.setattr(self_checks, "_checkpoint", wrapper)


def rename_in_torch(monkeypatch, name):
    """Rename an attribute, a variable or a key throughout torch's Python code."""
    for function in torch_functions_using({name}).get(name, ()):
        code = renamed(function.__code__, name, f"{name}_renamed")
        monkeypatch.setattr(function, "__code__", code)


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
        "compare": lambda: compare(model, copy.deepcopy(model), x),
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
    with pytest.warns(RuntimeWarning, match="very same layers"):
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


def edited_gradients(*, reentrant):
    torch.manual_seed(0)
    model = checkpointed(mlp(), reentrant)
    with add_one(model):
        loss = model(torch.ones(4, requires_grad=True)).sum()
    return gradients(model, loss)


@pytest.mark.usefixtures("first_use", "wrapped_checkpoint")
@pytest.mark.parametrize(
    ("reentrant", "check"), [(True, "reentrant_checkpoints"), (False, "non_reentrant_checkpoints")]
)
def test_a_wrapped_checkpoint_is_tried_and_gives_right_gradients(reentrant, check):
    assert_identical(edited_gradients(reentrant=reentrant), edited_gradients(reentrant=None))
    assert getattr(self_checks, check) in self_checks._passed


@pytest.mark.usefixtures("first_use", "wrapped_checkpoint")
@pytest.mark.parametrize(("reentrant", "name"), [(True, "run_function"), (False, "recompute_fn")])
def test_a_wrapped_checkpoint_does_not_hide_a_moved_name(monkeypatch, reentrant, name):
    rename_in_torch(monkeypatch, name)
    with pytest.raises(RuntimeError, match=r"edit cannot work .* reentrant checkpoints"):
        edited_gradients(reentrant=reentrant)


@pytest.mark.usefixtures("first_use", "wrapped_checkpoint")
def test_a_non_reentrant_trial_that_cannot_run_warns_once(monkeypatch):
    name = "_checkpoint_without_reentrant_generator"
    namespace = vars(torch.utils.checkpoint)
    monkeypatch.setitem(namespace, f"{name}_renamed", namespace[name])
    monkeypatch.delitem(namespace, name)
    rename_in_torch(monkeypatch, name)

    with pytest.warns(RuntimeWarning, match=r"edit could not check .* replaced") as caught:
        got = edited_gradients(reentrant=False)
    assert len(caught) == 1
    assert self_checks.non_reentrant_checkpoints not in self_checks._passed
    assert_identical(got, edited_gradients(reentrant=None))

    # Each hooked call asks for the check, so it must not cost a thread each time.
    monkeypatch.setattr(threading.Thread, "start", gone)
    assert_identical(got, edited_gradients(reentrant=False))


@pytest.mark.usefixtures("first_use")
def test_another_librarys_checkpoint_class_is_not_tried(monkeypatch):
    class Offloading(torch.utils.checkpoint.CheckpointFunction):
        pass

    monkeypatch.setattr(torch.utils.checkpoint, "CheckpointFunction", Offloading)
    with pytest.warns(RuntimeWarning, match=r"edit could not check .*CheckpointFunction"):
        got = edited_gradients(reentrant=True)
    assert self_checks.reentrant_checkpoints not in self_checks._passed
    assert_identical(got, edited_gradients(reentrant=None))


@pytest.mark.usefixtures("first_use")
def test_checks_wait_while_no_thread_can_start(monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    model, x = checkpointed(mlp(), reentrant=False), torch.ones(4)
    with monkeypatch.context() as patch:
        patch.setattr(threading.Thread, "start", refuse)
        with pytest.warns(RuntimeWarning, match="could not check .* no thread") as caught:
            got = use_every_tool(model, x)
    assert len(caught) == 1
    assert not self_checks._passed
    assert_identical(got, use_every_tool(model, x))
    assert self_checks.non_reentrant_checkpoints in self_checks._passed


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


@pytest.mark.usefixtures("first_use")
def test_a_moved_switch_of_compiled_autograd_warns_once_and_stops_no_tool(monkeypatch):
    model, x = checkpointed(mlp(), reentrant=False), torch.ones(4)
    monkeypatch.delattr("torch._dynamo.compiled_autograd.compiled_autograd_enabled")
    with pytest.warns(RuntimeWarning, match=r"compiled autograd in torch \d") as caught:
        got = use_every_tool(model, x)
    assert len(caught) == 1
    assert_identical(got, use_every_tool(model, x))


def assert_only_find_nan_refuses(subject):
    model, x = mlp(), torch.ones(4)
    with pytest.raises(RuntimeError, match=rf"find_nan cannot work with torch \d.* {subject}"):
        find_nan(model, lambda: model(x))
    assert compare(model, copy.deepcopy(model), x).culprit is None


@pytest.mark.usefixtures("first_use")
@pytest.mark.parametrize(
    ("member", "replacement"),
    [("tags", gone), ("tags", lambda op: []), ("namespace", gone), ("namespace", lambda op: "at")],
)
def test_a_changed_trait_of_operators_is_reported(monkeypatch, member, replacement):
    torch_private.compiler()
    monkeypatch.setattr(torch._ops.OpOverload, member, property(replacement))
    assert_only_find_nan_refuses("operator traits")


@pytest.mark.usefixtures("first_use")
def test_another_op_behind_torch_tensor_is_reported(monkeypatch):
    torch_private.compiler()
    monkeypatch.setattr(torch.ops.aten, "lift_fresh", torch.ops.aten.lift)
    assert_only_find_nan_refuses("tensors from python")


@pytest.mark.usefixtures("first_use")
def test_renamed_statistics_of_batch_norm_are_reported(monkeypatch):
    op_arguments = torch_private.op_arguments

    # A schema is made in C++, so it is changed as it is read.
    def with_new_names(op):
        return [
            torch_private.Argument(name.replace("running_", "moving_"), is_written)
            for name, is_written in op_arguments(op)
        ]

    monkeypatch.setattr(torch_private, "op_arguments", with_new_names)
    assert_only_find_nan_refuses("batch norm statistics")


@pytest.mark.usefixtures("first_use")
@pytest.mark.parametrize("namespace", ["c10d", "_c10d_functional"])
def test_moved_collectives_stop_only_a_distributed_find_nan(monkeypatch, namespace):
    model, x = mlp(), torch.ones(4)
    torch_private.compiler()
    real = torch._ops.OpOverload.namespace.fget
    moved = property(lambda op: "comms" if real(op) == namespace else real(op))
    monkeypatch.setattr(torch._ops.OpOverload, "namespace", moved)
    assert find_nan(model, lambda: model(x)) is None
    monkeypatch.setattr(dist, "is_initialized", lambda: True)
    assert_only_find_nan_refuses("collectives")
