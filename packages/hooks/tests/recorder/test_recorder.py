"""The recorder in a plain loop."""

import copy
import dataclasses
import math
import pickle
import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from trainrig.hooks import FlightRecorder, NonFiniteError, load_incident

from ..helpers import Fn, assert_identical, hook_count, sequential
from .planted import (
    EXPECTED,
    FAULT_STEP,
    Net,
    batch_at,
    mismatches,
    optimizer_for,
    step_function,
    steps_for,
    train,
)

FATAL = ["data", "forward", "backward", "optimizer"]


def summed(model):
    def forward_backward(batch):
        loss = model(batch).float().square().mean()
        loss.backward()
        return loss

    return forward_backward


def loop(recorder, optimizer, function, batches):
    for batch in batches:
        recorder.run(function, batch)
        optimizer.step()
        optimizer.zero_grad()


@pytest.mark.parametrize("fault", EXPECTED)
def test_names_each_planted_fault_and_its_file_replays(fault, tmp_path, caplog):
    model = Net(fault)
    optimizer, schedule = optimizer_for(model, fault)
    with FlightRecorder(model, optimizer, tmp_path, on_fault="skip") as recorder:
        train(model, optimizer, recorder, steps_for(fault), fault, schedule)
    assert not mismatches(recorder.incidents, fault)
    assert all(weight.isfinite().all() for weight in model.parameters())
    (incident,) = recorder.incidents
    assert caplog.messages == [str(incident)]
    assert len(str(incident).splitlines()) < 15

    loaded = load_incident(incident.path)
    assert loaded == incident
    fresh = Net(fault)
    before = copy.deepcopy(fresh.state_dict())
    found = loaded.replay(fresh, step_function(fresh))
    assert (found.module, found.op, found.phase, found.lineno) == tuple(
        getattr(incident.finding, name) for name in ("module", "op", "phase", "lineno")
    )
    assert_identical(fresh.state_dict(), before)


@pytest.mark.parametrize("fault", FATAL)
def test_raises_with_the_weights_and_state_from_before_the_step(fault, tmp_path):
    plain = Net(fault)
    plain_optimizer, _ = optimizer_for(plain)
    train(plain, plain_optimizer, None, FAULT_STEP)

    model = Net(fault)
    optimizer, schedule = optimizer_for(model, fault)
    recorder = FlightRecorder(model, optimizer, tmp_path)
    with pytest.raises(NonFiniteError) as raised:
        train(model, optimizer, recorder, steps_for(fault), fault, schedule)
    error = pickle.loads(pickle.dumps(raised.value))
    assert error.incident == recorder.incidents[0]
    assert (error.step, error.phase, str(error)) == (FAULT_STEP, fault, str(error.incident))
    assert "weights are still good" in str(error)
    assert_identical(model.state_dict(), plain.state_dict())
    assert_identical(optimizer.state_dict()["state"], plain_optimizer.state_dict()["state"])

    resumed = Net()
    resumed_optimizer, _ = optimizer_for(resumed)
    error.incident.restore(resumed, resumed_optimizer)
    assert_identical(resumed.state_dict(), plain.state_dict())
    assert_identical(resumed_optimizer.state_dict()["state"], plain_optimizer.state_dict()["state"])


@pytest.mark.parametrize("fault", [None, "spike", "drift"])
def test_a_run_that_goes_on_is_bit_identical(fault):
    results = []
    for recorded in False, True:
        model = Net(fault)
        optimizer, _ = optimizer_for(model)
        recorder = FlightRecorder(model, optimizer, None, snapshot_every=7) if recorded else None
        train(model, optimizer, recorder, steps_for(fault))
        results.append([model.state_dict(), torch.get_rng_state()])
    assert len(recorder.incidents) == bool(fault)
    assert_identical(*results)


