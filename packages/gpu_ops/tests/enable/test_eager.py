"""What `enable` reaches in eager code, what it leaves to torch, and what it counts."""

import contextlib
import copy
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.nn import functional
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import (
    CheckpointPolicy,
    checkpoint,
    create_selective_checkpoint_contexts,
)
from torch.utils.flop_counter import FlopCounterMode

from trainrig.gpu_ops import _cpu
from trainrig.gpu_ops import torch as ours
from trainrig.gpu_ops.torch import enable

ATTENTION = "scaled_dot_product_attention"


def seeded(function, *args, **kwargs):
    torch.manual_seed(0)
    return function(*args, **kwargs)


def attend(x, function=functional.scaled_dot_product_attention):
    return function(x, x, x, dropout_p=0.5)


def is_ours_now():
    x = torch.ones(64)
    return torch.equal(seeded(functional.dropout, x), seeded(ours.dropout, x))


def is_registered():
    return torch._C._dispatch_has_kernel_for_dispatch_key("aten::dropout", "AutogradCPU")


@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize(
    ("name", "rank"),
    [("dropout", 0), ("dropout", 3), ("dropout1d", 2), ("dropout2d", 4), ("dropout3d", 5)],
)
def test_each_function_is_ours(name, rank, inplace):
    def result(function):
        given = x * 1
        out = seeded(function, given, 0.3, inplace=inplace)
        assert torch.equal(given, out if inplace else x)
        return out, *torch.autograd.grad(out.sum(), x)

    x = torch.randn((5,) * rank, requires_grad=True)
    with enable() as handle:
        got = result(getattr(functional, name))
    assert all(map(torch.equal, got, result(getattr(ours, name))))
    assert (sum(handle.served.values()), handle.declined) == (1, {})


@pytest.mark.parametrize(
    "mode",
    [
        contextlib.nullcontext,
        torch.no_grad,
        torch.inference_mode,
        lambda: torch.autocast("cpu"),
        lambda: FlopCounterMode(display=False),
        lambda: torch.device("cpu"),
    ],
)
def test_attention_and_dropout_are_ours_in_each_mode(mode):
    with mode():
        x = torch.randn(2, 3, 9, 8)
        want = seeded(attend, x, ours.scaled_dot_product_attention)
        with enable() as handle:
            assert torch.equal(seeded(attend, x), want)
            assert is_ours_now()
    assert handle.served == {ATTENTION: 1, "dropout": 1}


@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.inference_mode])
def test_evaluation_is_unchanged_and_not_counted(mode):
    model, x = nn.Transformer(16, 2, 1, 1, 32, batch_first=True).eval(), torch.randn(2, 5, 16)
    with mode():
        want = model(x, x)
        with enable() as handle:
            assert torch.equal(model(x, x), want)
            assert functional.dropout(x, training=False) is x
    assert str(handle) == "no dropout seen in training mode, on the CPU or CUDA"


@pytest.mark.filterwarnings("ignore:.*torch.jit.*(deprecated|not supported)")
def test_callers_in_cpp_and_torchscript_are_reached():
    x = torch.randn(2, 5, 16)
    scripted = torch.jit.script(nn.Dropout()) if hasattr(torch.jit, "script") else nn.Dropout()
    with enable() as handle:
        nn.LSTM(16, 16, num_layers=3, dropout=0.5)(x)
        scripted(x)
        nn.TransformerEncoderLayer(16, 2, 32)(x).sum().backward()
    assert handle.served == {"dropout": 2 + 1 + 3, ATTENTION: 1}


def test_handles_nest_close_in_any_order_and_count_for_themselves(monkeypatch):
    monkeypatch.setattr(threading, "active_count", lambda: 1)
    first = enable()
    assert is_ours_now()
    with pytest.raises(KeyError), enable() as second:
        first.close()
        first.close()
        assert is_ours_now()
        assert is_ours_now()
        raise KeyError
    assert not is_ours_now()
    assert not is_registered()
    assert (str(first), str(second)) == ("ours: 1 x dropout", "ours: 2 x dropout")


def test_a_closed_handle_cannot_be_entered_again():
    with enable() as handle:
        pass
    with pytest.raises(RuntimeError, match="is closed"), handle:
        pass


@pytest.mark.parametrize("duplicate", [copy.deepcopy, pickle.dumps])
def test_a_model_that_holds_the_handle_is_told_to_keep_it_outside(duplicate):
    model = nn.Dropout()
    with enable() as model.handle, pytest.raises(TypeError, match="outside the model"):
        duplicate(model)


def test_kernels_that_have_to_stay_give_torchs_own_numbers(monkeypatch):
    def results():
        x = seeded(torch.randn, 2, 3, 9, 8)
        with torch.inference_mode():
            in_inference = functional.dropout(x.clone())
        return functional.dropout(x), functional.dropout2d(x), attend(x), in_inference

    want = results()
    monkeypatch.setattr(threading, "active_count", lambda: 2)
    enable().close()
    assert is_registered()
    assert all(map(torch.equal, results(), want))


