"""What is stored, and what becomes of the folder."""

import collections
import copy
import dataclasses
import enum
import io
import math
import random
import threading
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

from trainrig.hooks import FlightRecorder, NonFiniteError, load_incident
from trainrig.hooks._recorder.incidents import history
from trainrig.hooks._recorder.incidents.encoding import decode, encode

from .planted import Net, batch_at, optimizer_for, step_function, train
from .test_recorder import loop, summed

Pair = collections.namedtuple("Pair", "x y")
Side = enum.Enum("Side", "LEFT RIGHT")


@dataclasses.dataclass(frozen=True)
class Frozen:
    x: object


@dataclasses.dataclass(slots=True)
class Slotted:
    x: object


def bad_run(folder, steps=1, width=2, **options):
    model = nn.Linear(width, width)
    optimizer = torch.optim.Adam(model.parameters())
    recorder = FlightRecorder(model, optimizer, folder, on_fault="skip", **options)
    loop(recorder, optimizer, summed(model), torch.full((steps, 2, width), math.nan))
    return model, recorder


def generated(choose, depth):
    if not depth:
        leaves = [None, 3, 2.5, "é\n", b"\xff", True, Side.LEFT, torch.Size([2]), np.float64(2)]
        leaves += [torch.arange(9.0)[::3], torch.ones(()).bfloat16(), np.array([["a"], ["bc"]])]
        return choose.choice([*leaves, np.arange(6).reshape(2, 3).T, np.zeros((0, 2)), {1, 2}])
    x, y = generated(choose, depth - 1), generated(choose, choose.randrange(depth))
    containers = [[x, y], (x, y), ("tensor", y), {"x": x, (1, 2): y}, Pair(x, y), Frozen(x)]
    containers += [collections.OrderedDict(x=x), collections.UserDict(x=x), SimpleNamespace(x=x)]
    return choose.choice([*containers, Slotted(x)])


@pytest.mark.parametrize("seed", range(60))
def test_any_batch_comes_back_through_weights_only(seed):
    batch = generated(random.Random(seed), 3)
    file = io.BytesIO()
    torch.save(encode(batch, torch.clone), file)
    file.seek(0)
    assert repr(decode(torch.load(file, weights_only=True), torch.device("cpu"))) == repr(batch)


def test_a_class_that_the_reader_lacks_gets_a_stand_in():
    @dataclasses.dataclass
    class Local:
        pair: object

    batch = Local(collections.namedtuple("Unknown", "x y")(1, 2))
    assert decode(encode(batch, torch.clone), torch.device("cpu")).pair.y == 2


def test_the_file_loads_with_weights_only_and_has_its_text_beside_it(tmp_path):
    _, recorder = bad_run(tmp_path / "é [1]" / "new")
    (incident,) = recorder.incidents
    assert torch.load(incident.path, weights_only=True)["version"] == 1
    assert str(incident).startswith(incident.path.with_suffix(".txt").read_text("utf-8"))
    assert len(list(incident.path.parent.iterdir())) == 2
    assert incident.batch.isnan().all()


def test_a_batch_that_cannot_be_stored_is_named(tmp_path):
    model = nn.Linear(2, 2)
    recorder = FlightRecorder(model, torch.optim.SGD(model.parameters(), 0.1), tmp_path)
    function = lambda batch: summed(model)(batch[0])  # noqa: E731
    with pytest.raises(NonFiniteError, match="not stored, since it holds a lock") as raised:
        recorder.run(function, (torch.full((2,), math.nan), threading.Lock()))
    with pytest.raises(ValueError, match="holds a lock"):
        raised.value.incident.replay(model, function)


def test_the_folder_keeps_the_first_and_the_latest_and_spares_other_runs(tmp_path):
    _, earlier = bad_run(tmp_path)
    _, recorder = bad_run(tmp_path, steps=30)
    kept = [incident for incident in recorder.incidents if incident.path]
    assert [incident.step for incident in kept] == [0, *range(21, 30)]
    assert {*tmp_path.glob("*.pt")} == {incident.path for incident in kept + earlier.incidents}
    with pytest.raises(ValueError, match="no file"):
        recorder.incidents[1].restore(nn.Linear(2, 2))


def test_max_bytes_holds(tmp_path):
    bad_run(tmp_path / "some", steps=8, width=100, max_bytes=200_000)
    assert 100_000 < sum(path.stat().st_size for path in tmp_path.rglob("*.pt")) <= 200_000
    model, recorder = bad_run(tmp_path / "none", width=100, max_bytes=70_000)
    assert "weights are not stored" in str(recorder.incidents[0])
    with pytest.raises(ValueError, match="max_bytes"):
        recorder.incidents[0].replay(model, summed(model))


def test_a_failed_write_leaves_no_file_and_loses_no_incident(tmp_path, monkeypatch):
    def save(contents, file):
        file.write(b"half")
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(torch, "save", save)
    _, recorder = bad_run(tmp_path)
    assert recorder.incidents[0].path is None
    assert "No space left" in str(recorder.incidents[0])
    assert not list(tmp_path.iterdir())