@pytest.mark.parametrize("seed", range(12))
def test_skipping_equals_a_loop_that_leaves_out_each_bad_window(seed):
    """With batch norm, accumulation, clipping and a scaler, in generated combinations."""
    choose = random.Random(seed)
    accumulate, scaled = choose.choice([1, 2, 3]), choose.random() < 0.5
    batches = list(torch.randn(18, 5, 4))
    bad = set(choose.sample(range(18), 3))
    for index in bad:
        batches[index][choose.randrange(5), 0] = choose.choice([math.nan, math.inf])

    def run(recorded):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 1))
        optimizer = torch.optim.AdamW(model.parameters(), 0.01, fused=seed % 2 == 1)
        scaler = torch.amp.GradScaler("cpu", init_scale=1024, enabled=scaled)

        def function(batch):
            loss = model(batch).square().mean()
            scaler.scale(loss).backward()
            return loss

        recorder = FlightRecorder(model, optimizer, None, scaler=scaler, on_fault="skip")
        if not recorded:
            recorder.close()
        for first in range(0, 18, accumulate):
            window = range(first, first + accumulate)
            for index in window:
                if recorded:
                    recorder.run(function, batches[index])
                elif index not in bad:
                    function(batches[index])
            if recorded or not bad & set(window):
                scaler.unscale_(optimizer)
                nn.utils.clip_grad_norm_(model.parameters(), 1.0)
                nn.utils.clip_grad_value_(model.parameters(), 0.1)
                scaler.step(optimizer)
                scaler.update()
            optimizer.zero_grad()
        return model.state_dict(), [incident.step for incident in recorder.incidents]

    state, steps = run(recorded=True)
    assert steps == sorted(bad)
    assert_identical(state, run(recorded=False)[0])


def test_a_loop_that_skips_bad_steps_itself_loses_no_good_one():
    model = nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    recorder = FlightRecorder(model, optimizer, None, on_fault="skip")
    for value in 1, math.nan, 1:
        if recorder.run(summed(model), torch.full((1, 2), float(value))).isfinite():
            assert model.weight.grad is not None
            optimizer.step()
            optimizer.zero_grad()


def test_an_overflow_in_accumulated_gradients_takes_the_whole_window(tmp_path):
    model = nn.Linear(2, 1, bias=False).half()
    model.weight.data.fill_(0.1)

    def function(batch):
        loss = model(batch).sum()
        loss.backward()
        return loss

    recorder = FlightRecorder(model, torch.optim.SGD(model.parameters(), 0.1), tmp_path)
    recorder.run(function, torch.full((1, 2), 4e4).half())
    with pytest.raises(NonFiniteError, match="all 2 steps") as raised:
        recorder.run(function, torch.full((1, 2), 4e4).half())
    incident = raised.value.incident
    assert (incident.phase, incident.recurrence) == ("backward", "repeats")
    assert incident.replay(model, function).op == incident.finding.op


@pytest.mark.parametrize("unscale_inside", [False, True])
def test_a_scaler_s_own_skips_are_no_incident_and_hide_no_fault(unscale_inside):
    def run(recorded):
        model = Net()
        optimizer, _ = optimizer_for(model)
        scaler = torch.amp.GradScaler("cpu", init_scale=2.0**20, growth_interval=5)
        recorder = FlightRecorder(model, optimizer, None, scaler=scaler, on_fault="skip")

        def function(batch):
            with torch.autocast("cpu", torch.float16):
                loss = model(**batch)["loss"]
            scaler.scale(loss).backward()
            if unscale_inside:
                scaler.unscale_(optimizer)
            return loss

        for step in range(FAULT_STEP + 3):
            batch = batch_at(step, "backward")
            recorder.run(function, batch) if recorded else function(batch)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
        return recorder, model.state_dict(), scaler.state_dict()

    recorder, *state = run(recorded=True)
    assert not mismatches(recorder.incidents, "backward")
    norms = [record["grad_norm"] for record in recorder.history]
    assert sum(not math.isfinite(norm) for norm in norms) > 5
    assert all(0.1 < norm < 100 for norm in norms if math.isfinite(norm))  # so they are unscaled
    assert_identical(state, list(run(recorded=False)[1:]))


