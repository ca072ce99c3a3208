"""Dropout for PyTorch whose backward pass replays a seed instead of reading a stored mask.

It needs the extra `torch`. `enable` speeds up a model as it is. The functions and modules are for
code that chooses its own seeds, and `swap` puts the modules into an existing model.

They work with higher derivatives, autocast, checkpointing, `torch.compile(fullgraph=True)`,
`torch.func`, `torch.export`, `torch.fx` and, where torch still has it, `torch.jit.trace`. In
evaluation mode they leave nothing in a graph. Some of those have rules of their own:

- `p` is a constant of a compiled graph, so each new value compiles again.
- Compiled code keeps a seed tensor itself. Advance it after the backward pass, since an earlier
  write is an error.
- Under `vmap`, a drawn seed obeys `randomness`, and a given one is shared unless it is mapped. The
  kernel runs once for each seed of a batch.
- Forward-mode derivatives, `functionalize`, and transforms under `torch.compile` build the mask as
  a tensor, and are slower.
"""

# `_modules` call `_functions`, which check the arguments. `_eager.apply` takes one of two ways:
#
# - The *direct* way is for plain tensors that nothing is watching. It skips torch's dispatcher,
#   which would cost more than the kernel does on a small tensor.
# - The *traced* way (`_traced`) is for compilers, tracers, transforms and tensor subclasses. It
#   calls the operator `trainrig::dropout` (`_op`), which they can record.
#
# Both end in `_launch`, which hands the tensors' memory to a kernel. `_seeds` draws a seed where
# the caller gave none, and `_private` holds what these use of torch's private API.
#
# The rest builds on those:
#
# - `_shards` serves a `DTensor`, through the operator `trainrig::dropout_parts` (`_parts`).
# - `_linear` is `dropout_linear`, and `_lora` brings it to PEFT's adapters.
# - `_unreached` finds the dropout that `swap` cannot replace, and `_enable` reaches all of it.
# - `_attention` is attention with our dropout inside.
#
# Saved models, FX graphs and exported programs name `_modules`, `_functions`, `_linear`, `_lora`,
# `_attention._function` and the `trainrig::*` operators, so those keep their names.

try:
    import torch as _torch  # noqa: F401
except ModuleNotFoundError as _error:
    raise ModuleNotFoundError(
        "trainrig.gpu_ops.torch needs PyTorch; install the extra trainrig-gpu-ops[torch]"
    ) from _error

from ._attention import attention_kernel, scaled_dot_product_attention
from ._enable import EnableHandle, enable
from ._functions import drop_path, dropout, dropout1d, dropout2d, dropout3d, dropout_add
from ._linear import dropout_linear
from ._lora import swap_lora
from ._modules import Dropout, Dropout1d, Dropout2d, Dropout3d, DropPath, swap

__all__ = [
    "DropPath",
    "Dropout",
    "Dropout1d",
    "Dropout2d",
    "Dropout3d",
    "EnableHandle",
    "attention_kernel",
    "drop_path",
    "dropout",
    "dropout1d",
    "dropout2d",
    "dropout3d",
    "dropout_add",
    "dropout_linear",
    "enable",
    "scaled_dot_product_attention",
    "swap",
    "swap_lora",
]


def __dir__() -> list[str]:
    return list(__all__)
