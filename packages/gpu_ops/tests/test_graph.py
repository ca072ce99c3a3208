import numpy as np
import pytest

from trainrig.gpu_ops import graph

from . import reference
from .reference import assert_same_bits, values

X = values((4, 16, 3, 3))


def evaluate(node, x=X, **options):
    out = np.full(node.infer_shape([x.shape]), np.nan, x.dtype)
    node.compute([x], out, **options)
    return out


@pytest.fixture
def node():
    return graph.dropout2d_op(graph.placeholder_op("x"), 0.75, ctx="cpu")


def test_gradients_of_every_order_follow_the_forward_seed(node):
    upstream = graph.placeholder_op("dy")
    (first,) = node.gradient(upstream)
    (second,) = first.gradient(upstream)
    assert (type(first), first.inputs, first.ctx) == (graph.Dropout2d_GradientOp, [upstream], "cpu")
    direct, seeds = graph.dropout2d_gradient_op(upstream, 0.75, node), set()
    for _ in range(3):
        out = evaluate(node)
        seeds.add(node.seed)
        assert_same_bits(out, reference.apply("dropout2d", X, 0.25, seed=node.seed))
        for gradient in (first, second, direct):
            assert gradient.seed == node.seed
            assert_same_bits(evaluate(gradient), out)
    assert len(seeds) == 3


def test_numpy_seed_reproduces_a_run(node):
    runs = []
    for _ in range(2):
        np.random.seed(0)
        runs.append([evaluate(node), evaluate(node)])
    assert_same_bits(*runs)


def test_inference_copies_and_keeps_the_seed(node):
    evaluate(node)
    seed = node.seed
    assert_same_bits(evaluate(node, inference=True), X)
    assert node.seed == seed


def test_keeping_nothing_gives_zeros():
    assert not evaluate(graph.dropout2d_op(graph.placeholder_op("x"), 0)).any()


def test_misuse(node):
    x = node.inputs[0]
    assert x.gradient(node) == []
    for call, error, message in (
        (lambda: evaluate(node.gradient(x)[0]), RuntimeError, "no mask yet"),
        (lambda: graph.dropout2d_op(x, 1.5), ValueError, "keep_prob"),
        (lambda: graph.dropout2d_gradient_op(x, 0.5, node), ValueError, "must be equal"),
        (lambda: graph.dropout2d_gradient_op(x, 0.75, x), TypeError, "dropout2d_op"),
        (lambda: node.infer_shape([(2, 3)]), ValueError, "N, C, H, W"),
        (lambda: node.compute(X, X.copy()), ValueError, "list of one"),
        (lambda: node.compute([X], None), TypeError, "output_val"),
        (lambda: node.compute([X], X[:1].copy()), ValueError, "shape"),
        (lambda: x.compute([], X), RuntimeError, "feed it"),
    ):
        with pytest.raises(error, match=message):
            call()
    assert node.seed is None
