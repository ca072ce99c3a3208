"""Attention whose dropout follows the mask rule, fused on the CPU.

- `_function` is the public function, and `_shapes` checks its tensors and gives them four axes.
- `_op` is the operator `trainrig::attention` and its gradient, which compilers record.
- `_kernel` hands the tensors' memory to the C kernel, which is in `csrc/attention/`.
- `_unfused` is the same function in plain operations, for all that the kernel cannot do.

The *weights* are the softmax of the scores, of shape (batch, heads, queries, keys). A *bias* is an
attention mask of either kind: floats to add to the scores, or booleans.

Exported programs name the two `trainrig::attention*` operators, so those keep their names.
"""

from ._function import attend, attention_kernel, scaled_dot_product_attention, why_not_fused
from ._shapes import weights_shape

__all__ = [
    "attend",
    "attention_kernel",
    "scaled_dot_product_attention",
    "weights_shape",
    "why_not_fused",
]