def test_autocast_around_run_is_part_of_the_replay(tmp_path):
    model = nn.Linear(2, 2)
    recorder = FlightRecorder(model, torch.optim.SGD(model.parameters(), 0.1), tmp_path)
    with pytest.raises(NonFiniteError) as raised, torch.autocast("cpu", torch.float16):
        recorder.run(summed(model), torch.full((1, 2), 1e6))
    assert raised.value.incident.replay(model, summed(model)).op == "_to_copy"


@pytest.mark.parametrize("source", ["torch", "python", "numpy"])
def test_a_fault_that_depends_on_a_random_number_repeats(source, tmp_path):
    draw = {
        "torch": lambda: float(torch.rand(())),
        "python": random.random,
        "numpy": np.random.rand,
    }
    model = sequential(fc=nn.Linear(2, 2), noise=Fn(lambda x: x / int(draw[source]() > 0.05)))
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    recorder = FlightRecorder(model, optimizer, tmp_path)
    with pytest.raises(NonFiniteError) as raised:
        loop(recorder, optimizer, summed(model), torch.ones(500, 2, 2))
    incident = load_incident(raised.value.incident.path)
    assert (incident.module, incident.recurrence, incident.rows) == ("noise", "repeats", None)
    assert incident.replay(model, summed(model)).module == "noise"


def test_the_step_may_consume_its_batch():
    model = Net()

    def function(batch):
        x = batch.pop("x")
        loss = model(x.clone(), **batch)["loss"]
        loss.backward()
        x.fill_(1)
        return loss

    recorder = FlightRecorder(model, optimizer_for(model)[0], None, on_fault="skip")
    recorder.step = FAULT_STEP
    recorder.run(function, batch_at(FAULT_STEP, "forward"))
    assert not mismatches(recorder.incidents, "forward")


def test_a_running_variance_that_overflows_behind_a_finite_loss():
    model = sequential(fc=nn.Linear(2, 2), norm=nn.BatchNorm1d(2))
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    recorder = FlightRecorder(model, optimizer, None, on_fault="skip")
    batches = torch.randn(9, 8, 2)
    batches[5, 3] *= 1e21
    loop(recorder, optimizer, summed(model), batches)
    assert [(i.step, i.module, i.phase) for i in recorder.incidents] == [(5, "norm", "forward")]
    assert model.norm.running_var.isfinite().all()


def test_an_overflow_that_zeroes_every_gradient():
    norm = Fn(lambda x: x * x.square().mean(-1, keepdim=True).rsqrt())
    model = sequential(fc=nn.Linear(2, 2), norm=norm)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    recorder = FlightRecorder(model, optimizer, None)
    with pytest.raises(NonFiniteError, match="every gradient zero") as raised:
        loop(recorder, optimizer, summed(model), torch.full((1, 4, 2), 1e24))
    assert raised.value.module == "norm"


def test_gradients_that_are_rightly_zero_are_seldom_replayed():
    model, calls = sequential(fc=nn.Linear(2, 2), hinge=Fn(lambda x: (x - 100).relu())), []
    model.register_forward_pre_hook(lambda *call: calls.append(None))
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    recorder = FlightRecorder(model, optimizer, None)
    loop(recorder, optimizer, summed(model), torch.ones(100, 4, 2))
    assert (recorder.incidents, len(calls)) == ([], 104)


@dataclasses.dataclass
class Sentences:
    tokens: object


@pytest.mark.parametrize(
    ("wrap", "unwrap"),
    [
        (lambda packed: [packed], lambda batch: batch[0]),
        (lambda packed: {"tokens": packed}, lambda batch: batch["tokens"]),
        (Sentences, lambda batch: batch.tokens),
    ],
    ids=["list", "dict", "dataclass"],
)
def test_a_packed_sequence_has_no_rows(wrap, unwrap):
    model = nn.LSTM(2, 2)
    packed = nn.utils.rnn.pack_sequence([torch.ones(3, 2), torch.full((2, 2), math.nan)])
    recorder = FlightRecorder(model, torch.optim.SGD(model.parameters(), 0.1), None)
    with pytest.raises(NonFiniteError) as raised:
        recorder.run(summed(lambda batch: model(unwrap(batch))[1][0]), wrap(packed))
    assert (raised.value.phase, raised.value.incident.rows) == ("data", None)


