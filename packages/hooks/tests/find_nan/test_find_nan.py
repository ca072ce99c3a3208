import copy
import random
from math import inf, nan

import numpy as np
import pytest
import torch
from torch import nn

from trainrig.hooks import compare, find_nan, watch

from .. import faults
from ..helpers import Fn, Wired, assert_identical, hook_count, mlp, script, sequential


@pytest.mark.parametrize("name", faults.FAULTS)
def test_names_the_root_of_a_planted_fault(name):
    fault = faults.FAULTS[name]
    found = find_nan(*fault.build())
    assert (found.op, found.phase, found.module) == (fault.op, fault.phase, fault.module), found
    assert (found.filename, found.lineno) == (faults.__file__, fault.lineno), found


@pytest.mark.parametrize("name", faults.HEALTHY)
def test_values_that_are_masked_away_raise_no_alarm(name):
    assert find_nan(*faults.HEALTHY[name]()) is None


def test_chain_runs_from_the_first_inf_to_the_nan():
    found = find_nan(*faults.FAULTS["softmax_without_max"].build())
    assert [(link.op, link.value) for link in found.chain] == [("exp", "Inf"), ("div", "NaN")]
    text = str(found)
    assert "e = (x * 200).exp()" in text
    assert text.endswith(f"reached the loss\ncure: {found.cure}")
    assert len(text.splitlines()) <= 8


@pytest.mark.parametrize("name", ["fully_masked_row", "left_padding_under_a_causal_mask"])
def test_says_that_a_row_is_fully_masked(name):
    found = find_nan(*faults.FAULTS[name].build())
    assert found.chain[-1].op == "_softmax"
    assert "fully masked" in str(found)


@pytest.mark.parametrize("value", [nan, inf, -inf])
def test_bad_input(value):
    model, x = mlp(nn.GELU()), torch.randn(3, 4)
    x[1, 2] = value
    found = find_nan(model, lambda: model(x).sum().backward())
    assert (found.op, found.module, found.phase) == ("input", "fc1", "data")
    assert "1 of 12 values in an input of shape (3, 4)" in str(found)


@pytest.mark.parametrize(
    ("loss", "op"),
    [
        (lambda y: -((p := (y * 1e4).softmax(-1)) * p.log()).sum(), "log"),
        (lambda y: -(y * 0).log().sum(), "log"),
        (lambda y: ((y.abs() + 2).half() * -6e4).float().square().sum(), "mul"),
    ],
)
def test_minus_inf_in_the_loss_goes_before_what_it_does_to_the_backward_pass(loss, op):
    model = mlp()
    found = find_nan(model, lambda: loss(model(torch.randn(3, 4))).backward())
    assert (found.op, found.phase, found.reached) == (op, "forward", "the loss")


@pytest.mark.parametrize(
    ("fn", "op"),
    [
        (lambda x: x.relu().log(), "log"),
        (lambda x: x.relu().log() / x.relu(), "log"),
        (lambda x: x.masked_fill(torch.arange(3)[:, None] == 0, -inf).softmax(-1), "masked_fill"),
    ],
)
def test_minus_inf_that_became_nan_goes_before_a_later_fault(fn, op):
    model = mlp(Fn(fn))
    found = find_nan(model, lambda: (model(torch.randn(3, 4)) / torch.zeros(2)).sum().backward())
    assert (found.op, found.module) == (op, "act")


def test_backward_from_a_given_gradient():
    def step():
        fn(model(torch.randn(3, 4))).backward(torch.ones(3, 2))

    model, fn = mlp(), lambda y: (-y.abs()).log()  # whose gradient is finite
    assert find_nan(model, step).op == "log"
    fn = lambda y: y.masked_fill(torch.tensor([True, False]), -inf)  # noqa: E731
    assert find_nan(model, step) is None


def test_gradients_from_autograd_grad():
    def step():
        torch.autograd.grad(model(torch.randn(4)).sum(), list(model.parameters()))

    model = mlp()
    assert find_nan(model, step) is None
    model = mlp(Fn(lambda x: (x * 0).sqrt()))
    found = find_nan(model, step)
    assert (found.op, found.phase, found.module) == ("sqrt", "backward", "act")
    assert hook_count(model) == 0


def test_a_gradient_inside_the_forward_pass_may_be_masked():
    def slope(x):
        z = (x.detach() * torch.arange(8)).abs().requires_grad_()
        (gradient,) = torch.autograd.grad(z.sqrt().sum(), z, create_graph=True)
        return x[1:].sum() + gradient.detach().clamp(max=1)

    model = mlp(Fn(slope))
    assert find_nan(model, lambda: model(torch.randn(4)).sum().backward()) is None


