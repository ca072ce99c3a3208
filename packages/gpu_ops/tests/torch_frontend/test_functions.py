import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from trainrig import gpu_ops
from trainrig.gpu_ops import torch as ours

from .. import layouts, reference
from ..reference import assert_same_bits, values
from .tensors import randn, to_numpy, to_torch


def test_values_and_gradients_in_any_layout(device):
    for name, x, p, options, rng in layouts.random_cases(300, seed=2):
        tensor, grad = to_torch(x, device).requires_grad_(), layouts.scrambled(-x, rng)
        out = getattr(ours, name)(tensor, p, **options)
        assert_same_bits(to_numpy(out), reference.apply(name, x, p, **options))
        out.backward(to_torch(grad, device))
        assert_same_bits(to_numpy(tensor.grad), reference.apply(name, grad, p, **options))


def test_every_cpu_kernel_serves_tensors(cpu_kernel):
    for dtype in reference.DTYPES:
        x = layouts.channels_last(values((2, 5, 3, 7), dtype))
        got = ours.dropout_add(to_torch(x), to_torch(x[0]), 0.3, bias=to_torch(x[0, 0, 0]), seed=1)
        assert_same_bits(
            to_numpy(got), reference.dropout_add(x, x[0], 0.3, bias=x[0, 0, 0], seed=1)
        )
    assert gpu_ops.kernel(got) == cpu_kernel


def test_thread_count_changes_nothing_and_layout_is_kept():
    x = randn(16, 32, 30, 31).to(memory_format=torch.channels_last)
    want, before = gpu_ops.dropout(to_numpy(x.contiguous()), 0.3, seed=1), torch.get_num_threads()
    for threads in (1, 5, before):
        torch.set_num_threads(threads)
        out = ours.dropout(x, 0.3, seed=1)
        assert out.stride() == x.stride()
        assert_same_bits(to_numpy(out), want)


@pytest.mark.parametrize("name", reference.FUNCTIONS)
def test_first_and_second_derivatives(name, device):
    x = randn(*(3, 2, 2, 1, 2)[: reference.FUNCTIONS[name][1]], dtype=torch.float64, device=device)

    def function(x):
        return getattr(ours, name)(x, 0.5, seed=0).sin()

    assert torch.autograd.gradcheck(function, x, check_forward_ad=True, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(function, x, check_fwd_over_rev=True)


@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize("frozen", [None, 0, 1, 2])
def test_fused_equals_the_expression(device, inplace, frozen):
    inputs = [randn(*shape, device=device) for shape in ((3, 5, 8), (3, 1, 8), (8,))]
    x, residual, bias = (t.requires_grad_(i != frozen) for i, t in enumerate(inputs))
    target, wanted = x.clone(), [t for t in inputs if t.requires_grad]
    got = ours.dropout_add(target, residual, 0.3, inplace=inplace, bias=bias, seed=1)
    want = residual + ours.dropout(x + bias, 0.3, seed=1)
    assert torch.equal(got, want)
    assert (got is target) == inplace
    torch.testing.assert_close(*(torch.autograd.grad(y.sin().sum(), wanted) for y in (got, want)))


def test_fused_in_place_with_a_residual_that_overlaps():
    x = randn(300, 300).detach()
    want = x.T + ours.dropout(x, 0.5, seed=1)
    assert torch.equal(ours.dropout_add(x, x.T, 0.5, inplace=True, seed=1), want)


def test_fused_when_not_training():
    x, residual, bias = randn(2, 4), randn(1, 4), randn(4)
    assert torch.equal(ours.dropout_add(x, residual, 0.5, False, bias=bias), residual + (x + bias))


def test_autocast_keeps_the_dtype_and_promotes_as_addition_does(device):
    layer, x = nn.Linear(8, 8).to(device), randn(4, 8, device=device)
    with torch.autocast(device, torch.bfloat16):
        hidden = layer(x)
        dropped, added = ours.dropout(hidden, seed=1), ours.dropout_add(hidden, x, seed=1)
    assert (dropped.dtype, added.dtype) == (torch.bfloat16, torch.float32)
    assert torch.equal(added, x + dropped)
    assert torch.equal(torch.autograd.grad(added.sum(), hidden)[0] != 0, dropped != 0)


def test_p_of_one_gives_zero_values_and_gradients(device):
    x = torch.tensor([1, torch.inf, torch.nan], device=device, requires_grad=True)
    out = ours.dropout(x, 1)
    out.backward(x.detach())
    assert out.tolist() == x.grad.tolist() == [0, 0, 0]


def test_evaluation_and_p_of_zero_return_the_input_and_draw_nothing():
    x, state = randn(2, 3, 4, 5), torch.get_rng_state()
    assert ours.dropout(x, 0.5, False) is x
    assert ours.dropout2d(x, 0) is x
    assert torch.equal(torch.get_rng_state(), state)


def test_manual_seed_gives_one_sequence_of_masks_on_every_device(device):
    torch.manual_seed(5)
    got = [ours.dropout(torch.ones(64, device=device)) for _ in range(2)]
    for out, seed in zip(got, (4095051218741643470, 6838803925648402110), strict=True):
        assert out.bool().tolist() == reference.keep_mask((64,), 0.5, seed=seed).tolist()


def test_a_seed_tensor_is_read_as_unsigned_at_the_call(device):
    x, seed = torch.ones(64, device=device, requires_grad=True), torch.tensor(-1, device=device)
    out = ours.dropout(x, seed=seed)
    seed += 1
    out.sum().backward()
    assert torch.equal(out, ours.dropout(x, seed=2**64 - 1))
    assert torch.equal(out, x.grad)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_recomputes_the_same_mask(device, reentrant):
    x = randn(200, device=device)
    out = checkpoint(lambda x: ours.dropout(x).square(), x, use_reentrant=reentrant)
    out.sum().backward()
    torch.testing.assert_close(x.grad * x, 2 * out)


def test_neither_input_nor_mask_is_saved():
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda packed: packed):
        out = ours.dropout_add(ours.dropout(randn(1000)), randn(1000), bias=randn(1))
    assert out.requires_grad
    assert not saved
    assert not any(isinstance(item, torch.Tensor) for item in out.grad_fn.mask)


