"""The survey: 410 small models that cover Keras's layers and ops, with a lean toward edges."""

import dataclasses
from collections.abc import Callable, Iterator
from functools import partial

import keras
import numpy as np
from keras import layers, ops

from .case import Case, Spec, in_layer


def op(name: str, *inputs: Spec, fn: Callable | None = None, **kwargs) -> Case:
    """A case for ``keras.ops.<name>``. Text after a colon labels a variant."""

    def call(*args):
        function = ops
        for part in name.partition(":")[0].split("."):
            function = getattr(function, part)
        return function(*args, **kwargs)

    return Case(f"ops.{name}", in_layer(fn or call), inputs)


def layer(name: str, inputs: Spec | list[Spec], *args, **kwargs) -> Case:
    """A case for ``keras.layers.<name>(*args, **kwargs)``."""
    many = isinstance(inputs, list)

    def connect(*xs):
        made = getattr(layers, name.partition(":")[0])(*args, **kwargs)
        return made(list(xs) if many else xs[0])

    return Case(f"layers.{name}", connect, tuple(inputs) if many else (inputs,))


def wired(name: str, connect: Callable, *inputs: Spec, **kwargs) -> Case:
    """A layer case that needs more than one constructor call."""
    return Case(f"layers.{name}", connect, inputs, **kwargs)


def application(name: str, size: int = 32) -> Case:
    def connect(x):
        make = getattr(keras.applications, name)
        shape = (size, size, 3)
        return make(weights=None, include_top=False, input_shape=shape)(x)

    image = Spec((size, size, 3), low=0, high=255)
    return Case(f"applications.{name}", connect, (image,), rtol=1e-2, atol=1e-2)


def zero_tail(x: np.ndarray) -> np.ndarray:
    """Zero the last two steps, as right padding would."""
    x[:, -2:] = 0
    return x


def zero_head(x: np.ndarray) -> np.ndarray:
    """Zero the first two steps, as left padding would."""
    x[:, :2] = 0
    return x


def with_nan(x: np.ndarray) -> np.ndarray:
    x[..., 1] = np.nan
    return x


def with_specials(x: np.ndarray) -> np.ndarray:
    x[..., :4] = [np.nan, np.inf, -np.inf, 0.0]
    return x


def positive_definite(x: np.ndarray) -> np.ndarray:
    return x @ x.swapaxes(-1, -2) + np.eye(x.shape[-1])


def filled(*shape: int) -> np.ndarray:
    return np.random.default_rng(0).normal(size=shape).astype("float32")


VEC = Spec((6,))
POS = Spec((6,), low=1.1, high=4)
UNIT = Spec((6,), low=-0.9, high=0.9)
PROB = Spec((6,), low=0.05, high=0.95)
NANS = Spec((6,), edit=with_nan)
SPECIAL = Spec((6,), edit=with_specials)
INT = Spec((6,), "int32", -9, 10)
NAT = Spec((6,), "int32", 1, 6)
BOOL = Spec((6,), "bool")
TEXT = Spec((3,), "string")
SEQ = Spec((8, 4))
ANY_SEQ = Spec((None, 4))
TOKENS = Spec((8,), "int32", 1, 10, zero_tail)
LEFT_PADDED = Spec((8,), "int32", 1, 10, zero_head)
IMG = Spec((8, 8, 4))
ANY_IMG = Spec((None, None, 4))
RGB = Spec((8, 8, 3), low=0, high=1)
PIXELS = Spec((8, 8, 3), low=0, high=255)
VOL = Spec((6, 6, 6, 2))
MAT = Spec((3, 3))
SPD = Spec((3, 3), edit=positive_definite)
WAVE = Spec((64,))
SPATIAL = {1: SEQ, 2: IMG, 3: VOL}
INTERPOLATIONS = ("nearest", "bilinear", "bicubic", "lanczos3")


def names(text: str) -> list[str]:
    return text.split()


def masked(make: Callable) -> Callable:
    return lambda x: make()(layers.Embedding(10, 4, mask_zero=True)(x))


