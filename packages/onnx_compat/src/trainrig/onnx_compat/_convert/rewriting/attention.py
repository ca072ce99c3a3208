"""Writes ONNX's Attention for softmax(q k' scale + bias, where mask) v, however it was spelled.

The axes are (batch, head, query, key) for scores, and (batch, head, step, depth) for q, k and v.
"""

from dataclasses import dataclass, field

import numpy as np
import onnx
from onnx import TensorProto

from ..._core.protos import attributes_of
from .graph import Graph
from .layout import reshaped
from .sizes import Size

_FIRST_OPSET = 23
_RANK = 4
_STEPS_BEFORE_HEADS = [0, 2, 1, 3]
_LAST_TWO_SWAPPED = [0, 1, 3, 2]

# A masked score is replaced by a number below this, and that has to be finite.
_HIGHEST_MASKED_SCORE = -1e4
# Added to a score, this absorbs it. So a query whose keys are all masked attends to them equally.
_ABSORBING = -2e38
_MOST_STEPS_BACK = 8


@dataclass
class _Scores:
    """How the input of a softmax came about."""

    query: str
    key: str
    scale: float = 1.0
    biases: list[str] = field(default_factory=list)
    mask: str | None = None


def attention(g: Graph, node: onnx.NodeProto) -> str | None:
    """The rule for the MatMul of the weights and the values."""
    weights, value = node.input
    if g.opset < _FIRST_OPSET or g.known.dtypes.get(value) != TensorProto.FLOAT:
        return None
    if not len(g.shape(weights)) == len(g.shape(value)) == _RANK:
        return None

    # Keras's Softmax layer also sets the masked weights to zero.
    zeroed_where = None
    if (zeroing := g.producer(weights, "Where")) and g.scalar(zeroing.input[2]) == 0:
        zeroed_where, weights = _without_ones(g, zeroing.input[0]), zeroing.input[1]
    scores = _scores_behind(g, weights)
    if scores is None or not _fits(g, scores, value):
        return None
    if zeroed_where and (zeroed_where != scores.mask or scores.biases):
        return None
    return _write(g, scores, value, zeroes_masked_rows=zeroed_where is not None)


def _scores_behind(g: Graph, weights: str) -> _Scores | None:
    order = list(range(_RANK))
    if swap := g.producer(weights, "Transpose"):  # tf2onnx moves transposes past a softmax.
        weights, order = swap.input[0], attributes_of(swap)["perm"]
    softmax = g.producer(weights, "Softmax")
    if not softmax or attributes_of(softmax).get("axis", -1) % _RANK != order[-1]:
        return None
    return _scores(g, g.add("Transpose", softmax.input[0], perm=order), _MOST_STEPS_BACK)


def _scores(g: Graph, name: str, steps_left: int) -> _Scores | None:
    """Follow scores back to the product of queries and keys."""
    node = g.producer(name, "MatMul", "Transpose", "Mul", "Div", "Add", "Where")
    if node is None or not steps_left or len(g.shape(name)) != _RANK:
        return None
    if node.op_type == "MatMul":
        query, swapped_key = node.input
        if not len(g.shape(query)) == len(g.shape(swapped_key)) == _RANK:
            return None
        return _Scores(query, g.add("Transpose", swapped_key, perm=_LAST_TWO_SWAPPED))

    for operand in node.input[1:2] if node.op_type == "Where" else node.input:
        scores = _scores(g, operand, steps_left - 1)
        if scores is not None and scores.mask is None:
            return _after(g, node, operand, scores)
    return None


def _after(g: Graph, node: onnx.NodeProto, operand: str, scores: _Scores) -> _Scores | None:
    """Return the scores as they are after a node that reads them as `operand`."""
    if node.op_type == "Where":
        fill = g.scalar(node.input[2])
        scores.mask = _without_ones(g, node.input[0])
        return scores if fill is not None and -np.inf < fill <= _HIGHEST_MASKED_SCORE else None
    if node.op_type == "Add":
        scores.biases.append(node.input[1] if operand == node.input[0] else node.input[0])
        return scores
    if scores.biases:
        return None
    if node.op_type == "Transpose":
        scores.query, scores.key = scores.key, scores.query
        return scores if attributes_of(node)["perm"] == _LAST_TWO_SWAPPED else None
    unscaled, factor = _without_factor(g, node.output[0])
    scores.scale *= factor
    return scores if unscaled == operand else None


def _without_factor(g: Graph, name: str) -> tuple[str, float]:
    """Split a tensor that is another times a positive number into these two."""
    if node := g.producer(name, "Mul", "Div"):
        left, right = node.input
        if (number := g.scalar(right) or 0) > 0 and g.shape(left) == g.shape(name):
            return left, number if node.op_type == "Mul" else 1 / number
        if node.op_type == "Mul" and (number := g.scalar(left) or 0) > 0:
            return (right, number) if g.shape(right) == g.shape(name) else (name, 1.0)
    return name, 1.0