@pytest.mark.parametrize("raises", [False, True])
@pytest.mark.parametrize("test", [torch.isnan, lambda x: not x.isfinite(), lambda x: x != x])
def test_step_that_gives_up_on_a_bad_loss(test, raises):
    class DivergedError(Exception):
        pass

    def step():
        loss = (-model(torch.randn(4)).abs()).log().sum()
        if not test(loss):
            loss.backward()
        elif raises:
            raise DivergedError

    model = mlp()
    assert find_nan(model, step).op == "log"


@pytest.mark.parametrize("backward", [False, True])
def test_step_that_checks_a_watch(backward):
    def step():
        loss = model(torch.randn(3, 4)).sum()
        if backward:
            loss.backward()
        watcher.check()

    with watch(model := mlp(Fn(torch.log))) as watcher:
        found = find_nan(model, step)
    assert (found.op, found.module) == ("log", "act")
    assert "then the step raised NonFiniteError" in found.reached


def test_restores_weights_that_the_step_rebinds():
    def step():
        model(torch.randn(4)).sum().backward()
        for weight in model.parameters():
            weight.data = weight.data - weight.grad

    model = mlp()
    before = copy.deepcopy(model.state_dict())
    assert find_nan(model, step) is None
    assert_identical(model.state_dict(), before)


@pytest.mark.parametrize("start", ["short", "none", "absent"])
def test_a_cache_in_a_buffer_stays_in_step_with_its_length(start):
    def grow(self, x):
        if len(x) > self.length:
            self.length = len(x)
            self.register_buffer("table", torch.arange(len(x)), persistent=False)
        return x + self.table

    model, x = Wired(grow), torch.ones(4)
    model.length = 0
    if start == "short":
        model(x[:2])
    elif start == "none":
        model.register_buffer("table", None)
    before = model.length, dict(model.named_buffers())
    assert find_nan(model, lambda: model(x)) is None
    assert compare(model, copy.deepcopy(model), x).culprit is None
    assert_identical((model.length, dict(model.named_buffers())), before)
    assert model(x).tolist() == [1, 2, 3, 4]


def test_bad_input_made_inside_the_step():
    model = mlp()
    found = find_nan(model, lambda: model(torch.from_numpy(np.full(4, nan, "f"))).sum().backward())
    assert found.op == "input"


def test_bad_weight_and_buffer():
    model = mlp(nn.BatchNorm1d(8)).eval()

    def step():
        model(torch.randn(3, 4)).sum().backward()

    model.fc2.weight.data[0, 0] = nan
    found = find_nan(model, step)
    assert (found.op, found.module) == ("weight", "fc2")
    assert "fc2.weight" in str(found)
    model.act.running_var[3] = nan
    found = find_nan(model, step)
    assert (found.op, found.module) == ("buffer", "act")
    assert "act.running_var" in str(found)


def test_bad_embedding_row_counts_only_when_it_is_used():
    model = nn.Embedding(5, 2)
    model.weight.data[4] = nan
    assert find_nan(model, lambda: model(torch.tensor([0, 3])).sum().backward()) is None
    assert find_nan(model, lambda: model(torch.tensor([0, 4])).sum().backward()).op == "weight"


def test_poisoned_statistics_count_though_the_loss_is_finite():
    model = nn.BatchNorm1d(2)
    found = find_nan(model, lambda: model(torch.randn(4, 2) * 1e25).sum().backward())
    assert (found.op, found.reached) == ("native_batch_norm", "running_var")


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("result", [lambda y: y, lambda y: y.sum().item(), lambda y: None])
def test_forward_only_steps(mode, result):
    model = mlp(Fn(torch.log))
    found = find_nan(model, mode()(lambda: result(model(torch.randn(3, 4)))))
    assert (found.op, found.module) == ("log", "act")


def test_restores_everything_and_repeats_the_same_step():
    model = sequential(fc=nn.Linear(4, 8), norm=nn.BatchNorm1d(8), drop=nn.Dropout())
    optimizer = torch.optim.Adam(model.parameters())
    x = torch.randn(5, 4, requires_grad=True)
    losses = []

    def step():
        loss = model(x).square().mean() * random.random() * np.random.rand()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())

    def state():
        gradients = [tensor.grad for tensor in (x, *model.parameters())]
        return copy.deepcopy((model.state_dict(), optimizer.state_dict()["state"], gradients))

    step()
    before, gradient = state(), model.fc.weight.grad
    assert find_nan(model, step) is None
    assert_identical(state(), before)
    assert model.fc.weight.grad is gradient
    assert hook_count(model) == 0
    step()
    assert losses[1] == losses[2]


def test_sees_gradients_that_the_step_clears():
    model = mlp(Fn(lambda x: (x * 0).sqrt()))

    def step():
        model(torch.randn(4)).sum().backward()
        model.zero_grad()

    assert find_nan(model, step).reached == "the gradient of fc1.weight"