def spatial_layer_cases() -> Iterator[Case]:
    for rank, spec in SPATIAL.items():
        d = f"{rank}D"
        yield layer(f"Conv{d}", spec, 3, 3, strides=2, padding="same")
        yield layer(f"Conv{d}:dilated", spec, 3, 2, dilation_rate=2)
        yield layer(f"Conv{d}:groups", spec, 4, 3, groups=2)
        yield layer(f"Conv{d}Transpose", spec, 3, 3, strides=2, padding="same")
        yield layer(f"ConvLSTM{d}", Spec((3, *spec.shape)), 2, 3)
        for kind in ("Max", "Average"):
            yield layer(f"{kind}Pooling{d}", spec, 3, strides=2, padding="same")
            yield layer(f"Global{kind}Pooling{d}", spec)
            yield layer(f"Adaptive{kind}Pooling{d}", spec, 3)
        for kind in ("Cropping", "ZeroPadding", "UpSampling"):
            yield layer(f"{kind}{d}", spec, 2)
        if rank < 3:
            yield layer(f"DepthwiseConv{d}", spec, 3, depth_multiplier=2)
            yield layer(f"DepthwiseConv{d}:dilated", spec, 3, dilation_rate=2)
            yield layer(f"SeparableConv{d}", spec, 3, 3, padding="same")
    yield layer("Conv1D:causal", ANY_SEQ, 3, 3, padding="causal", dilation_rate=2)
    yield layer("Conv2D:any_size", ANY_IMG, 3, 3, strides=2, padding="same")
    yield layer("Conv2D:channels_first", IMG, 3, 3, data_format="channels_first")
    yield layer("Conv2DTranspose:any_size", ANY_IMG, 3, 3, strides=2, padding="same")
    yield layer("Conv2DTranspose:valid", IMG, 3, 2, strides=3)
    yield layer("MaxPooling2D:any_size", ANY_IMG, 3, strides=2, padding="same")
    for how in INTERPOLATIONS:
        yield layer(f"UpSampling2D:{how}", IMG, 3, interpolation=how)
        yield layer(f"Resizing:{how}", IMG, 5, 11, interpolation=how)
    yield layer("Resizing:antialias", IMG, 3, 3, antialias=True)
    yield layer("Resizing:crop", IMG, 4, 6, crop_to_aspect_ratio=True)


def sequence_layer_cases() -> Iterator[Case]:
    for name in ("SimpleRNN", "GRU", "LSTM"):
        make = partial(getattr(layers, name), 3, return_sequences=True)

        def both_ways(make=make):
            return layers.Bidirectional(make())

        yield layer(name, SEQ, 3)
        yield layer(f"{name}:any_length", ANY_SEQ, 3, return_sequences=True)
        yield layer(f"{name}:backwards", SEQ, 3, go_backwards=True, return_state=True)
        yield layer(f"{name}:unroll", SEQ, 3, unroll=True)
        yield wired(f"{name}:masked", masked(make), TOKENS)
        yield wired(f"{name}:left_padded", masked(make), LEFT_PADDED)
        yield wired(f"Bidirectional:{name}", lambda x, f=both_ways: f()(x), SEQ)
        yield wired(f"Bidirectional:{name}_masked", masked(both_ways), TOKENS)
    yield layer("GRU:reset_before", SEQ, 3, reset_after=False)
    yield wired(
        "StackedRNNCells",
        lambda x: layers.RNN([layers.LSTMCell(3), layers.GRUCell(2)])(x),
        SEQ,
    )
    yield wired("TimeDistributed", lambda x: layers.TimeDistributed(layers.Dense(3))(x), SEQ)
    yield wired(
        "Masking",
        lambda x: layers.GlobalAveragePooling1D()(layers.Masking()(x)),
        Spec((8, 4), edit=zero_tail),
    )
    yield layer("Attention", [SEQ, SEQ], use_scale=True)
    yield layer("AdditiveAttention", [SEQ, SEQ])

    def attend(x, **kwargs):
        return layers.MultiHeadAttention(2, 3)(x, x, **kwargs)

    yield wired("MultiHeadAttention", attend, SEQ)
    yield wired("MultiHeadAttention:causal", partial(attend, use_causal_mask=True), ANY_SEQ)
    yield wired("MultiHeadAttention:masked", masked(lambda: attend), TOKENS)
    yield wired("MultiHeadAttention:image", attend, IMG)
    yield wired("GroupQueryAttention", lambda x: layers.GroupQueryAttention(3, 4, 2)(x, x), SEQ)


