"""Fails when the private torch API that we rely on moves or changes its meaning."""

import ctypes
import inspect

import torch
from functorch.compile import aot_function, nop
from torch.autograd import forward_ad
from torch.utils.checkpoint import CheckpointPolicy
from torch.utils.flop_counter import FlopCounterMode

from trainrig.gpu_ops.torch import _private


def test_only_plain_unobserved_tensors_bypass_the_dispatcher():
    x = torch.ones(2)
    assert _private.can_bypass_dispatcher(x)
    assert _private.can_bypass_dispatcher(torch.nn.Parameter(x))
    for harmless in (torch.autocast("cpu"), torch.inference_mode(), torch.no_grad()):
        with harmless:
            assert _private.can_bypass_dispatcher(x + 1)
    for observer in (FlopCounterMode(display=False), forward_ad.dual_level()):
        with observer:
            assert not _private.can_bypass_dispatcher(x)
    for unusual in (x.to("meta"), x.to_sparse(), torch._neg_view(x)):
        assert not _private.can_bypass_dispatcher(unusual)


def test_transforms_are_told_apart():
    def probe(x):
        seen.append(
            (_private.in_transform(), _private.in_forward_mode(), _private.in_functionalize())
        )
        return x.sum()

    seen = []
    for transform in (lambda f: f, torch.func.grad, torch.func.jacfwd, torch.func.functionalize):
        transform(probe)(torch.ones(2))
    assert seen == [(0, 0, 0), (1, 0, 0), (1, 1, 0), (1, 0, 1)]


def test_recompute_tags_reach_traced_nodes_and_end_with_the_block():
    def function(x):
        with _private.recompute_policy(CheckpointPolicy.MUST_SAVE):
            x = x.sin()
        return x.cos()

    with torch.fx.traceback.preserve_node_meta():
        _, sin, cos, _ = torch.fx.symbolic_trace(function).graph.nodes
    assert (sin.meta["recompute"], cos.meta.get("recompute")) == (CheckpointPolicy.MUST_SAVE, None)


def test_a_joint_graph_is_told_from_a_forward_one():
    def function(x):
        seen.append(_private.tracing_a_backward_pass())
        return x.sin()

    for needs_grad in (False, True):
        seen = []
        aot_function(function, nop)(torch.ones(2, requires_grad=needs_grad))
        assert any(seen) == needs_grad


def test_the_openmp_runtime_is_found():
    _, thread_number = _private.openmp_entry_points()
    assert ctypes.CFUNCTYPE(ctypes.c_int)(thread_number)() == 0


def test_the_raw_stream_getter_is_still_declared():
    # A CPU build has no such function to call, but its stub lists it.
    stub = inspect.getfile(torch).replace("__init__.py", "_C/__init__.pyi")
    with open(stub, encoding="utf-8") as lines:  # noqa: PTH123
        assert "def _cuda_getCurrentRawStream(device: _int) -> _int" in lines.read()
