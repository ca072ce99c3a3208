import ctypes
from collections import OrderedDict

import numpy as np
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

# From torch 2.16 these two are no longer public, though the modules that they make live on.
script = getattr(torch.jit, "script", None) or torch.jit._script.script
trace = getattr(torch.jit, "trace", None) or torch.jit._trace.trace


class Fn(nn.Module):
    def __init__(self, fn):
        super().__init__()
        self.fn = fn

    def forward(self, *args, **kwargs):
        return self.fn(*args, **kwargs)


class Wired(nn.Module):
    """Named children, and a function of (self, *inputs) that connects them."""

    def __init__(self, wiring, **children):
        super().__init__()
        self.wiring = wiring
        for name, child in children.items():
            setattr(self, name, child)

    def forward(self, *args, **kwargs):
        return self.wiring(self, *args, **kwargs)


def sequential(**layers):
    return nn.Sequential(OrderedDict(layers))


def mlp(middle=None):
    return sequential(fc1=nn.Linear(4, 8), act=middle or nn.Tanh(), fc2=nn.Linear(8, 2))


def checkpointed(body, reentrant):
    """`body` under a checkpoint; with `reentrant=None`, the same model without one."""
    if reentrant is None:
        return Wired(lambda self, x: self.body(x), body=body)
    return Wired(lambda self, x: checkpoint(self.body, x, use_reentrant=reentrant), body=body)


def gradients(model, loss):
    model.zero_grad()
    loss.backward()
    return [p.grad.clone() for p in model.parameters() if p.grad is not None]


def assert_identical(got, want):
    torch.testing.assert_close(got, want, rtol=0, atol=0)


def hook_count(model):
    on_modules = sum(len(m._forward_hooks) + len(m._forward_pre_hooks) for m in model.modules())
    return on_modules + sum(
        len(p._backward_hooks or ()) + len(p._post_accumulate_grad_hooks or ())
        for p in model.parameters()
    )


def raw(tensor):
    """A float32 tensor's memory as a Triton or C++ kernel sees it: past the dispatcher."""
    pointer = ctypes.cast(tensor.data_ptr(), ctypes.POINTER(ctypes.c_float))
    return np.ctypeslib.as_array(pointer, (tensor.numel(),))


def fsdp2_casts_in_backward():
    """In torch 2.16, FSDP2 sets a weight's `grad_dtype`, and so leaves its cast to autograd."""
    # Imported here, since it is slow and few tests need it.
    from torch.distributed.fsdp._fully_shard._fsdp_param import FSDPParam

    return hasattr(FSDPParam, "unsharded_grad_dtype")
