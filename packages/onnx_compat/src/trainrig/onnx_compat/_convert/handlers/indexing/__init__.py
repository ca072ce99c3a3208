"""Ops that move elements about, or that compute indices.

shapes     ranks and shapes as tensors; reshapes, splits and ranges of dynamic size
rearrange  `one_hot`, `roll`, symmetric padding, `unravel_index`
slices     reading and writing a window whose position is known at run time only
scatter    `scatter_nd` and `tensor_scatter_nd_*`
segments   reductions over groups of rows, and the sparse matrix product
counts     `bincount` and histograms
search     sorted search, buckets, list difference
ranking    `top_k` and its kin

A *gather* (`Value.take`) reads the elements at given indices, and a *scatter* writes to them. Where
a scatter meets an index twice, its *reduction* says how the values combine. A *segment* is the
group of rows that share an id.

`counts` builds on `segments`, and that on `scatter.scatter_rows`, so they all end in one
ScatterElements node. Most other handlers here compute a tensor of indices, and then gather.
"""

from . import counts, ranking, rearrange, scatter, search, segments, shapes, slices

__all__ = ["counts", "ranking", "rearrange", "scatter", "search", "segments", "shapes", "slices"]
