"""The public function: its shapes, what it saves, and how it goes with the rest of torch."""

import io

import pytest
import torch
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from trainrig.gpu_ops import _cpu
from trainrig.gpu_ops.torch import attention_kernel, dropout
from trainrig.gpu_ops.torch import scaled_dot_product_attention as attention

from . import cases


def tensors(*shapes, dtype=torch.float32):
    shapes = shapes or [(2, 3, 9, 8)] * 3
    return [torch.randn(shape, dtype=dtype, requires_grad=True) for shape in shapes]


def with_grads(out, inputs):
    return [out, *torch.autograd.grad(out.square().sum(), inputs)]


def by_hand(query, key, value, bias=0, *, seed):
    scores = query @ key.mT / query.shape[-1] ** 0.5 + bias
    leading = torch.broadcast_shapes(scores.shape[:-2], value.shape[:-2])
    weights = scores.softmax(-1).expand(*leading, -1, -1)
    return dropout(weights, 0.25, seed=seed) @ value


def test_float64_takes_plain_operations_with_the_same_mask():
    assert attention_kernel(torch.ones(1, 1, dtype=torch.float64)) == "unfused"
    for number in range(40):
        cases.check(cases.generate(number, torch.float64))


def test_without_the_c_extension():
    _cpu.select("numpy")
    try:
        assert attention_kernel() == "unfused"
        cases.check(cases.generate(0, torch.bfloat16))
        with pytest.raises(RuntimeError, match="needs the C extension"):
            torch.ops.trainrig.attention(*tensors(), None, None, 0, 0, 0.5, False, None)
    finally:
        _cpu.select("")


@pytest.mark.parametrize(
    "shapes",
    [
        [(5, 8), (7, 8), (7, 4)],
        [(5, 8), (7, 8), (7, 8), (7,)],
        [(5, 8), (7, 8), (7, 8), ()],
        [(3, 5, 8), (3, 7, 8), (3, 7, 8), (3, 1, 7)],
        [(5, 8), (2, 3, 7, 8), (3, 7, 8)],
        [(1, 3, 5, 8), (2, 3, 7, 8), (2, 3, 7, 8)],
        [(2, 1, 5, 8), (2, 3, 7, 8), (2, 3, 7, 8)],
        [(2, 3, 5, 8), (1, 1, 7, 8), (1, 1, 7, 8)],
        [(2, 3, 5, 8), (2, 1, 7, 8), (2, 3, 7, 8)],
        [(1, 1, 5, 8), (1, 1, 7, 8), (2, 3, 7, 8)],
        [(4, 2, 3, 5, 8), (4, 2, 3, 7, 8), (1, 2, 3, 7, 8), (4, 1, 1, 1, 7)],
        [(4, 2, 3, 5, 8), (3, 7, 8), (3, 7, 8), (1, 1, 3, 5, 7)],
        [(4, 2, 3, 5, 8), (3, 7, 8), (3, 7, 8), (2, 1, 5, 7)],
        [(0, 3, 5, 8), (0, 3, 7, 8), (0, 3, 7, 8)],
        [(2, 3, 0, 8), (2, 3, 7, 8), (2, 3, 7, 8)],
        [(2, 3, 5, 8), (2, 3, 0, 8), (2, 3, 0, 8)],
        [(2, 3, 5, 8), (2, 3, 7, 8), (2, 3, 7, 0)],
    ],
    ids=str,
)
def test_any_rank_broadcasts(shapes):
    inputs = tensors(*shapes)
    got = with_grads(attention(*inputs, dropout_p=0.25, seed=3), inputs)
    torch.testing.assert_close(got, with_grads(by_hand(*inputs, seed=3), inputs), rtol=0, atol=1e-4)


def test_keys_and_values_in_different_groups():
    query, key, value = tensors((2, 6, 5, 8), (2, 2, 7, 8), (2, 3, 7, 8))
    got = attention(query, key, value, dropout_p=0.25, enable_gqa=True, seed=3)
    repeated = key.repeat_interleave(3, dim=1), value.repeat_interleave(2, dim=1)
    torch.testing.assert_close(got, by_hand(query, *repeated, seed=3))


@pytest.mark.parametrize("p", [0.0, 0.25])
@pytest.mark.parametrize(
    ("name", "diagonal"), [("causal_upper_left", 0), ("causal_lower_right", 2)]
)
def test_torchs_causal_masks_that_hold_no_values(name, diagonal, p):
    from torch.nn.attention import bias

    inputs = tensors((2, 2, 5, 8), (2, 2, 7, 8), (2, 2, 7, 8))
    got = attention(*inputs, getattr(bias, name)(5, 7), p, seed=3)
    spelled_out = torch.ones(5, 7, dtype=torch.bool).tril(diagonal)
    assert type(got) is torch.Tensor
    torch.testing.assert_close(got, attention(*inputs, spelled_out, p, seed=3))