def test_other_files_are_refused(tmp_path):
    path = bad_run(tmp_path)[1].incidents[0].path
    (tmp_path / "cut").write_bytes(path.read_bytes()[:-200])
    (tmp_path / "empty").touch()
    torch.save(nn.Linear(1, 1).state_dict(), tmp_path / "weights")
    torch.save(nn.Linear(1, 1), tmp_path / "module")
    for name in "cut", "empty", "weights", "module", path.with_suffix(".txt"):
        with pytest.raises(ValueError, match="not an incident"):
            load_incident(tmp_path / name)
    torch.save({**torch.load(path), "version": 2}, tmp_path / "newer")
    with pytest.raises(ValueError, match="upgrade"):
        load_incident(tmp_path / "newer")
    with pytest.raises(IsADirectoryError, match=r"\.pt files"):
        load_incident(tmp_path)
    with pytest.raises(FileNotFoundError):
        load_incident(tmp_path / "missing")


def test_another_model_is_refused(tmp_path):
    incident = bad_run(tmp_path)[1].incidents[0]
    for model in nn.Linear(2, 3), nn.Linear(2, 2).half(), nn.Sequential(nn.Linear(2, 2)):
        with pytest.raises(ValueError, match="as the run did"):
            incident.replay(model, summed(model))


def test_replay_has_the_run_s_modes_and_tells_when_a_fault_is_mended(tmp_path):
    model = Net().eval()
    recorder = FlightRecorder(model, optimizer_for(model)[0], tmp_path, on_fault="skip")
    recorder.run(step_function(model), batch_at(0, "forward", at=0))
    mended = Net()
    mended.gate = nn.Sigmoid()
    modes = []
    mended.drop.register_forward_hook(lambda module, *call: modes.append(module.training))
    assert recorder.incidents[0].replay(mended, step_function(mended)) is None
    assert (set(modes), mended.drop.training) == ({False}, True)


def test_a_replay_without_the_weights_outside_the_model_is_no_all_clear(tmp_path):
    model, temperature = nn.Linear(2, 2), nn.Parameter(torch.tensor(-1.0))
    optimizer = torch.optim.SGD([*model.parameters(), temperature])

    def forward_backward(batch):
        loss = model(batch).sum() + temperature.log()
        loss.backward()
        return loss

    recorder = FlightRecorder(model, optimizer, tmp_path, on_fault="skip")
    recorder.run(forward_backward, torch.ones(2, 2))
    nn.init.ones_(temperature)
    with pytest.warns(RuntimeWarning, match="weights outside the model"):
        assert recorder.incidents[0].replay(model, forward_backward) is None
    assert recorder.incidents[0].replay(model, forward_backward, optimizer=optimizer).op == "log"


@pytest.mark.parametrize("fault", ["forward", "spike"])
def test_a_replay_that_misses_the_model_or_its_backward_pass_is_no_all_clear(tmp_path, fault):
    model = Net(fault, at=20)
    optimizer, _ = optimizer_for(model)
    recorder = FlightRecorder(model, optimizer, tmp_path, on_fault="skip")
    train(model, optimizer, recorder, 21, fault)
    (incident,) = recorder.incidents
    model.fault, model.gate = None, nn.Sigmoid()
    assert incident.replay(model, step_function(model)) is None

    other = copy.deepcopy(model)

    def without_backward(batch):
        with torch.no_grad():
            return model(**batch)["loss"]

    for function in step_function(other), without_backward:
        with pytest.warns(RuntimeWarning, match="no weight of the model got a gradient") as caught:
            assert incident.replay(model, function) is None
        assert caught[0].filename == __file__


def test_plots_mark_the_incidents(tmp_path):
    model = Net("spike", at=20)
    optimizer, _ = optimizer_for(model)
    recorder = FlightRecorder(model, optimizer, tmp_path, on_fault="skip")
    train(model, optimizer, recorder, 25)
    recorder.run(step_function(model), batch_at(25, "data", at=25))
    for figure in recorder.plot(), load_incident(recorder.incidents[-1].path).plot():
        figure.savefig(io.BytesIO())
        for panel in figure.axes:
            marks = {
                lines.get_label(): lines.get_segments()[0][0, 0] for lines in panel.collections
            }
            assert marks == {"spike": 20, "nonfinite": 25}
            assert list(panel.lines[0].get_xdata()) == list(range(26))


def test_old_history_is_merged_and_keeps_its_worst_values(monkeypatch):
    monkeypatch.setattr(history, "RECENT_STEPS", 10)
    monkeypatch.setattr(history, "_MOST_SPANS", 8)
    losses = np.random.default_rng(0).random(300)
    losses[77] = math.nan
    kept = history.History()
    for step, loss in enumerate(losses):
        kept.add(step, loss, None)
        records = kept.records()
        assert len(records) <= 18
        assert sum(record["steps"] for record in records) == step + 1
    assert [record["step"] for record in records[-10:]] == list(range(290, 300))
    for record in records:
        span = losses[record["step"] :][: record["steps"]]
        np.testing.assert_equal([record["loss"], record["grad_norm"]], [span.max(), None])
