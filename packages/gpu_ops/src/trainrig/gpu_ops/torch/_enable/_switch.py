"""The state of the switch, and the kernels that it registers with torch's dispatcher."""

import functools
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .. import _seeds
from .._private import in_transform
from . import _private
from ._handle import TRACED, Counts, EnableHandle
from ._replay import Devices, ForwardCalls
from ._routes import ROUTES, Call

# torch's on-disk caches know a compiled graph by its Python-level calls, which the switch does not
# change. This goes into their key, followed by the devices that are ours.
_CACHE_TAG = "+trainrig.gpu_ops.enable:"


def enable(*, cuda: bool = False) -> EnableHandle:
    """Take over torch's dropout, in every model and on every thread, until the handle is closed.

    It registers kernels with torch's dispatcher, so it also reaches callers in C++ and TorchScript,
    such as `nn.LSTM`. Each call draws its seed from torch's CPU generator.

    | Call | Who runs it |
    |---|---|
    | `nn.Dropout`, `F.dropout`, and their `1d`, `2d` and `3d` forms | this package |
    | `F.scaled_dot_product_attention` with a `dropout_p` | this package's fused attention |
    | that attention in float64, or on a `DTensor` | torch, with this package's dropout inside |
    | dropout of a `DTensor` | this package, or torch in compiled code |
    | alpha dropout, other dtypes, and nested or sparse tensors | torch, counted as declined |
    | subclasses with `__torch_dispatch__` | torch, counted as declined |
    | under `torch.func` or `torch.export` | torch, counted as declined |
    | on the CPU without the C extension | torch, counted as declined |
    | masks drawn with `bernoulli`, `rand` or `native_dropout` | torch, not counted |
    | devices other than the CPU and CUDA | torch, not counted |

    Once a scripted model has run, TorchScript's optimiser may turn its dropout into
    `native_dropout`. `torch.jit.trace` and ONNX export record torch's own operators.

    Checkpointing recomputes a call the way that it first ran, even if the handle has been closed
    since. That holds for the last 32,768 such calls.

    Compiled code is compiled once with the switch on and once with it off. To keep the two apart
    in torch's caches on disk, a suffix goes on `torch.compiler.config.cache_key_tag` while the
    switch is on. Code that was compiled before the kernels were registered is discarded, with
    `torch.compiler.reset()`.

    Args:
        cuda: Take the dropout of CUDA tensors too, though not their attention. That needs the extra
            `cuda12` or `cuda13`.

    Returns:
        A handle, which counts the calls. Handles may nest, and close in any order. Losing one
            leaves the switch on.

    Raises:
        RuntimeError: This release of torch has changed a private name that the switch needs.

    Examples:
        >>> with enable() as handle:
        ...     out = torch.nn.Dropout(0.5)(torch.ones(8))
        >>> handle
        ours: 1 x dropout
    """
    # A compiled step may call this, and torch.compile would warn about each line of the switch.
    handle: EnableHandle = torch.compiler.disable(_open)(("cpu", "cuda") if cuda else ("cpu",))
    return handle


def _open(devices: Devices) -> EnableHandle:
    counts = Counts()
    switch.open(counts, devices)
    close = torch.compiler.disable(switch.close)
    return EnableHandle(counts, on_close=functools.partial(close, counts))


class _Transformed(threading.local):
    """Whether this thread is inside a call that was left to torch under `torch.func`."""

    is_running = False


