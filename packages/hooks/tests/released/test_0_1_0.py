"""What users stored with release 0.1.0 opens and works. `write.py` made the files."""

import gzip
import io
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from trainrig import hooks

from ..helpers import assert_identical
from .write import X, network

FOLDER = Path(__file__).with_name("0.1.0")


def read(name):
    (path,) = FOLDER.glob(f"{name}.*.gz")
    stored = gzip.decompress(path.read_bytes())
    if path.name.endswith(".pt.gz"):
        return torch.load(io.BytesIO(stored), weights_only=False)
    return pickle.loads(stored)


@pytest.fixture(params=["as stored", "stored again"])
def load(request):
    if request.param == "as stored":
        return read
    return lambda name: pickle.loads(pickle.dumps(read(name)))


@pytest.mark.parametrize("tool", ["attach", "edit", "capture", "watch"])
def test_model_saved_while_hooked(load, tool):
    model = load(f"model_under_{tool}")
    assert model.fc1._forward_hooks or model.fc1._forward_pre_hooks
    assert_identical(model(X), network()(X))
    with hooks.capture(model, "fc2", grads=True) as run:
        model(X).sum().backward()
    assert_identical(run.grads["fc2"], [torch.ones(2, 1)])


@pytest.mark.slow
def test_saved_model_opens_in_a_program_that_never_imported_the_package():
    code = (
        "import gzip, sys, torch; "
        "model = torch.load(gzip.open(sys.argv[1]), weights_only=False); "
        "print(model(torch.zeros(2)).item())"
    )
    command = [sys.executable, "-c", code, FOLDER / "model_under_edit.pt.gz"]
    assert subprocess.check_output(command, text=True).strip() == "1.0"


def test_removed_observer_and_editor(load):
    observer, editor = load("callbacks")
    for handle in observer, editor:
        assert isinstance(handle, hooks.Attachment)
        handle.remove()
        with pytest.raises(RuntimeError, match="removed"), handle:
            pass


def test_captures(load):
    everything, reduced = load("captures")
    assert type(everything) is hooks.Capture
    hidden = network().fc1(X).detach()
    assert_identical(everything.outputs["fc1"], [hidden])
    assert_identical(everything.grads["fc2"], [torch.ones(2, 1)])
    (call,) = everything.inputs["fc1"]
    assert type(call) is hooks.Inputs
    assert_identical(call.args, (X,))
    assert_identical(reduced.outputs["fc1"], [hidden.sum()])
    with pytest.raises(KeyError, match="pass grads=True"):
        reduced.grads["fc1"]
    reduced.remove()


@pytest.mark.parametrize("fault", ["recent", "old", "compiled"])
def test_removed_watch_still_reports_its_fault_once(load, fault):
    watcher = load(f"watch_{fault}_fault")
    assert type(watcher) is hooks.Watch
    with pytest.raises(hooks.NonFiniteError, match=r"^NaN in the output of fc1 \(forward"):
        watcher.check()
    watcher.check()
    watcher.remove()


def test_removed_watch_still_has_its_sample(load):
    health = load("watch_old_fault").health(torch.bfloat16)
    assert (health.step, health.loss_scale, len(health.records)) == (1, 1, 10)


def test_finding(load):
    finding = load("finding")
    assert type(finding) is hooks.Finding
    assert (finding.op, finding.filename, finding.lineno) == ("exp", "train.py", 1)
    assert [(type(link), link.value) for link in finding.chain] == [
        (hooks.Link, "Inf"),
        (hooks.Link, "NaN"),
    ]
    assert str(finding).startswith("Inf from exp outside the model (forward), train.py:1")


def test_comparison(load):
    comparison = load("comparison")
    assert type(comparison) is hooks.Comparison
    assert (comparison.culprit, comparison.skipped) == ("fc1", ["act.extra"])
    assert [record["module"] for record in comparison.records] == ["fc1", "act", "fc2", ""]
    assert str(comparison).startswith("Culprit: fc1 (the worst 4 of 4 layers)")


def test_health(load):
    health = load("health")
    assert type(health) is hooks.Health
    assert (health.step, health.dtype, health.loss_scale) == (1, torch.float16, 2**18)
    assert health.records[1] == {
        "module": "",
        "kind": "gradient",
        "count": 2,
        "overflow": 0,
        "flush": 1,
        "zero": 0,
        "non_finite": 0,
    }
    assert str(health).endswith("the share that flushes is 0.")
    assert health.plot().axes[0].get_title() == "activation"


def test_error_and_warning(load):
    error, warning = load("error"), load("warning")
    assert (type(error), type(warning)) == (hooks.NonFiniteError, hooks.UnfiredHookWarning)
    assert (error.module, error.phase, error.rank) == ("fc1", "forward", None)
    assert str(error).startswith("NaN in the output of fc1")
    assert str(warning).startswith("hooks never fired on fc1")


def test_manager_and_handle(load, capsys):
    handle = load("manager_handle")
    manager = handle.manager
    assert (type(handle), type(manager)) == (hooks.HookHandle, hooks.HookManager)
    assert (manager.hooks, manager.history_counter) == ({1: print}, 2)
    manager(7)
    handle.remove()
    manager(8)
    assert capsys.readouterr().out == "Identity() (7,) 7\n"
    assert manager.register_hook(print).hook_id == 2


def test_functions_and_classes_themselves(load):
    stored = load("public_names")
    assert len(stored) == 18
    for name, value in stored.items():
        assert value is getattr(hooks, name)
