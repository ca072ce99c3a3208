"""Which step a fault is given, and which of several faults is raised."""

import random
import threading
from math import inf, nan

import pytest
import torch
from torch import nn

from trainrig.hooks import NonFiniteError, watch
from trainrig.hooks._watch import event_log

from ..helpers import Fn, Wired, checkpointed, mlp, sequential
from .parts import Switch, caught, caught_at, error_of


@pytest.mark.parametrize("backend", [None, "aot_eager"])
@pytest.mark.parametrize("reentrant", [None, False, True])
@pytest.mark.parametrize("fault", ["forward", "backward"])
def test_step_counts_training_steps_and_not_evaluations(fault, reentrant, backend):
    model, x = checkpointed(mlp(Switch()), reentrant), torch.ones(4, requires_grad=True)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with watch(model) as watcher:
        run = torch.compile(model, backend=backend) if backend else model
        for step in range(6):
            if step == 2:
                watcher.check()
            with torch.no_grad():
                model(x)
            model.body.act.set(fault if step == 3 else None)
            optimizer.zero_grad()
            run(x).sum().backward()
            optimizer.step()
            model.body.act.set(None)
    assert caught_at(watcher) == ("body.act", fault, 3)


@pytest.mark.parametrize("through", ["model", "parts"])
def test_step_counts_calls_if_nothing_is_trained(through):
    model = mlp(Switch())
    with watch(model) as watcher, torch.no_grad():
        for step in range(60):
            model.act.set("forward" if step == 37 else None)
            (model if through == "model" else model.forward)(torch.ones(4))
    error = error_of(watcher)
    assert (error.module, error.step) == ("act", 37)
    assert "step 37" in str(error)


def test_a_gradient_penalty_is_part_of_its_step():
    model, x = mlp(Switch()), torch.ones(4, requires_grad=True)
    with watch(model) as watcher:
        for step in range(4):
            model.act.set("forward" if step == 2 else None)
            output = model(x).sum()
            (slope,) = torch.autograd.grad(output, x, create_graph=True)
            (output + slope.square().sum()).backward()
    assert caught_at(watcher) == ("act", "forward", 2)


def scaled_training(model, sizes, **options):
    optimizer = torch.optim.SGD(model.parameters(), 1e-3, **options)
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**17)
    for size in sizes:
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.float16):
            loss = model(torch.full((1, 4), float(size))).float().sum()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("healthy_steps", [1, 40])
def test_a_step_that_the_scaler_skipped_does_not_hide_a_later_fault(healthy_steps, fused):
    model = sequential(first=nn.Linear(4, 4), last=nn.Linear(4, 4))
    with watch(model) as watcher:
        scaled_training(model, [1] * healthy_steps + [1e6, 1], fused=fused)
    error = error_of(watcher)
    assert (error.module, error.phase, error.step) == ("first", "forward", healthy_steps)
    assert "An earlier fault did not reach the weights" in str(error)
    assert "(backward pass, step 0)" in str(error)


# In float64 every tensor takes a slot of the log, as on an accelerator.
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("backend", [None, "aot_eager"])
def test_generated_runs_against_a_plain_account(backend, dtype, monkeypatch):
    monkeypatch.setattr(event_log, "_SLOTS_PER_POOL", 23)  # so that the log fills at any point
    layers = {name: sequential(fc=nn.Linear(4, 4), switch=Switch()) for name in "abc"}
    model, generator = sequential(**layers).to(dtype), random.Random(0)
    healthy = {name: value.clone() for name, value in model.state_dict().items()}
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    kinds = [None] * 12 + ["skipped"] * 4 + ["data", "forward", "backward", "optimizer"]

    def take_step(kind, layer):
        x = torch.full((4,), nan if kind == "data" else 1.0, dtype=dtype)
        faults = {"skipped": "backward", "backward": "backward", "forward": "forward"}
        layer.switch.set(faults.get(kind))
        optimizer.zero_grad()
        run(x).sum().backward()
        if kind != "skipped":
            optimizer.step()
        if kind == "optimizer":
            layer.fc.bias.data[0] = inf
        layer.switch.set(None)

    step = 0
    with watch(model, health_every=0) as watcher:
        run = torch.compile(model, backend=backend) if backend else model
        for _ in range(60):
            expected, is_settled, previous = None, False, None
            for kind in generator.choices(kinds, k=generator.randint(1, 8)):
                name = generator.choice("abc")
                take_step(kind, layers[name])
                if kind and not is_settled:
                    module = {"data": None, "optimizer": f"{name}.fc"}.get(kind, f"{name}.switch")
                    phase = "backward" if kind == "skipped" else kind
                    # Bad gradients in adjacent steps count as one fault.
                    if not (previous == "skipped" and phase == "backward"):
                        expected = module, phase, step
                    is_settled = kind != "skipped"
                previous = kind
                step += 1
            if expected:
                assert caught_at(watcher) == expected
                model.load_state_dict(healthy)
            watcher.check()