def test_a_fault_that_does_not_repeat_is_transient():
    model = sequential(a=nn.Linear(2, 2), b=nn.Linear(2, 2))
    factors = iter([math.inf])
    model.a.weight.register_hook(lambda gradient: gradient * next(factors, 1))
    recorder = FlightRecorder(model, torch.optim.SGD(model.parameters(), 0.1), None)
    with pytest.raises(NonFiniteError, match=r"transient.*hardware") as raised:
        recorder.run(summed(model), torch.ones(2, 2))
    incident = raised.value.incident
    assert (incident.finding, incident.module, incident.phase) == (None, "a", "backward")


@pytest.mark.parametrize("on_fault", ["raise", "skip"])
def test_a_check_that_raises_on_a_nan_is_an_incident(on_fault):
    model = sequential(fc=nn.Linear(2, 2), root=Fn(lambda x: (x * 0 - 1).sqrt()))
    function = lambda batch: torch.distributions.Normal(model(batch), 1, validate_args=True)  # noqa: E731
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    recorder = FlightRecorder(model, optimizer, None, on_fault=on_fault)
    if on_fault == "skip":
        assert recorder.run(function, torch.ones(2, 2)).isnan()
    else:
        with pytest.raises(NonFiniteError, match="raise ValueError"):
            recorder.run(function, torch.ones(2, 2))
    assert [(incident.module, incident.finding.op) for incident in recorder.incidents] == [
        ("root", "sqrt")
    ]


def test_other_errors_pass_through_and_leave_no_hooks():
    model = nn.Linear(2, 2)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    recorder = FlightRecorder(model, optimizer, None, on_fault="skip")
    for _ in range(3):  # one of which is sampled
        with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
            recorder.run(summed(model), torch.ones(2, 3))
        assert hook_count(model) == 0
    assert recorder.incidents == []


def test_a_replay_that_fails_costs_neither_the_incident_nor_the_weights():
    model, calls = nn.Linear(2, 2), []

    def function(batch):
        calls.append(None)
        if len(calls) > 1:
            raise torch.OutOfMemoryError("no room")
        return summed(model)(batch)

    recorder = FlightRecorder(model, torch.optim.SGD(model.parameters(), 0.1), None)
    with pytest.raises(NonFiniteError, match="replay failed, with OutOfMemoryError: no room"):
        recorder.run(function, torch.full((2, 2), math.nan))
    assert model.weight.grad is None


def test_finite_gradients_whose_norm_overflows_are_not_called_nan():
    model = nn.Linear(2, 1, bias=False)

    def function(batch):
        loss = model(batch).sum()
        loss.backward()
        return loss

    recorder = FlightRecorder(model, torch.optim.SGD(model.parameters(), 0.1), None)
    recorder.run(function, torch.tensor([[3e20, 4e20]]))
    assert recorder.history[0]["grad_norm"] == pytest.approx(5e20)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_sparse_gradients_and_two_optimizers(reentrant):
    model = nn.ModuleDict({"table": nn.Embedding(9, 4, sparse=True), "body": nn.Linear(4, 4)})
    optimizers = [
        torch.optim.SparseAdam(list(model.table.parameters())),
        torch.optim.Adam(model.body.parameters()),
    ]

    def function(batch):
        hidden = checkpoint(model.body, model.table(batch), use_reentrant=reentrant)
        loss = (hidden / batch[:, None]).square().mean()
        loss.backward()
        return {"loss": loss}

    recorder = FlightRecorder(model, optimizers, None, on_fault="skip")
    for rows in [1, 2, 3, 4], [5, 6, 7, 8], [1, 2, 0, 4], [1, 2, 3, 4]:
        recorder.run(function, torch.tensor(rows))
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    assert [(i.step, i.finding.op, i.rows) for i in recorder.incidents] == [(2, "div", (2,))]
    assert all(weight.isfinite().all() for weight in model.parameters())


