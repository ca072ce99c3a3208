"""Solves, factorisations, diagonals and products."""

import numpy as np
import pytest
import tensorflow as tf

from trainrig.onnx_compat import ExportError, export

from ...helpers import assert_converts, normal, op_types

la = tf.linalg
SHAPES = [((5, 5), ()), ((2, 1, 1), (0,)), ((2, 3, 4, 4), (0,)), ((2, 24, 24), (0,))]


@pytest.mark.slow
@pytest.mark.parametrize(("shape", "dynamic"), SHAPES)
def test_solves_and_factorisations(path, shape, dynamic):
    def everything(a, b):
        spd = a @ la.matrix_transpose(a) + tf.eye(shape[-1], dtype=a.dtype)
        solves = la.solve(a, b), la.solve(a, b, adjoint=True), la.inv(a)
        return solves, la.cholesky(spd), la.slogdet(a), la.det(a), la.lu(a)

    a, b = normal(*shape, dtype="float64"), normal(*shape[:-1], 2, dtype="float64")
    assert_converts(path, everything, a, b, dynamic=dynamic, rtol=1e-8, atol=1e-9)


@pytest.mark.slow
def test_matrix_size_may_be_dynamic(path):
    def regular(a):
        a = a + 9 * tf.eye(tf.shape(a)[-1])
        # TensorFlow leaves the upper triangle unwritten if the matrix is not positive definite.
        return la.inv(a), la.band_part(la.cholesky(a), -1, 0), la.qr(a)

    assert_converts(path, regular, normal(2, 4, 4), dynamic=(0, 1, 2))


def test_zero_pivots_singular_and_indefinite_matrices(path):
    swap, singular = [[0, 1], [1, 0]], [[1, 2], [2, 4]]
    a = np.float32([swap, singular])
    assert_converts(
        path,
        lambda a: (la.slogdet(a), la.inv(a[:1]), la.cholesky(a[:1] - 1)[..., 0]),
        a,
        dynamic=(),
    )


def test_triangular_solves_ignore_the_other_triangle_and_broadcast(path):
    def solves(a, b):
        return [
            la.triangular_solve(a, b[0], low, adj) for low in (True, False) for adj in (True, False)
        ]

    assert_converts(path, solves, normal(2, 4, 4) + 4 * np.eye(4, dtype="float32"), normal(2, 4, 3))


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(2, 5, 3), (2, 3, 5)])
def test_rectangular_matrices(path, shape):
    def everything(a, b):
        return la.qr(a), la.qr(a, full_matrices=True), la.lstsq(a, b, 0.1), la.band_part(a, 1, 0)

    assert_converts(path, everything, normal(*shape), normal(*shape[:2], 2), atol=1e-4)


@pytest.mark.slow
def test_composites(path):
    def everything(a, b):
        bands = a + tf.constant([[0.0], [9], [0]])
        return la.tridiagonal_solve(bands, b), la.cross(a, b), la.lu_solve(*la.lu(a), b), la.expm(a)

    assert_converts(path, everything, normal(2, 3, 3), normal(2, 3, 3, seed=1), atol=1e-4)


@pytest.mark.slow
def test_offset_diagonals(path):
    def diagonals(x):
        parts = [tf.linalg.diag_part(x, k=k) for k in (-1, 0, 2)]
        replaced = tf.linalg.set_diag(x, -parts[0], k=-1), tf.linalg.set_diag(x, -parts[2], k=2)
        return parts, replaced, tf.linalg.diag(x, k=-2), tf.eye(3, tf.shape(x)[0])

    assert_converts(path, diagonals, normal(2, 4, 6))


@pytest.mark.slow
def test_einsum(path):
    def products(x, y):
        equations = [
            "abcd,abed->abce",
            "abcd,abed->ceba",
            "abcd,abcd->",
            "abcd,ebcd->ae",
            "abcd,abcd->dcba",
        ]
        equations += ["...cd,...ed->...ec", "abcd,aefd->fbaec", "abcd,aefg->ab"]
        others = (
            tf.einsum("...d,...de->...e", x, y[0, :, :, :, None]),
            tf.einsum("ab,ac->cab", x[:, 0, 0], y[:, 0, 0]),
        )
        return [tf.einsum(equation, x, y) for equation in equations], others

    assert_converts(path, products, normal(2, 3, 4, 5), normal(2, 3, 4, 5, seed=1), dynamic=(0, 2))


def test_attention_is_one_matrix_product(path):
    def scores(queries, keys):
        return tf.einsum("bqhd,bkhd->bhqk", queries, keys)

    assert_converts(path, scores, normal(2, 3, 4, 5), normal(2, 6, 4, 5))
    assert op_types(path).count("MatMul") == 1
    assert "Reshape" not in op_types(path)


def test_least_squares_by_decomposition_is_refused(path):
    def solve(a):
        return tf.raw_ops.MatrixSolveLs(matrix=a, rhs=a, l2_regularizer=0.0, fast=False)

    with pytest.raises(ExportError, match="needs fast=True"):
        export(tf.function(solve, autograph=False), path, normal(2, 3, 3))


@pytest.mark.parametrize("size", [1, 2, 5, 12])
def test_symmetric_eigendecomposition(path, size):
    def decomposed(x):
        values, vectors = tf.linalg.eigh(x)
        rebuilt = (vectors * values[:, None]) @ tf.linalg.matrix_transpose(vectors)
        return [values, tf.linalg.eigvalsh(x), rebuilt]

    assert_converts(path, decomposed, normal(3, size, size), atol=1e-4)
