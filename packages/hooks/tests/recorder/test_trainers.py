import copy
import pickle

import pytest
import torch
from lightning.pytorch.plugins import MixedPrecision
from torch.optim.optimizer import register_optimizer_step_pre_hook

from trainrig.hooks import FlightRecorder, NonFiniteError, load_incident

from ..helpers import assert_identical
from .planted import EXPECTED, FAULT_STEP, Net, mismatches, step_function, steps_for
from .trainers import hugging_face, lightning_trainer

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore::lightning.fabric.utilities.warnings.PossibleUserWarning"),
]
both = pytest.mark.parametrize("build", [hugging_face, lightning_trainer])


@both
@pytest.mark.parametrize("fault", EXPECTED)
def test_names_each_planted_fault(build, fault, tmp_path):
    trainer, model, fit = build(tmp_path, fault, steps_for(fault))
    recorder = FlightRecorder.for_trainer(trainer, folder=tmp_path, on_fault="skip")
    fit()
    assert not mismatches(recorder.incidents, fault)
    assert all(weight.isfinite().all() for weight in model.parameters())

    incident, fresh = load_incident(recorder.incidents[0].path), Net(fault)
    assert incident.replay(fresh, step_function(fresh)).op == incident.finding.op


@both
def test_raises_at_the_trainer_s_own_step_under_accumulation(build, tmp_path):
    trainer, model, fit = build(tmp_path, "forward", 60, at=41, accumulate=4)
    FlightRecorder.for_trainer(trainer, tmp_path)
    with pytest.raises(NonFiniteError) as raised:
        fit()
    assert (raised.value.step, raised.value.module) == (10, "gate")

    _, plain, fit = build(tmp_path, None, 40, accumulate=4)
    fit()
    assert_identical(model.state_dict(), plain.state_dict())


@both
def test_skip_leaves_out_the_whole_window(build, tmp_path):
    trainer, model, fit = build(tmp_path, "data", 44, at=41, accumulate=4)
    FlightRecorder.for_trainer(trainer, None, on_fault="skip")
    fit()
    _, plain, fit = build(tmp_path, None, 40, accumulate=4)
    fit()
    assert_identical(model.state_dict(), plain.state_dict())


@both
def test_a_run_with_a_spike_is_bit_identical(build, tmp_path):
    results = []
    for recorded in False, True:
        trainer, model, fit = build(tmp_path, "spike", 50)
        if recorded:
            recorder = FlightRecorder.for_trainer(trainer, None)
        fit()
        results.append([model.state_dict(), dict(getattr(trainer, "callback_metrics", {}))])
    assert len(recorder.incidents) == 1
    assert len(recorder.history) == 50
    assert_identical(*results)


@pytest.mark.parametrize(
    ("build", "options"),
    [
        (hugging_face, {"save_strategy": "epoch"}),
        (lightning_trainer, {"enable_checkpointing": True}),
    ],
)
def test_weights_that_the_last_update_ruined_are_not_saved(build, options, tmp_path, monkeypatch):
    trainer, model, fit = build(tmp_path, None, 6, **options)
    FlightRecorder.for_trainer(trainer, None)

    def damage(optimizer, *call):
        state = optimizer.state.get(model.head.weight)
        if state and state["step"] == 5:
            state["exp_avg_sq"].fill_(-1)

    with (
        register_optimizer_step_pre_hook(damage),
        pytest.raises(NonFiniteError, match="Step 5: the optimizer"),
    ):
        fit()
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]


@pytest.mark.filterwarnings("ignore:Detected call of `lr_scheduler.step")
def test_lightning_s_scaler_is_found(tmp_path):
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**20)
    plugin = MixedPrecision("16-mixed", "cpu", scaler)
    trainer, _, fit = lightning_trainer(tmp_path, "backward", FAULT_STEP + 2, plugins=[plugin])
    recorder = FlightRecorder.for_trainer(trainer, None, on_fault="skip")
    fit()
    assert scaler.get_scale() < 2**18
    assert not mismatches(recorder.incidents, "backward")
    assert all(record["loss"] < 20 for record in recorder.history)


def test_lightning_s_own_error_gets_the_incident_as_a_note(tmp_path):
    trainer, model, fit = lightning_trainer(tmp_path, "forward", 5, at=3)
    validate = lambda module, args, y: torch.distributions.Normal(y, 1, True).loc  # noqa: E731
    model.head.register_forward_hook(validate)
    recorder = FlightRecorder.for_trainer(trainer, None)
    with pytest.raises(ValueError, match="Inf from exp in gate"):
        fit()
    assert [incident.step for incident in recorder.incidents] == [3]


def test_lightning_s_trainer_still_pickles_and_manual_optimization_is_refused(tmp_path):
    trainer, model, fit = lightning_trainer(tmp_path, None, 2)
    recorder = FlightRecorder.for_trainer(trainer, tmp_path)
    copied = pickle.loads(pickle.dumps(copy.copy(trainer.callbacks[0])))
    assert type(copied).__name__ == "FlightRecorderCallback"
    with pytest.raises(TypeError, match="belongs to a trainer"):
        recorder.run(print, None)
    model.automatic_optimization, trainer.gradient_clip_val = False, None
    with pytest.raises(ValueError, match="manual optimization"):
        fit()


@both
def test_a_closed_recorder_sees_nothing(build, tmp_path):
    trainer, _, fit = build(tmp_path, None, 3)
    recorder = FlightRecorder.for_trainer(trainer, None)
    recorder.close()
    fit()
    assert recorder.history == []
