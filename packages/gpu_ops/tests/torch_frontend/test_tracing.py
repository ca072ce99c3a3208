"""Compilers, tracers and transforms give the masks and gradients that eager mode gives."""

import pytest
import torch
import torch._functorch.config
from torch import func, nn
from torch.utils.checkpoint import checkpoint

from trainrig import gpu_ops
from trainrig.gpu_ops import torch as ours

from .tensors import randn

BACKENDS = [pytest.param("inductor", marks=pytest.mark.slow), "aot_eager"]


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()
    # A cached graph would hide a change in how our operators are traced.
    with torch._functorch.config.patch(enable_autograd_cache=False):
        yield


def everything(x, bias, seed):
    x = ours.dropout(x.sin(), 0.2, seed=seed, offset=2**63 + 3)
    x = ours.dropout2d(x + 1, 0.3, inplace=True, seed=2**64 - 1)
    x = ours.dropout_add(x, x.cos(), 0.4, bias=bias, seed=seed)
    return ours.drop_path(x, 0.1, seed=seed)


def with_gradients(function, *inputs):
    out = function(*inputs)
    wanted = [t for t in inputs if torch.is_tensor(t) and t.requires_grad]
    return out, *torch.autograd.grad(out.square().sum(), wanted)


@pytest.mark.slow
def test_inductor_equals_eager(device):
    # In float64, where the order of a sum, which follows the CPU's vector width, cannot matter.
    x, bias = (randn(*shape, device=device, dtype=torch.float64) for shape in ((4, 8, 3, 5), (5,)))
    x = x.detach().to(memory_format=torch.channels_last)
    inputs = x.requires_grad_(), bias, torch.tensor(7, device=device)
    got = with_gradients(torch.compile(everything, fullgraph=True), *inputs)
    torch.testing.assert_close(got, with_gradients(everything, *inputs))


@pytest.mark.slow
def test_changing_seeds_and_sizes_do_not_keep_recompiling(device):
    compiled = torch.compile(everything, fullgraph=True, backend="aot_eager")
    with torch._dynamo.config.patch(recompile_limit=2):
        for step in range(4):
            inputs = randn(2 + step, 3, 2, 5, device=device), randn(5, device=device), 2**40 + step
            torch.testing.assert_close(
                *(with_gradients(f, *inputs) for f in (compiled, everything))
            )


def two_masks(x):
    return ours.dropout(x * 1).square(), ours.dropout(x * 1).square()


@pytest.mark.parametrize(
    ("budget", "backend", "checkpointed"),
    [
        pytest.param(0.0, "inductor", False, marks=pytest.mark.slow),
        pytest.param(1.0, "inductor", False, marks=pytest.mark.slow),
        (0.0, "aot_eager", True),
        (0.001, "aot_eager", False),
        (0.5, "aot_eager", False),
        (1.0, "aot_eager", True),
    ],
)
def test_compiled_backward_has_the_forward_mask(device, budget, backend, checkpointed):
    def function(x):
        return checkpoint(two_masks, x, use_reentrant=False) if checkpointed else two_masks(x)

    compiled, masks = torch.compile(function, fullgraph=True, backend=backend), []
    with torch._functorch.config.patch(activation_memory_budget=budget):
        for seed in (0, 1, 0):
            torch.manual_seed(seed)
            x = torch.ones(256, device=device, requires_grad=True)
            a, b = compiled(x)
            (a + 3 * b).sum().backward()
            assert torch.equal(x.grad, 2 * (a + 3 * b))
            masks += [tuple(a.tolist()), tuple(b.tolist())]
    assert len(set(masks)) == 4
    assert masks[:2] == masks[4:]


@pytest.mark.parametrize("backend", BACKENDS)
def test_compiled_module_saves_only_the_seed(device, backend):
    sizes, compiled = [], torch.compile(ours.Dropout2d(), fullgraph=True, backend=backend)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.nbytes), lambda t: t):
        compiled(randn(4, 8, 9, 9, device=device))
    assert sizes == [8]


