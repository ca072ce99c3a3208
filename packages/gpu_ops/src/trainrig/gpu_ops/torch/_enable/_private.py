"""What `enable` uses of PyTorch's private API: the dispatcher, the autograd engine and Dynamo.

As in the front end's own `_private`, a name that has moved stops only what uses it.
"""

import functools
import sys
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..._frameworks import moved_error

_C: Any = torch._C

# What an error says cannot run.
_ENABLE = "enable()"
_COMPILED = "enable() under torch.compile"

# The dropout operators are composites, which torch expands into others at a device's autograd key.
_AUTOGRAD_KEYS = ("AutogradCPU", "AutogradCUDA", "AutogradNestedTensor")

# torch.func may expand them before that, so they are caught at its first key too.
_TRANSFORM_KEY = "FuncTorchDynamicLayerFrontMode"

# Inference mode skips those keys, but passes this one. A kernel for "CPU" would serve too, but
# would stop torch's tracers from expanding the operator.
_INFERENCE_KEY = "BackendSelect"


def override_operators(names: list[str], kernel: Callable[..., Tensor]) -> Callable[[], None]:
    """Send each call of these `aten` operators to `kernel(name, torchs_own, *args, **kwargs)`.

    `torchs_own` takes the same arguments, and does what torch would have done. Returns a function
    that undoes this.
    """
    # All is looked up before anything is registered, so that a failure leaves torch as it was.
    try:
        _check_names()
        operators = {name: getattr(torch.ops.aten, name).default for name in names}
        caches = [operator._dispatch_cache for operator in operators.values()]
        present_kernels = {
            (name, key): _torchs_own(operator, key)
            for name, operator in operators.items()
            for key in (*_AUTOGRAD_KEYS, _INFERENCE_KEY, _TRANSFORM_KEY)
        }
        library = torch.library.Library("aten", "IMPL")
        destroy: Callable[[], None] = library._destroy
    except (AttributeError, ValueError) as error:
        raise moved_error(torch, _ENABLE, error) from error

    def forget_resolved_kernels() -> None:
        # torch.compile has a dispatcher of its own in Python, which remembers what it found.
        for cache in caches:
            cache.clear()

    def undo() -> None:
        destroy()
        forget_resolved_kernels()

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        for (name, key), own in present_kernels.items():
            override = functools.partial(_call_kernel, kernel, name, own)
            library.impl(name, override, key, with_keyset=True)
    forget_resolved_kernels()
    return undo


def _check_names() -> None:
    """Use each name that a call needs, so that `enable` fails and not the model's first dropout."""
    in_backward_pass()
    next_node_number()
    running_node_number()
    saved_tensors_are_hooked()
    is_plain(torch.empty(0, device="cpu"))
    _C._dispatch_tls_is_dispatch_key_included(_C.DispatchKey.PythonDispatcher)


def _call_kernel(
    kernel: Callable[..., Tensor],
    name: str,
    own: Callable[..., Tensor],
    keys: Any,
    *args: Any,
    **kwargs: Any,
) -> Tensor:
    return kernel(name, functools.partial(own, keys), *args, **kwargs)


def _torchs_own(operator: Any, key: str) -> Callable[..., Tensor]:
    """Return the present kernel at `key`, as a function of dispatch keys and arguments."""
    dispatch_key = _C.DispatchKey

    def next_key(keys: Any, *args: Any, **kwargs: Any) -> Any:
        return operator.redispatch(keys.remove(dispatch_key.BackendSelect), *args, **kwargs)

    if key == _INFERENCE_KEY:
        return next_key
    native = torch.library.get_kernel(operator, key)

    def at_autograd_key(keys: Any, *args: Any, **kwargs: Any) -> Any:
        # Compilers and exporters put kernels into the Python dispatcher, which ours hides.
        if _C._dispatch_tls_is_dispatch_key_included(dispatch_key.PythonDispatcher):
            for alias in (dispatch_key.Autograd, dispatch_key.CompositeImplicitAutograd):
                if alias in operator.py_kernels:
                    return operator.py_kernels[alias](*args, **kwargs)
        return native.call_boxed(keys, *args, **kwargs)

    return at_autograd_key if key in _AUTOGRAD_KEYS else native.call_boxed


def is_plain(tensor: Tensor) -> bool:
    """Return whether a tensor has no `__torch_dispatch__` of its own."""
    return not _C._dispatch_keys(tensor).has(_C.DispatchKey.Python)


def in_backward_pass() -> bool:
    """Return whether this thread is running a node of an autograd graph."""
    return bool(_C._current_graph_task_id() != -1)


def next_node_number() -> int:
    """Return the number that this thread's next autograd node will have. They only go up."""
    return int(_C._autograd._get_sequence_nr())


def running_node_number() -> int:
    """Return the number of the node that the backward pass is running, or -1 between nodes."""
    node = _C._current_autograd_node()
    return -1 if node is None else int(node._sequence_nr())


def saved_tensors_are_hooked() -> bool:
    ignore_tracing = True  # by position, which is all that the function takes
    return _C._autograd._top_saved_tensors_default_hooks(ignore_tracing) is not None


def is_being_compiled(tensor: Tensor) -> bool:
    """Return whether `torch.compile`, on this thread, has put this in place of a plain tensor."""
    if type(tensor) is Tensor or torch.compiler.is_exporting():
        return False
    try:
        from torch._subclasses.fake_tensor import FakeTensor
        from torch._subclasses.functional_tensor import FunctionalTensor
    except ImportError as error:
        raise moved_error(torch, _COMPILED, error) from error
    return isinstance(tensor, FakeTensor | FunctionalTensor) and in_compiler()


def in_compiler() -> bool:
    """Return whether `torch.compile` is at work on this thread."""
    try:
        from torch._guards import CompileContext

        return CompileContext.try_get() is not None
    except (AttributeError, ImportError) as error:
        raise moved_error(torch, _COMPILED, error) from error


def has_compiled_code() -> bool:
    """Return whether `torch.compile` has compiled anything since it was last reset."""
    if "torch._dynamo" not in sys.modules:
        return False
    try:
        from torch._dynamo.convert_frame import output_codes

        return bool(output_codes.seen)
    except (AttributeError, ImportError) as error:
        raise moved_error(torch, _ENABLE, error) from error


def guard_compiled_code(module: str, *attributes: str) -> None:
    """Have the code being compiled run only while `module.attribute...` keeps its present value."""
    try:
        from torch._dynamo import guards, source, symbolic_convert

        # Later stages of the compiler trace the call again, when the guards are already made.
        translator = getattr(symbolic_convert.tls, "current_tx", None)
        if translator is None:
            return
        place = translator.import_source(module)
        for attribute in attributes:
            place = source.AttrSource(place, attribute)
        guards.install_guard(place.make_guard(guards.GuardBuilder.EQUALS_MATCH))
    except (AttributeError, ImportError) as error:
        raise moved_error(torch, _COMPILED, error) from error
