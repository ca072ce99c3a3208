"""The sigmoid, with its small values kept.

onnxruntime's Sigmoid is off by up to 1e-7 wherever it is: it gives 9e-8 for 4e-8, and 0 from -18
on. That is nothing in a gate whose product goes into a sum, and ruins the probability of a rare
event.
"""

from typing import Any

import numpy as np

from ..builder import Builder, Op, Value
from ..registry import handles

# Readers may have been converted already, so both lists have TensorFlow's names and ONNX's.
# These add up many values, beside which an error of 1e-7 in one is lost.
_SUMS = ("MatMul", "BatchMatMul", "Gemm", "Einsum", "Conv", "Depthwise", "LSTM", "GRU", "RNN")
_IGNORES_VALUES = ("Shape", "Size")
# These pass an error on without magnifying it.
_HARMLESS = frozenset(
    """
    Add AddV2 AveragePool AvgPool BiasAdd Cast Concat ConcatV2 Expand ExpandDims FusedBatchNormV3
    Gather GatherV2 Identity LayerNormalization MaxPool Mean Mul Pad ReduceMean Relu Reshape Slice
    SpaceToBatchND Squeeze StridedSlice Sub Transpose Unsqueeze
    """.split()  # noqa: SIM905
)
_MOST_READERS = 200


@handles("Sigmoid")
def sigmoid(b: Builder, op: Op) -> Value | None:
    """1 / (1 + exp(-x)). Gates are left to ONNX's Sigmoid, which runtimes fuse."""
    (x,) = op.inputs
    if x.dtype == np.float64 or _ends_in_sums(b.graph, op.node):
        return None
    return b.op("Reciprocal", b.op("Exp", -x.at_least_float32()) + 1)


def _ends_in_sums(graph: Any, node: Any) -> bool:
    """Tell whether every path from a node reaches a large sum, through harmless ops only."""
    seen = {node}
    pending = [node]
    while pending:
        for name in pending.pop().output:
            if name in graph.outputs or len(seen) > _MOST_READERS:
                return False
            for reader in graph.find_output_consumers(name):
                if reader in seen or reader.type.startswith(_SUMS + _IGNORES_VALUES):
                    continue
                if reader.type not in _HARMLESS:
                    return False
                seen.add(reader)
                pending.append(reader)
    return True
