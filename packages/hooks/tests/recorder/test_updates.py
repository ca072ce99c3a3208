"""Faults in the optimizer's step."""

import copy
import math

import pytest
import torch
from torch import nn

from trainrig.hooks import FlightRecorder, NonFiniteError
from trainrig.hooks._recorder import reporter
from trainrig.hooks._recorder.updates import guard

from ..helpers import assert_identical
from .planted import Net, optimizer_for, step_function, train
from .test_recorder import loop, summed


def damaged_run(folder, value=-1.0, **options):
    """Train for 10 steps, then damage Adam's second moment as a flipped bit might."""
    model = Net()
    optimizer, _ = optimizer_for(model)
    recorder = FlightRecorder(model, optimizer, folder, **options)
    train(model, optimizer, recorder, 10)
    optimizer.state[model.norm.weight]["exp_avg_sq"][3] = value
    return model, optimizer, recorder


def test_adam_s_eps_in_float16_is_undone_with_its_cure(tmp_path):
    model = nn.Linear(3, 1).half()
    before = copy.deepcopy(model.state_dict())
    optimizer = torch.optim.Adam(model.parameters())
    recorder = FlightRecorder(model, optimizer, tmp_path)
    with pytest.raises(NonFiniteError, match=r"cure: .*eps") as raised:
        loop(recorder, optimizer, summed(model), torch.zeros(1, 2, 3).half())
    assert_identical(model.state_dict(), before)
    assert not optimizer.state
    incident = raised.value.incident
    assert incident.replay(model, summed(model)).cure == incident.finding.cure
    assert incident.replay(model, summed(model), optimizer=optimizer).op == incident.finding.op
    assert not optimizer.state


def test_without_a_snapshot_the_update_is_named_and_even_skip_raises(tmp_path):
    model, optimizer, recorder = damaged_run(tmp_path, on_fault="skip")
    with pytest.raises(NonFiniteError, match="weights are ruined") as raised:
        train(model, optimizer, recorder, 20, first=10)
    incident = raised.value.incident
    assert (incident.step, incident.phase, incident.module) == (10, "optimizer", "norm")
    found = incident.replay(model, step_function(model))
    assert (found.module, found.op, found.phase) == ("norm", "weight", "optimizer")
    with pytest.raises(ValueError, match="already ruined"):
        incident.restore(model)


def test_the_run_goes_back_to_its_snapshot_and_on(tmp_path):
    plain = Net()
    plain_optimizer, _ = optimizer_for(plain)
    train(plain, plain_optimizer, None, 8)

    model, optimizer, recorder = damaged_run(tmp_path, on_fault="skip", snapshot_every=4)
    train(model, optimizer, recorder, 12, first=10)
    assert_identical(model.state_dict(), plain.state_dict())
    assert_identical(optimizer.state_dict(), plain_optimizer.state_dict())
    train(model, optimizer, recorder, 20, first=12)
    (incident,) = recorder.incidents
    assert incident.step == 10
    assert "before step 8's update" in str(incident)
    with pytest.raises(ValueError, match="snapshot_every=1"):
        incident.replay(model, step_function(model))
    incident.restore(model)
    assert_identical(model.state_dict(), plain.state_dict())


def test_a_snapshot_at_every_update_names_the_op():
    model, optimizer, recorder = damaged_run(None, snapshot_every=1)
    with pytest.raises(NonFiniteError, match="undone") as raised:
        train(model, optimizer, recorder, 20, first=10)
    incident = raised.value.incident
    assert (incident.step, incident.module, incident.finding.op) == (10, "norm", "sqrt")


def test_a_copy_that_is_itself_bad_gives_way_to_the_snapshot():
    model, optimizer, recorder = damaged_run(None, math.nan, snapshot_every=1, on_fault="skip")
    train(model, optimizer, recorder, 20, first=10)
    assert [incident.step for incident in recorder.incidents] == [10]
    assert all(state["exp_avg_sq"].isfinite().all() for state in optimizer.state.values())


def test_an_inf_in_the_state_that_no_loss_feels_is_reported_once():
    model, optimizer, recorder = damaged_run(None, math.inf, on_fault="skip")
    train(model, optimizer, recorder, 260, first=10)
    (incident,) = recorder.incidents
    assert (incident.phase, incident.module, incident.finding.op) == ("optimizer", "norm", "state")
    assert "any update from that of step 1 on" in str(incident)


@pytest.mark.parametrize("method", ["check", "close"])
def test_the_last_update_of_a_run_is_checked(method):
    model, optimizer, recorder = damaged_run(None)
    train(model, optimizer, recorder, 11, first=10)
    with pytest.raises(NonFiniteError, match="optimizer"):
        getattr(recorder, method)()


def test_too_large_a_model_is_checked_without_a_copy(monkeypatch):
    monkeypatch.setattr(guard, "LARGEST_UNREQUESTED_COPY", 10)
    model = Net("optimizer", at=5)
    optimizer, schedule = optimizer_for(model, "optimizer")
    with pytest.raises(NonFiniteError, match="weights are ruined") as raised:
        train(model, optimizer, FlightRecorder(model, optimizer, None), 6, schedule=schedule)
    assert raised.value.step == 5


def test_a_weight_that_was_always_infinite_is_no_fault():
    model = nn.Sequential(nn.Linear(2, 3), nn.Softmax(-1))
    model[0].bias.data[0] = -math.inf
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with FlightRecorder(model, optimizer, None) as recorder:
        loop(recorder, optimizer, summed(model), torch.ones(5, 2, 2))
    assert recorder.incidents == []