class Switch:
    """The open handles, and the kernels that serve them. There is one for the process."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        # What each open handle asked for. Kernels read these two without the lock, so they are
        # replaced and never changed.
        self._handles: dict[Counts, Devices] = {}
        self._devices: Devices = ()
        self._remove_kernels: Callable[[], None] | None = None
        self._forward_calls = ForwardCalls()
        self._transformed = _Transformed()
        self._has_met_compiler = False
        self._devices_at_last_forward: Devices = ()

    def open(self, counts: Counts, devices: Devices) -> None:
        with self._lock:
            if self._remove_kernels is None:
                # What was compiled without our kernels has no guard on the switch.
                if _private.has_compiled_code():
                    torch.compiler.reset()
                    self._has_met_compiler = True
                # torch.compile would otherwise take the kernel for part of the user's code.
                kernel = torch.compiler.disable(self._dispatch)
                self._remove_kernels = _private.override_operators(list(ROUTES), kernel)
            was_off = not self._handles
            self._set_handles({**self._handles, counts: devices})
            if was_off:
                self._forward_calls.begin()

    def close(self, counts: Counts) -> None:
        with self._lock:
            handles = dict(self._handles)
            handles.pop(counts, None)
            self._set_handles(handles)
            if handles or self._remove_kernels is None:
                return
            _tag_compiler_caches(devices=())
            if not self._kernels_must_stay():
                self._remove_kernels()
                self._remove_kernels = None

    @property
    def devices_for_compiled_code(self) -> Devices:
        """What compiled code guards on. A checkpoint's recomputation finds the code that ran."""
        if not _private.in_backward_pass():
            self._devices_at_last_forward = self._devices
            for counts in self._handles:
                counts.has_met_compiled_code = True
        return self._devices_at_last_forward

    def _set_handles(self, handles: dict[Counts, Devices]) -> None:
        self._handles = handles
        self._devices = max(handles.values(), key=len, default=())
        self._forward_calls.note_change()

    def _kernels_must_stay(self) -> bool:
        """Return whether the kernels are needed even while they pass every call on to torch."""
        # The dispatcher takes no lock for a call, so a kernel could be freed under another thread.
        has_other_threads = threading.active_count() > 1
        return has_other_threads or self._has_met_compiler or bool(self._forward_calls)

    def _dispatch(
        self, name: str, torchs_own: Callable[..., Tensor], *args: Any, **kwargs: Any
    ) -> Tensor:
        """Run a call of the operator `name`, our way or with `torchs_own`."""
        call = ROUTES[name](*args, **kwargs)
        if call is None or self._transformed.is_running:
            return torchs_own(*args, **kwargs)

        compiling = _private.is_being_compiled(call.tensor)
        if compiling:
            devices = self._prepare_to_be_compiled()
            name += TRACED
        else:
            device = None if isinstance(call.ours, str) else call.tensor.device.type
            devices = self._forward_calls.setting_for_call(self._devices, device)

        ours = _choose(call, devices)
        for counts in self._handles:
            counts.add(name, ours if isinstance(ours, str) else None)
        if not isinstance(ours, str):
            return ours(seed=_seeds.draw_compiled(call.tensor) if compiling else None)
        # Each transform sends the call through the dispatcher again, and it is still one call.
        self._transformed.is_running = in_transform()
        try:
            return torchs_own(*args, **kwargs)
        finally:
            self._transformed.is_running = False

    def _prepare_to_be_compiled(self) -> Devices:
        """Tie the graph that is being traced to the switch's setting, and return that setting."""
        self._has_met_compiler = True
        devices = self.devices_for_compiled_code
        _private.guard_compiled_code(__name__, "switch", "devices_for_compiled_code")
        _tag_compiler_caches(devices)
        return devices


def _choose(call: Call, devices: Devices) -> Callable[..., Tensor] | str:
    """Return our version of the call, or the reason for leaving it to torch."""
    if not devices:  # a handle sees this only in a backward pass
        return "it repeats no forward call that was ours, in a backward pass"
    if isinstance(call.ours, str) or call.tensor.is_cpu:
        return call.ours
    if not call.tensor.is_cuda:
        return f"there is no kernel for {call.tensor.device.type}"
    if "cuda" not in devices:
        return "CUDA tensors are taken only with enable(cuda=True)"
    return call.ours


def _tag_compiler_caches(devices: Devices) -> None:
    users_tag = torch.compiler.config.cache_key_tag.partition(_CACHE_TAG)[0]
    our_tag = _CACHE_TAG + ",".join(devices) if devices else ""
    torch.compiler.config.cache_key_tag = users_tag + our_tag


switch = Switch()
