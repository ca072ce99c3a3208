"""What users stored with release 0.2.0 opens and works. `write.py` made the files."""

import gzip
import io
import pickle
from pathlib import Path

import pytest
import torch

from trainrig import hooks

from ..helpers import assert_identical
from .write import OUTLIER, X, loop_of, network

FOLDER = Path(__file__).with_name("0.2.0")


def unzipped(name):
    (path,) = FOLDER.glob(f"{name}.*.gz")
    return gzip.decompress(path.read_bytes())


def load(name):
    if (FOLDER / f"{name}.pt.gz").exists():
        return torch.load(io.BytesIO(unzipped(name)), weights_only=False)
    return pickle.loads(unzipped(name))


def load_incident(name, folder):
    path = folder / "incident.pt"
    path.write_bytes(unzipped(name))
    return hooks.load_incident(path)


def test_incident_of_a_step(tmp_path):
    incident, model = load_incident("incident_of_step", tmp_path), network()
    assert (incident.step, incident.kind, incident.rows) == (1, "nonfinite", (1,))
    assert_identical(incident.batch, {"x": OUTLIER})
    finding = incident.replay(model, loop_of(model)["forward_backward"])
    assert (
        (finding.op, finding.lineno) == (incident.finding.op, incident.finding.lineno) == ("exp", 3)
    )
    assert list(incident.plot().axes[0].lines[0].get_xdata()) == [0, 1]

    optimizer = torch.optim.Adam(model.parameters())
    incident.restore(model, optimizer)
    assert model.fc2.bias.item() == pytest.approx(0.499)  # after Adam's first update
    assert optimizer.state[model.fc2.bias]["step"] == 1


def test_incident_of_an_update(tmp_path):
    incident, model = load_incident("incident_of_update", tmp_path), network()
    finding = incident.replay(model, loop_of(model)["forward_backward"])
    assert (incident.step, incident.phase) == (0, "optimizer")
    assert (finding.phase, finding.filename, finding.lineno) == ("optimizer", "train.py", 10)


def test_errors():
    error = load("recorder_error")
    assert (error.step, error.phase, error.incident.rows) == (1, "forward", (1,))
    assert str(error) == str(error.incident)
    error = load("error")
    assert (error.phase, error.step, error.incident) == ("data", 1, None)
    assert isinstance(load("warning"), hooks.UnfiredHookWarning)


def test_results():
    finding, comparison = load("finding"), load("comparison")
    assert [link.op for link in finding.chain] == ["exp", "div"]
    assert "cure: exp overflowed" in str(finding)
    assert (comparison.culprit, comparison.notes) == ("fc1", ())
    assert str(comparison).startswith("Culprit: fc1")
    assert str(load("health")).startswith("Step 1 in float16")
    assert str(load("scaled_health")).startswith("Step 1 in float8_e4m3fn with tensor scaling")


@pytest.mark.parametrize("name", ["recent", "old", "compiled"])
def test_closed_watch_still_has_its_fault(name):
    with pytest.raises(hooks.NonFiniteError) as raised:
        load(f"watch_{name}_fault").check()
    assert raised.value.phase == "data"


def test_closed_watch_still_has_its_sample():
    health = load("watch_old_fault").health(torch.float8_e5m2, scaling="mx")
    first = health.records[0]
    assert (first["module"], first["kind"], first["count"]) == ("", "activation", 2)


@pytest.mark.parametrize("tool", ["attach", "edit", "capture", "watch"])
def test_model_saved_while_hooked(tool):
    assert_identical(load(f"model_under_{tool}")(X), network()(X))


def test_handles_and_names():
    everything, reduced = load("captures")
    assert_identical(everything.inputs["fc1"][0].args, (X,))
    assert_identical(everything.grads["fc2"], [torch.ones(2, 1)])
    assert reduced.outputs["fc1"][0].ndim == 0
    assert all(isinstance(handle, hooks.Attachment) for handle in load("callbacks"))
    assert load("manager_handle").manager.hooks == {1: print}
    for name, value in load("public_names").items():
        assert getattr(hooks, name) is value