def test_history_has_the_true_loss_and_norm():
    model = Net()
    optimizer, _ = optimizer_for(model)
    recorder = FlightRecorder(model, optimizer, None)
    loss = recorder.run(step_function(model), batch_at(0))
    norm = torch.cat([weight.grad.flatten() for weight in model.parameters()]).norm()
    assert recorder.history == [
        {"step": 0, "steps": 1, "loss": loss.item(), "grad_norm": pytest.approx(norm.item())}
    ]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_the_norm_covers_gradients_of_each_size_and_layout(dtype):
    torch.manual_seed(0)
    values = [torch.randn(shape) for shape in [(), (0,), (7,), (20_000,), (5, 3), (400, 400)]]
    values.append(torch.randn(8, 8, 64, 64).to(memory_format=torch.channels_last))
    model = nn.ParameterList(value.to(dtype) for value in values)
    recorder = FlightRecorder(model, torch.optim.SGD(model.parameters(), 0.1), None)

    def half_squares(batch):
        loss = sum(weight.float().square().sum() for weight in model) / 2
        loss.backward()
        return loss

    with torch.autocast("cpu", torch.bfloat16):
        recorder.run(half_squares, None)
    expected = math.hypot(*(weight.grad.double().norm() for weight in model))
    tolerance = 1e-2 if dtype is torch.bfloat16 else 1e-5
    assert recorder.history[0]["grad_norm"] == pytest.approx(expected, rel=tolerance)


def test_a_healthy_step_waits_for_the_device_once(monkeypatch):
    reads = []

    class CountReads(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if func is torch.ops.aten._local_scalar_dense.default:
                reads.append("item")
            return func(*args, **kwargs or {})

    model = Net()
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    recorder = FlightRecorder(model, optimizer, None)
    train(model, optimizer, recorder, 1)
    tolist = torch.Tensor.tolist
    monkeypatch.setattr(torch.Tensor, "tolist", lambda self: reads.append("list") or tolist(self))
    with CountReads():
        train(model, optimizer, recorder, 41, first=1)
    assert reads == ["list"] * 40


def test_misuse_is_named(tmp_path):
    model = nn.Linear(2, 2)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    (tmp_path / "file").touch()
    for error, text, arguments, options in [
        (ValueError, "on_fault", (model, optimizer), {"on_fault": "ignore"}),
        (ValueError, "snapshot_every", (model, optimizer), {"snapshot_every": 0}),
        (ValueError, "max_bytes", (model, optimizer), {"max_bytes": 0}),
        (ValueError, "an optimizer", (model, None), {}),
        (TypeError, "nn.Module", (optimizer, model), {}),
        (TypeError, "Optimizer", (model, "adam"), {}),
        (TypeError, "GradScaler", (model, optimizer), {"scaler": 1024}),
        (OSError, "not a folder", (model, optimizer, tmp_path / "file" / "below"), {}),
    ]:
        with pytest.raises(error, match=text):
            FlightRecorder(*arguments, **options)
    with pytest.raises(TypeError, match="Trainer of transformers or Lightning"):
        FlightRecorder.for_trainer(model, None)

    recorder, x = FlightRecorder(model, optimizer, None), torch.ones(2)
    with pytest.raises(TypeError, match="not its result"):
        recorder.run(torch.ones(()), x)
    with pytest.raises(TypeError, match="return its loss"):
        recorder.run(lambda batch: None, x)
    with pytest.raises(TypeError, match=r"after recorder\.run"):
        recorder.run(lambda batch: optimizer.step(), x)
    recorder.run(lambda batch: model(batch).sum(), x).backward()
    with pytest.warns(RuntimeWarning, match="saw no gradients"):
        optimizer.step()
    recorder.close()
    assert not optimizer._optimizer_step_pre_hooks
    with pytest.raises(RuntimeError, match="closed"):
        recorder.run(summed(model), x)