def test_shards_of_a_batch_make_the_whole():
    inputs = tensors()
    second = attention(*(t[1:] for t in inputs), dropout_p=0.25, seed=3, offset=3 * 9 * 9)
    assert torch.equal(second, attention(*inputs, dropout_p=0.25, seed=3)[1:])


def test_the_output_is_contiguous_as_torchs_is_and_gradients_lie_like_the_inputs():
    split_heads = [t.transpose(1, 2) for t in tensors()]
    out, *grads = with_grads(attention(*split_heads, dropout_p=0.25), split_heads)
    assert all(t.transpose(1, 2).is_contiguous() for t in grads)
    assert (
        out.stride() == functional.scaled_dot_product_attention(*split_heads, None, 0.25).stride()
    )
    assert attention(*tensors(), dropout_p=0.25).is_contiguous()
    assert attention(*(t[0] for t in split_heads), dropout_p=0.25).is_contiguous()


def test_only_the_inputs_are_saved_so_the_output_may_be_changed():
    inputs = [*tensors(), torch.rand(2, 1, 1, 9) < 0.8]
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        out = attention(*inputs, dropout_p=0.25)
    assert [(t.data_ptr(), t.shape) for t in saved] == [(t.data_ptr(), t.shape) for t in inputs]
    out.mul_(2).sum().backward()


def test_seeds():
    inputs = tensors()
    torch.manual_seed(5)
    first, second = (attention(*inputs, dropout_p=0.25) for _ in range(2))
    assert not torch.equal(first, second)
    torch.manual_seed(5)
    torch.testing.assert_close(first, by_hand(*inputs, seed=None))

    seed = torch.tensor(-1)
    out = attention(*inputs, dropout_p=0.25, seed=seed)
    seed += 1  # which must not reach the backward pass
    want = with_grads(attention(*inputs, dropout_p=0.25, seed=2**64 - 1), inputs)
    assert all(map(torch.equal, with_grads(out, inputs), want))


def test_without_dropout_it_is_torchs_and_draws_nothing():
    inputs, state = tensors(), torch.get_rng_state()
    assert torch.equal(attention(*inputs), functional.scaled_dot_product_attention(*inputs))
    everything = torch.ones(9, 9, dtype=torch.bool)
    torch.testing.assert_close(
        attention(*inputs, everything, is_causal=True), attention(*inputs, everything.tril())
    )
    assert torch.equal(torch.get_rng_state(), state)


def test_autocast():
    inputs = tensors()
    with torch.autocast("cpu"):
        out = attention(inputs[0].bfloat16(), *inputs[1:], dropout_p=0.25, seed=3)
    assert torch.equal(out, attention(*(t.bfloat16() for t in inputs), dropout_p=0.25, seed=3))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(reentrant):
    def gradient(wrap):
        torch.manual_seed(0)
        (x,) = tensors((2, 3, 9, 8))
        wrap(lambda x: attention(x, x, x, dropout_p=0.25).sin(), x).sum().backward()
        return x.grad

    got = gradient(lambda f, x: checkpoint(f, x, use_reentrant=reentrant))
    assert torch.equal(got, gradient(lambda f, x: f(x)))


def test_second_derivatives_when_one_tensor_has_several_roles():
    x, bias = tensors((2, 3, 9, 8), (9, 9))

    def penalty_grads(out):
        (grad,) = torch.autograd.grad(out.sin().sum(), x, create_graph=True)
        return with_grads(grad, [x, bias])

    got = penalty_grads(attention(x, x, x, bias, 0.25, seed=2**63 + 1))
    want = penalty_grads(by_hand(x, x, x, bias, seed=2**63 + 1))
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("transform", [torch.func.jacrev, torch.func.jacfwd, torch.vmap])
def test_transforms(transform):
    x = torch.randn(2, 3, 4)
    got = transform(lambda x: attention(x, x, x, dropout_p=0.25, seed=3))(x)
    torch.testing.assert_close(got, transform(lambda x: by_hand(x, x, x, seed=3))(x))


def test_meta_tensors_and_fx():
    on_meta = [t.to("meta") for t in tensors()]
    assert attention(*on_meta, dropout_p=0.25).shape == (2, 3, 9, 8)
    traced = torch.fx.symbolic_trace(lambda x: attention(x, x, x, dropout_p=0.25, seed=3))
    x = torch.randn(2, 3, 9, 8)
    torch.testing.assert_close(traced(x), by_hand(x, x, x, seed=3))


def test_flops_are_counted():
    inputs = tensors((2, 4, 5, 8), (2, 2, 7, 8), (2, 2, 7, 6))
    with FlopCounterMode(display=False) as counter:
        attention(*inputs, dropout_p=0.25, enable_gqa=True).sum().backward()
    assert counter.get_total_flops() == 2 * (2 * 4 * 5 * 7) * (4 * 8 + 3 * 6)


