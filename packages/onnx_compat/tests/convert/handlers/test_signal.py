"""Fourier transforms and complex arithmetic."""

import numpy as np
import pytest
import tensorflow as tf

from trainrig.onnx_compat import ExportError, export

from ...helpers import assert_converts, normal

s, m = tf.signal, tf.math


def parts(*values):
    return [(m.real(z), m.imag(z)) for z in values]


@pytest.mark.slow
def test_complex_transforms_at_every_rank(path):
    def transforms(x, y):
        z = tf.complex(x, y)
        return parts(*(f(z) for f in (s.fft, s.ifft, s.fft2d, s.ifft2d, s.fft3d, s.ifft3d)))

    assert_converts(path, transforms, normal(2, 3, 4, 5), normal(2, 3, 4, 5, seed=1))


@pytest.mark.slow
@pytest.mark.parametrize("lengths", [(4, 6, 8), (3, 5, 7), (5, 7, 11)])
def test_real_transforms_crop_and_pad(path, lengths):
    def transforms(x):
        pairs = (s.rfft, s.irfft), (s.rfft2d, s.irfft2d), (s.rfft3d, s.irfft3d)
        spectra = [forward(x, lengths[-n:]) for n, (forward, _) in enumerate(pairs, 1)]
        signals = [back(spectra[n - 1], lengths[-n:]) for n, (_, back) in enumerate(pairs, 1)]
        return parts(*spectra), signals

    assert_converts(path, transforms, normal(2, 4, 6, 8), atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(("length", "dynamic"), [(1024, (0,)), (1001, (0,)), (12, (0, 1))])
def test_long_and_dynamic_lengths(path, length, dynamic):
    def transforms(x):
        spectrum = s.rfft(x)
        return parts(spectrum, s.ifft(tf.complex(x, x * x))), s.irfft(spectrum)

    assert_converts(path, transforms, normal(2, length), dynamic=dynamic, atol=1e-3)


@pytest.mark.slow
def test_audio_pipeline(path):
    def features(x):
        spectrum = s.stft(x, 40, 16, pad_end=True)
        mel = tf.abs(spectrum) @ s.linear_to_mel_weight_matrix(8, 33)
        mfcc = s.mfccs_from_log_mel_spectrograms(m.log(mel + 1e-3))
        return mfcc, s.inverse_stft(spectrum * 0.5, 40, 16), s.idct(mfcc, norm="ortho")

    assert_converts(path, features, normal(2, 200), dynamic=(0, 1), atol=1e-4)


@pytest.mark.slow
def test_complex_arithmetic(path):
    def arithmetic(x, y):
        z, w = tf.complex(x, y), tf.cast(y, tf.complex64) + 3j
        unary = [f(z) for f in (tf.exp, m.log, tf.sqrt, m.conj, tf.square, tf.sign, m.reciprocal)]
        products = (
            z * w,
            z / w,
            z**2,
            tf.matmul(z, w, adjoint_b=True),
            tf.einsum("bij,bjk->bk", z, w),
        )
        moved = (
            s.fftshift(z, 1),
            tf.concat([z, w], 1)[:, ::2],
            tf.reduce_mean(z, 1),
            tf.linalg.adjoint(z),
        )
        return parts(*unary, *products, *moved, tf.where(x > 0, z, w)), m.angle(z), tf.abs(z)

    assert_converts(path, arithmetic, normal(2, 3, 3), normal(2, 3, 3, seed=1))


def test_complex_output_is_refused(path):
    with pytest.raises(ExportError, match="real and imaginary parts"):
        export(tf.function(s.rfft), path, normal(2, 8))


@pytest.mark.slow
def test_complex_casts_comparisons_and_zeros(path):
    def results(x, y):
        z, w = tf.complex(x, y), tf.complex(y, x)
        casts = tf.cast(w, tf.float32), m.imag(tf.cast(z, tf.complex128))
        at_zero = m.divide_no_nan(w, z), tf.sign(z), z**2, tf.raw_ops.OnesLike(x=z)
        others = m.rsqrt(z + 3), tf.matmul(z, w, adjoint_a=True), tf.einsum("bij->bji", z)
        return casts, z == w, z != w, parts(*at_zero, *others), tf.size(z)

    x, y = np.float32([[[0, 1], [0, -2]]]), np.float32([[[0, 1], [3, 0]]])
    assert_converts(path, results, x, y)


def test_complex_op_without_a_rule_is_refused(path):
    def sine(x):
        return m.real(tf.sin(tf.complex(x, x)))

    with pytest.raises(ExportError, match="Sin has no ONNX handler for complex numbers"):
        export(tf.function(sine, autograph=False), path, normal(2, 3))
