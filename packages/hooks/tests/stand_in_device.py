"""A second torch device, "acc", that lives in host memory.

Autograd runs its backward pass on a device thread, as it does for a GPU. Registering a device lasts
for the whole process, so tests hand their code to `run_on_device`, which starts a child.
"""

import contextlib
import json
import subprocess
import sys
import textwrap
from pathlib import Path

import torch
from torch.utils import backend_registration
from torch.utils._pytree import tree_map

_HOST = torch.device("cpu")
_HOST_KERNELS = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_aten = torch.ops.aten
# A tensor that is made from a pointer does not own its memory, and a library that is collected
# takes its kernels with it.
_kept_alive = []


def run_on_device(source):
    """Run `source` in a process that has the device, and return the JSON on its last line.

    It starts with `json`, `torch`, `nn` and `hooks` imported, and can import from `tests`.
    """
    prelude = (
        "import json, torch\n"
        "from torch import nn\n"
        "from tests.stand_in_device import register\n"
        "register()\n"
        "from trainrig import hooks\n"
    )
    done = subprocess.run(
        [sys.executable, "-c", prelude + textwrap.dedent(source)],
        cwd=Path(__file__).parents[1],
        capture_output=True,
        text=True,
        timeout=600,
        check=False,
    )
    assert done.returncode == 0, done.stderr[-3000:]
    return json.loads(done.stdout.splitlines()[-1])


class _Backend(backend_registration._DummyBackendModule):
    """What `torch.acc` offers. The device draws from the host's generator."""

    def get_rng_state(self, *index):
        return torch.get_rng_state()

    def set_rng_state(self, state, *index):
        torch.set_rng_state(state)

    def get_amp_supported_dtype(self):
        return [torch.float16]

    def device(self, index):
        return contextlib.nullcontext()


def register():
    """Add the device to this process."""
    backend_registration._setup_privateuseone_for_python_backend("acc", _Backend())
    every_op, kernels = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
    _kept_alive.extend([every_op, kernels])
    every_op.fallback(_run_on_host, "PrivateUse1")
    kernels.impl("_copy_from", _copy, "PrivateUse1")
    kernels.impl("resize_", _resize, "PrivateUse1")
    kernels.impl("_local_scalar_dense", lambda x: _on_host(x).item(), "PrivateUse1")
    for name in ("view", "as_strided", "_reshape_alias"):
        view = getattr(_aten, name).default
        kernels.impl(name, lambda *a, view=view: view.redispatch(_HOST_KERNELS, *a), "PrivateUse1")


def _point_at(tensor, other, device):
    """Make `tensor`, which is on `device`, use the memory of `other`."""
    memory = other.untyped_storage()
    _kept_alive.append(memory)
    storage = torch._C._construct_storage_from_data_pointer(
        memory.data_ptr(), torch.device(device), memory.nbytes()
    )
    return _aten.set_.source_Storage_storage_offset.redispatch(
        _HOST_KERNELS, tensor, storage, other.storage_offset(), other.shape, other.stride()
    )


def _on_host(x):
    if x.device.type != "acc":
        return x
    blank = torch.empty(x.shape, dtype=x.dtype)
    return _point_at(blank, x, _HOST) if x.numel() else blank


def _run_on_host(op, *args, **kwargs):
    pairs = {}  # each argument and its alias on the host, by the id of the alias

    def to_host(x):
        if not isinstance(x, torch.Tensor):
            return _HOST if isinstance(x, torch.device) else x
        alias = _on_host(x)
        pairs[id(alias)] = x, alias
        return alias

    def to_device(x):
        if not isinstance(x, torch.Tensor):
            return x
        if id(x) in pairs:
            return pairs[id(x)][0]
        return _point_at(torch._C._acc.create_empty_tensor((0,), x.dtype), x, "acc:0")

    # The dispatcher has unwrapped the numbers that stand for tensors.
    args = [
        torch.tensor(value)
        if isinstance(value, int | float) and str(formal.type) == "Tensor"
        else value
        for value, formal in zip(args, op._schema.arguments, strict=False)
    ]
    result = op(*tree_map(to_host, args), **tree_map(to_host, kwargs))
    for x, alias in pairs.values():
        if alias.shape != x.shape:  # an `out` argument that was resized
            _point_at(x, alias, "acc:0")
    return tree_map(to_device, result)


def _copy(source, target, non_blocking=False):
    _on_host(target).copy_(_on_host(source))
    return target


def _resize(x, size, **options):
    if list(x.shape) == list(size):
        return x
    return _point_at(x, torch.empty(size, dtype=x.dtype), "acc:0")
