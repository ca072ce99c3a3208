"""The mask rule, written from its description with Python integers, and shared test data."""

import functools
import math

import ml_dtypes
import numpy as np

DTYPES = [np.float16, ml_dtypes.bfloat16, np.float32, np.float64]
# How many leading axes number the units, or None for all, and the rank that each function takes.
FUNCTIONS = {
    "dropout": (None, 4),
    "dropout1d": (2, 3),
    "dropout2d": (2, 4),
    "dropout3d": (2, 5),
    "drop_path": (1, 3),
}


def philox(counter, key):
    (c0, c1, c2, c3), (k0, k1) = counter, key
    for _ in range(10):
        (hi0, lo0), (hi1, lo1) = divmod(0xD2511F53 * c0, 2**32), divmod(0xCD9E8D57 * c2, 2**32)
        c0, c1, c2, c3 = hi1 ^ c1 ^ k0, lo1, hi0 ^ c3 ^ k1, lo0
        k0, k1 = (k0 + 0x9E3779B9) % 2**32, (k1 + 0xBB67AE85) % 2**32
    return c0, c1, c2, c3


@functools.lru_cache(maxsize=100_000)
def fields(seed, block):
    words = philox((block % 2**32, block // 2**32, 0, 0), (seed % 2**32, seed // 2**32))
    return [half for word in words for half in (word % 65536, word // 65536)]


def keep_mask(shape, p, *, seed, offset=0):
    count, skipped = math.prod(shape), offset % 8
    blocks = range(offset // 8, (offset + count) // 8 + 1)
    drawn = np.array([fields(seed, block) for block in blocks]).ravel()[skipped : skipped + count]
    return (drawn >= round(p * 65536)).reshape(shape)


def apply(name, x, p, *, seed, offset=0):
    units = x.shape[: FUNCTIONS[name][0]]
    keep = keep_mask(units, p, seed=seed, offset=offset)
    keep = keep.reshape(units + (1,) * (x.ndim - len(units)))
    wide = np.float64 if x.dtype == np.float64 else np.float32
    with np.errstate(all="ignore"):
        scaled = x.astype(wide) * wide(1 / (1 - p) if p < 1 else math.inf)
        return np.where(keep, scaled, 0).astype(x.dtype)


def dropout_add(x, residual, p, *, seed, bias=None, offset=0):
    with np.errstate(all="ignore"):
        biased = x if bias is None else np.asarray(x + bias)
        return np.asarray(residual + apply("dropout", biased, p, seed=seed, offset=offset))


def assert_same_bits(got, want, context=None):
    """Equal shape, dtype and bits, the sign of zero included. Any NaN equals any other."""
    got, want = np.asarray(got), np.asarray(want)
    assert (got.shape, got.dtype) == (want.shape, want.dtype), context
    bits = f"u{want.itemsize}"
    with np.errstate(all="ignore"):
        same = (got.view(bits) == want.view(bits)) | (np.isnan(got) & np.isnan(want))
    assert same.all(), f"{np.count_nonzero(~same)} of {same.size} differ; {context}"


def values(shape, dtype=np.float32, seed=0):
    return np.asarray(np.random.default_rng(seed).standard_normal(shape)).astype(dtype)
