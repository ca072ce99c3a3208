"""Everything that relies on PyTorch's private API.

Each name is looked up only when it is needed. So one that has moved stops only what uses it, with
an error that names torch's version. The `try` blocks cost a call nothing, unlike a decorator.
"""

import contextlib
import ctypes
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.autograd import forward_ad
from torch.utils.checkpoint import CheckpointPolicy

from .._frameworks import moved_error

_C: Any = torch._C

# What an error says cannot run.
_EAGER = "eager dropout"
_GRADIENTS = "eager dropout with gradients"
_TRACED = "traced, compiled or transformed dropout"
_TRANSFORMS = "dropout under torch.func"
_CUDA = "dropout on CUDA"
_COMPILED_SEEDS = "dropout with a drawn seed under torch.compile"

# The dispatch keys of plain memory, and of a thread on which no tracer, transform or mode is
# active. These list what is harmless, so a key that a later torch adds takes the dispatcher's way.
_PLAIN_TENSOR_KEYS = (
    "ADInplaceOrView",
    "CPU",
    "AutogradCPU",
    "AutocastCPU",
    "CUDA",
    "AutogradCUDA",
    "AutocastCUDA",
)
_PLAIN_THREAD_KEYS = ("ADInplaceOrView", "BackendSelect")

# For a tensor and then for a thread: the function that gets its keys, and the bits of all other
# keys. The first eager call works them out.
_unusual_keys: tuple[Any, int, Any, int] | None = None

# The entry of an FX node's `meta` from which torch.compile's partitioner reads a policy.
_POLICY_ENTRY = "recompute"


def can_bypass_dispatcher(tensor: torch.Tensor) -> bool:
    """Return whether the tensor is plain memory, with no tracer, transform or mode looking on."""
    global _unusual_keys
    try:
        if _unusual_keys is None:
            _unusual_keys = (
                _C._dispatch_keys,
                _all_keys_but(_PLAIN_TENSOR_KEYS),
                _C._dispatch_tls_local_include_set,
                _all_keys_but(_PLAIN_THREAD_KEYS),
            )
        keys_of_tensor, unusual_for_tensor, keys_of_thread, unusual_for_thread = _unusual_keys
        return not (
            keys_of_tensor(tensor).raw_repr() & unusual_for_tensor
            or keys_of_thread().raw_repr() & unusual_for_thread
            # Forward mode has no key. This is `in_forward_mode()`, without the cost of a call.
            or forward_ad._current_level >= 0
        )
    except AttributeError as error:
        raise moved_error(torch, _EAGER, error) from error


def _all_keys_but(names: tuple[str, ...]) -> int:
    bits = 0
    for name in names:
        try:
            key = _C._dispatch_key_parse(name)
        except RuntimeError as error:
            raise moved_error(torch, _EAGER, f"there is no dispatch key {name}") from error
        bits |= _C.DispatchKeySet(key).raw_repr()
    return ~bits % 2**64  # Python is slower on a negative number's bits


def in_forward_mode() -> bool:
    """Return whether tensors may carry tangents, as under `jvp` or `forward_ad.dual_level`."""
    try:
        return forward_ad._current_level >= 0
    except AttributeError as error:
        raise moved_error(torch, _TRACED, error) from error


def in_transform() -> bool:
    """Return whether the call is under one of `torch.func`'s transforms."""
    try:
        return bool(_C._are_functorch_transforms_active())
    except AttributeError as error:
        raise moved_error(torch, _TRACED, error) from error


def in_functionalize() -> bool:
    """Return whether `torch.func.functionalize` is among the active transforms."""
    try:
        functionalize = _C._functorch.TransformType.Functionalize
        transforms = _C._functorch.get_interpreter_stack() or ()
        return any(transform.key() == functionalize for transform in transforms)
    except AttributeError as error:
        raise moved_error(torch, _TRANSFORMS, error) from error


@functools.cache
def bare_apply(function: type) -> Callable[..., torch.Tensor]:
    """Return `function.apply` without the Python layer that serves `torch.func`."""
    try:
        native_apply = _C._FunctionBase.__dict__["apply"]
    except (AttributeError, KeyError) as error:
        raise moved_error(torch, _GRADIENTS, "there is no _FunctionBase.apply") from error
    apply: Callable[..., torch.Tensor] = native_apply.__get__(None, function)
    return apply


def current_stream(device: int) -> int:
    """Return the raw handle, without the cost of making a `torch.cuda.Stream`."""
    try:
        return int(_C._cuda_getCurrentRawStream(device))
    except AttributeError as error:
        raise moved_error(torch, _CUDA, error) from error


