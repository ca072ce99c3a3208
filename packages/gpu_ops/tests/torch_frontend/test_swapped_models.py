"""A swapped model goes wherever the original went, and `swap` says what it did not reach."""

import copy
import io
import pickle
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from trainrig.gpu_ops import torch as ours

from .tensors import randn

TORCHS_MASKS = "run torch's own dropout"
MODULES = ["Dropout", "Dropout1d", "Dropout2d", "Dropout3d", "DropPath"]
RANKS = dict(zip(MODULES, [2, 3, 4, 5, 3], strict=True))

# torch deprecates TorchScript, its own quantization and the old ONNX exporter.
pytestmark = pytest.mark.filterwarnings(
    "ignore::DeprecationWarning", "ignore::FutureWarning", "ignore::UserWarning:torch"
)
needs_script = pytest.mark.skipif(
    not hasattr(torch.jit, "script"), reason="this torch has removed torch.jit.script"
)


def mlp():
    return nn.Sequential(nn.Linear(16, 16), nn.Dropout(0.5), nn.Linear(16, 16))


def said_by_swap(model):
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        ours.swap(nn.Sequential(model, nn.Dropout()))
    return " ".join(str(warning.message) for warning in said)


def drop_in_a_helper(x):
    return torch.nn.functional.dropout2d(x, 0.1)


class CallsTheFunction(nn.Module):
    def __init__(self):
        super().__init__()
        self.dropout = nn.Dropout(0.1)

    def forward(self, x):
        return F.dropout(self.dropout(x), 0.3, self.training)


class CallsAHelper(nn.Module):
    def forward(self, x):
        return self.block(x)

    def block(self, x):
        return drop_in_a_helper(x)


class Inherits(CallsTheFunction):
    def forward(self, x):
        return super().forward(x)


class CallsItInAClosure(nn.Module):
    def forward(self, xs):
        return map(lambda x: torch.dropout(x, 0.1, self.training), xs)  # noqa: C417


class AttendsWithoutDropout(nn.Module):
    def forward(self, x):
        return F.scaled_dot_product_attention(x, x, x, is_causal=True)


class LendsItsRate(nn.Module):
    def __init__(self, p):
        super().__init__()
        self.dropout = nn.Dropout(p)

    def forward(self, x):
        return F.scaled_dot_product_attention(x, x, x, dropout_p=self.dropout.p)


class OnlyCallsItsModule(nn.Module):
    def __init__(self):
        super().__init__()
        self.dropout_rate = 0.2
        self.dropout = nn.Dropout(self.dropout_rate)

    def forward(self, x):
        return ours.dropout(self.dropout(x))


@pytest.mark.parametrize(
    ("build", "name"),
    [
        (lambda: nn.TransformerEncoderLayer(16, 2, 32), "MultiheadAttention ('0.self_attn')"),
        (lambda: nn.LSTM(4, 4, 2, dropout=0.1), "LSTM"),
        (nn.AlphaDropout, "AlphaDropout"),
        (CallsTheFunction, "CallsTheFunction"),
        (CallsAHelper, "CallsAHelper"),
        (Inherits, "Inherits"),
        (CallsItInAClosure, "CallsItInAClosure"),
        (lambda: LendsItsRate(0.1), "LendsItsRate"),
        (lambda: torch.fx.symbolic_trace(CallsTheFunction()), "CallsTheFunction"),
        pytest.param(lambda: torch.jit.script(mlp()), "ScriptModule ('0.1')", marks=needs_script),
    ],
)
def test_swap_names_what_it_did_not_reach(build, name):
    said = said_by_swap(build())
    assert name in said
    assert "enable()" in said


@pytest.mark.parametrize(
    "build",
    [
        mlp,
        OnlyCallsItsModule,
        AttendsWithoutDropout,
        ours.DropPath,
        lambda: LendsItsRate(0.0),
        lambda: nn.LSTM(4, 4, 2),
        lambda: nn.TransformerEncoderLayer(16, 2, 32, dropout=0.0),
    ],
)
def test_swap_is_quiet_when_it_reached_everything(build):
    assert said_by_swap(build()) == ""


@pytest.mark.slow
def test_swap_names_the_attention_and_layers_of_hugging_face_models():
    import transformers

    small = {"vocab_size": 9, "num_hidden_layers": 1, "num_attention_heads": 4, "hidden_size": 16}
    bert = transformers.BertModel(transformers.BertConfig(intermediate_size=8, **small))
    assert "inside BertSelfAttention ('0.encoder.layer.0.attention.self')." in said_by_swap(bert)
    config = transformers.BartConfig(decoder_layers=1, decoder_attention_heads=4, **small)
    said = said_by_swap(transformers.BartModel(config))
    assert "BartEncoderLayer" in said
    assert "BartAttention" not in said  # its rate is 0


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Please use quant_min", "ignore:.*quantize_per_tensor")
@pytest.mark.parametrize("aware", [False, True])
def test_fx_quantization_gives_the_original_models_result(aware):
    from torch.ao import quantization
    from torch.ao.quantization import quantize_fx

    def quantized(model):
        torch.manual_seed(0)
        if aware:
            mapping = quantization.get_default_qat_qconfig_mapping()
            prepared = quantize_fx.prepare_qat_fx(model, mapping, (x,))
        else:
            mapping = quantization.get_default_qconfig_mapping()
            prepared = quantize_fx.prepare_fx(model.eval(), mapping, (x,))
        prepared(x)
        return quantize_fx.convert_fx(prepared)(x)

    x, plain = torch.randn(8, 16), mlp()
    swapped = ours.swap(copy.deepcopy(plain))
    with pytest.warns(UserWarning, match=TORCHS_MASKS):
        assert torch.equal(quantized(swapped), quantized(plain))
    assert type(swapped[1]) is ours.Dropout


