"""The models, graphs and masks that release 0.1.0 stored through PyTorch still hold."""

import pytest
import torch

from trainrig.gpu_ops import torch as ours

from . import write
from .stored import FOLDER, assert_names_resolve, read_json, unpickle


def test_masks(cpu_kernel):
    assert write.torch_masks() == read_json("torch_masks.json")


def test_pickled_functions_and_classes():
    assert_names_resolve("torch_names.pickle", ours)


def test_the_operators_keep_their_names_and_arguments():
    for name, schema in read_json("operators.json").items():
        assert str(getattr(torch.ops.trainrig, name).default._schema) == schema


def test_so_do_the_operators_that_came_later():
    attention = (
        "Tensor query, Tensor key, Tensor value, Tensor? bias, Tensor? seed_tensor, SymInt seed, "
        "SymInt offset, float p, bool causal, float? scale"
    )
    schemas = {
        "attention": f"({attention}) -> Tensor",
        "attention_backward": (
            f"(Tensor out_grad, bool bias_needs_grad, {attention}) "
            "-> (Tensor, Tensor, Tensor, Tensor)"
        ),
        "dropout_parts": (
            "(Tensor x, Tensor seeds, SymInt offset, float p, int[] axes, SymInt[] whole) -> Tensor"
        ),
    }
    for name, schema in schemas.items():
        assert str(getattr(torch.ops.trainrig, name).default._schema) == f"trainrig::{name}{schema}"


def test_a_swapped_model_saved_whole_trains():
    model = torch.load(FOLDER / "swapped_model.pt", weights_only=False)
    assert [type(model[1]), type(model[3])] == [ours.Dropout2d, ours.Dropout]
    out = write.seeded_output(model, write.model_input())
    assert out.tolist() == read_json("outputs.json")["model"]
    out.sum().backward()
    # Each kept value was multiplied by 2 and then by 4.
    assert model[0].bias.grad.sum() == 8 * out.count_nonzero() > 0


def test_the_state_of_a_swapped_model_loads_with_and_without_swap():
    plain, swapped = write.plain_model(), ours.swap(write.plain_model())
    for model in (plain, swapped):
        torch.nn.init.zeros_(model[0].weight)
        model.load_state_dict(torch.load(FOLDER / "swapped_state.pt"))
    x = write.model_input()
    assert write.seeded_output(swapped, x).tolist() == read_json("outputs.json")["model"]
    assert torch.equal(plain.eval()(x), swapped.eval()(x))


@pytest.mark.parametrize(
    ("name", "function", "p"),
    [
        ("Dropout", "dropout", 0.25),
        ("Dropout1d", "dropout1d", 0.3),
        ("Dropout2d", "dropout2d", 0.4),
        ("Dropout3d", "dropout3d", 0.5),
        ("DropPath", "drop_path", 0.6),
    ],
)
def test_each_module(name, function, p):
    module, x = unpickle("modules.pickle")[name], torch.ones(write.SHAPES[function])
    assert type(module) is getattr(ours, name)
    assert (module.inplace, module.training) == (name == "Dropout", name != "Dropout3d")
    want = getattr(ours, function)(x, p, seed=7, offset=3)
    assert torch.equal(module.train()(x, seed=7, offset=3), want)


def load_fx_graph():
    return unpickle("fx_graph.pickle")


def load_exported_program():
    return torch.export.load(FOLDER / "exported.pt2").module()


@pytest.mark.parametrize("load", [load_fx_graph, load_exported_program])
def test_graphs_give_their_outputs_and_gradients(load):
    x = write.block_input().requires_grad_()
    outputs = write.seeded_output(load(), x)
    assert [out.flatten().tolist() for out in outputs] == read_json("outputs.json")["block"]
    for out in (outputs[0], outputs[-1]):  # a given seed and a drawn one
        assert torch.equal(torch.autograd.grad(out.sum(), x)[0], out)
