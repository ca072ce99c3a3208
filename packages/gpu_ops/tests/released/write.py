"""Writes what a user of one release might have stored, for every later release to open.

Run it with that release installed, as `python tests/released/write.py tests/released/0.1.0`. The
files of a release are written once and never again. Each folder holds what was new in its release.
"""

import io
import json
import pickle
import sys
from pathlib import Path

import numpy as np
import torch
from torch import nn

from trainrig import gpu_ops
from trainrig.gpu_ops import graph
from trainrig.gpu_ops import torch as torch_ops

SHAPES = {
    "dropout": (3, 5, 4),
    "dropout_add": (3, 5, 4),
    "dropout1d": (4, 10, 2),
    "dropout2d": (4, 10, 1, 2),
    "dropout3d": (4, 10, 1, 1, 2),
    "drop_path": (40, 2),
}
# Every seed is paired with every offset: none, one inside a block of eight units, one at which the
# counter carries into its high word, and one that is negative as an int64.
SEEDS = [0, 7, 0xFEDCBA9876543210]
OFFSETS = [0, 3, 2**35 - 13, 2**63 + 1]
P = 0.3
OPERATORS = ["dropout", "random_seed", "saved_seed"]


def as_hex(values):
    """One bit for each element, set where it was kept."""
    return np.packbits(np.asarray(values) != 0).tobytes().hex()


def masks(front_end, convert):
    """The mask of every function, seed and offset, on arrays that `convert` makes from NumPy's."""
    found = {}
    for name, shape in SHAPES.items():
        arrays = [convert(np.ones(shape, np.float32))]
        if name == "dropout_add":
            arrays.append(convert(np.zeros(shape, np.float32)))
        for seed in SEEDS:
            for offset in OFFSETS:
                out = getattr(front_end, name)(*arrays, P, seed=seed, offset=offset)
                found[f"{name} seed={seed} offset={offset}"] = as_hex(out)
    return found


def numpy_masks():
    found = masks(gpu_ops, np.asarray)
    for seed in SEEDS:
        found[f"keep_mask seed={seed}"] = as_hex(gpu_ops.keep_mask((5, 8), P, seed=seed, offset=3))
    return found


def torch_masks():
    found = masks(torch_ops, torch.from_numpy)
    for seed in SEEDS:
        torch.manual_seed(seed)
        for call in range(2):
            out = torch_ops.dropout(torch.ones(64), P)
            found[f"manual_seed={seed} call={call}"] = as_hex(out)
    found["seed=tensor(-5)"] = as_hex(torch_ops.dropout(torch.ones(64), P, seed=torch.tensor(-5)))
    return found


def jax_masks():
    import jax

    from trainrig.gpu_ops import jax as jax_ops

    found = masks(jax_ops, jax.numpy.asarray)
    keys = {
        "key(7)": jax.random.key(7),
        "PRNGKey(7)": jax.random.PRNGKey(7),
        "split(key(7))[1]": jax.random.split(jax.random.key(7))[1],
    }
    for name, key in keys.items():
        found[f"seed={name}"] = as_hex(jax_ops.dropout(np.ones(64, np.float32), P, seed=key))
    nhwc = np.ones((4, 1, 2, 10), np.float32)
    found["channel_axis=-1"] = as_hex(jax_ops.dropout2d(nhwc, P, seed=7, channel_axis=-1))
    return found


def graph_masks():
    found = {}
    node, out = graph.dropout2d_op(graph.placeholder_op("x"), 1 - P), np.empty((4, 10, 1, 2))
    for seed in (0, 7):
        np.random.seed(seed)
        for call in range(2):
            node.compute([np.ones_like(out)], out)
            found[f"numpy.random.seed={seed} call={call}"] = as_hex(out)
    return found


def plain_model():
    """A model on torch's own dropout, whose weights are exact in any arithmetic."""
    convolution = nn.Conv2d(2, 8, 1)
    with torch.no_grad():
        convolution.weight.copy_(torch.arange(1.0, 17.0).reshape(8, 2, 1, 1))
        convolution.bias.fill_(1)
    return nn.Sequential(convolution, nn.Dropout2d(0.5), nn.Flatten(), nn.Dropout(0.75))


def model_input():
    return torch.ones(3, 2, 2, 1)


class Block(nn.Module):
    """Calls each function and some modules, with seeds that are given and seeds that are drawn."""

    def __init__(self):
        super().__init__()
        self.channels, self.path = torch_ops.Dropout2d(0.5), torch_ops.DropPath(0.5)

    def forward(self, x):
        return (
            torch_ops.dropout(x, 0.5, seed=2**64 - 1, offset=3),
            torch_ops.dropout1d(x[0], 0.5, seed=1),
            torch_ops.dropout2d(x, 0.5, seed=2),
            torch_ops.dropout3d(x[None], 0.5, seed=3),
            torch_ops.drop_path(x, 0.5, seed=4),
            torch_ops.dropout_add(x, x, 0.5, bias=x[0, 0, 0], seed=5),
            self.channels(x),
            self.path(x),
        )