def test_fault_in_code_that_rescales_gradients():
    model = mlp()

    def step():
        (model(torch.randn(4)).sum() * 0).backward()
        model.fc1.bias.grad /= model.fc1.bias.grad.norm()

    found = find_nan(model, step)
    assert (found.op, found.reached) == ("div_", "the gradient of fc1.bias")


def test_per_sample_gradients():
    model = mlp(Fn(torch.sqrt))
    per_sample = torch.vmap(torch.func.grad(lambda x: model(x).sum()))
    assert find_nan(model, lambda: per_sample(torch.randn(3, 4))).op == "sqrt"


def test_fault_in_the_optimizer():
    model = mlp().half()
    optimizer = torch.optim.Adam(model.parameters())  # its epsilon is 0 in float16

    def step():
        (model(torch.randn(4).half()).sum() * 1e-4).backward()
        optimizer.step()

    found = find_nan(model, step)
    assert (found.op, found.module) == ("addcdiv_", None)
    assert all(p.isfinite().all() for p in model.parameters())


def test_stale_bad_gradients_are_ignored_and_kept():
    model = mlp()
    model.fc1.bias.grad = torch.full((8,), nan)
    with pytest.warns(RuntimeWarning, match="accumulated before the step were already NaN"):
        assert find_nan(model, lambda: model(torch.randn(4)).sum().backward()) is None
    assert model.fc1.bias.grad.isnan().all()


@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
def test_unrelated_errors_propagate(error):
    model, step = faults.HEALTHY["causal_masks"]()
    random_state = torch.get_rng_state()

    def failing():
        step()
        raise error(torch.rand(1))

    with pytest.raises(error):
        find_nan(model, failing)
    assert hook_count(model) == 0
    assert model.head.weight.grad is None
    assert_identical(torch.get_rng_state(), random_state)


def test_sparse_and_complex_tensors():
    model = nn.Embedding(4, 4, sparse=True)
    index = torch.tensor([1, 2])
    assert (
        find_nan(model, lambda: torch.fft.fft(model(index)).conj().abs().sum().backward()) is None
    )
    assert find_nan(model, lambda: (torch.fft.fft(model(index)) / 0).abs().sum()).op == "div"
    assert find_nan(model, lambda: (model(index) * 0).sqrt().sum().backward()).op == "sqrt"


@pytest.mark.filterwarnings("ignore:find_nan found nothing, but compiled")
@pytest.mark.parametrize("wrap", [script, lambda m: torch.compile(m, backend="eager")])
def test_scripted_and_compiled_models(wrap):
    model = wrap(mlp())
    x = torch.randn(4)
    model(x)
    assert find_nan(model, lambda: model(x).sum().backward()) is None
    assert find_nan(model, lambda: model(x * 1e30 * 1e30).sum().backward()).op == "mul"


def test_bad_arguments():
    model = mlp()
    with pytest.raises(TypeError, match=r"expected a function of \(\)"):
        find_nan(model, model(torch.ones(4)))
    with pytest.raises(TypeError, match=r"torch\.nn\.Module"):
        find_nan(lambda: None, model)
    with pytest.raises(ValueError, match="nothing to judge"):
        find_nan(model, lambda: None)


def test_chain_shows_an_inf_that_turned_finite_on_the_way():
    found = find_nan(*faults.FAULTS["float16_norm_overflow_that_zeroes_a_row"].build())
    links = [(link.op, link.value) for link in found.chain]
    assert links == [("pow", "Inf"), ("rsqrt", "0"), ("div", "NaN")]


def test_infinite_input_that_turns_finite():
    model, x = Fn(lambda x: (1 / x).log()), torch.tensor([1, inf])
    assert find_nan(model, lambda: model(x).sum()).op == "input"


@pytest.mark.parametrize(
    "zeros",
    [
        lambda big: (1 / big).zero_(),
        lambda big: big.nan_to_num(posinf=0),
        lambda big: 1 / torch.full_like(big, inf),
        lambda big: torch.full_like(big, -inf).exp(),
        lambda big: 1 - big.tanh(),
    ],
    ids=["overwritten", "handled", "written out", "mask", "as for any large number"],
)
def test_zeros_that_are_not_the_doing_of_an_overflow(zeros):
    model = Fn(lambda x: zeros(x.exp()).log())
    assert find_nan(model, lambda: model(torch.full((3,), 200.0)).sum()).op == "log"


@pytest.mark.parametrize("leave", [torch.Tensor.tolist, lambda x: x.numpy().copy()])
def test_values_that_leave_torch_and_come_back_show_as_an_input(leave):
    model = Fn(lambda x: x * torch.as_tensor(leave(x.exp())))
    assert find_nan(model, lambda: model(torch.full((3,), 200.0)).sum()).op == "input"
