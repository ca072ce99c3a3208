"""Bad values behind tokens, indices and flags, which are finite whatever they were made of."""

from math import inf, nan

import numpy as np
import pytest
import torch
from torch import nn

from trainrig.hooks import find_nan

from ..helpers import Fn, Wired, mlp

DECISIONS = {
    "argmax": lambda y: y.argmax(-1),
    "argmin": lambda y: y.argmin(-1),
    "max": lambda y: y.max(-1).indices,
    "topk": lambda y: y.topk(1).indices,
    "argsort": lambda y: y.argsort(),
    "gumbel sampling": lambda y: (y - torch.rand_like(y).log().neg().log()).argmax(-1),
    "threshold": lambda y: y.sigmoid() > 0.5,
    "bernoulli by hand": lambda y: torch.rand_like(y) < y.sigmoid(),
    "rounding": lambda y: y.round().long(),
    "bucketize": lambda y: torch.bucketize(y, torch.arange(3.0)),
}
RESULTS = {
    "tensor": lambda chosen: chosen,
    "list": lambda chosen: chosen.tolist(),
    "text": str,
    "accuracy": lambda chosen: (chosen == 0).float().mean().item(),
    "floats": lambda chosen: chosen.float(),
    "with a duration": lambda chosen: (chosen.tolist(), 0.25),
}


@pytest.mark.parametrize("result", RESULTS)
@pytest.mark.parametrize("decide", DECISIONS)
def test_a_decision_on_nan_is_harm(decide, result):
    @torch.no_grad()
    def step():  # which bypasses the model's own forward, as `generate` of a wrapper does
        return RESULTS[result](DECISIONS[decide](model.body(torch.randn(3, 4))))

    model = Wired(None, body=mlp())
    assert find_nan(model, step) is None
    model.body.act = Fn(torch.log)
    found = find_nan(model, step)
    assert (found.op, found.module) == ("log", "body.act")


def test_argmax_of_logits_that_overflowed():
    model = Wired(lambda self, x: (x * 300).exp().argmax(-1))
    assert find_nan(model, lambda: model(torch.tensor([1.0, 2.0]))).op == "exp"


def test_a_decision_in_numpy():
    model = mlp(Fn(torch.log))

    def step():
        return model(torch.randn(3, 4)).detach().numpy().argmax(-1)

    assert find_nan(model, step).reached == "the model's output"
    with pytest.warns(RuntimeWarning, match="log made NaN, and the step returned no floating"):
        assert find_nan(model, lambda: (step(), 0.25)) is None


@pytest.mark.parametrize("leave", [torch.Tensor.tolist, torch.Tensor.numpy])
def test_bad_floats_that_leave_torch_after_the_model(leave):
    model = mlp()
    found = find_nan(model, lambda: leave(model(torch.ones(4)).detach().abs().neg().sqrt()))
    assert (found.op, found.phase) == ("sqrt", "forward")


def test_a_decision_that_reaches_the_loss():
    def quantise(self, x):
        distances = (x.detach() - self.codes.weight.detach()).sqrt().sum(-1)
        return self.codes(distances.argmin())

    model = Wired(quantise, codes=nn.Embedding(5, 4))
    found = find_nan(model, lambda: model(torch.zeros(4)).sum().backward())
    assert (found.op, found.reached) == ("sqrt", "argmin, and through its result the loss")


def test_a_decision_beside_the_loss_is_no_harm():
    def step():
        y = model(torch.randn(3, 4))
        (y.detach() * 0).div(0).argmax()
        y.sum().backward()

    model = mlp()
    assert find_nan(model, step) is None


@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize(
    "loss",
    [
        lambda y, depth: (y[depth > 0] - depth[depth > 0].sum()).sum(),
        lambda y, depth: (y[(valid := depth > 0)] - depth[valid]).sum(),
        lambda y, depth: (y - torch.where(depth > 0, depth, 0)).sum(),
        lambda y, depth: (y - depth.masked_fill(~(depth > 0), 0)).sum(),
        lambda y, depth: y[depth.isfinite()].sum(),
        lambda y, depth: y[depth == depth].sum(),
        lambda y, depth: y[torch.ones_like(depth, dtype=torch.bool)].sum(),
    ],
)
def test_comparisons_that_leave_out_missing_targets(loss, backward):
    model, depth = mlp(), torch.tensor([[1.0, nan], [nan, 2.0]])

    def step():
        value = loss(model(torch.ones(2, 4)), depth)
        return value.backward() if backward else value

    assert find_nan(model, step) is None


LIMITS = torch.tensor([0, 1, inf])


@pytest.mark.parametrize(
    "decide",
    [
        lambda y: y.masked_fill(torch.tensor([True, False]), -inf).argmax(-1),
        lambda y: y.masked_fill(torch.tensor([True, False]), inf).topk(1, largest=False).indices,
        lambda y: torch.bucketize(y, LIMITS),
        lambda y: y.sum() < LIMITS,
        lambda y: np.argmax(y.tolist()),
    ],
)
def test_decisions_on_infinities_that_are_meant(decide):
    model = mlp()
    assert find_nan(model, lambda: decide(model(torch.randn(3, 4)))) is None
