"""Each real trainer, under its callback and under `run`."""

import pickle
import sys

import numpy as np
import pytest
import torch

from trainrig.profiler import record, summarize

from ..helpers import command, row

pytestmark = [
    pytest.mark.slow,
    # The trainers give advice, and use what NumPy and torch have deprecated.
    pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning"),
    pytest.mark.filterwarnings("ignore::FutureWarning"),
]


def huggingface(callbacks):
    import transformers

    config = transformers.GPT2Config(n_layer=1, n_embd=8, n_head=1, vocab_size=9, n_positions=4)
    arguments = transformers.TrainingArguments(
        "out",
        per_device_train_batch_size=1,
        gradient_accumulation_steps=2,
        num_train_epochs=2,
        save_strategy="no",
        disable_tqdm=True,
        use_cpu=True,
    )
    data = [{"input_ids": [1, 2, 3], "labels": [1, 2, 3]}] * 8
    model = transformers.GPT2LMHeadModel(config)
    transformers.Trainer(model, arguments, train_dataset=data, callbacks=callbacks).train()


def lightning(callbacks, fail_at=None):
    import lightning

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(4, 4)

        def training_step(self, batch, index):
            assert index != fail_at
            return self.layer(batch).sum()

        def validation_step(self, batch, index):
            self.layer(batch)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.01)

    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(max_epochs=2, callbacks=callbacks, accelerator="cpu", **quiet)
    data = torch.utils.data.DataLoader(torch.ones(4, 4))
    trainer.fit(Model(), data, data)


def keras(callbacks):
    import keras

    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(4)])
    model.compile("sgd", "mse")
    x = np.ones((4, 4), "float32")
    model.fit(x, x, batch_size=1, epochs=2, verbose=0, callbacks=callbacks)


def callback_for(train, *args, **options):
    module = __import__(f"trainrig.profiler.{train.__name__}", fromlist=["ProfilerCallback"])
    return module.ProfilerCallback(*args, **options)


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


# Each has two epochs of four steps.
TRAINERS = [huggingface, lightning, keras]


@pytest.mark.parametrize("train", TRAINERS)
def test_a_callback_records_its_window_across_epochs(train, capsys):
    callback = pickle.loads(pickle.dumps(callback_for(train, "run.xplane.pb", skip=2, steps=6)))
    train([callback])
    assert [step["number"] for step in callback.summary.steps] == [2, 3, 4, 5, 6, 7]
    assert callback.summary == summarize(callback.path)
    assert callback.summary.to_text() in capsys.readouterr().out
    assert callback.summary.ops
    if train is huggingface:
        assert row(callback.summary.ops, "aten::embedding")["count"] == 6 * 2 * 2
        assert any(module["name"].endswith("h.0.mlp") for module in callback.summary.modules)


@pytest.mark.parametrize("train", TRAINERS)
def test_run_finds_a_trainers_steps(train, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [])
    monkeypatch.setattr(sys, "path", sys.path.copy())
    monkeypatch.setitem(sys.modules, "trainers", sys.modules[__name__])
    (tmp_path / "train.py").write_text(f"import trainers; trainers.{train.__name__}([])")
    status, _, err = command(capsys, "run", "--skip", 2, "--steps", 4, "train.py")
    assert status == 0, err
    assert [step["number"] for step in summarize("profile.xplane.pb").steps] == [2, 3, 4, 5]


def test_training_goes_on_when_nothing_can_be_recorded():
    callback = callback_for(lightning, skip=50)
    with pytest.warns(RuntimeWarning, match="ended after 8 steps"):
        lightning([callback])
    with record(frameworks=["torch"]), pytest.warns(RuntimeWarning, match="already running"):
        lightning([callback_for(lightning, skip=1)])
    assert callback.summary is None
    with pytest.raises(ValueError, match="steps >= 1"):
        callback_for(lightning, steps=0)


def test_an_error_in_training_leaves_the_trace_and_no_profiler():
    with pytest.raises(AssertionError):
        lightning([callback_for(lightning, skip=1)], fail_at=3)
    assert [step["number"] for step in summarize("profile.xplane.pb").steps] == [1, 2, 3]
    with record(frameworks=["torch"]):
        pass