def jagged():
    rows = [torch.ones(2, 4), torch.ones(3, 4)]
    return functional.dropout(torch.nested.nested_tensor(rows, layout=torch.jagged)).values()


def jagged_attention():
    rows = [torch.ones(2, 3, 8), torch.ones(4, 3, 8)]
    return attend(torch.nested.nested_tensor(rows, layout=torch.jagged).transpose(1, 2)).values()


def under_vmap():
    return torch.vmap(functional.dropout, randomness="different")(torch.ones(2, 64))


def strided_nested():
    with torch.inference_mode():
        nested = torch.nested.nested_tensor([torch.ones(2, 4), torch.ones(3, 4)])
        return functional.dropout(nested).to_padded_tensor(0)


def under_grad():
    return torch.func.grad(lambda x: functional.dropout(x).sum())(torch.ones(64))


def wrapped():
    return functional.dropout(TwoTensor(torch.ones(64), torch.ones(64))).a


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize(
    ("call", "reason"),
    [
        (lambda: functional.dropout(torch.ones(64, dtype=torch.complex64)), "torch.complex64"),
        (lambda: functional.alpha_dropout(torch.ones(64), training=True), "alpha"),
        (under_grad, "under torch.func"),
        (wrapped, "is a TwoTensor"),
        (strided_nested, "nested"),
        (jagged, "nested"),
        (jagged_attention, "nested"),
        (under_vmap, "under torch.func"),
    ],
)
def test_what_we_cannot_serve_is_torchs_and_says_why(call, reason):
    def outcome():
        try:
            return seeded(call).tolist()
        except RuntimeError as error:
            return str(error)

    want = outcome()
    with enable() as handle:
        got = outcome()
    assert got == want
    assert reason in next(iter(handle.declined))


def mapped(function):
    return torch.vmap(function, randomness="different")


def gradient_of_sum(function):
    return torch.func.grad(lambda x: function(x).sum())


@pytest.mark.parametrize(
    "transform",
    [mapped, gradient_of_sum, lambda f: mapped(gradient_of_sum(f)), torch.func.functionalize],
)
@pytest.mark.parametrize(
    ("name", "function"),
    [
        ("dropout_", lambda x: functional.dropout(x * 1, inplace=True)),
        ("feature_dropout", lambda x: torch.feature_dropout(x, 0.5, train=True)),
        ("alpha_dropout", lambda x: functional.alpha_dropout(x, training=True)),
        (ATTENTION, attend),
    ],
)
def test_under_torch_func_each_call_is_torchs_and_counted_once(transform, name, function):
    x = torch.randn(2, 2, 3, 9, 8)
    want = seeded(transform(function), x)
    with enable() as handle:
        assert torch.equal(seeded(transform(function), x), want)
        assert is_ours_now()
    assert handle.served == {"dropout": 1}
    assert [(key.partition(":")[0], calls) for key, calls in handle.declined.items()] == [(name, 1)]


def test_attention_that_cannot_be_fused_still_has_our_mask():
    x = torch.randn(2, 3, 9, 8, dtype=torch.float64)
    with enable() as handle:
        got = seeded(attend, x)
    torch.testing.assert_close(got, seeded(attend, x, ours.scaled_dot_product_attention))
    assert str(handle).splitlines() == [
        "ours: 1 x dropout",
        f"torch's: 1 x {ATTENTION}: the fused kernel does not take torch.float64",
    ]


def test_without_the_c_extension_torch_is_the_faster():
    _cpu.select("numpy")
    try:
        with enable() as handle:
            assert not is_ours_now()
    finally:
        _cpu.select("")
    assert handle.declined == {"dropout: the C extension is not in use": 1}


@pytest.mark.parametrize(
    "call",
    [
        lambda x: torch.dropout(x, 1.5, True),
        lambda x: torch.feature_dropout(x.flatten(), 0.5, True),
        lambda x: functional.dropout(x[:1].expand(x.shape), inplace=True),
        lambda x: functional.scaled_dot_product_attention(x, x[..., :4], x, dropout_p=0.5),
        lambda x: functional.scaled_dot_product_attention(x, x, x.half(), dropout_p=0.5),
        lambda x: functional.scaled_dot_product_attention(x, x, x, x > 0, 0.5, is_causal=True),
    ],
)
def test_mistakes_get_torchs_own_error(call):
    with pytest.raises(RuntimeError) as without:
        call(torch.ones(2, 3, 8, 8))
    with enable(), pytest.raises(RuntimeError) as within:
        call(torch.ones(2, 3, 8, 8))
    assert str(within.value) == str(without.value)


@pytest.mark.parametrize("cuda", [False, True])
def test_cuda_is_taken_only_on_request(monkeypatch, cuda):
    """On a tensor that only claims to be on a GPU, and passes for a plain one."""
    routes = ours._enable._routes
    monkeypatch.setattr(routes._private, "is_plain", lambda tensor: True)
    monkeypatch.setattr(routes._functions, "drop", lambda x, *args, **kwargs: x)
    with FakeTensorMode(), enable(cuda=cuda) as handle:
        functional.dropout(torch.empty(8, device="cuda"))
    expected = "ours: 1 x dropout"
    if not cuda:
        expected = "torch's: 1 x dropout: CUDA tensors are taken only with enable(cuda=True)"
    assert str(handle) == expected


