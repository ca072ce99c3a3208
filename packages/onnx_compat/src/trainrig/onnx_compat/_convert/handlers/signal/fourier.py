"""Fourier transforms over the last one, two or three axes.

A transform of several axes is one transform along each. TensorFlow has four kinds:

    FFT     complex to complex    X[k] = sum over j of x[j] exp(-2 pi i j k / n)
    IFFT    complex to complex    the same with +2 pi i, and divided by n
    RFFT    real to complex       FFT, keeping the first n // 2 + 1 *bins* of the last axis
    IRFFT   complex to real       the inverse of RFFT

The last two are told the lengths n, and crop or pad their input to fit. tf2onnx converts only a few
patterns of these ops, such as the magnitude of an RFFT.
"""

from collections.abc import Sequence

import numpy as np

from ..builder import Builder, Op, Size, Value, product
from .complex_numbers import Complex, Tensor

OP_TYPES = frozenset(
    [
        *("FFT", "FFT2D", "FFT3D"),
        *("IFFT", "IFFT2D", "IFFT3D"),
        *("RFFT", "RFFT2D", "RFFT3D"),
        *("IRFFT", "IRFFT2D", "IRFFT3D"),
    ]
)

# Up to this length a matrix product beats onnxruntime's DFT kernel, and its table stays small.
_LONGEST_MATRIX_TRANSFORM = 512

# In floats, sin(pi) is 1e-16. Rounding the table to this many decimals makes it an exact zero,
# which keeps the phase of a real bin at 0 or pi.
_TABLE_DECIMALS = 15


def transform(b: Builder, op: Op, x: Tensor) -> Tensor:
    """Apply an op of `OP_TYPES` to x, its first input."""
    kind, _, suffix = op.type.partition("FFT")  # For "IRFFT2D", these are "IR" and "2D".
    axis_count = int(suffix.removesuffix("D") or 1)

    if "R" in kind:
        lengths = [op.inputs[1].entry(i) for i in range(axis_count)]
    else:
        assert isinstance(x, Complex)
        lengths = [x.real.size(axis) for axis in range(-axis_count, 0)]

    if isinstance(x, Value):
        return _rfft(b, x, lengths)
    if kind == "IR":
        return _irfft(b, x, lengths)
    if kind == "I":
        return _ifft(b, x, lengths)
    return _fft(b, x, lengths)


def _fft(b: Builder, x: Complex, lengths: Sequence[Size]) -> Complex:
    x = _along_last_axis(b, x, lengths[-1], bins=lengths[-1], inverse=False)
    return _along_leading_axes(b, x, lengths, inverse=False)


def _ifft(b: Builder, x: Complex, lengths: Sequence[Size]) -> Complex:
    x = _along_leading_axes(b, x, lengths, inverse=True)
    return _along_last_axis(b, x, lengths[-1], bins=lengths[-1], inverse=True)


def _rfft(b: Builder, x: Value, lengths: Sequence[Size]) -> Complex:
    # The last axis goes first, which halves the work for the others.
    length = lengths[-1]
    x = _crop_or_pad(b, x, lengths)
    spectrum = _along_last_axis(b, x, length, bins=length // 2 + 1, inverse=False)
    return _along_leading_axes(b, spectrum, lengths, inverse=False)


def _irfft(b: Builder, x: Complex, lengths: Sequence[Size]) -> Value:
    length = lengths[-1]
    sizes = [*lengths[:-1], length // 2 + 1]
    x = Complex(_crop_or_pad(b, x.real, sizes), _crop_or_pad(b, x.imag, sizes))
    x = _along_leading_axes(b, x, lengths, inverse=True)
    x = _with_upper_bins(b, x, length)
    return _along_last_axis(b, x, length, bins=length, inverse=True).real


def _with_upper_bins(b: Builder, half: Complex, length: Size) -> Complex:
    """Restore the bins that RFFT left out, by X[n - k] = conj(X[k]).

    For a length of 6, the bins are read from 0 1 2 3 2 1, and the last two are conjugated.
    """
    index = b.arange(length)
    source = b.op("Min", index, length - index)
    sign = 1 - 2 * (index > source).cast(half.real.dtype)
    return Complex(half.real.take(source, axis=-1), half.imag.take(source, axis=-1) * sign)


def _crop_or_pad(b: Builder, x: Value, sizes: Sequence[Size]) -> Value:
    """Bring the last axes to the given sizes, by cutting their ends or appending zeros."""
    batch_rank = x.rank - len(sizes)
    growth = [size - x.size(batch_rank + i) for i, size in enumerate(sizes)]
    if all(isinstance(amount, int) and amount == 0 for amount in growth):
        return x
    padded = b.pad(x, before=[0] * x.rank, after=[*[0] * batch_rank, *growth])
    return padded.declare([*x.shape[:batch_rank], *sizes])


def _along_leading_axes(
    b: Builder, x: Complex, lengths: Sequence[Size], *, inverse: bool
) -> Complex:
    """Transform each of the op's axes but the last, by swapping it to the end and back."""
    for axis in range(-len(lengths), -1):
        length = lengths[axis]
        x = Complex(x.real.swap(axis, -1), x.imag.swap(axis, -1))
        x = _along_last_axis(b, x, length, bins=length, inverse=inverse)
        x = Complex(x.real.swap(axis, -1), x.imag.swap(axis, -1))
    return x


def _along_last_axis(b: Builder, x: Tensor, length: Size, *, bins: Size, inverse: bool) -> Complex:
    """Transform the last axis, and keep the first `bins` results."""
    if isinstance(length, int) and isinstance(bins, int) and length <= _LONGEST_MATRIX_TRANSFORM:
        return _by_matrix_product(b, x, length, bins=bins, inverse=inverse)
    return _by_dft_node(b, x, length, bins=bins, inverse=inverse)


def _by_matrix_product(b: Builder, x: Tensor, length: int, *, bins: int, inverse: bool) -> Complex:
    # Reducing j k mod n first keeps the angles small, and so precise.
    turns = np.outer(np.arange(length), np.arange(bins)) % length / length
    table = np.exp(2j * np.pi * turns) / length if inverse else np.exp(-2j * np.pi * turns)
    table = table.round(_TABLE_DECIMALS)

    dtype = _parts(x)[0].dtype
    cos, sin = b.const(table.real, dtype), b.const(table.imag, dtype)
    if isinstance(x, Value):
        return Complex(x @ cos, x @ sin)
    return Complex(x.real @ cos - x.imag @ sin, x.real @ sin + x.imag @ cos)


def _by_dft_node(b: Builder, x: Tensor, length: Size, *, bins: Size, inverse: bool) -> Complex:
    """Use ONNX's DFT, which works on shape (batch, length, parts) and needs opset 17."""
    parts = _parts(x)
    batch, dtype = parts[0].sizes()[:-1], parts[0].dtype
    # In float32, onnxruntime's DFT loses three digits at lengths that are not powers of two.
    signal = b.stack(parts, axis=-1).cast(np.float64).reshape([product(batch), length, len(parts)])
    # The axis is the one before the parts, which is the default in every opset.
    spectrum = b.op("DFT", signal, inverse=int(inverse))
    spectrum = spectrum.slice(0, bins, axis=1).cast(dtype)
    return Complex(
        real=spectrum.take(0, axis=2).reshape([*batch, bins]),
        imag=spectrum.take(1, axis=2).reshape([*batch, bins]),
    )


def _parts(x: Tensor) -> list[Value]:
    if isinstance(x, Value):
        return [x]
    return [x.real, x.imag]
