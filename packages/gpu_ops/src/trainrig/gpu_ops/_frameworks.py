"""Recognises the frameworks' arrays without importing any, and words the error when one moves."""

import sys
from types import ModuleType


def is_cupy_array(value: object) -> bool:
    cupy = sys.modules.get("cupy")
    return cupy is not None and isinstance(value, cupy.ndarray)


def is_torch_tensor(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def is_jax_array(value: object) -> bool:
    jax = sys.modules.get("jax")
    return jax is not None and isinstance(value, jax.Array)


def moved_error(framework: ModuleType, tool: str, problem: object) -> RuntimeError:
    """Return the error for a private part of `framework` that is gone, or now works otherwise.

    `tool` names what needs that part, in the user's terms. `problem` says what was found.
    """
    name = framework.__name__
    return RuntimeError(
        f"trainrig.gpu_ops.{name} cannot run {tool} on {name} {framework.__version__}, whose "
        f"private API has changed: {problem}. Upgrade trainrig-gpu-ops, or install an earlier "
        f"{name}"
    )
