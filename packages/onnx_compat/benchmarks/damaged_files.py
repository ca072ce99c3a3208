"""Damage good files in many ways, and count how many of those that compute otherwise are refused.

Whether a damage changes an output is decided without the package's probes or tolerances: the good
and the damaged file run on thousands of inputs that this script draws. `verify` gets no samples.
Name models on the command line to run only those.
"""

import collections
import os
import sys
import tempfile
import warnings
import zlib
from pathlib import Path

os.environ["KERAS_BACKEND"] = "tensorflow"
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

import keras
import numpy as np
import onnx
from keras import layers, ops
from onnx import numpy_helper

from benchlib import print_setup, print_table
from trainrig.onnx_compat import VerificationError, export, verify
from trainrig.onnx_compat._check.session import Rejected, Session
from trainrig.onnx_compat._core.protos import all_graphs

FILES_PER_MODEL = 56
MOST_TRIES = 400
VISIBLE = 1e-3  # A smaller relative change of an output counts as none.
VOCABULARY, POSITIONS = 5000, 96


class Positions(layers.Layer):
    def build(self, shape):
        self.table = self.add_weight(shape=(POSITIONS, shape[-1]))

    def call(self, x):
        return x + self.table[: ops.shape(x)[1]]


class Gate(layers.Layer):
    def __init__(self):
        super().__init__()
        self.usual, self.rare = layers.Dense(8, "tanh"), layers.Dense(8, "elu")

    def build(self, shape):
        self.usual.build(shape)
        self.rare.build(shape)

    def call(self, x):
        return ops.cond(ops.max(x) > 12, lambda: self.rare(x), lambda: self.usual(x))


def stack(shape, *body, dtype=None):
    return keras.Sequential([keras.Input(shape, dtype=dtype), *body])


def encoder():
    tokens = keras.Input((None,), dtype="int32")
    x = Positions()(layers.Embedding(VOCABULARY, 16)(tokens))
    x = layers.LayerNormalization()(x + layers.MultiHeadAttention(2, 8)(x, x))
    x = layers.LayerNormalization()(x + layers.Dense(16)(layers.Dense(32, "gelu")(x)))
    return keras.Model(tokens, layers.Dense(3)(layers.GlobalAveragePooling1D()(x)))


def residual():
    image = keras.Input((12, 12, 3))
    x = layers.ReLU()(layers.BatchNormalization()(layers.Conv2D(8, 3, padding="same")(image)))
    y = layers.ReLU(6.0)(layers.DepthwiseConv2D(3, padding="same")(x))
    x = layers.MaxPooling2D()(x + layers.BatchNormalization()(layers.Conv2D(8, 1)(y)))
    x = layers.GlobalAveragePooling2D()(layers.Conv2D(8, 3, activation="silu")(x))
    return keras.Model(image, layers.Dense(5, "softmax")(x))


def two_heads():
    x = keras.Input((10,))
    hidden = layers.LeakyReLU(0.1)(layers.Dense(24)(x))
    rare = layers.Activation("sigmoid")(layers.Dense(1)(hidden) - 14)
    return keras.Model(x, [layers.Dense(4)(hidden), rare])


def tokens_to(*body):
    return stack((None,), layers.Embedding(VOCABULARY, 8, mask_zero=True), *body, dtype="int32")


MODELS = {
    "Perceptron": lambda: stack(
        (16,), *[layers.Dense(n, "relu") for n in (48, 48)], layers.Dense(4)
    ),
    "TwoHeads": two_heads,
    "Branch": lambda: stack((6,), Gate(), layers.Dense(2)),
    "ResidualCNN": residual,
    "AnySizeCNN": lambda: stack(
        (None, None, 2),
        layers.Conv2D(4, 3, 2, "same", activation="relu"),
        layers.GroupNormalization(2),
        layers.Conv2DTranspose(2, 3, 2, "same"),
    ),
    "BagOfWords": lambda: tokens_to(layers.GlobalAveragePooling1D(), layers.Dense(2)),
    "MaskedGRU": lambda: tokens_to(layers.GRU(6), layers.Dense(2)),
    "LSTM": lambda: stack((None, 4), layers.LSTM(6, return_sequences=True), layers.Dense(2)),
    "Encoder": encoder,
    "Encoder23": encoder,
}


