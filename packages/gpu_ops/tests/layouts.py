"""Seeded cases of awkward shapes and memory layouts, which every kernel has to get right."""

import numpy as np

from . import reference

SIZES = [1, 1, 2, 3, 4, 5, 7, 8, 8, 16, 17, 49, 64, 65, 130]
OFFSETS = [0, 0, 0, 3, 8, 2**35 - 13, 2**64 - 10**6 - 1]
RATES = [0.1, 0.3, 0.5, 0.9, 1.0, 0.0, 1e-6, 1 - 1e-6]
SEEDS = [0, 7, 0xFEDCBA9876543210]
# Each crosses a boundary inside a kernel: of a tile, a thread's share, a 16-byte pack or a word.
SHAPES = [
    (0, 3, 2, 2),
    (2, 3, 0, 2),
    (1, 1, 1, 1),
    (3, 7, 5, 11),
    (5, 24, 7, 7),
    (2, 64, 8, 8),
    (1, 72, 33, 35),
    (2, 3, 70, 71),
    (3, 4100, 1, 2),
    (700, 8, 1, 3),
    (1500, 3, 3, 3),
]


def channels_last(x):
    return np.moveaxis(np.ascontiguousarray(np.moveaxis(x, 1, -1)), -1, 1)


def scrambled(x, rng):
    """The same values with the axes stored in another order, perhaps with gaps or backwards."""
    order = rng.permutation(x.ndim) if rng.random() < 0.7 else np.arange(x.ndim)
    dense = rng.random() < 0.6
    steps = np.ones(x.ndim, int) if dense else rng.choice([1, 1, 2, -1], x.ndim)
    shape = np.array(x.shape, int)[order] * abs(steps)
    lead = rng.choice([0, 0, 1])
    memory = np.zeros(lead + shape.prod(), x.dtype)[lead:].reshape(shape)
    view = memory[(..., *(slice(None, None, step) for step in steps))].transpose(np.argsort(order))
    view[...] = x
    return view


def random_cases(count, seed):
    """Yield (function name, x, p, keyword arguments, generator)."""
    rng = np.random.default_rng(seed)

    def pick(options):
        return options[rng.integers(len(options))]

    for _ in range(count):
        name = pick(["dropout", *reference.FUNCTIONS])
        rank = rng.integers(6) if name == "dropout" else reference.FUNCTIONS[name][1]
        shape = [pick(SIZES) for _ in range(rank)]
        while np.prod(shape) > 20_000:
            shape[rng.integers(rank)] = pick(SIZES[:8])
        x = scrambled(reference.values(shape, pick(reference.DTYPES)), rng)
        yield name, x, pick(RATES), {"seed": pick(SEEDS), "offset": pick(OFFSETS)}, rng


def broadcastable(x, rng):
    shape = [size if rng.random() < 0.8 else 1 for size in x.shape[rng.integers(x.ndim + 1) :]]
    return scrambled(reference.values(shape, x.dtype, seed=1), rng)


def check_shapes(ops):
    for shape in SHAPES:
        for dtype in reference.DTYPES:
            x = reference.values(shape, dtype)
            for name, offset in (("dropout", 0), ("dropout", 5), ("dropout2d", 3)):
                want = reference.apply(name, x, 0.3, seed=7, offset=offset)
                for laid_out in (x, channels_last(x)):
                    got = getattr(ops, name)(laid_out, 0.3, seed=7, offset=offset)
                    reference.assert_same_bits(got, want, (name, shape, laid_out.strides, offset))


def check_random_layouts(ops, count):
    for name, x, p, options, rng in random_cases(count, seed=0):
        function, context = getattr(ops, name), (name, x.shape, x.strides, x.dtype, p, options)
        want = reference.apply(name, x, p, **options)
        reference.assert_same_bits(function(x, p, **options), want, context)
        for out in (scrambled(np.ones_like(x), rng), x):
            assert function(x, p, **options, out=out) is out
            reference.assert_same_bits(out, want, (context, out.strides))


def check_fused(ops, count):
    for _, x, p, options, rng in random_cases(count, seed=1):
        if rng.random() < 0.5:
            x = x.copy()
        residual = np.empty_like(x)
        residual[...] = reference.values(x.shape, x.dtype, seed=2)
        out = [None, x, residual][rng.integers(3)]
        if out is not residual and rng.random() < 0.3:
            residual = broadcastable(x, rng)
        last_axis = reference.values(x.shape[-1:], x.dtype, seed=3)
        bias = [None, last_axis, broadcastable(x, rng)][rng.integers(3)]
        want = reference.dropout_add(x, residual, p, bias=bias, **options)
        got = ops.dropout_add(x, residual, p, bias=bias, out=out, **options)
        reference.assert_same_bits(got, want, (x.shape, x.strides, x.dtype, p, options))


def check_whole_packs(ops, count):
    """Slices and permutations whose rows are multiples of 16 bytes, which CUDA treats apart."""
    rng = np.random.default_rng(4)
    for _ in range(count):
        dtype = reference.DTYPES[rng.integers(4)]
        stored_shape = [*rng.choice([1, 2, 3, 9], 3), rng.choice([8, 16, 24])]
        left, step = rng.choice([0, 0, 8, 3]), rng.choice([1, 1, 1, 2])
        wider = reference.values((*stored_shape[:3], 8 + step * stored_shape[3]), dtype)
        x = wider[..., left::step][..., : stored_shape[3]].transpose(rng.permutation(4))
        options = {"seed": 7, "offset": OFFSETS[rng.integers(len(OFFSETS))]}
        for name in ("dropout", "dropout2d"):
            want = reference.apply(name, x, 0.3, **options)
            reference.assert_same_bits(getattr(ops, name)(x, 0.3, **options), want, x.strides)
        residual, bias = broadcastable(x, rng), broadcastable(x, rng)
        want = reference.dropout_add(x, residual, 0.3, bias=bias, **options)
        got = ops.dropout_add(x, residual, 0.3, bias=bias, **options)
        reference.assert_same_bits(got, want, (x.strides, residual.strides, bias.strides))


def random_box(name, shape, rng):
    """Return the slices of a shard, the axes that number the units, and the shard's first unit."""
    starts = [int(rng.integers(size)) for size in shape]
    stops = [rng.integers(start, size) + 1 for start, size in zip(starts, shape, strict=True)]
    axes = list(range(len(shape)))[: reference.FUNCTIONS[name][0]]
    first = np.ravel_multi_index(starts[: len(axes)], shape[: len(axes)]) if axes else 0
    return (..., *map(slice, starts, stops)), axes, int(first)


def check_special_values(ops):
    """Every 16-bit pattern, and the wider dtypes' extremes, round as NumPy rounds them."""
    for dtype in reference.DTYPES:
        if np.dtype(dtype).itemsize == 2:
            x = np.arange(65536, dtype=np.uint16).view(dtype)
        else:
            info = np.finfo(dtype)
            extremes = [np.inf, -np.inf, np.nan, -0.0, info.max, info.smallest_subnormal, -1.0]
            x = np.array(extremes * 20, dtype)
        other = np.random.default_rng(0).permutation(x)
        for p, seed in ((0.1, 0), (0.1, 7), (1 / 3, 7)):
            want = reference.apply("dropout", x, p, seed=seed)
            reference.assert_same_bits(ops.dropout(x, p, seed=seed), want, (dtype, p))
            want = reference.dropout_add(x, other, p, seed=seed, bias=x[::-1])
            got = ops.dropout_add(x, other, p, seed=seed, bias=x[::-1].copy())
            reference.assert_same_bits(got, want, (dtype, p))
