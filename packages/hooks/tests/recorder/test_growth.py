"""The rules for spikes and drift, on generated series and on models."""

import math
import random

import pytest
import torch
from torch import nn

from trainrig.hooks import FlightRecorder, NonFiniteError
from trainrig.hooks._recorder.replay.rows import search_rows
from trainrig.hooks._recorder.signals.growth import DriftRule, Schedule, SpikeRule
from trainrig.hooks._recorder.signals.magnitudes import Magnitude, Place

from ..helpers import Fn, sequential
from .test_recorder import loop, summed

PLACE = Place("output", "layer")


def reported_steps(size_at, steps, dtype):
    """Sample a series as a recorder does, until it overflows."""
    schedule, rule, found = Schedule(), DriftRule(), []
    for step in range(steps):
        if schedule.is_due():
            size = size_at(step)
            if size > torch.finfo(dtype).max:
                break
            if schedule.doubles_record(PLACE, size):
                schedule.hurry()
            if rule.add(step, {PLACE: Magnitude(size, dtype)}):
                found.append(step)
    return found


@pytest.mark.parametrize("seed", range(40))
def test_growth_at_any_rate_is_reported_once_and_in_time(seed):
    choose = random.Random(seed)
    dtype = choose.choice([torch.float16, torch.float32])
    start, duration = choose.randrange(2000), int(10 ** choose.uniform(2.3, 4.7))
    limit = min(torch.finfo(dtype).max, 1.8e19)

    def size_at(step):
        progress = max(step - start, 0) / duration
        return 4 * (limit / 4) ** progress * choose.lognormvariate(0, 0.1)

    (step,) = reported_steps(size_at, start + duration, dtype)
    assert step > start


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize(
    "shape",
    [
        lambda step: 50,
        lambda step: 1 + math.sqrt(step),
        lambda step: 1 + step / 50,
        lambda step: 1500 * step / (step + 500) + 1,
        lambda step: 10 if step < 5000 else 3000,
        lambda step: 200 + 150 * math.sin(step / 700),
    ],
)
def test_noise_jumps_and_growth_that_slows_are_no_drift(shape, seed):
    choose = random.Random(seed)
    size_at = lambda step: shape(step) * choose.lognormvariate(0, 0.3)  # noqa: E731
    assert reported_steps(size_at, 20_000, torch.float16) == []


def test_a_spike_does_not_hide_the_next_and_a_new_level_is_one_spike():
    rule = SpikeRule()
    norms = [1] * 30 + [50] + [1] * 30 + [20] + [1] * 30 + [4.9] + [100] * 50
    assert [step for step, norm in enumerate(norms) if rule.add(norm)] == [30, 61, 93]


@pytest.mark.parametrize("seed", range(30))
def test_the_search_finds_exactly_the_rows_that_fail(seed):
    choose = random.Random(seed)
    count = choose.randrange(12, 70)
    bad = set(choose.sample(range(count), choose.randrange(1, 5)))
    assert search_rows(count, lambda rows: bool(bad & set(rows))) == tuple(sorted(bad))
    assert search_rows(count, lambda rows: {1, 2} <= set(rows)) is None


class Amplified(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, factor):
        ctx.factor = factor
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.factor, None


@pytest.mark.parametrize(
    ("cause", "module", "phase"),
    [
        ("batch", "a", "data"),
        ("weight", "b", "optimizer"),
        ("gradient", "middle", "backward"),
        ("loss", None, "backward"),
    ],
)
def test_a_spike_is_traced_to_where_it_began(cause, module, phase):
    factors = {"batch": 1, "gradient": 1, "loss": 1}
    middle = Fn(lambda x: Amplified.apply(x, factors["gradient"]))
    model = sequential(a=nn.Linear(4, 8), middle=middle, b=nn.Linear(8, 8), c=nn.Linear(8, 2))
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)

    def function(batch):
        loss = model(batch).square().mean() * factors["loss"]
        loss.backward()
        return loss

    recorder = FlightRecorder(model, optimizer, None)
    loop(recorder, optimizer, function, torch.randn(40, 16, 4))
    factors[cause] = 100
    model.b.weight.data *= factors.get("weight", 1)
    recorder.run(function, torch.randn(16, 4) * factors["batch"])
    assert [(i.step, i.kind, i.module, i.phase) for i in recorder.incidents] == [
        (40, "spike", module, phase)
    ]


def test_float16_activations_are_reported_before_they_overflow():
    model = sequential(a=nn.Linear(4, 8), b=nn.Linear(8, 8), norm=nn.LayerNorm(8))
    optimizer = torch.optim.SGD(model.parameters(), 1e-4)
    recorder = FlightRecorder(model, optimizer, None)
    function = torch.autocast("cpu", torch.float16)(summed(model))
    with pytest.raises(NonFiniteError):
        for step in range(1000):
            loop(recorder, optimizer, function, torch.randn(1, 8, 4))
            model.b.weight.data *= 1.05 if step > 50 else 1
    drift, overflow = recorder.incidents
    assert (drift.kind, drift.module) == ("drift", "b")
    assert "overflows float16" in str(drift)
    assert drift.step < overflow.step - 20
    assert overflow.phase == "forward"
    assert f"Drift was reported at step {drift.step}" in str(overflow)
    assert "still good" not in str(overflow)


def test_a_spike_names_its_row():
    model = nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    recorder = FlightRecorder(model, optimizer, None)
    batches = torch.randn(30, 16, 4)
    batches[25, 11] *= 300
    loop(recorder, optimizer, summed(model), batches)
    assert [(i.step, i.kind, i.rows) for i in recorder.incidents] == [(25, "spike", (11,))]


def test_a_layer_that_grows_from_zero_does_not_take_the_blame():
    factor = 1
    last = Fn(lambda x: Amplified.apply(x, factor))
    model = sequential(adapter=nn.Linear(4, 4, bias=False), shift=Fn(lambda x: x - 5), last=last)
    nn.init.zeros_(model.adapter.weight)
    optimizer = torch.optim.Adam(model.parameters(), 1e-3)
    recorder = FlightRecorder(model, optimizer, None)
    loop(recorder, optimizer, summed(model), torch.rand(45, 8, 4))
    factor = 1000
    recorder.run(summed(model), torch.rand(8, 4))
    assert [(i.module, i.phase) for i in recorder.incidents] == [("last", "backward")]