def built(name, rng):
    """The initial zeros and ones would make many damages harmless."""
    model = MODELS[name]()
    for weight in model.weights:
        if "variance" in weight.name or "gamma" in weight.name:
            weight.assign(rng.uniform(0.7, 1.3, weight.shape))
        elif len(weight.shape) == 1 and "float" in weight.dtype:
            weight.assign(rng.normal(0, 0.2, weight.shape))
    return model


# Each damage changes a model in place, and returns False if it found nothing to change.


def choose(rng, items):
    items = list(items)
    return items[rng.integers(len(items))] if items else None


def nodes(model):
    return [node for graph in all_graphs(model.graph) for node in graph.node]


def tensors(model):
    return [tensor for graph in all_graphs(model.graph) for tensor in graph.initializer]


def store(tensor, values):
    dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type)
    tensor.CopyFrom(numpy_helper.from_array(np.asarray(values).astype(dtype), tensor.name))
    return True


def weight_row(model, rng):
    floats = [t for t in tensors(model) if t.data_type == t.FLOAT and np.prod(t.dims) > 4]
    tensor = choose(rng, floats)
    values = numpy_helper.to_array(tensor).copy()
    rows = np.squeeze(values)  # A view.
    row = rng.integers(len(rows))
    noise = rng.normal(0, rows.std(), rows[row].shape)
    rows[row] = choose(rng, [0 * noise, noise, -rows[row], 1.1 * rows[row], rows[row - 1]])
    return store(tensor, values)