def other_layer_cases() -> Iterator[Case]:
    for name in names("""
        ELU LeakyReLU PReLU ReLU Softmax Identity Flatten BatchNormalization
        LayerNormalization RMSNormalization UnitNormalization ActivityRegularization
    """):
        yield layer(name, SEQ)
    for name in names("Dropout AlphaDropout GaussianDropout GaussianNoise"):
        yield layer(name, SEQ, 0.3)
    for name in names("Add Average Concatenate Maximum Minimum Multiply Subtract"):
        yield layer(name, [SEQ, SEQ])
    for name in names("AutoContrast Solarization RandomFlip"):
        yield layer(name, PIXELS)
    for name in names("RandomRotation RandomZoom RandomContrast RandomBrightness"):
        yield layer(name, PIXELS, 0.2)
    for name in names("gelu mish silu hard_silu"):
        yield layer(f"Dense:{name}", SEQ, 3, activation=name)
    for policy in names("mixed_float16 mixed_bfloat16"):
        yield dataclasses.replace(
            layer(f"Dense:{policy}", SEQ, 3, dtype=policy), rtol=3e-2, atol=3e-2
        )
    yield layer("Dense", VEC, 3)
    yield layer("Dense:lora", VEC, 3, lora_rank=2)
    yield layer("Dense:float64", Spec((6,), "float64"), 3, "tanh", dtype="float64")
    yield layer("EinsumDense", SEQ, "abc,cde->abde", (8, 2, 3), bias_axes="de")
    yield layer("Embedding", TOKENS, 10, 4)
    yield layer("ReversibleEmbedding", TOKENS, 10, 4)
    yield layer("TernaryDense", VEC, 3)
    yield layer("ReLU:threshold", SEQ, 1.5, negative_slope=0.1, threshold=0.5)
    yield layer("Softmax:two_axes", IMG, axis=(1, 2))
    yield layer("Dot", [SEQ, SEQ], axes=2, normalize=True)
    yield layer("GroupNormalization", IMG, 2)
    yield layer("LayerNormalization:two_axes", IMG, axis=(1, 2))
    yield wired(
        "SpectralNormalization",
        lambda x: layers.SpectralNormalization(layers.Dense(3))(x),
        VEC,
    )
    yield layer("SpatialDropout2D", IMG, 0.3)
    yield layer("Permute", IMG, (3, 1, 2))
    yield layer("RepeatVector", VEC, 3)
    yield layer("Reshape", IMG, (-1, 2))
    yield layer("Rescaling", PIXELS, 1 / 127.5, offset=-1)
    yield layer("Normalization", SEQ, mean=[1, 2, 3, 4], variance=[4, 3, 2, 1])
    yield layer("CenterCrop", IMG, 4, 5)
    yield layer("RandomCrop", IMG, 4, 5)
    yield layer("Discretization", VEC, [-1.0, 0.0, 1.0])
    for mode in names("one_hot multi_hot count"):
        yield layer(f"CategoryEncoding:{mode}", NAT, 6, output_mode=mode)
    yield layer("Hashing", NAT, 4)
    yield layer("HashedCrossing", [Spec((1,), "int32", 0, 9)] * 2, 5)
    yield layer("IntegerLookup", NAT, vocabulary=[2, 3, 5])
    yield layer("StringLookup", TEXT, vocabulary=["bee", "cat"])
    yield layer(
        "TextVectorization",
        Spec((1,), "string"),
        vocabulary=["bee", "cat"],
        output_sequence_length=3,
    )
    yield layer("MelSpectrogram", WAVE, 16, 8, num_mel_bins=4)
    yield layer("STFTSpectrogram", Spec((64, 1)), "magnitude", 16, 8)