def tracing_a_backward_pass() -> bool:
    """Return whether `torch.compile` is tracing a graph that it will split in two.

    Such a graph has inputs for the outputs' gradients, which torch calls tangents and knows by
    their names. This asks the partitioner's own test, and so follows any change in those names.
    """
    try:
        # Both are slow to import.
        from torch._functorch import partitioners
        from torch.fx.experimental.proxy_tensor import get_proxy_mode

        is_tangent = partitioners._is_tangent  # type: ignore[attr-defined]
        mode = get_proxy_mode()
        if mode is None:
            return False
        return any(map(is_tangent, mode.tracer.graph.find_nodes(op="placeholder")))
    except (AttributeError, ImportError) as error:
        raise moved_error(torch, _COMPILED_SEEDS, error) from error


@contextlib.contextmanager
def recompute_policy(policy: CheckpointPolicy) -> Iterator[None]:
    """Tag the operations traced in the block for `torch.compile`'s partitioner."""
    _check_that_policies_arrive()
    with _tagged(policy):
        yield


@contextlib.contextmanager
def _tagged(policy: CheckpointPolicy) -> Iterator[None]:
    # A tracer copies entries of this dictionary into each node that it makes.
    meta = torch.fx.traceback.get_current_meta()
    before = meta.get(_POLICY_ENTRY)
    meta[_POLICY_ENTRY] = policy
    try:
        yield
    finally:
        if before is None:
            del meta[_POLICY_ENTRY]
        else:
            meta[_POLICY_ENTRY] = before


@functools.cache
def _check_that_policies_arrive() -> None:
    """Trace one tagged node, and see whether the partitioner reads the tag.

    If torch renamed the entry, nothing would raise. The tags would be ignored, and under a low
    memory budget the backward pass would draw another mask.
    """
    try:
        from torch._functorch.partitioners import must_recompute

        tracer = torch.fx.proxy.GraphAppendingTracer(torch.fx.Graph())
        with torch.fx.traceback.preserve_node_meta(), _tagged(CheckpointPolicy.PREFER_RECOMPUTE):
            node = tracer.create_node("call_function", torch.rand, args=(1,), kwargs={})
        arrived = must_recompute(node)
    except (AttributeError, ImportError) as error:
        raise moved_error(torch, _COMPILED_SEEDS, error) from error
    if not arrived:
        problem = f"the partitioner no longer gets a node's meta[{_POLICY_ENTRY!r}]"
        raise moved_error(torch, _COMPILED_SEEDS, problem)


def openmp_entry_points() -> tuple[int, int] | None:
    """Return the addresses of GOMP_parallel and omp_get_thread_num in torch's OpenMP runtime.

    Some builds of torch link no runtime that has them. The result is then None.
    """
    # A search in torch's extension module also covers the libraries that it links.
    library = ctypes.CDLL(_C.__file__)
    try:
        return _address(library.GOMP_parallel), _address(library.omp_get_thread_num)
    except AttributeError:
        return None


def _address(function: Any) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0


def version(tensor: torch.Tensor) -> int:
    """Return the count of in-place writes to a tensor that is not an inference tensor."""
    try:
        return int(tensor._version)
    except AttributeError as error:
        raise moved_error(torch, "swap_lora", error) from error


def jagged_like(batch: Any, values: torch.Tensor) -> torch.Tensor:
    """Return a jagged batch of other `values`, with the cached lengths that attention reads."""
    try:
        jagged_dim = batch._ragged_idx
        shortest, longest = batch._maybe_min_seqlen, batch._maybe_max_seqlen
    except AttributeError as error:
        raise moved_error(torch, "dropout on a jagged batch", error) from error
    return torch.nested.nested_tensor_from_jagged(
        values, batch.offsets(), batch.lengths(), jagged_dim, shortest, longest
    )


def wraps_other_tensors(tensor: torch.Tensor | None) -> bool:
    """Return whether this is a subclass that holds its values in other tensors, as DTensor does."""
    return hasattr(tensor, "__tensor_flatten__")


def is_quantizing(tracer: object) -> bool:
    """Return whether an FX tracer is the one that prepares a model for quantization."""
    module = sys.modules.get("torch.ao.quantization.fx.tracer")
    return module is not None and isinstance(tracer, module.QuantizationTracer)


def compiler_saves_nothing() -> bool:
    """Return whether a compiled backward pass computes everything again, collectives included."""
    try:
        return bool(torch._functorch.config.activation_memory_budget == 0)
    except AttributeError as error:
        raise moved_error(torch, _COMPILED_SEEDS, error) from error


def runs_while_compiling(function: Callable[..., None]) -> Callable[..., None]:
    """Have `torch.compile` call the function once as it traces, and leave it out of the graph.

    `torch.compiler.assume_constant_result` sets this mark too, but takes seconds to import the
    compiler. If the mark moves, a call breaks the graph instead.
    """
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function
