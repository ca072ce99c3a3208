"""Fourier transforms on pairs of real tensors."""

from typing import TypeAlias

import numpy as np

from .builder import Builder, Op, Size, Value, product

Pair: TypeAlias = tuple[Value, Value]

TYPES = frozenset(
    f"{kind}{axes}" for kind in ("FFT", "IFFT", "RFFT", "IRFFT") for axes in ("", "2D", "3D")
)
# Up to this length a matrix product beats onnxruntime's DFT kernel, and its table stays small.
_MATRIX_LIMIT = 512


def transform(b: Builder, op: Op, real: Value, imag: Value | None) -> Pair:
    """Apply any of `TYPES`. The imaginary half of an inverse real transform is to be ignored."""
    count = int(op.type[-2]) if op.type.endswith("D") else 1
    axes, inverse = range(-count, 0), op.type.startswith("I")
    if "RFFT" not in op.type:
        lengths = [real.size(axis) for axis in axes]
    else:
        lengths = [op.inputs[1].entry(i) for i in range(count)]
    last, bins = lengths[-1], lengths[-1] // 2 + 1
    if "RFFT" in op.type:
        sizes = [*lengths[:-1], bins if inverse else last]
        real, imag = _fit(b, real, sizes), None if imag is None else _fit(b, imag, sizes)
    if not inverse:
        real, imag = _along(b, real, imag, -1, last, keep=bins if imag is None else last)
    assert imag is not None
    for axis, length in zip(axes[:-1], lengths, strict=False):
        real, imag = _along(b, real, imag, axis, length, keep=length, inverse=inverse)
    if op.type.startswith("IRFFT"):
        # The upper half of a real signal's spectrum mirrors the lower half, conjugated.
        index = b.arange(last)
        source = b.op("Min", index, last - index)
        sign = 1 - 2 * (index > source).cast(real.dtype)
        real, imag = real.take(source, -1), imag.take(source, -1) * sign
    if inverse:
        real, imag = _along(b, real, imag, -1, last, keep=last, inverse=True)
    return real, imag


def _fit(b: Builder, x: Value, sizes: list[Size]) -> Value:
    """Crop or pad the last axes to the given sizes."""
    kept = x.rank - len(sizes)
    extra = [size - x.size(kept + i) for i, size in enumerate(sizes)]
    if all(amount == 0 for amount in extra):
        return x
    return b.pad(x, [0] * x.rank, [*[0] * kept, *extra]).declare([*x.shape[:kept], *sizes])


def _along(
    b: Builder,
    real: Value,
    imag: Value | None,
    axis: int,
    length: Size,
    *,
    keep: Size,
    inverse: bool = False,
) -> Pair:
    """Transform one axis, and keep the first `keep` frequencies."""
    dtype = real.dtype
    real, imag = real.swap(axis, -1), None if imag is None else imag.swap(axis, -1)
    if isinstance(length, int) and isinstance(keep, int) and length <= _MATRIX_LIMIT:
        turns = np.outer(np.arange(length), np.arange(keep)) % length / length
        table = np.exp(2j * np.pi * turns) / length if inverse else np.exp(-2j * np.pi * turns)
        table = table.round(15)  # Exact zeros keep the phase of real bins at 0 or pi.
        cos, sin = b.const(table.real, dtype), b.const(table.imag, dtype)
        if imag is None:
            real, imag = real @ cos, real @ sin
        else:
            real, imag = real @ cos - imag @ sin, real @ sin + imag @ cos
    else:
        batch = real.sizes()[:-1]
        parts = [real] if imag is None else [real, imag]
        # In float32, onnxruntime's DFT loses three digits at lengths that are not powers of two.
        signal = b.stack(parts, -1).cast(np.float64).reshape([product(batch), length, len(parts)])
        spectrum = b.op("DFT", signal, axis=1, inverse=int(inverse)).slice(0, keep, 1).cast(dtype)
        real, imag = (spectrum.take(part, 2).reshape([*batch, keep]) for part in (0, 1))
    return real.swap(axis, -1), imag.swap(axis, -1)