@pytest.mark.parametrize("budget", [0.0, 1.0])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
def test_compiles_where_nothing_needs_a_gradient(budget, mode):
    compiled = torch.compile(ours.Dropout(), fullgraph=True, backend="aot_eager")
    with torch._functorch.config.patch(activation_memory_budget=budget), mode():
        assert not torch.equal(compiled(torch.ones(99)), compiled(torch.ones(99)))


def test_a_recomputed_input_dropout_keeps_its_mask():
    weight = torch.ones(99, requires_grad=True)
    compiled = torch.compile(lambda x: ours.dropout(x) * weight, backend="aot_eager")
    with torch._functorch.config.patch(activation_memory_budget=0.0):
        out = compiled(torch.ones(99))
        out.sum().backward()
    assert torch.equal(weight.grad, out)


@pytest.mark.slow
def test_reentrant_checkpoint_of_a_compiled_block():
    x = torch.ones(256, requires_grad=True)
    a, b = checkpoint(torch.compile(two_masks, fullgraph=True), x, use_reentrant=True)
    (a + 3 * b).sum().backward()
    assert torch.equal(x.grad, 2 * (a + 3 * b))


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_compiled_seed_that_changes_before_the_backward_pass_is_an_error(backend):
    def step(x, seed, advance):
        out = ours.dropout(x, seed=seed)
        if advance:
            seed.add_(1)
        return out

    compiled, seed = torch.compile(step, fullgraph=True, backend=backend), torch.tensor(0)
    x = torch.ones(99, requires_grad=True)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        compiled(x, seed, True).sum().backward()
    out = compiled(x, seed, False)
    seed += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


def test_export_keeps_an_offset_symbolic():
    class Shard(nn.Module):
        def forward(self, x):
            return ours.dropout(x, seed=1, offset=x.numel())

    batch = {0: torch.export.Dim("batch", max=10_000)}
    exported = torch.export.export(Shard(), (torch.ones(3, 9),), dynamic_shapes=[batch]).module()
    assert torch.equal(exported(torch.ones(7, 9)), Shard()(torch.ones(7, 9)))


@pytest.mark.parametrize("training", [False, True])
def test_fx_keeps_the_mode_switchable(training):
    model = nn.Sequential(ours.Dropout(), ours.Dropout2d(), ours.DropPath()).train(training)
    traced, x = torch.fx.symbolic_trace(model), torch.ones(4, 4, 4, 4)
    assert torch.equal(traced.eval()(x), x)
    assert not torch.equal(traced.train()(x), x)


# opcheck clones its inputs, and torch 2.16 then warns of its own look at their `grad`.
@pytest.mark.filterwarnings("ignore:The .grad attribute of a Tensor that is not a leaf")
def test_opcheck(device):
    x = randn(2, 3, 4, 5, device=device)
    seed, last = torch.tensor(3, device=device), x.detach().to(memory_format=torch.channels_last)
    for inputs in (
        (last.requires_grad_(), None, None, None, -5, 3, 0.5, [0, 1]),
        (x, randn(5, device=device), randn(3, 4, 5, device=device), seed, 0, 0, 0.1, [0, 1, 2, 3]),
    ):
        results = torch.library.opcheck(torch.ops.trainrig.dropout.default, inputs)
        assert set(results.values()) == {"SUCCESS"}


def test_the_operator_checks_what_the_kernel_trusts():
    x = torch.ones(4, 4)
    with pytest.raises(TypeError, match="x's dtype"):
        torch.ops.trainrig.dropout(x, x.half(), x, None, 0, 0, 0.5, [0, 1])
    with pytest.raises(TypeError, match="one int64"):
        torch.ops.trainrig.dropout(x, None, None, torch.tensor(1).int(), 0, 0, 0.5, [0, 1])
    with pytest.raises(ValueError, match="distinct axes"):
        torch.ops.trainrig.dropout(x, None, None, None, 0, 0, 0.5, [0, 0])


