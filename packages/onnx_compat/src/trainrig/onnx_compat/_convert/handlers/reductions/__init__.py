"""Ops that combine the elements along an axis.

totals         sums and products that are exact for integers, means, and extremes that keep NaN
scans          running products and running log-sum-exp
cross_entropy  the fused softmax losses

A *reduction* gives one value for the whole axis. A *scan* gives one for each prefix of it.
Reductions over groups of rows are scatters, and live in `indexing.segments`.
"""

from . import cross_entropy, scans, totals

__all__ = ["cross_entropy", "scans", "totals"]