# opcheck clones its inputs, and torch 2.16 then warns of its own look at their `grad`.
@pytest.mark.filterwarnings("ignore:The .grad attribute of a Tensor that is not a leaf")
@pytest.mark.slow
@pytest.mark.parametrize("number", [1, 2, 4, 7])
def test_opcheck(number):
    case = cases.generate(number, [torch.float32, torch.bfloat16][number % 2])
    bias = None if case.mask is None else case.mask[(None,) * (4 - case.mask.dim())]
    inputs = [case.query, case.key, case.value, bias]
    options = (torch.tensor(5) if number > 2 else None, 3, 0, 0.25, case.causal, case.scale)
    bias_needs_grad = bias is not None and bias.is_floating_point()
    backward_arguments = (case.out_grad, bias_needs_grad, *inputs, *options)
    torch.library.opcheck(torch.ops.trainrig.attention_backward, backward_arguments)
    for tensor in inputs[: 3 + bias_needs_grad]:
        tensor.requires_grad_()
    torch.library.opcheck(torch.ops.trainrig.attention, (*inputs, *options))


@pytest.mark.slow
@pytest.mark.parametrize("budget", [1.0, 0.0])
def test_compiled_with_dynamic_shapes(budget):
    def function(query, key, value, bias):
        return attention(query, key, value, bias, 0.25, enable_gqa=True)

    torch.compiler.reset()
    compiled = torch.compile(
        function, fullgraph=True, dynamic=True, backend="aot_eager_decomp_partition"
    )
    with torch._functorch.config.patch(activation_memory_budget=budget):
        for length, stance in ((9, "default"), (21, "fail_on_recompile")):
            inputs = tensors((3, 4, length, 8), *[(3, 2, length, 8)] * 2, (length, length))
            torch.manual_seed(length)
            with torch.compiler.set_stance(stance):
                got = with_grads(compiled(*inputs), inputs)
            torch.manual_seed(length)
            assert all(map(torch.equal, got, with_grads(function(*inputs), inputs)))


@pytest.mark.slow
def test_export():
    class Block(torch.nn.Module):
        def forward(self, x):
            return attention(x, x, x, dropout_p=0.25, seed=3)

    x, file = torch.randn(2, 3, 9, 8), io.BytesIO()
    program = torch.export.export(Block(), (x,))
    assert "trainrig.attention" in program.graph_module.code
    torch.export.save(program, file)
    assert torch.equal(torch.export.load(file).module()(x), Block()(x))


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        ({"dropout_p": 1.5}, ValueError, "dropout_p is a probability"),
        ({"seed": -1}, ValueError, "seed must be"),
        ({"offset": 2**64 - 1}, ValueError, "past 2"),
        ({"key": [1.0]}, TypeError, "key must be a torch.Tensor"),
        ({"key": torch.ones(2, 3, 9, 8).half()}, TypeError, "convert one"),
        ({"key": torch.ones(2, 3, 9, 8).int()}, TypeError, "a key of torch.int32"),
        ({"key": torch.ones(2, 3, 9, 8, device="meta")}, ValueError, "move one"),
        ({"key": torch.ones(2, 3, 9, 8).to_sparse()}, TypeError, "must be dense"),
        ({"key": torch.ones(8)}, ValueError, "length, width"),
        ({"key": torch.ones(2, 3, 9, 7)}, ValueError, "query's width"),
        ({"value": torch.ones(2, 3, 8, 8)}, ValueError, "value's length"),
        ({"query": torch.ones(2, 6, 9, 8)}, ValueError, "pass enable_gqa=True"),
        ({"query": torch.ones(2, 4, 9, 8), "enable_gqa": True}, ValueError, "must divide"),
        ({"attn_mask": torch.ones(9, 9, dtype=torch.int64)}, TypeError, r"attn_mask.bool\(\)"),
        ({"attn_mask": torch.ones(2, 9)}, ValueError, r"\(batch, 1, 1, keys\)"),
    ],
)
def test_refusals(change, error, words):
    arguments = dict(zip(["query", "key", "value"], tensors(), strict=True), dropout_p=0.25)
    with pytest.raises(error, match=words):
        attention(**(arguments | change))


def test_the_operators_check_what_the_kernel_would_trust():
    x, options = torch.ones(2, 4, 9, 8), (None, 0, 0, 0.5, False, None)
    for inputs in (
        (x[0], x[0], x[0], None),
        (x, x[:1], x[:1], None),
        (x, x[:, :3], x[:, :3], None),
        (x, x, x[:, :, :5], None),
        (x, x[..., :5], x, None),
        (x, x[:, :0], x[:, :0], None),
        (x, x.half(), x, None),
        (x, x, x, torch.ones(1, 1, 9, 8)),
    ):
        with pytest.raises(ValueError, match="matching, non-empty"):
            torch.ops.trainrig.attention(*inputs, *options)
    with pytest.raises(ValueError, match="out_grad must be"):
        torch.ops.trainrig.attention_backward(x[:1], False, x, x, x, None, *options)