@pytest.mark.parametrize("training", [False, True])
def test_a_quantized_tensor_passes_as_it_does_through_torchs_converted_module(training):
    x = torch.quantize_per_tensor(torch.ones(9), 0.1, 0, torch.quint8)
    assert ours.Dropout().train(training)(x) is x


def test_fx_runs_a_subclasss_forward_once():
    class Shifted(ours.Dropout):
        def forward(self, x):
            return super().forward(x) + 1

    traced = torch.fx.symbolic_trace(nn.Sequential(Shifted()).eval())
    assert traced(torch.zeros(1)).item() == 1


@needs_script
@pytest.mark.parametrize("name", MODULES)
def test_a_scripted_model_follows_its_mode_and_needs_none_of_our_operators(name):
    model, x = nn.Sequential(getattr(ours, name)()).eval(), torch.ones((6,) * RANKS[name])
    file = io.BytesIO()
    torch.jit.save(torch.jit.script(model), file)
    file.seek(0)
    scripted = torch.jit.load(file)
    assert "trainrig::" not in str(scripted.inlined_graph)
    assert torch.equal(scripted(x), x)
    assert set(scripted.train()(x).flatten().tolist()) == {0, 2}


@needs_script
def test_scripting_leaves_the_original_as_it_was():
    model, x = ours.swap(mlp()), torch.ones(99)
    with pytest.warns(UserWarning, match=TORCHS_MASKS):
        scripted = torch.jit.script(model)
    for same in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert type(same[1]) is ours.Dropout
        assert torch.equal(same[1](x, seed=1), ours.dropout(x, seed=1))
    assert copy.deepcopy(model).eval()[1](x) is x
    with pytest.raises(torch.jit.Error, match="takes no seed"):
        getattr(scripted, "1")(x, seed=1)


@pytest.mark.parametrize("compiled", [False, True])
def test_a_jagged_batch_gets_the_mask_of_its_values(compiled):
    values, offsets = torch.ones(8, 16, requires_grad=True), torch.tensor([0, 3, 8])
    x = torch.nested.nested_tensor_from_jagged(values * 1, offsets, max_seqlen=5)
    module = ours.Dropout()
    if compiled:
        module = torch.compile(module, fullgraph=True, backend="aot_eager")
    out = module(x * 1, seed=1)
    assert out.shape == x.shape
    assert torch.equal(out.values(), ours.dropout(values, seed=1))
    assert torch.equal(torch.autograd.grad(out.values().sum(), values)[0], out.values())


def test_a_jagged_batch_with_its_heads_in_front():
    x = torch.nested.nested_tensor([torch.ones(3, 2, 8), torch.ones(5, 2, 8)], layout=torch.jagged)
    out = ours.Dropout()(x.transpose(1, 2))
    assert set((out.transpose(1, 2) + x).values().flatten().tolist()) == {1, 3}
    with pytest.raises(TypeError, match="inplace=False"):
        ours.dropout(x, inplace=True)


class OnlyTorchsFunction:
    """Not a tensor, and knows one function."""

    def __init__(self, tensor):
        self.tensor = tensor

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        if function is not F.dropout:
            return NotImplemented
        return function(args[0].tensor, *args[1:], **kwargs)


class OnlyTorchsOperators(torch.Tensor):
    def __new__(cls, tensor):
        wrapper = torch.Tensor._make_wrapper_subclass(cls, tensor.shape)
        wrapper.tensor = tensor
        return wrapper

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        if op.namespace != "aten":
            raise KeyError(op)
        return op(*tree_map_only(cls, lambda x: x.tensor, args), **(kwargs or {}))


UNSERVED = {
    "wrapper": OnlyTorchsFunction,
    "subclass": OnlyTorchsOperators,
    "strided nested": lambda x: torch.nested.nested_tensor([x, x[1:]]),
    "sparse": lambda x: x.to_sparse(),
}


@pytest.mark.parametrize("kind", UNSERVED)
def test_what_only_torch_serves_goes_to_torch_with_a_warning(kind):
    def run(module):
        torch.manual_seed(0)
        out = module(x)
        return out.unbind()[0] if out.is_nested else out.to_dense()

    with warnings.catch_warnings(action="ignore"):  # that strided nested tensors are a prototype
        x = UNSERVED[kind](torch.ones(9, 9))
    ours.Dropout().eval()(x)
    with pytest.raises(Exception, match="dropout"):
        ours.Dropout()(x, seed=1)  # torch could not honour that
    try:
        run(nn.Dropout())
    except RuntimeError:
        with pytest.raises(TypeError, match="dense tensor"):
            run(ours.Dropout())
    else:
        with pytest.warns(UserWarning, match=TORCHS_MASKS):
            assert set(run(ours.Dropout()).flatten().tolist()) == {0, 2}


