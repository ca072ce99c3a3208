"""When a private name of torch moves, what needs it says so, and everything else still works."""

import re
import subprocess
import sys
import textwrap

import pytest
import torch
from torch._functorch import partitioners
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

from trainrig.gpu_ops import torch as ours
from trainrig.gpu_ops.torch import _private


@pytest.fixture(autouse=True)
def first_use(monkeypatch):
    """Forget what earlier calls looked up or checked."""
    monkeypatch.setattr(_private, "_unusual_keys", None)
    _private.bare_apply.cache_clear()
    _private._check_that_policies_arrive.cache_clear()
    torch.compiler.reset()
    with torch._functorch.config.patch(enable_autograd_cache=False):
        yield


def names_torch_and(tool):
    return re.escape(f"trainrig.gpu_ops.torch cannot run {tool} on torch {torch.__version__}")


def plain_dropout_works():
    return ours.dropout(torch.ones(4), seed=0).tolist() == [2, 0, 2, 2]


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (torch._C, "_dispatch_keys"),
        (torch._C, "_dispatch_tls_local_include_set"),
        (torch._C, "_dispatch_key_parse"),
        (torch._C, "DispatchKeySet"),
        (torch._C.DispatchKeySet, "raw_repr"),
        (forward_ad, "_current_level"),
    ],
)
def test_what_the_direct_way_needs(monkeypatch, owner, name):
    x = torch.ones(4)
    monkeypatch.delattr(owner, name)
    with pytest.raises(RuntimeError, match=f"{names_torch_and('eager dropout')}.*{name}"):
        ours.dropout(x)
    assert ours.Dropout().eval()(x) is x
    assert torch.ops.trainrig.dropout(x, None, None, None, 0, 0, 0.5, [0]).tolist() == [2, 0, 2, 2]


def test_a_renamed_dispatch_key(monkeypatch):
    parse = torch._C._dispatch_key_parse
    monkeypatch.setattr(
        torch._C, "_dispatch_key_parse", lambda name: parse(name.replace("Autocast", "Gone"))
    )
    with pytest.raises(RuntimeError, match=f"{names_torch_and('eager dropout')}.*AutocastCPU"):
        ours.dropout(torch.ones(4))


def test_what_eager_gradients_need(monkeypatch):
    monkeypatch.delattr(torch._C, "_FunctionBase")
    with pytest.raises(RuntimeError, match=names_torch_and("eager dropout with gradients")):
        ours.dropout(torch.ones(4, requires_grad=True))
    assert plain_dropout_works()


def test_what_the_traced_way_needs(monkeypatch):
    monkeypatch.delattr(torch._C, "_are_functorch_transforms_active")
    tool = "traced, compiled or transformed dropout"
    with pytest.raises(RuntimeError, match=names_torch_and(tool)):
        ours.dropout(torch.ones(4, device="meta"))
    assert plain_dropout_works()


@pytest.mark.parametrize("name", ["get_interpreter_stack", "TransformType"])
def test_what_transforms_need(monkeypatch, name):
    def loss(x):
        with monkeypatch.context() as patch:
            patch.delattr(torch._C._functorch, name)
            return ours.dropout(x, seed=0).sum()

    with pytest.raises(RuntimeError, match=names_torch_and("dropout under torch.func")):
        torch.func.grad(loss)(torch.ones(4))


def test_what_cuda_needs(monkeypatch):
    # A build for the CPU lacks it already.
    monkeypatch.delattr(torch._C, "_cuda_getCurrentRawStream", raising=False)
    with pytest.raises(RuntimeError, match=names_torch_and("dropout on CUDA")):
        _private.current_stream(0)
    assert plain_dropout_works()


def remove(name):
    return lambda patch: patch.delattr(partitioners, name)


def stop_copying_the_tag(patch):
    fields = [field for field in torch.fx.proxy._COPY_META_FIELDS if field != "recompute"]
    patch.setattr(torch.fx.proxy, "_COPY_META_FIELDS", fields)


def read_the_tag_from_another_entry(patch):
    patch.setattr(partitioners, "must_recompute", lambda node: "remat" in node.meta)


@pytest.mark.parametrize(
    "change",
    [
        remove("_is_tangent"),
        remove("must_recompute"),
        stop_copying_the_tag,
        read_the_tag_from_another_entry,
    ],
)
def test_what_a_compiled_seed_needs(monkeypatch, change):
    """Left unnoticed, these could give the backward pass another mask."""
    compiled = torch.compile(ours.Dropout(), fullgraph=True, backend="aot_eager")
    change(monkeypatch)
    tool = "dropout with a drawn seed under torch.compile"
    with pytest.raises(RuntimeError, match=names_torch_and(tool)):
        compiled(torch.ones(4, requires_grad=True))
    assert plain_dropout_works()


@pytest.mark.slow
@pytest.mark.parametrize("budget", [1.0, 0.0])
def test_the_check_of_the_tags_does_not_disturb_the_compile_that_it_runs_in(budget):
    """The check traces a node of its own, here while checkpointing is tagging the real ones."""

    def block(x):
        return ours.dropout(3 * ours.dropout(x))

    def output():
        torch.compiler.reset()
        compiled = torch.compile(
            lambda x: block(checkpoint(block, x, use_reentrant=False)),
            fullgraph=True,
            backend="aot_eager_decomp_partition",
        )
        x = torch.ones(256, requires_grad=True)
        torch.manual_seed(0)
        out = compiled(x)
        out.sum().backward()
        assert torch.equal(x.grad, out)
        return out

    with torch._functorch.config.patch(activation_memory_budget=budget):
        during_the_check = output()
        assert _private._check_that_policies_arrive.cache_info().currsize == 1
        after_the_check = output()
    assert torch.equal(during_the_check, after_the_check)
    assert "recompute" not in torch.fx.traceback.get_current_meta()


def test_torchs_own_name_for_tangents_is_followed(monkeypatch):
    def function(gradient_1):
        seen.append(_private.tracing_a_backward_pass())
        return gradient_1.sin()

    seen = []
    trace = torch.fx.experimental.proxy_tensor.make_fx(function)
    trace(torch.ones(2))
    monkeypatch.setattr(partitioners, "_is_tangent", lambda node: "gradient" in node.target)
    trace(torch.ones(2))
    assert seen == [False, True]


@pytest.mark.slow
def test_the_import_and_swap_need_none_of_them():
    code = """
        import torch

        for name in ("_dispatch_keys", "_dispatch_key_parse", "_FunctionBase"):
            delattr(torch._C, name)
        del torch.autograd.forward_ad._current_level

        from trainrig.gpu_ops.torch import swap

        print(swap(torch.nn.Dropout()).eval()(torch.ones(2)).tolist())
    """
    command = [sys.executable, "-c", textwrap.dedent(code)]
    result = subprocess.run(command, text=True, capture_output=True)
    assert result.stdout == "[1.0, 1.0]\n", result.stderr