def constant(model, rng):
    tensor = choose(rng, [t for t in tensors(model) if 0 < np.prod(t.dims) <= 4])
    if tensor is None or tensor.data_type == tensor.BOOL:
        return False
    values = numpy_helper.to_array(tensor).copy()
    place = rng.integers(values.size)
    old = values.flat[place].item()
    others = (
        [old * 2 + 1e-3, old / 2, -old] if values.dtype.kind == "f" else [old - 1, old // 2 + 1]
    )
    values.flat[place] = choose(rng, others)
    return store(tensor, values)


LOOKALIKES = [
    ["Add", "Sub", "Mul", "Div", "Max", "Min"],
    ["Relu", "Elu", "LeakyRelu", "Softplus", "Abs", "Identity"],
    ["Sigmoid", "HardSigmoid", "Tanh", "Erf", "Softsign", "Exp", "Neg"],
    ["Softmax", "LogSoftmax", "Hardmax"],
    ["ReduceMean", "ReduceSum", "ReduceMax", "ReduceMin"],
    ["GlobalAveragePool", "GlobalMaxPool"],
    ["MaxPool", "AveragePool"],
    ["Less", "LessOrEqual", "Greater", "GreaterOrEqual", "Equal"],
    ["And", "Or"],
]


def op(model, rng):
    pairs = [(node, kin) for node in nodes(model) for kin in LOOKALIKES if node.op_type in kin]
    node, kin = choose(rng, pairs)
    node.op_type = choose(rng, [kind for kind in kin if kind != node.op_type])
    return True


def attribute(model, rng):
    found = [a for node in nodes(model) for a in node.attribute if a.name not in ("axis", "perm")]
    chosen = choose(rng, [a for a in found if a.type in (a.FLOAT, a.INT, a.INTS, a.STRINGS)])
    if chosen is None:
        return False
    if chosen.type == chosen.FLOAT:
        chosen.f *= choose(rng, [0.1, 0.5, 2, 10])
    elif chosen.type == chosen.INT:
        chosen.i = 1 - chosen.i if chosen.i in (0, 1) else chosen.i // 2
    elif chosen.type == chosen.INTS:
        chosen.ints[rng.integers(len(chosen.ints))] += choose(rng, [-1, 1])
    else:
        chosen.strings[rng.integers(len(chosen.strings))] = b"Softsign"
    return True


def axis(model, rng):
    found = [a for node in nodes(model) for a in node.attribute if a.name in ("axis", "perm")]
    chosen = choose(rng, found)
    if chosen is None:
        return False
    if chosen.name == "axis":
        chosen.i += choose(rng, [-1, 1])
    else:
        chosen.ints[:] = rng.permutation(chosen.ints).tolist()
    return True


def wire(model, rng):
    node = choose(rng, [node for node in nodes(model) if len(node.input) > 1])
    node.input[-1], node.input[-2] = node.input[-2], node.input[-1]
    return True


DAMAGES = [weight_row, weight_row, constant, op, attribute, axis, wire]


def oracle_inputs(model, rng):
    (spec,) = model.inputs
    if spec.dtype == "int32":
        every_id = rng.permutation(VOCABULARY).reshape(-1, 4)
        padded = rng.integers(0, VOCABULARY, (8, 20)) * (rng.random((8, 20)) < 0.6)
        longest = rng.integers(0, VOCABULARY, (3, POSITIONS))
        return [ids.astype("int32") for ids in (every_id, padded, longest, longest[:1, :1])]
    inputs = []
    for rows, length, scale in [(600, 9, 1), (200, 16, 0.1), (200, 6, 4), (50, 41, 20), (1, 2, 1)]:
        shape = [rows, *(size or length + i for i, size in enumerate(spec.shape[1:]))]
        inputs.append(scale * rng.standard_normal(shape, "float32"))
    return inputs


def results(path, name, inputs):
    with Session(path) as session:
        return [y for x in inputs for y in session.run(None, {name: x})]


def differs(good, other):
    if good.shape != other.shape:
        return True
    allowed = VISIBLE * (np.abs(good) + np.median(np.abs(good)))
    return not (np.abs(other - good) <= allowed + 1e-6 * np.abs(good).max()).all()


def outcome(model, path):
    try:
        return "warned" if verify(model, path).warnings else "passed"
    except VerificationError:
        return "refused"


def measure(name, folder):
    """Return the outcome for the good file, and those for the damaged ones by kind of damage."""
    seed = zlib.crc32(name.encode())
    keras.utils.set_random_seed(seed)
    rng = np.random.default_rng(seed)
    model, path = built(name, rng), folder / "damaged.onnx"
    report = export(model, folder / "good.onnx", opset=23 if name.endswith("23") else 18)
    inputs, input_name = oracle_inputs(model, rng), report.inputs[0].name
    good = results(report.path, input_name, inputs)

    counts, seen = collections.Counter(), set()
    for attempt in range(MOST_TRIES):
        damage, proto = DAMAGES[attempt % len(DAMAGES)], onnx.load(report.path)
        if not damage(proto, rng) or (content := proto.SerializeToString()) in seen:
            continue
        seen.add(content)
        path.write_bytes(content)
        try:
            other = results(path, input_name, inputs[:1])
        except Rejected:
            continue  # A file that does not even run is too easy to count.
        try:
            other += results(path, input_name, inputs[1:])
            if not any(map(differs, good, other)):
                continue
        except Rejected:
            pass
        result = outcome(model, path)
        counts[damage.__name__, result] += 1
        if result != "refused":
            print(f"{name}: {damage.__name__}, try {attempt}: {result}", flush=True)
        if counts.total() == FILES_PER_MODEL:
            break
    return outcome(model, report.path), counts


def main():
    warnings.simplefilter("ignore")
    print_setup("onnx_compat: damaged files", "keras", "tensorflow", "onnxruntime")
    good, counts = collections.Counter(), collections.Counter()
    with tempfile.TemporaryDirectory() as folder:
        for name in sys.argv[1:] or MODELS:
            result, own = measure(name, Path(folder))
            refused = sum(count for (_, each), count in own.items() if each == "refused")
            print(f"{name}: {refused} of {own.total()} refused; the good file {result}", flush=True)
            good[result] += 1
            counts += own

    outcomes = ["refused", "warned", "passed"]
    kinds = dict.fromkeys(damage.__name__ for damage in DAMAGES)
    rows = [[kind, *(counts[kind, each] for each in outcomes)] for kind in kinds]
    totals = [sum(counts[kind, each] for kind in kinds) for each in outcomes]
    rows += [["all damaged files", *totals], ["good files", *(good[each] for each in outcomes)]]
    print_table(["Damage", "Refused", "Passed with a warning", "Passed"], rows)
    share = totals[0] / sum(totals)
    print(f"{share:.1%} of {sum(totals)} refused")


if __name__ == "__main__":
    main()
