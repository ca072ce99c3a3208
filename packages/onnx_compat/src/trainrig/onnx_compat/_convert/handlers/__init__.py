"""Handlers for the TensorFlow ops that tf2onnx lacks or gets wrong.

Terms
-----
A *handler* is a function that writes the ONNX nodes for one TensorFlow node. A *stock* handler is
one of tf2onnx's own. To *lower* a node is to replace it by what its handler wrote. A handler
*declines* a node by returning None, which leaves it to the stock handler, and *refuses* it by
raising `Unsupported`, which ends the export. A size is *static* if it is known when the model is
converted, and *dynamic* if the graph has to read it at run time.

Flow
----
`lowering.with_handlers` wraps the step in which tf2onnx converts the nodes of a graph:

1. `signal.splitting` rewrites complex tensors as pairs of real ones.
2. `lowering` runs our handlers, which it finds in `registry`. They write nodes with `builder`.
3. `stock` runs tf2onnx's handlers on the rest. `refusals` says why an op has no handler at all.
4. `kernels` adds casts wherever onnxruntime lacks a kernel for a node's dtype.

The handlers
------------
elementwise/  division, logarithms, signs and infinities, bits, activations, fake quantization
special/      the error, gamma and Bessel functions
reductions/   sums, extremes, running products, cross-entropy
indexing/     scatters, segments, counts, slices, searching and ranking
linalg/       solves, factorisations, diagonals, einsum
convolution/  convolution, pooling and patches
images/       resizing, projective transforms, colour spaces
signal/       Fourier transforms and complex arithmetic
sequences/    recurrent layers, TensorArrays, CTC decoding
text/         lookup tables and strings

`patterns` holds the handlers of the ops that may end a pattern of several, such as gelu.

All of them write their nodes with `builder`. `special`, `reductions` and `signal` also borrow
formulas from `elementwise`; no other folder imports a sibling.

Adding a handler
----------------
1. Write it in the module for its subject. `b` adds nodes, and `op` is the TensorFlow node::

       @handles("SquaredDifference")
       def squared_difference(b: Builder, op: Op) -> Value:
           x, y = op.inputs
           difference = x - y
           return difference * difference

   Its docstring says what TensorFlow computes and why the stock handler will not do. Read sizes
   with `Value.size`, so that dynamic axes work. The result is cast to the dtype that TensorFlow
   gives it, so a handler may compute in a wider one.
2. If the module is new, import it in its folder's `__init__.py`. Importing is what registers it.
3. Compare it with TensorFlow through `assert_converts`. Each folder here has a test file of
   its name in tests/convert/handlers/.
"""

from . import (
    convolution,
    elementwise,
    images,
    indexing,
    linalg,
    patterns,
    reductions,
    sequences,
    special,
    text,
)
from .lowering import with_handlers
from .registry import HANDLERS

__all__ = [
    "HANDLERS",
    "convolution",
    "elementwise",
    "images",
    "indexing",
    "linalg",
    "patterns",
    "reductions",
    "sequences",
    "special",
    "text",
    "with_handlers",
]