def plain_op_cases() -> Iterator[Case]:
    """Functions that need no argument beyond their tensors and an axis."""
    table = {
        (VEC,): """
            abs arcsinh arctan cbrt ceil cos cosh deg2rad erf erfc exp exp2 expm1
            floor i0 round sign signbit sin sinc sinh square tanh trunc angle diff
            celu elu gelu glu hard_shrink hard_sigmoid hard_tanh leaky_relu
            log_sigmoid log_softmax relu6 selu sigmoid soft_shrink softplus
            softsign sparse_plus sparse_sigmoid sparsemax squareplus tanh_shrink
            normalize sort argsort ravel trapezoid stop_gradient
        """,
        (POS,): "arccosh lgamma log log10 log1p log2 reciprocal rsqrt sqrt",
        (UNIT,): "arccos arcsin arctanh erfinv tan",
        (SPECIAL,): "isfinite isinf isnan isneginf isposinf nan_to_num",
        (VEC, VEC): """
            arctan2 copysign divide_no_nan floor_divide fmod heaviside hypot
            isclose logaddexp logaddexp2 maximum mod nextafter not_equal
        """,
        (NANS, VEC): "fmax fmin minimum",
        (POS, POS): "power gammainc",
        (INT, NAT): """
            bitwise_and bitwise_or bitwise_xor left_shift right_shift
            floor_divide:int mod:int fmod:int
        """,
        (INT,): "bitwise_not sign:int abs:int",
        (BOOL, BOOL): "logical_and logical_or logical_xor",
        (MAT,): "tril triu fliplr",
        (MAT, MAT): "matmul cross cdist",
        (SPD,): "cholesky det inv logdet slogdet pinv",
        (SPD, MAT): "solve solve_triangular",
        (PROB, PROB): "binary_crossentropy categorical_crossentropy",
        (RGB,): """
            image.rgb_to_grayscale image.rgb_to_hsv image.hsv_to_rgb
            image.gaussian_blur image.sobel_edges
        """,
        (Spec((4, 2, 3)),) * 3: "dot_product_attention",
    }
    for specs, text in table.items():
        for name in names(text):
            yield op(name, *specs)
    along_axis = {
        SEQ: """
            argmax argmin cumprod cumsum flip logsumexp max mean median norm prod
            ptp std sum var
        """,
        INT: "count_nonzero argmax:ties argsort:ties cumsum:int",
        BOOL: "all any",
        NANS: "nanmax nanmean nansum nanstd nanargmax nancumsum nanmedian max:nan",
    }
    for spec, text in along_axis.items():
        for name in names(text):
            yield op(name, spec, axis=1)