def block_input():
    return torch.ones(6, 4, 1, 2)


def seeded_output(model, x):
    torch.manual_seed(0)
    return model(x)


def without_source_lines(program):
    """An exported program notes the file that each node came from, which is no one's business."""
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)
    return program


def graph_nodes():
    forward = graph.dropout2d_op(graph.placeholder_op("x", ctx="cpu"), 0.75, ctx="cpu")
    (gradient,) = forward.gradient(graph.placeholder_op("dy"))
    out = np.empty((4, 10, 1, 2))
    np.random.seed(0)
    forward.compute([np.ones_like(out)], out)
    return {"forward": forward, "gradient": gradient, "mask": as_hex(out)}


def functions(module):
    return {name: getattr(module, name) for name in module.__all__}


def stored(save, value):
    """Go through memory, since torch records the name of a file inside it."""
    file = io.BytesIO()
    save(value, file)
    return file.getvalue()


def as_json(value):
    return json.dumps(value, indent=1).encode() + b"\n"


def files_of_0_1():
    from trainrig.gpu_ops import jax as jax_ops

    model = torch_ops.swap(plain_model())
    modules = {
        "Dropout": torch_ops.Dropout(0.25, inplace=True),
        "Dropout1d": torch_ops.Dropout1d(0.3),
        "Dropout2d": torch_ops.Dropout2d(0.4),
        "Dropout3d": torch_ops.Dropout3d(0.5).eval(),
        "DropPath": torch_ops.DropPath(0.6),
    }
    program = without_source_lines(torch.export.export(Block(), (block_input(),)))
    outputs = {
        "model": seeded_output(model, model_input()).tolist(),
        "block": [out.flatten().tolist() for out in seeded_output(Block(), block_input())],
    }
    schemas = {name: str(getattr(torch.ops.trainrig, name).default._schema) for name in OPERATORS}
    return {
        "swapped_model.pt": stored(torch.save, model),
        "swapped_state.pt": stored(torch.save, model.state_dict()),
        "modules.pickle": pickle.dumps(modules),
        "fx_graph.pickle": pickle.dumps(torch.fx.symbolic_trace(Block())),
        "exported.pt2": stored(torch.export.save, program),
        "outputs.json": json.dumps(outputs).encode() + b"\n",
        "operators.json": as_json(schemas),
        "graph_nodes.pickle": pickle.dumps(graph_nodes()),
        "numpy_names.pickle": pickle.dumps(functions(gpu_ops)),
        "graph_names.pickle": pickle.dumps(functions(graph)),
        "torch_names.pickle": pickle.dumps(functions(torch_ops)),
        "jax_names.pickle": pickle.dumps(functions(jax_ops)),
        "numpy_masks.json": as_json(numpy_masks()),
        "graph_masks.json": as_json(graph_masks()),
        "torch_masks.json": as_json(torch_masks()),
        "jax_masks.json": as_json(jax_masks()),
    }


def adapter():
    """The parts of a PEFT layer that `swap_lora` changes, one after the other."""
    layer = nn.Module()
    layer.lora_dropout = nn.ModuleDict({"default": nn.Dropout(0.5)})
    layer.lora_A = nn.ModuleDict({"default": nn.Linear(8, 2, bias=False)})
    with torch.no_grad():
        layer.lora_A.default.weight.copy_(2 ** torch.arange(16.0).reshape(2, 8))
    torch_ops.swap_lora(layer)
    return nn.Sequential(layer.lora_dropout.default, layer.lora_A.default)


class AttentionMask(nn.Module):
    """Its scores are all equal and its values the identity, so its output is its mask, scaled."""

    def forward(self, values):
        zeros = torch.zeros_like(values)
        return torch_ops.scaled_dot_product_attention(zeros, zeros, values, dropout_p=P, seed=7)


def attention_input():
    return torch.eye(8).repeat(2, 3, 1, 1)


def files_of_0_2():
    program = without_source_lines(torch.export.export(AttentionMask(), (attention_input(),)))
    outputs = {
        "adapter": seeded_output(adapter(), torch.ones(3, 8)).tolist(),
        "attention": as_hex(AttentionMask()(attention_input())),
    }
    return {
        "adapter.pt": stored(torch.save, adapter()),
        "attention.pt2": stored(torch.export.save, program),
        "outputs.json": json.dumps(outputs).encode() + b"\n",
        "torch_names.pickle": pickle.dumps(functions(torch_ops)),
    }


if __name__ == "__main__":
    files = {"0.1.0": files_of_0_1, "0.2.0": files_of_0_2}[gpu_ops.__version__]
    for name, content in files().items():
        (Path(sys.argv[1]) / name).write_bytes(content)