def test_on_a_gpu(gpu):
    x = torch.ones(64, device="cuda")
    with enable(cuda=True):
        assert torch.equal(seeded(functional.dropout, x).cpu(), seeded(ours.dropout, x.cpu()))


def test_threads_are_served_while_the_switch_goes_on_and_off():
    def step(_):
        x = torch.ones(4, 64, requires_grad=True)
        out = functional.dropout(x)
        out.sum().backward()
        return torch.equal(x.grad, out) and attend(x).isfinite().all()

    with ThreadPoolExecutor(4) as pool:
        with enable() as handle:
            assert all(pool.map(step, range(40)))
        assert handle.served == {"dropout": 40, ATTENTION: 40}

        steps = [pool.submit(step, number) for number in range(200)]
        while not steps[-1].done():
            enable().close()
        assert all(future.result() for future in steps)


def block(x):
    return functional.dropout(attend(functional.dropout(x).sin())).sin()


def selective(x):
    def policy(context, operator, *args, **kwargs):
        saved = operator is torch.ops.aten.sin.default
        return CheckpointPolicy.MUST_SAVE if saved else CheckpointPolicy.PREFER_RECOMPUTE

    def contexts():
        return create_selective_checkpoint_contexts(policy)

    return checkpoint(block, x, use_reentrant=False, context_fn=contexts)


CHECKPOINTS = {
    "reentrant": lambda x: checkpoint(block, x, use_reentrant=True),
    "hooks": lambda x: checkpoint(block, x, use_reentrant=False),
    "nested": lambda x: checkpoint(CHECKPOINTS["hooks"], x, use_reentrant=True),
    "selective": selective,
}


@pytest.mark.parametrize("kind", CHECKPOINTS)
@pytest.mark.parametrize(
    "settings",
    ["on on", "on off", "off on", "on off off", "on off on", "off on off"],
)
def test_a_checkpoint_is_recomputed_as_it_first_ran(kind, settings):
    """Each setting but the last is that of a forward pass. One backward pass then takes all."""

    def gradient(function):
        *forwards, backward = [
            enable if word == "on" else contextlib.nullcontext for word in settings.split()
        ]
        x, loss = seeded(torch.randn, 2, 9, 8, requires_grad=True), 0
        for setting in forwards:
            with setting():
                loss = loss + function(x).sum()
        with backward():
            loss.backward()
        return x.grad

    torch.testing.assert_close(gradient(CHECKPOINTS[kind]), gradient(block))


@pytest.mark.parametrize("kind", CHECKPOINTS)
def test_one_seed_serves_a_run_with_the_switch_and_then_one_without(kind):
    def gradient(function):
        x = seeded(torch.randn, 2, 9, 8, requires_grad=True)
        function(x).sum().backward()
        return x.grad

    for setting in (enable, contextlib.nullcontext, enable):
        with setting():
            torch.testing.assert_close(gradient(CHECKPOINTS[kind]), gradient(block))


@pytest.mark.parametrize("kind", CHECKPOINTS)
@pytest.mark.parametrize(
    "settings", [(enable, contextlib.nullcontext), (contextlib.nullcontext, enable)]
)
# When a backward pass raises inside nested checkpoints, torch 2.11 fails to clean up the inner one.
@pytest.mark.filterwarnings(
    "ignore:Exception ignored in.*_checkpoint_without_reentrant_generator"
    ":pytest.PytestUnraisableExceptionWarning"
)
def test_of_two_waiting_passes_from_one_seed_the_earlier_is_refused(kind, settings):
    def losses(function):
        for setting in settings:
            with setting():
                yield seeded(function, x).sum()

    def gradient(loss):
        x.grad = None
        loss.backward()
        return x.grad

    x = torch.randn(2, 9, 8, requires_grad=True)
    earlier, later = losses(CHECKPOINTS[kind])
    _, later_without_checkpoint = losses(block)
    torch.testing.assert_close(gradient(later), gradient(later_without_checkpoint))
    with pytest.raises(RuntimeError, match="began at one seed"):
        earlier.backward()


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpointed_function_may_turn_the_switch_on_itself(reentrant):
    def function(x):
        x = block(x)
        with enable():
            return block(x)

    x = torch.randn(2, 9, 8, requires_grad=True)
    seeded(checkpoint, function, x, use_reentrant=reentrant).sum().backward()
    torch.testing.assert_close(x.grad, *torch.autograd.grad(seeded(function, x).sum(), x))


def test_a_checkpoint_that_does_not_restore_the_generator_still_runs():
    x = torch.randn(2, 9, 8, requires_grad=True)
    with enable() as handle:
        checkpoint(block, x, use_reentrant=False, preserve_rng_state=False).sum().backward()
    assert handle.declined == {}