def other_op_cases() -> Iterator[Case]:
    yield op("clip", VEC, x_min=-1.0, x_max=0.5)
    yield op("cast", VEC, dtype="int32")
    yield op("saturate_cast", Spec((6,), low=-300, high=300), dtype="uint8")
    yield op("round:decimals", VEC, decimals=1)
    yield op("softplus:large", Spec((6,), low=-200, high=200))
    yield op("log1p:tiny", POS, fn=lambda x: ops.log1p(x * 1e-8) * 1e8)
    yield op("expm1:tiny", POS, fn=lambda x: ops.expm1(x * 1e-8) * 1e8)
    yield op("arctan2:axes", *[Spec((16,), edit=np.round)] * 2)
    yield op("where", BOOL, VEC, VEC)
    yield op("where:nan", VEC, fn=lambda x: ops.where(x > 0, ops.sqrt(x), 0.0))
    yield op("where:inf", VEC, fn=lambda x: ops.where(x > 0, x, -np.inf))
    yield op("top_k", VEC, k=3)
    yield op("in_top_k", Spec((), "int32", 0, 6), VEC, k=3)
    yield op("argpartition", VEC, kth=2)
    yield op("quantile", VEC, q=0.3, axis=1)
    yield op("moments", SEQ, axes=[1])
    yield op("one_hot", NAT, num_classes=6)
    yield op("one_hot:out_of_range", INT, num_classes=6)
    yield op("multi_hot", NAT, num_classes=6)
    yield op("bincount", NAT, minlength=6)
    yield op("histogram", VEC, fn=lambda x: ops.histogram(ops.ravel(x), 4, (-2, 2)))
    yield op("digitize", VEC, bins=[-1.0, 0.0, 1.0])
    yield op("searchsorted", VEC, fn=partial(ops.searchsorted, np.float32([-1, 0, 1])))
    yield op("nonzero", BOOL)
    yield op("unique", NAT)
    yield op("take", VEC, indices=[0, -1, 2], axis=1)
    yield op("take_along_axis", VEC, NAT, axis=1)
    yield op("get_item", IMG, fn=lambda x: x[:, ::-2, None, 1:-1, -1])
    yield op("roll", VEC, shift=2, axis=1)
    yield op("roll:negative", VEC, shift=-2, axis=-1)
    yield op("rot90", IMG, axes=(1, 2))
    yield op("repeat", VEC, repeats=2, axis=1)
    yield op("tile", VEC, repeats=(1, 2))
    yield op("split", VEC, indices_or_sections=[1, 4], axis=1)
    yield op("unstack", MAT, axis=1)
    yield op("moveaxis", IMG, source=1, destination=-1)
    yield op("rearrange", IMG, pattern="b h w c -> b c h w")
    yield op("diagonal", MAT, axis1=1, axis2=2)
    yield op("trace", MAT, axis1=1, axis2=2)
    yield op("eye", VEC, fn=lambda x: ops.matmul(ops.eye(ops.shape(x)[0]), x))
    yield op("outer", VEC, VEC)
    yield op("kron", VEC, fn=lambda x: ops.kron(x, filled(1, 2)))
    yield op("einsum", SEQ, SEQ, fn=partial(ops.einsum, "bik,bjk->bij"))
    yield op("tensordot", SEQ, fn=lambda x: ops.tensordot(x, filled(4, 3), 1))
    yield op("matrix_power", MAT, n=3)
    yield op("eigh", SPD, fn=lambda x: ops.eigh(x)[0])
    yield op("qr", MAT, fn=lambda x: ops.abs(ops.qr(x)[1]))
    yield op("svd", MAT, compute_uv=False)
    for mode in ("constant", "reflect", "symmetric"):
        yield op(f"pad:{mode}", VEC, pad_width=((0, 0), (2, 1)), mode=mode)
    for kind in ("sum", "max", "min", "prod"):
        reduce = partial(segment_columns, f"segment_{kind}")
        yield op(f"segment_{kind}", VEC, fn=reduce)
    yield op("slice_update", SEQ, fn=lambda x: ops.slice_update(x, (0, 1, 0), x[:, :2]))
    yield op(
        "scatter_update",
        VEC,
        fn=lambda x: ops.scatter_update(x, [[0, 1]], np.float32([9])),
    )
    yield op("cond", VEC, fn=lambda x: ops.cond(ops.sum(x) > 0, lambda: x, lambda: x * x))
    yield op(
        "switch",
        VEC,
        fn=lambda x: ops.switch(ops.cast(x[0, 0] > 0, "int32"), [ops.sin, ops.cos], x),
    )
    yield op("fori_loop", VEC, fn=partial(ops.fori_loop, 0, 3, lambda _, x: ops.sin(x)))
    yield op("map", SEQ, fn=partial(ops.map, ops.sin))
    yield op("vectorized_map", SEQ, fn=partial(ops.vectorized_map, ops.sin))
    yield op("fft", VEC, VEC, fn=lambda *z: ops.fft(z))
    yield op("fft2", SEQ, SEQ, fn=lambda *z: ops.fft2(z))
    yield op("ifft2", SEQ, SEQ, fn=lambda *z: ops.ifft2(z))
    yield op("rfft", WAVE)
    yield op("irfft", VEC, VEC, fn=lambda *z: ops.irfft(z))
    yield op("stft", WAVE, sequence_length=16, sequence_stride=8, fft_length=16)
    yield op("istft", *[Spec((5, 9))] * 2, fn=lambda *z: ops.istft(z, 16, 8, 16))
    yield op("extract_sequences", WAVE, sequence_length=16, sequence_stride=8)
    yield op("depth_to_space", IMG, block_size=2)
    yield op("space_to_depth", IMG, block_size=2)
    yield op("psnr", RGB, RGB, max_val=1.0)
    yield op("sparse_categorical_crossentropy", Spec((), "int32", 0, 6), PROB)
    yield op("ctc_decode", SEQ, Spec((), "int32", 5, 9))
    yield op("dot_product_attention:causal", *[Spec((4, 2, 3))] * 3, is_causal=True)
    yield op("image.extract_patches", IMG, size=2)
    yield op("image.ssim", *[Spec((12, 12, 1), low=0, high=1)] * 2)
    yield op("image.resize:nearest_down", IMG, size=(4, 4), interpolation="nearest")
    yield op(
        "image.affine_transform",
        RGB,
        Spec((8,), edit=lambda t: [1, 0, 0, 0, 1, 0, 0, 0] + t * 0.02),
    )


def segment_columns(name: str, x):
    ids = np.int32([0, 0, 1, 1, 1, 2])
    return ops.transpose(getattr(ops, name)(ops.transpose(x), ids, 3))


CASES = [
    *spatial_layer_cases(),
    *sequence_layer_cases(),
    *other_layer_cases(),
    *plain_op_cases(),
    *other_op_cases(),
    application("MobileNetV2"),
    application("MobileNetV3Small"),
    application("EfficientNetV2B0", 64),
    application("ConvNeXtTiny"),
    application("ResNet50V2"),
    application("Xception", 71),
]
