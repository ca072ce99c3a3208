"""Scatters, segments, slices, searches and rankings."""

import numpy as np
import pytest
import tensorflow as tf
from keras import ops

from ...helpers import assert_converts, integers, normal

m = tf.math


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "int32", "float16"])
@pytest.mark.parametrize("depth", [1, 2, 3])
def test_scatters_combine_repeated_indices(path, depth, dtype):
    def scatters(x, indices, updates):
        kinds = [getattr(tf, f"tensor_scatter_nd_{k}") for k in ("add", "sub", "min", "max")]
        first = tf.tensor_scatter_nd_update(x, indices[0, :1], updates[0, :1])
        return (
            [f(x, indices, updates) for f in kinds],
            first,
            tf.scatter_nd(indices, updates, tf.shape(x)),
        )

    x, updates = (
        integers(-9, 9, 2, 3, 4, dtype=dtype),
        integers(-9, 9, 2, 5, *(2, 3, 4)[depth:], dtype=dtype),
    )
    assert_converts(path, scatters, x, integers(0, 2, 2, 5, depth), updates)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "int32"])
def test_segments_may_be_empty_or_dropped(path, dtype):
    def segments(x, ids):
        kinds = "sum", "prod", "min", "max"
        unsorted = [getattr(m, f"unsorted_segment_{k}")(x, ids - 1, 6) for k in kinds]
        return unsorted, [getattr(m, f"segment_{k}")(x, tf.sort(ids)) for k in (*kinds, "mean")]

    assert_converts(
        path, segments, integers(-5, 5, 6, 3, dtype=dtype), np.int32([4, 0, 1, 4, 1, 4])
    )


def test_sparse_operands(path):
    def products(x):
        sparse = tf.sparse.from_dense(tf.nn.relu(x))
        product = tf.sparse.sparse_dense_matmul(sparse, x, adjoint_a=True)
        return product, tf.sparse.segment_mean(tf.transpose(x), [0, 1, 1], [0, 0, 2])

    assert_converts(path, products, normal(3, 4))


@pytest.mark.slow
def test_counts(path):
    def counts(x, w):
        rows = m.bincount(x, axis=-1, maxlength=4), m.bincount(x, axis=-1, binary_output=True)
        histogram = tf.histogram_fixed_width(w, [-1.0, 1.0], 5)
        return m.bincount(x), m.bincount(x, w, minlength=9), rows, histogram

    assert_converts(path, counts, integers(0, 6, 3, 7), normal(3, 7))


@pytest.mark.slow
def test_slice_updates(path):
    def updates(x, start):
        patched = ops.slice_update(x, tf.stack([0, start[0], -1 + 2]), x[:, :2, :2] * 2)
        strided = tf.raw_ops.TensorStridedSliceUpdate(
            input=x,
            begin=[0, 1],
            end=[0, 5],
            strides=[1, 2],
            value=x[:, :2],
            begin_mask=1,
            end_mask=1,
        )
        return patched, strided, ops.slice(x, tf.stack([0, start[0], 0]), (1, 2, 2))

    assert_converts(path, updates, normal(2, 5, 4), np.int32([3, 1]))


@pytest.mark.slow
@pytest.mark.parametrize(("length", "dynamic"), [(5, (0,)), (100, (0,)), (33, (0, 1))])
def test_sorted_search(path, length, dynamic):
    def search(table, x):
        table = tf.sort(table)
        buckets = tf.raw_ops.Bucketize(input=x, boundaries=list(np.linspace(0, 8, length)))
        return tf.searchsorted(table, x), tf.searchsorted(table, x, "right", tf.int64), buckets

    table, x = integers(0, 9, 2, length, dtype="float32"), integers(-1, 11, 2, 20, dtype="float32")
    assert_converts(path, search, table, x, dynamic=dynamic)


def test_ranking_with_ties(path):
    def ranks(x, targets):
        nth = tf.raw_ops.NthElement(input=x, n=2), tf.raw_ops.NthElement(input=x, n=1, reverse=True)
        difference = tf.raw_ops.ListDiff(x=targets, y=[1, 2])
        return m.in_top_k(targets, x, 2), nth, m.top_k(x, 3), ops.argmin(x, 1), difference

    assert_converts(path, ranks, integers(0, 3, 8, 5, dtype="float32"), integers(-1, 7, 8))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dtype", "base"), [("uint8", 40), ("int32", 2**29), ("uint32", 2**29), ("int64", 2**57)]
)
def test_large_integers_keep_their_order(path, dtype, base):
    def results(x):
        other = x[:, ::-1]
        order = [x < other, x > other, x <= other, x >= other]
        return [*order, *m.top_k(x, 3), tf.sort(x), tf.add_n([x, other, x])]

    assert_converts(path, results, base + integers(0, 9, 4, 6, dtype=dtype))


def test_one_hot_out_of_range(path):
    def encode(x):
        return (
            tf.one_hot(x, 4),
            tf.one_hot(x, 3, 7, -1, axis=1),
            tf.one_hot(x, 3, True, False, axis=0),
        )

    assert_converts(path, encode, integers(-5, 7, 3, 4))


@pytest.mark.slow
def test_moves(path):
    def moves(x, shift):
        rolls = tf.roll(x, [-9, 2, 1], [1, -1, 1]), tf.roll(x, shift[0], 0)
        pads = [tf.pad(x, [[0, 0], [3, 1], [0, 2]], mode) for mode in ("SYMMETRIC", "REFLECT")]
        diagonal = tf.linalg.tensor_diag(x[:, 0])
        shapes = (
            tf.broadcast_dynamic_shape(tf.shape(x), tf.shape(x[0, :, :1])),
            tf.shape_n([x, x[0]]),
        )
        return (
            rolls,
            pads,
            diagonal,
            tf.linalg.tensor_diag_part(diagonal),
            shapes,
            tf.unravel_index(shift, [3, 4]),
        )

    assert_converts(path, moves, normal(2, 7, 3), np.int32([5, 11]), dynamic=(0, 1))


def test_sparse_segments_and_a_transposed_dense_operand(path):
    def results(x):
        rows, ids = [0, 1, 1, 2], [0, 0, 2, 2]
        sparse = tf.sparse.from_dense(tf.nn.relu(x))
        return (
            tf.sparse.segment_sum(x, rows, ids, num_segments=5),
            tf.sparse.segment_sqrt_n(x, rows, ids),
            tf.sparse.sparse_dense_matmul(sparse, x, adjoint_b=True),
        )

    assert_converts(path, results, normal(3, 4), dynamic=())


def test_scatter_of_booleans_is_their_logical_or(path):
    def scatter(indices, updates):
        return tf.scatter_nd(indices, updates, [4])

    indices, updates = np.int32([[0], [0], [2], [3]]), np.array([True, False, False, True])
    assert_converts(path, scatter, indices, updates)


def test_in_top_k_with_k_as_an_attribute(path):
    def in_top_two(scores, targets):
        return tf.raw_ops.InTopK(predictions=scores, targets=targets, k=2)

    scores = normal(6, 5)
    scores[0, 1] = np.nan
    assert_converts(path, in_top_two, scores, integers(0, 5, 6))


def test_shapes_of_unknown_length_broadcast(path):
    first, second = np.int32([2, 1, 0]), np.int32([3, 1])
    assert_converts(path, tf.broadcast_dynamic_shape, first, second)
