"""Rules that drop or merge the reshapes and transposes around matrix products.

TensorFlow flattens a batch of sequences for each Dense layer, and restores it afterward, from sizes
that it computes at run time. That takes a dozen nodes, and keeps runtimes from fusing the bias.
"""

from collections.abc import Sequence

import onnx

from ..._core.protos import attributes_of
from ..._core.types import ALLOWZERO_OPSET
from . import sizes
from .graph import Graph
from .sizes import Size


def reshape(g: Graph, node: onnx.NodeProto) -> str | None:
    """Reshape straight from the first of several reshapes, to constant sizes if possible."""
    if node.output[0] not in g.known.shapes:
        return None
    return reshaped(g, node.input[0], g.shape(node.output[0]))


def reshaped(g: Graph, x: str, target: Sequence[Size]) -> str | None:
    """Return `x` in the shape `target`, or None if the graph cannot compute those sizes."""
    for source in _same_values(g, x):
        if source not in g.known.shapes:
            continue
        if g.shape(source) == list(target):
            return source
        if (constant := _as_constant(g.shape(source), target)) is not None:
            return g.add_as_it_is("Reshape", source, g.vector(constant))
    if g.opset < ALLOWZERO_OPSET or not g.can_compute(target):
        return None
    return g.add_as_it_is("Reshape", x, g.vector(target), allowzero=1)


def _same_values(g: Graph, x: str) -> list[str]:
    """Return tensors that differ from `x` in shape only, those that need the fewest nodes first."""
    chain = [x]
    while earlier := g.producer(chain[0], "Reshape"):
        chain.insert(0, earlier.input[0])
    unflattened = _product_without_flattening(g, chain[0])
    return [unflattened, *chain] if unflattened else chain


def _product_without_flattening(g: Graph, x: str) -> str | None:
    """For x = reshape(a) @ matrix, return a @ matrix, if the reshape kept the last axis."""
    product = g.producer(x, "MatMul", "MatMulInteger")
    flattening = product and g.producer(product.input[0], "Reshape")
    if not product or not flattening or len(g.shape(product.input[1])) != 2:
        return None
    before, flat = g.shape(flattening.input[0]), g.shape(flattening.output[0])
    if len(before) <= len(flat) or before[-1:] != flat[-1:]:
        return None
    # The product keeps its layer, though the reshape may be the next one's.
    own_scope, g.scope = g.scope, product.name
    result = g.add_as_it_is(product.op_type, flattening.input[0], *product.input[1:])
    g.scope = own_scope
    return result


def _as_constant(before: Sequence[Size], after: Sequence[Size]) -> list[int] | None:
    """Spell sizes with 0 for "as in the input" or -1 for the rest, but never with both.

    The rest of an empty tensor is 0 / 0.
    """
    spelled = []
    for axis, size in enumerate(after):
        if isinstance(size, int):
            spelled.append(size)
        else:
            spelled.append(0 if before[axis : axis + 1] == [size] else -1)
    if 0 in after or spelled.count(-1) > 1 or (-1 in spelled and 0 in spelled):
        return None
    return spelled


def transpose(g: Graph, node: onnx.NodeProto) -> str | None:
    """Merge two transposes, and drop one that changes nothing."""
    order = attributes_of(node).get("perm")
    if order is None:
        return None
    if order == sorted(order):
        return str(node.input[0])
    earlier = g.producer(node.input[0], "Transpose")
    first_order = earlier and attributes_of(earlier).get("perm")
    if not earlier or not first_order:
        return None
    return g.add("Transpose", earlier.input[0], perm=[first_order[axis] for axis in order])


def add_bias(g: Graph, node: onnx.NodeProto) -> str | None:
    """Add a bias before the last axis of a product is split into heads, where it can be fused."""
    split, bias = g.producer(node.input[0], "Reshape"), node.input[1]
    if not split or not g.producer(split.input[0], "MatMul") or not g.is_constant(bias):
        return None
    before, after, bias_shape = g.shape(split.input[0]), g.shape(split.output[0]), g.shape(bias)
    if not before or before[:-1] != after[: len(before) - 1]:
        return None
    heads = after[len(before) - 1 :]
    fits = bias_shape in (heads, [1] * (len(bias_shape) - len(heads)) + heads)
    if not fits or len(bias_shape) > len(after) or sizes.product(heads) != before[-1]:
        return None
    values = g.constant(bias)
    assert values is not None
    return reshaped(g, g.add("Add", split.input[0], g.add_constant(values.ravel())), after)