def test_an_update_that_blows_up_the_weights_is_named_and_undone(tmp_path):
    model = Net()
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    recorder = FlightRecorder(model, optimizer, tmp_path)
    train(model, optimizer, recorder, 10)
    before = copy.deepcopy(model.state_dict())
    optimizer.param_groups[0]["lr"] = 1e20
    with pytest.raises(NonFiniteError, match=r"lr went from 0.001 to 1e\+20") as raised:
        train(model, optimizer, recorder, 20, first=10)
    assert_identical(model.state_dict(), before)
    incident = raised.value.incident
    assert (incident.step, incident.phase, incident.finding.op) == (10, "optimizer", "weight")
    assert incident.finding.filename.endswith("planted.py")
    assert incident.replay(model, step_function(model)) == incident.finding
    with pytest.raises(ValueError, match="already ruined"):
        incident.restore(model)


def test_a_copy_of_weights_that_had_already_blown_up_is_not_called_good():
    model = nn.Sequential(nn.Linear(2, 4), nn.Linear(4, 4), nn.Linear(4, 1))
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    recorder = FlightRecorder(model, optimizer, None)
    loop(recorder, optimizer, summed(model), torch.randn(30, 8, 2))
    optimizer.param_groups[0]["lr"] = 1e5
    with pytest.raises(NonFiniteError, match="weights are ruined"):
        loop(recorder, optimizer, summed(model), torch.randn(30, 8, 2))
    assert [incident.kind for incident in recorder.incidents] == ["spike", "nonfinite"]


@pytest.mark.parametrize("snapshot_every", [None, 4])
def test_weights_that_blew_up_unseen_go_back_to_a_snapshot_or_end_the_run(snapshot_every):
    model = Net()
    optimizer, _ = optimizer_for(model)
    recorder = FlightRecorder(
        model, optimizer, None, on_fault="skip", snapshot_every=snapshot_every
    )
    train(model, optimizer, recorder, 10)
    model.stem.weight.data *= 1e20
    if snapshot_every:
        train(model, optimizer, recorder, 20, first=10)
        assert model.stem.weight.abs().max() < 1
    else:
        with pytest.raises(NonFiniteError, match="weights are ruined"):
            train(model, optimizer, recorder, 20, first=10)
    assert [(i.step, i.phase, i.module) for i in recorder.incidents] == [(10, "optimizer", "stem")]


@pytest.mark.parametrize("rate", [math.nan, 1e20])
def test_skipping_gives_up_when_no_update_ever_holds(rate, monkeypatch):
    monkeypatch.setattr(reporter, "MOST_FAULTS_IN_A_ROW", 5)
    model = Net()
    optimizer, _ = optimizer_for(model)
    recorder = FlightRecorder(model, optimizer, None, on_fault="skip")
    train(model, optimizer, recorder, 10)
    optimizer.param_groups[0]["lr"] = rate
    with pytest.raises(NonFiniteError, match="5 faults with no good update"):
        train(model, optimizer, recorder, 30, first=10)
    assert model.stem.weight.abs().max() < 1


def test_skipping_goes_on_while_some_updates_hold(monkeypatch):
    monkeypatch.setattr(reporter, "MOST_FAULTS_IN_A_ROW", 3)
    model = nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    recorder = FlightRecorder(model, optimizer, None, on_fault="skip")
    batches = torch.ones(20, 1, 2)
    batches[::3] = math.nan
    loop(recorder, optimizer, summed(model), batches)
    assert len(recorder.incidents) == 7


@pytest.mark.parametrize("keyword", [False, True])
def test_a_step_inside_a_closure_is_skipped_and_its_settings_are_seen(keyword):
    model = nn.Linear(2, 1)
    optimizer = torch.optim.AdamW(model.parameters())
    recorder = FlightRecorder(model, optimizer, None, on_fault="skip")

    def step(value, rate):
        def closure():
            optimizer.param_groups[0]["lr"] = rate
            optimizer.zero_grad()
            return recorder.run(summed(model), torch.full((1, 2), value))

        optimizer.step(closure=closure) if keyword else optimizer.step(closure)

    step(1.0, 1e-3)
    step(1.0, 1e-3)
    before = copy.deepcopy(model.state_dict())
    step(math.nan, 1e-3)
    step(1.0, math.nan)
    assert_identical(model.state_dict(), before)
    assert [incident.phase for incident in recorder.incidents] == ["data", "optimizer"]


def test_restore_snapshot_by_hand():
    model = Net()
    optimizer, _ = optimizer_for(model)
    recorder = FlightRecorder(model, optimizer, None, snapshot_every=5)
    with pytest.raises(RuntimeError, match="no snapshot"):
        recorder.restore_snapshot()
    train(model, optimizer, recorder, 5)
    kept = copy.deepcopy([model.state_dict(), optimizer.state_dict()])
    train(model, optimizer, recorder, 8, first=5)
    assert recorder.restore_snapshot() == 5
    assert_identical([model.state_dict(), optimizer.state_dict()], kept)


@pytest.mark.parametrize("library", ["contextlib", "trainrig.profiler"])
@pytest.mark.parametrize("ruined_update", [0, 3], ids=["copied", "not copied"])
def test_a_library_around_the_step_is_not_the_line_at_fault(library, ruined_update):
    wrapper = {"__name__": library}
    exec("def call(function): function()", wrapper)
    model = nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    recorder = FlightRecorder(model, optimizer, None)
    with pytest.raises(NonFiniteError) as raised:
        for step in range(5):
            recorder.run(summed(model), torch.ones(3, 2))
            if step == ruined_update:
                model.weight.grad.fill_(torch.nan)
            wrapper["call"](optimizer.step)
    assert (raised.value.phase, raised.value.incident.finding.filename) == ("optimizer", __file__)