def _without_ones(g: Graph, mask: str) -> str:
    """Drop the tensor of ones by which Keras gives a mask the shape of the scores."""
    both = g.producer(mask, "And")
    if both is None:
        return mask
    first, second = (_without_ones(g, name) for name in both.input)
    for ones, other in ((first, second), (second, first)):
        if _is_all_true(g, ones):
            return other
    return mask if [first, second] == both.input else g.add("And", first, second)


def _is_all_true(g: Graph, name: str) -> bool:
    while node := g.producer(name, "Expand", "Cast"):
        name = node.input[0]
    if filled := g.producer(name, "ConstantOfShape"):
        value = attributes_of(filled).get("value")
        return value is not None and onnx.numpy_helper.to_array(value).item() == 1
    return g.scalar(name) == 1


def _fits(g: Graph, scores: _Scores, value: str) -> bool:
    """Tell whether the shapes are those that Attention takes."""
    query, key, values = g.shape(scores.query), g.shape(scores.key), g.shape(value)
    heads_and_depths = [*query[1::2], *key[1::2], *values[1::2]]
    if not all(isinstance(size, int) for size in heads_and_depths):
        return False
    extras = [*scores.biases, *filter(None, [scores.mask])]
    if not all(0 < len(g.shape(name)) <= _RANK for name in extras):
        return False
    sizes = [query[0], key[0], values[0], query[2], key[2]]
    return key[1] == values[1] and key[1] in (1, query[1]) and g.can_compute(sizes)


def _write(g: Graph, scores: _Scores, value: str, *, zeroes_masked_rows: bool) -> str | None:
    """Write the form whose heads lie side by side, as the projections deliver them."""
    heads, steps = g.shape(scores.query)[1:3]
    key_heads, key_steps, depth = g.shape(value)[1:]
    query, query_factor = _heads_side_by_side(g, scores.query, take_factor=True)
    key, key_factor = _heads_side_by_side(g, scores.key, take_factor=True)
    values, _ = _heads_side_by_side(g, value, take_factor=False)
    if query is None or key is None or values is None:
        return None

    operands = [query, key, values]
    # MatMul would broadcast a batch of one, as of learned queries. Attention does not.
    batches = list(dict.fromkeys(g.shape(name)[0] for name in operands))
    for batch in batches if len(batches) > 1 else ():
        for position, name in enumerate(operands):
            if batch not in (1, g.shape(name)[0]):
                operands[position] = g.add("Expand", name, g.vector([batch, 1, 1]))
    if mask := _mask(g, scores, [steps, key_steps], as_booleans=zeroes_masked_rows):
        operands.append(mask)

    scale = scores.scale * query_factor * key_factor
    options = {"q_num_heads": heads, "kv_num_heads": key_heads, "scale": scale}
    result = g.add_as_it_is("Attention", *operands, **options)
    batch = g.shape(operands[0])[0]
    assert isinstance(heads, int) and isinstance(depth, int)
    g.known.dtypes[result] = TensorProto.FLOAT
    g.known.shapes[result] = [batch, steps, heads * depth]
    split = reshaped(g, result, [batch, steps, heads, depth])
    return split and g.add("Transpose", split, perm=_STEPS_BEFORE_HEADS)


def _heads_side_by_side(g: Graph, name: str, *, take_factor: bool) -> tuple[str | None, float]:
    """Return a tensor as (batch, step, head * depth), and the factor that was left out of it."""
    batch, heads, steps, depth = g.shape(name)
    assert isinstance(heads, int) and isinstance(depth, int)
    # The factor may stand on either side of the transpose.
    name, outer = _without_factor(g, name) if take_factor else (name, 1.0)
    name = g.add("Transpose", name, perm=_STEPS_BEFORE_HEADS)
    name, inner = _without_factor(g, name) if take_factor else (name, 1.0)
    return reshaped(g, name, [batch, steps, heads * depth]), outer * inner


def _mask(g: Graph, scores: _Scores, steps: list[Size], *, as_booleans: bool) -> str | None:
    """Return the mask and the biases as one tensor.

    With booleans, a query whose keys are all masked gives zeros.
    """
    mask = scores.biases[0] if scores.biases else None
    for bias in scores.biases[1:]:
        mask = g.add("Add", str(mask), bias)
    if scores.mask and as_booleans:
        mask = scores.mask
    elif scores.mask:
        kept = mask or g.add_constant(np.array(0, np.float32))
        mask = g.add("Where", scores.mask, kept, g.add_constant(np.array(_ABSORBING, np.float32)))

    # onnxruntime broadcasts a mask over the batch and the heads only.
    if mask and (len(g.shape(mask)) != _RANK or g.shape(mask)[2:] != steps):
        mask = g.add("Expand", mask, g.vector([1, 1, *steps]))
    return mask
