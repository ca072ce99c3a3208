"""When a private name of torch moves, `enable` says so, and leaves torch as it was."""

import re

import pytest
import torch
from torch._dynamo import convert_frame, guards
from torch.nn import functional

from trainrig.gpu_ops.torch import enable


def names_torch_and(tool):
    return re.escape(f"trainrig.gpu_ops.torch cannot run {tool} on torch {torch.__version__}")


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (torch._C, "_current_graph_task_id"),
        (torch._C, "_current_autograd_node"),
        (torch._C, "_dispatch_keys"),
        (torch._C, "_dispatch_tls_is_dispatch_key_included"),
        (torch._C._autograd, "_get_sequence_nr"),
        (torch._C._autograd, "_top_saved_tensors_default_hooks"),
        (torch.library.Library, "_destroy"),
        (convert_frame, "output_codes"),
    ],
)
def test_what_the_switch_needs(monkeypatch, owner, name):
    monkeypatch.delattr(owner, name)
    with pytest.raises(RuntimeError, match=f"{names_torch_and('enable()')}.*{name}"):
        enable()
    assert not torch._C._dispatch_has_kernel_for_dispatch_key("aten::dropout", "AutogradCPU")


def test_a_renamed_dispatch_key(monkeypatch):
    get_kernel = torch.library.get_kernel
    monkeypatch.setattr(
        torch.library, "get_kernel", lambda op, key: get_kernel(op, key.replace("Nested", "Gone"))
    )
    with pytest.raises(RuntimeError, match=names_torch_and("enable()")):
        enable()
    assert not torch._C._dispatch_has_kernel_for_dispatch_key("aten::dropout", "AutogradCPU")


@pytest.mark.slow
def test_what_compiled_code_needs(monkeypatch):
    torch.compiler.reset()
    monkeypatch.delattr(guards, "install_guard")
    compiled = torch.compile(lambda x: functional.dropout(x), fullgraph=True, backend="eager")
    with enable() as handle:
        with pytest.raises(RuntimeError, match=names_torch_and("enable() under torch.compile")):
            compiled(torch.ones(4))
        functional.dropout(torch.ones(4))
    assert handle.served == {"dropout": 1}