def test_in_place_on_a_view_has_the_right_gradient(device):
    x = torch.ones(4, 50, device=device, requires_grad=True)
    base = x.clone()
    view = base[1:3, ::2]
    assert ours.dropout(view, inplace=True, seed=1) is view
    base.sum().backward()
    assert torch.equal(view, ours.dropout(x[1:3, ::2], seed=1))
    assert torch.equal(x.grad, base)


@pytest.mark.parametrize("grad_mode", [False, True])
def test_in_place_is_noticed_by_an_op_that_saved_the_tensor(grad_mode):
    y = randn(10).exp()
    with torch.set_grad_enabled(grad_mode):
        ours.dropout(y, inplace=True)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_forbidden_in_place_writes_write_nothing():
    leaf = torch.ones(2, 50, requires_grad=True)
    for x, message in (
        (leaf, "leaf"),
        (leaf[0], "leaf"),
        (leaf.clone().unbind()[0], "multiple views"),
        (torch.ones(50).expand(2, 50), "share memory"),
    ):
        with pytest.raises((RuntimeError, ValueError), match=message):
            ours.dropout(x, inplace=True)
        assert (x == 1).all()


def test_a_sparse_gradient():
    table = torch.ones(5, 40, requires_grad=True)
    out = F.embedding(torch.tensor([3]), ours.dropout(table), sparse=True)
    out.sum().backward()
    assert torch.equal(table.grad[3:4], out)


def test_inference_mode():
    with torch.inference_mode():
        x = torch.ones(50)
        assert torch.equal(ours.dropout(x, seed=1), ours.dropout(x, inplace=True, seed=1))
    with pytest.raises(RuntimeError, match="inference tensor"):
        ours.dropout(x, inplace=True)


def test_tensors_whose_memory_is_not_their_value():
    negated = torch.complex(torch.ones(50), torch.ones(50)).conj().imag
    assert torch.equal(ours.dropout(negated, seed=1), ours.dropout(-torch.ones(50), seed=1))
    assert ours.dropout(torch.empty(3, 4, device="meta")).shape == (3, 4)


def test_subclasses_and_a_default_device():
    class Tagged(torch.Tensor):
        pass

    x = torch.ones(50)
    assert type(ours.dropout(x.as_subclass(Tagged))) is Tagged
    with torch.device("meta"):
        assert set(ours.dropout(x).tolist()) == {0, 2}


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: ours.dropout(x, 1.5), ValueError, "between 0 and 1"),
        (lambda x: ours.dropout(x, float("nan"), False), ValueError, "got nan"),
        (lambda x: ours.dropout(x.long()), TypeError, "got torch.int64"),
        (lambda x: ours.dropout(x.numpy()), TypeError, "use trainrig.gpu_ops"),
        (lambda x: gpu_ops.dropout(x, 0.5, seed=1), TypeError, "use trainrig.gpu_ops.torch"),
        (lambda x: ours.dropout(x.to_sparse()), TypeError, "dense tensor"),
        (lambda x: ours.dropout(x, inplace=True, seed=-1), ValueError, "seed must be"),
        (lambda x: ours.dropout(x, inplace=True, seed=2**64), ValueError, "seed must be"),
        (lambda x: ours.dropout(x, seed=torch.tensor(1.0)), TypeError, "one int64"),
        (lambda x: ours.dropout(x, inplace=True, offset=2**64 - 1), ValueError, "smaller offset"),
        (lambda x: ours.dropout(x, offset=0.0), TypeError, "offset must be"),
        (lambda x: ours.dropout2d(x), ValueError, r"expected \(N, C, H, W\)"),
        (lambda x: ours.dropout1d(x[0]), ValueError, r"expected \(N, C, L\)"),
        (lambda x: ours.drop_path(x[0, 0]), ValueError, "scalar"),
        (lambda x: ours.dropout_add(x[0], x), ValueError, "does not broadcast"),
        (lambda x: ours.dropout_add(x, None), TypeError, "residual must be"),
        (lambda x: ours.dropout_add(x, x.int()), TypeError, "residual of torch.int32"),
        (lambda x: ours.dropout_add(x, x, bias=x.to("meta")), ValueError, "bias is on meta"),
        (lambda x: ours.DropPath(2), ValueError, "between 0 and 1"),
        (lambda x: ours.swap(x), TypeError, "torch.nn.Module"),
    ],
)
def test_bad_input(call, error, message):
    x = torch.ones(3, 4)
    with pytest.raises(error, match=message):
        call(x)
    assert (x == 1).all()


def test_dir_shows_the_public_names():
    assert dir(ours) == sorted(ours.__all__)