def test_bad_gradient_that_stays_while_others_accumulate():
    model = mlp(Switch())
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with watch(model) as watcher:
        for step in range(12):
            model.act.set("backward" if step == 5 else None)
            model(torch.ones(4)).sum().backward()
            if step % 4 == 3:
                optimizer.step()
                optimizer.zero_grad()
    assert caught_at(watcher) == ("act", "backward", 5)


@pytest.mark.parametrize("value", [nan, inf, -inf])
@pytest.mark.parametrize("pattern", ["*", "net.fc2"])
def test_bad_batch(value, pattern):
    model = Wired(lambda self, ids, batch: self.net(batch["pixels"]), net=mlp(nn.Identity()))
    pixels = torch.ones(3, 4)
    pixels[2, 1] = value
    with watch(model, pattern) as watcher:
        model(torch.arange(3), batch={"pixels": pixels}).sum().backward()
    error = error_of(watcher)
    assert (error.module, error.phase, error.step) == (None, "data", 0)
    assert "in the input batch['pixels'], and then" in str(error)


def test_bad_batch_for_a_part_of_the_model():
    with watch(model := mlp()) as watcher:
        model.forward(torch.full((4,), nan))
    assert caught(watcher) == (None, "data")


def test_bad_batch_that_harms_only_the_gradients():
    model = Wired(lambda self, x, y: (self.net(x) - y).square().nansum(), net=mlp())
    with watch(model) as watcher:
        model(torch.ones(4), torch.tensor([1, nan])).backward()
    assert str(error_of(watcher)).startswith("NaN in the input args[1], and then")


@pytest.mark.parametrize("checks", [False, True])
def test_missing_values_that_the_model_fills_in_are_not_blamed(checks):
    model = Wired(lambda self, x: self.net(x.nan_to_num()), net=mlp(Switch()))
    x = torch.tensor([1, nan, 2, 3])
    with watch(model) as watcher:
        model(x).sum().backward()
        if checks:
            watcher.check()
        model.net.act.set("forward")
        model(x)
    error = error_of(watcher)
    assert (error.module, error.phase) == ("net.act", "forward")
    assert "NaN in the input args[0], which did no harm" in str(error)


def in_threads(*functions):
    errors = []

    def run(function):
        try:
            function()
        except Exception as error:
            errors.append(error)

    threads = [threading.Thread(target=run, args=(function,)) for function in functions]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert errors == []


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("trains", [False, True])
def test_threads_lose_no_fault_and_invent_none(trains, dtype, monkeypatch):
    monkeypatch.setattr(event_log, "_SLOTS_PER_POOL", 16)
    model, alarms = mlp().to(dtype), []

    def serve(bad_call):
        for call in range(150):
            with torch.set_grad_enabled(trains and call != bad_call):
                output = model(torch.full((4,), nan if call == bad_call else 1.0, dtype=dtype))
            if output.requires_grad:
                output.sum().backward()

    def monitor():
        for _ in range(100):
            watcher.check()

    with watch(model, health_every=7) as watcher:
        in_threads(lambda: serve(None), lambda: serve(None), monitor)
        in_threads(lambda: serve(None), lambda: serve(77))
        with pytest.raises(NonFiniteError) as error:
            watcher.check()
        alarms.append(error.value.phase)
    assert alarms == ["data"]


def test_a_thread_that_interrupts_a_call_does_not_spoil_its_sample():
    def interrupt(x):
        if threading.current_thread() is threading.main_thread():
            in_threads(lambda: model(torch.ones(5, 4)))
        return x

    with watch(model := mlp(Fn(interrupt))) as watcher:
        model(torch.ones(4))
    counts = {
        r["module"]: r["count"] for r in watcher.health().records if r["kind"] == "activation"
    }
    assert counts == {"": 2, "fc1": 8, "act": 8, "fc2": 2}