def test_compiled_code_falls_back_and_says_so():
    # By 2.16, torch breaks the graph wherever a __torch_function__ turns a call away.
    in_one_graph = torch.__version__ < "2.14"
    compiled = torch.compile(ours.Dropout(), fullgraph=in_one_graph, backend="eager")
    with pytest.warns(UserWarning, match=f"{TORCHS_MASKS}.*OnlyTorchsFunction"):
        out = compiled(OnlyTorchsFunction(torch.ones(9, 9)))
    assert set(out.flatten().tolist()) == {0, 2}


@pytest.mark.slow
@pytest.mark.parametrize("dynamo", [False, True])
def test_onnx_export_with_dropout_left_on(dynamo, tmp_path):
    import onnx

    path, options = tmp_path / "model.onnx", {"optimize": False}
    if not dynamo:
        options = {"training": torch.onnx.TrainingMode.TRAINING, "do_constant_folding": False}
    model = ours.swap(mlp()).append(ours.DropPath())
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(model, (torch.ones(2, 16),), path, dynamo=dynamo, **options)
    assert [node.op_type for node in onnx.load(path).graph.node].count("Dropout") == 2


@pytest.mark.parametrize("seed", [None, 3, torch.tensor(3)])
@pytest.mark.parametrize("watched", ["forward", "backward"])
def test_checkpointing_when_a_mode_watches_only_one_pass(watched, seed):
    def block(x):
        dropped = ours.dropout(x, seed=seed).square()
        return ours.dropout_linear(dropped, weight, p=0.25, seed=seed)

    def mode(name):
        return FlopCounterMode(display=False) if name == watched else torch.enable_grad()

    x, weight = randn(3, 50), randn(2, 50)
    torch.manual_seed(0)
    want = torch.autograd.grad(block(x).sum(), (x, weight))
    torch.manual_seed(0)
    with mode("forward"):
        out = checkpoint(block, x, use_reentrant=False)
    with mode("backward"):
        out.sum().backward()
    torch.testing.assert_close((x.grad, weight.grad), want, rtol=0, atol=0)


MAPPED = {
    "drawn seeds": lambda x, seed: ours.dropout(x),
    "given seeds": lambda x, seed: ours.dropout2d(x[None, :, None], seed=seed, offset=3),
    "addends": lambda x, seed: ours.dropout_add(x, x[0], bias=x[1], seed=seed),
    "gradients": torch.func.grad(lambda x, seed: ours.dropout(x, seed=seed).square().sum()),
}


@pytest.mark.parametrize("name", MAPPED)
def test_vmap_does_not_unroll_the_batch(name):
    mapped = torch.func.vmap(MAPPED[name], randomness="different")
    graphs = [make_fx(mapped)(torch.ones(n, 3, 9), torch.arange(n)).graph for n in (2, 20)]
    assert len(graphs[0].nodes) == len(graphs[1].nodes)


@pytest.mark.parametrize("name", list(MAPPED)[1:])
def test_nested_vmap_equals_a_loop(name):
    function, x, seeds = MAPPED[name], randn(3, 2, 4, 9).detach(), torch.arange(8).reshape(4, 2)
    got = torch.func.vmap(torch.func.vmap(function, (1, 0)), (2, 0))(x, seeds)
    for i in range(4):
        for j in range(2):
            assert torch.equal(got[i, j], function(x[:, j, i], seeds[i, j]))


def test_the_operator_takes_mapped_addends_with_a_shared_or_mapped_seed():
    def function(residual, seed):
        return torch.ops.trainrig.dropout(x, residual, residual, seed, 0, 0, 0.5, [0, 1])

    x, residuals, seeds = randn(3, 9), randn(9, 4), torch.arange(4)
    got = torch.func.vmap(function, (1, 0))(residuals, seeds)
    assert torch.equal(got, torch.stack([function(residuals[:, i], seeds[i]) for i in range(4)]))
    got = torch.func.vmap(function, (1, None))(residuals, seeds[1])
    assert torch.equal(got, torch.stack([function(column, seeds[1]) for column in residuals.T]))


@pytest.mark.parametrize("seed", [None, 3])
def test_dropout_inside_a_custom_backward_compiles(seed):
    class DropsTheGradient(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x * 1

        @staticmethod
        def backward(ctx, grad):
            return ours.dropout_add(grad, grad, seed=seed)

    x = torch.ones(99, requires_grad=True)
    compiled = torch.compile(
        lambda x: DropsTheGradient.apply(x), fullgraph=True, backend="aot_eager"
    )
    grads = [torch.autograd.grad(compiled(x).sum(), x)[0] for _ in range(2)]
    assert set(grads[0].tolist()) == {1, 3}
    assert torch.equal(*grads) == (seed is not None)
