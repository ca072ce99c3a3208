"""Linear algebra on batches of matrices, which lie along the last two axes.

elimination     Gaussian elimination and substitution, which the next three build on
solves          inverses, linear systems, least squares
factorisations  LU, determinants, Cholesky, QR
spectral        eigenvalues and eigenvectors of symmetric matrices
diagonals       reading, writing and masking diagonals
products        `einsum` and the cross product

ONNX has MatMul and Det, and no other linear algebra. So solves and factorisations are the textbook
algorithms, in float64, as a Loop with one step for each column. A step updates the whole batch.

A Loop's state cannot change shape, and ONNX has no assignment to a slice. Where a textbook writes
`m[j + 1:, :] = new`, these write `m = b.where(row > j, new, m)`, with `row` the row numbers.

Where TensorFlow raises for a singular matrix, the graph gives infinity or NaN.
"""

from . import diagonals, factorisations, products, solves, spectral

__all__ = ["diagonals", "factorisations", "products", "solves", "spectral"]
