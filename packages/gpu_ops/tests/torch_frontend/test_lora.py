"""`dropout_linear` and `swap_lora` give the plain expression's numbers, and save less."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from trainrig.gpu_ops import torch as ours

from .tensors import randn

# The compiler of torch 2.11 saves the dropped copy, though a checkpoint asks it not to.
COMPILER_RECOMPUTES = torch.__version__ >= "2.13"


def plain(x, weight, bias=None, p=0.5, training=True, *, seed=None):
    return F.linear(ours.dropout(x, p, training, seed=seed), weight, bias)


def with_gradients(function, *inputs, **options):
    torch.manual_seed(0)
    out = function(*inputs, **options)
    wanted = [t for t in inputs if t is not None and t.requires_grad]
    return out, *torch.autograd.grad(out.float().sin().sum(), wanted)


def saved_storages(function):
    """The size of each storage that the call saves for its backward pass, by address."""
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        function()
    return {t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in saved}


@pytest.mark.parametrize("shape", [(7,), (0, 7), (5, 7), (2, 3, 7)])
@pytest.mark.parametrize(("weight", "bias"), [((4, 7), (4,)), ((4, 7), None), ((7,), None)])
@pytest.mark.parametrize("frozen", [None, 0, 1])
def test_equals_the_plain_expression(device, shape, weight, bias, frozen):
    inputs = [s and randn(*s, device=device) for s in (shape, weight, bias)]
    if frozen is not None:
        inputs[frozen].requires_grad_(False)
    got, want = (with_gradients(f, *inputs, p=0.3) for f in (ours.dropout_linear, plain))
    assert torch.equal(got[0], want[0])
    torch.testing.assert_close(got, want)


def test_first_and_second_derivatives():
    def function(*inputs):
        return ours.dropout_linear(*inputs, seed=1).relu_().sin()

    inputs = [randn(*shape, dtype=torch.float64) for shape in ((2, 2, 3), (4, 3), (4,))]
    assert torch.autograd.gradcheck(function, inputs, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(function, inputs)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_autocast(device, dtype):
    def under_autocast(function):
        return torch.autocast(device, torch.bfloat16)(function)

    inputs = randn(2, 5, 8, device=device, dtype=dtype), randn(3, 8, device=device)
    got, want = (with_gradients(under_autocast(f), *inputs) for f in (ours.dropout_linear, plain))
    torch.testing.assert_close(got, want, rtol=0, atol=0)


@pytest.mark.parametrize("compiled", [False, True])
def test_no_dropped_copy_is_saved(compiled):
    def three_projections(x):
        return sum(ours.dropout_linear(x, weight, p=0.1) for weight in weights)

    x = randn(4, 50, 32, dtype=torch.float64)
    weights = [randn(2, 32, dtype=torch.float64) for _ in range(3)]
    function = three_projections
    if compiled:
        function = torch.compile(function, fullgraph=True, backend="aot_eager_decomp_partition")
    large = [at for at, size in saved_storages(lambda: function(x)).items() if size > 1000]
    if COMPILER_RECOMPUTES or not compiled:
        assert large == [x.data_ptr()]

    # The output is linear in the weights, so this holds only if both passes have one mask.
    out = function(x).sum()
    grads = torch.autograd.grad(out, weights)
    torch.testing.assert_close(out, (torch.stack(grads) * torch.stack(weights)).sum())


def test_a_seed_tensor_may_advance_before_the_backward_pass():
    x, weight, seed = randn(3, 40), randn(2, 40), torch.tensor(5)
    out = ours.dropout_linear(x, weight, seed=seed)
    seed += 1
    want = torch.autograd.grad(plain(x, weight, seed=5).sum(), weight)
    torch.testing.assert_close(torch.autograd.grad(out.sum(), weight), want)


def test_tracers_and_transforms():
    class Layer(nn.Linear):
        def forward(self, x):
            return ours.dropout_linear(x, self.weight, self.bias, seed=1)

    layer, x = Layer(9, 2), randn(3, 9).detach()
    want = plain(x, layer.weight, layer.bias, seed=1)
    for traced in (torch.fx.symbolic_trace(layer), torch.export.export(layer, (x,)).module()):
        assert torch.equal(traced(x), want)
    got = torch.func.vmap(torch.func.grad(lambda x: layer(x).sum()))(x)
    torch.testing.assert_close(got[0], ours.dropout(layer.weight.sum(0), seed=1))


def test_evaluation_drops_nothing_and_arguments_are_checked():
    x, weight = randn(3, 4), randn(2, 4)
    assert torch.equal(ours.dropout_linear(x, weight, training=False), F.linear(x, weight))
    with pytest.raises(ValueError, match="between 0 and 1"):
        ours.dropout_linear(x, weight, p=2)
    with pytest.raises(TypeError, match="x must be a torch"):
        ours.dropout_linear([1.0], weight)


def adapted(targets=("0", "2"), model=None, **options):
    import peft

    torch.manual_seed(0)
    model = model or nn.Sequential(nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 32))
    options = {"r": 2, "lora_dropout": 0.3, "init_lora_weights": False} | options
    return peft.get_peft_model(model, peft.LoraConfig(target_modules=targets, **options)).train()


def step(model, x):
    torch.manual_seed(1)
    out = model(x)
    return out, *torch.autograd.grad(
        out.sin().sum(), [p for p in model.parameters() if p.requires_grad]
    )


def double_in_place(module, inputs, out):
    out.mul_(2)


@pytest.mark.slow
@pytest.mark.parametrize("case", ["plain", "dora", "hook", "checkpoint", "pickled"])
def test_a_peft_model_gives_the_numbers_of_swap(case):
    want, got = (swap(adapted(use_dora=case == "dora")) for swap in (ours.swap, ours.swap_lora))
    x = randn(4, 5, 32).detach()
    if case == "hook":
        for model in (want, got):
            model.base_model.model[2].lora_dropout.default.register_forward_hook(double_in_place)
    elif case == "checkpoint":
        inner = got.forward
        got.forward = lambda x: checkpoint(inner, x, use_reentrant=False)
    elif case == "pickled":
        got = pickle.loads(pickle.dumps(copy.deepcopy(got)))
    torch.testing.assert_close(step(got, x), step(want, x))


@pytest.mark.slow
@pytest.mark.parametrize("compiled", [False, True] if COMPILER_RECOMPUTES else [False])
def test_a_peft_model_saves_no_dropped_copy(compiled):
    model, x = ours.swap_lora(ours.swap_lora(ours.swap(adapted()))), randn(99, 32).detach()
    if compiled:
        model = torch.compile(model, fullgraph=True, backend="aot_eager_decomp_partition")
    sizes = saved_storages(lambda: model(x))
    assert list(sizes.values()).count(x.nbytes) == 2  # x, and the output of the ReLU
    assert x.data_ptr() in sizes


@pytest.mark.slow
def test_a_peft_model_evaluates_saves_and_merges_as_before(tmp_path):
    import peft

    before, model, x = adapted().eval(), ours.swap_lora(adapted()).eval(), randn(3, 32)
    assert torch.equal(model(x), before(x))
    model.save_pretrained(tmp_path)
    loaded = peft.PeftModel.from_pretrained(adapted().unload(), tmp_path)
    assert torch.equal(loaded(x), before(x))
    assert torch.equal(model.merge_and_unload()(x), before.merge_and_unload()(x))


@pytest.mark.slow
def test_swap_lora_says_what_it_left_alone():
    layers = nn.Sequential(nn.Embedding(3, 3), nn.Conv2d(3, 3, 1), nn.Linear(3, 3))
    with pytest.warns(UserWarning, match=r"left 1 adapters alone, from '.*\.1\.lora_A\.default'"):
        ours.swap_lora(adapted(["0", "1", "2"], layers))
    with pytest.warns(UserWarning, match="no LoRA adapter with dropout"):
        ours.swap_lora(adapted(lora_dropout=0.0))
    with pytest.raises(TypeError, match="got NoneType"):
        ours.swap_lora(None)
