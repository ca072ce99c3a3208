"""`Watch.health`: what a cast to a narrower float type would do to one step's values.

A watch hands its tensors to the `sampler`, which takes a `histogram` of their magnitudes in one
step out of many. The bins are cut so that all values in a bin fare alike under a cast. So `report`
can give exact shares for any of the dtypes afterwards, and `heatmap` draws them. FP8 training
scales each tensor or block before its cast, so the sampler also counts the values after `scaling`.

Terms:

- A value *overflows* if it is too large for the dtype, and *flushes* if it rounds to zero.
- A bin's *floor* is the smallest magnitude that it holds.
- A tensor's *kind* is activation, gradient (of an activation), weight gradient or weight.
"""

# Release 0.1.0 had a module of this folder's name, and its pickles look here.
from .report import Health

__all__ = ["Health"]