def test_the_operator_reads_a_negative_seed_and_offset_as_unsigned(cpu_kernel):
    x = torch.ones(64)
    got = torch.ops.trainrig.dropout(x, None, None, None, -1, -100, 0.5, [0])
    assert torch.equal(got, ours.dropout(x, seed=2**64 - 1, offset=2**64 - 100))


def loss(x, seed=3):
    return ours.dropout_add(x.sin(), x, 0.3, bias=x[0], seed=seed).pow(3).sum()


def plain_loss(x):
    factor = torch.from_numpy(gpu_ops.keep_mask(x.shape, 0.3, seed=3)).to(x) / 0.7
    return (x + factor * (x.sin() + x[0])).pow(3).sum()


TRANSFORMS = {
    "grad": func.grad,
    "jacrev": func.jacrev,
    "jacfwd": func.jacfwd,
    "hessian": func.hessian,
    "jacrev twice": lambda f: func.jacrev(func.jacrev(f)),
    "jacfwd twice": lambda f: func.jacfwd(func.jacfwd(f)),
    "vmap": lambda f: lambda x: func.vmap(f, in_dims=2)(torch.stack([x, 2 * x], 2)),
    "per-sample grad": lambda f: lambda x: func.vmap(func.grad(f))(torch.stack([x, 2 * x])),
    "grad of vmap": lambda f: func.grad(lambda x: func.vmap(f)(torch.stack([x, 2 * x])).sum()),
    "functionalize": lambda f: func.functionalize(func.grad(f)),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_torch_func(name):
    x = randn(3, 4, dtype=torch.float64).detach()
    torch.testing.assert_close(TRANSFORMS[name](loss)(x), TRANSFORMS[name](plain_loss)(x))


@pytest.mark.parametrize("name", ["per-sample grad", "jacfwd"])
def test_torch_func_compiled(name):
    x = randn(3, 4, dtype=torch.float64).detach()
    compiled = torch.compile(TRANSFORMS[name](loss), fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(x), TRANSFORMS[name](plain_loss)(x))


def test_vmap_over_seeds_and_its_randomness_flag(device):
    x, seeds = torch.ones(3, 64, device=device), torch.arange(3, device=device)
    got = func.vmap(lambda seed: ours.dropout(x[0], seed=seed))(seeds)
    assert torch.equal(got, torch.stack([ours.dropout(x[0], seed=seed) for seed in range(3)]))
    value_and_grad = func.grad(lambda x: ((out := ours.dropout(x)).sum(), out), has_aux=True)
    for randomness, masks in (("same", 1), ("different", 3)):
        grad, out = func.vmap(value_and_grad, randomness=randomness)(x)
        assert torch.equal(grad, out)
        assert len(out.unique(dim=0)) == masks
    assert func.vmap(ours.dropout, randomness="different")(x[:0]).shape == (0, 64)
    with pytest.raises(RuntimeError, match="randomness"):
        func.vmap(ours.dropout)(x)


@pytest.mark.filterwarnings("ignore:`torch.jit.trace", "ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize(
    "trace",
    [
        lambda model, x: torch.fx.symbolic_trace(model),
        lambda model, x: torch.export.export(model, (x,)).module(),
        pytest.param(
            lambda model, x: torch.jit.trace(model, x, check_trace=False),
            marks=pytest.mark.skipif(
                not hasattr(torch.jit, "trace"), reason="this torch has removed torch.jit.trace"
            ),
        ),
    ],
)
def test_tracers_record_a_fresh_mask_for_each_call(trace):
    model, x = nn.Sequential(ours.Dropout(), ours.Dropout2d()), torch.ones(4, 16, 2, 2)
    traced = trace(model, x)
    torch.manual_seed(0)
    got = [traced(x), traced(x)]
    torch.manual_seed(0)
    torch.testing.assert_close(got, [model(x), model(x)])
    assert not torch.equal(*got)
