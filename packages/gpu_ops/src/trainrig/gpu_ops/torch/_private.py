"""Everything that relies on PyTorch's private API. tests/test_torch_private.py watches it."""

import contextlib
import ctypes
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.autograd.forward_ad
import torch.fx.traceback
from torch.utils.checkpoint import CheckpointPolicy

_C: Any = torch._C


def _keys_other_than(*names: str) -> int:
    allowed = 0
    for name in names:
        allowed |= _C.DispatchKeySet(_C._dispatch_key_parse(name)).raw_repr()
    return ~allowed


_UNUSUAL_TENSOR = _keys_other_than(
    "ADInplaceOrView", "CPU", "AutogradCPU", "AutocastCPU", "CUDA", "AutogradCUDA", "AutocastCUDA"
)
_UNUSUAL_THREAD = _keys_other_than("ADInplaceOrView", "BackendSelect")


def can_bypass_dispatcher(tensor: torch.Tensor) -> bool:
    """Return whether the tensor is plain memory, with no tracer, transform or mode looking on."""
    return not (
        _C._dispatch_keys(tensor).raw_repr() & _UNUSUAL_TENSOR
        or _C._dispatch_tls_local_include_set().raw_repr() & _UNUSUAL_THREAD
        or in_forward_mode()
    )


def in_forward_mode() -> bool:
    return torch.autograd.forward_ad._current_level >= 0


def in_transform() -> bool:
    """Return whether the call is under one of `torch.func`'s transforms."""
    return bool(_C._are_functorch_transforms_active())


def in_functionalize() -> bool:
    stack = _C._functorch.get_interpreter_stack() or ()
    return any(level.key() == _C._functorch.TransformType.Functionalize for level in stack)


def bare_apply(function: Any) -> Callable[..., torch.Tensor]:
    """Return `function.apply` without the Python layer that serves `torch.func`."""
    apply: Callable[..., torch.Tensor] = _C._FunctionBase.__dict__["apply"].__get__(None, function)
    return apply


def current_stream(device: int) -> int:
    """Return the raw handle, without the cost of making a `torch.cuda.Stream`."""
    return int(_C._cuda_getCurrentRawStream(device))


def tracing_a_backward_pass() -> bool:
    """Return whether `torch.compile` is tracing a graph that it will split in two."""
    from torch.fx.experimental.proxy_tensor import get_proxy_mode  # slow to import

    mode = get_proxy_mode()
    inputs = mode.tracer.graph.find_nodes(op="placeholder") if mode else ()
    return any(node.name.startswith("tangents") for node in inputs)


@contextlib.contextmanager
def recompute_policy(policy: CheckpointPolicy) -> Iterator[None]:
    """Tag the operations traced in the block for `torch.compile`'s partitioner."""
    meta = torch.fx.traceback.get_current_meta()
    before = meta.get("recompute")
    meta["recompute"] = policy
    try:
        yield
    finally:
        if before is None:
            del meta["recompute"]
        else:
            meta["recompute"] = before


def openmp_entry_points() -> tuple[int, int] | None:
    """Return GOMP_parallel and omp_get_thread_num of the runtime that torch links, if any."""
    library = ctypes.CDLL(_C.__file__)
    try:
        functions = library.GOMP_parallel, library.omp_get_thread_num
    except AttributeError:
        return None
    parallel, thread_number = (ctypes.cast(f, ctypes.c_void_p).value or 0 for f in functions)
    return parallel, thread_number
