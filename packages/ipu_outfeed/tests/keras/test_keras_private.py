"""When one of Keras's names moves, the tool that needs it says so, and the others go on."""

import importlib
import re
import sys

import keras
import numpy as np
import pytest
from keras.src.backend.common import symbolic_scope
from keras.src.layers.rnn import rnn as rnn_layer
from keras.src.trainers import compile_utils
from numpy.testing import assert_array_equal

from trainrig.ipu_outfeed import Recorder, attach

from ..keras_models import BACKEND, QUIET, Spy, SpyCell, counting, zero_model
from ..moving import rename

pytestmark = pytest.mark.slow

trainer = importlib.import_module(f"keras.src.backend.{BACKEND}.trainer")
backend_rnn = importlib.import_module(f"keras.src.backend.{BACKEND}.rnn")


def refused(tool, name):
    version = re.escape(keras.__version__)
    return pytest.raises(RuntimeError, match=f"Keras {version} is not supported by {tool}.*{name}")


def run_a_cell(queue):
    cell = SpyCell(1)
    cell.send = queue.enqueue
    layer = keras.layers.RNN(cell)
    layer.build((1, 3, 1))
    layer(counting(3)[0].reshape(1, 3, 1))


def test_the_name_of_the_cells_step_does_not_matter(queue, moved):
    rename(moved, rnn_layer, "step")
    run_a_cell(queue)
    assert_array_equal(queue.dequeue().ravel(), [0, 1, 2])


def test_a_moved_rnn_function_stops_only_the_cells_that_it_probes(queue, moved):
    moved.setitem(sys.modules, backend_rnn.__name__, None)
    if BACKEND == "jax":  # which never probes
        run_a_cell(queue)
        assert_array_equal(queue.dequeue().ravel(), [0, 1, 2])
    else:
        with refused("enqueue in the cell of an RNN", "function rnn"):
            run_a_cell(queue)
    Spy(queue)(np.full((1, 1), 5.0))
    assert queue.dequeue().item() == 5


def test_a_further_probe_is_refused(queue, moved):
    inner_loop = rnn_layer.RNN.inner_loop

    def probe_first(layer, sequences, initial_state, **options):
        layer.cell(sequences[:, 0], initial_state)
        return inner_loop(layer, sequences, initial_state, **options)

    moved.setattr(rnn_layer.RNN, "inner_loop", probe_first)
    with refused("enqueue in the cell of an RNN", "RNN layer"):
        run_a_cell(queue)


def test_a_renamed_probe_for_dropout_masks_is_refused(queue, moved):
    name = "_maybe_config_dropout_masks"
    rename(moved, rnn_layer, name)
    moved.setattr(rnn_layer.RNN, f"{name}_renamed", getattr(rnn_layer.RNN, name), raising=False)
    moved.delattr(rnn_layer.RNN, name)
    with refused("enqueue in the cell of an RNN", "RNN layer"):
        run_a_cell(queue)


def test_the_self_check_leaves_no_trace_in_the_names_of_layers(queue, moved):
    keras.backend.clear_session(free_memory=False)
    run_a_cell(queue)
    assert keras.layers.RNN(SpyCell(1)).name == "rnn_1"


def test_a_moved_symbolic_scope_stops_only_keras_code(queue, moved):
    model, spy = zero_model(), Spy(queue)
    moved.delattr(symbolic_scope, "in_symbolic_scope")
    with refused("attach", "in_symbolic_scope"):
        attach(model)
    with refused("enqueue in a Keras model", "in_symbolic_scope"):
        spy(np.ones((1, 1)))
    queue.enqueue(1)
    assert_array_equal(queue.dequeue(), [1])


class Probing(keras.callbacks.Callback):
    def on_test_batch_begin(self, batch, logs=None):
        self.model.test_on_batch(np.ones((1, 1)), np.full((1, 1), 9.0))


def test_runs_are_told_apart_whatever_their_functions_are_named(moved):
    for method in (keras.Model.evaluate.__wrapped__, keras.Model.test_on_batch):
        moved.setattr(method, "__code__", method.__code__.replace(co_name="renamed"))
    assert probed_losses() == [0, 1, 4]


def tracked(function):
    """Wrap a function as a careless tracker would, with no `functools.wraps`."""
    return lambda *args, **kwargs: function(*args, **kwargs)


def probed_losses():
    recorder, model = Recorder(), zero_model(steps_per_execution=1)
    model.evaluate(*counting(3), batch_size=1, callbacks=[recorder, Probing()], verbose=0)
    return recorder.validation["loss"]


def test_runs_are_told_apart_under_a_trackers_own_methods(moved):
    for name in ("evaluate", "test_on_batch"):
        moved.setattr(keras.Model, name, tracked(getattr(keras.Model, name)))
    assert probed_losses() == [0, 1, 4]


def test_a_trackers_wrapper_around_a_callback_is_not_taken_for_a_run(moved):
    moved.setattr(keras.Model, "evaluate", tracked(keras.Model.evaluate))
    moved.setattr(Recorder, "on_test_batch_begin", tracked(Recorder.on_test_batch_begin))
    assert probed_losses() == [0, 1, 4]


@pytest.mark.usefixtures("moved")
def test_runs_are_told_apart_while_and_after_a_tracker_hides_the_trainers_methods():
    owner = next(base for base in keras.Model.__mro__ if base.__module__ == trainer.__name__)
    with pytest.MonkeyPatch.context() as tracker:
        for name in ("fit", "train_on_batch", "evaluate", "test_on_batch"):
            tracker.setattr(owner, name, tracked(vars(owner)[name]))
        assert probed_losses() == [0, 1, 4]
    assert probed_losses() == [0, 1, 4]


def test_a_fit_that_reaches_its_function_in_another_way_is_refused(moved):
    rename(moved, trainer, "train_function")
    with refused("Recorder", "train_function in fit"):
        Recorder().set_model(zero_model())


def test_moved_output_losses_stop_only_the_per_sample_loss(moved):
    rename(moved, compile_utils, "_flat_losses")
    model, recorder = zero_model(), Recorder("loss")
    model.evaluate(*counting(2), callbacks=[recorder], verbose=0)
    assert recorder.validation["loss"] == [0.5]
    with refused('Recorder\\("per_sample_loss"\\)', "_flat_losses"):
        model.evaluate(*counting(2), callbacks=[Recorder("per_sample_loss")], verbose=0)


def test_a_copied_recorder_has_no_model_wherever_keras_keeps_it(moved):
    rename(moved, sys.modules[keras.callbacks.Callback.__module__], "_model")
    recorder, model = Recorder(), zero_model()
    recorder.set_model(model)
    assert recorder._model_renamed is model
    assert not [value for value in recorder.__getstate__().values() if value is model]


OF_EACH_MODEL = {
    "jax": ["_jax_state_synced"],
    "tensorflow": ["_distribute_strategy"],
    "torch": [],
}


@pytest.mark.parametrize("name", ["_compile_loss", "_jit_compile", *OF_EACH_MODEL[BACKEND]])
def test_a_moved_attribute_of_the_model_is_named(name):
    model = zero_model()
    del vars(model)[name]
    with refused("Recorder", name):
        Recorder().set_model(model)


if BACKEND != "torch":

    def test_a_moved_part_of_the_loop_is_named(moved):
        name = {"jax": "_jax_state", "tensorflow": "_make_function"}[BACKEND]
        if BACKEND == "jax":
            rename(moved, trainer, name)
        else:
            moved.delattr(next(c for c in keras.Model.__mro__ if name in vars(c)), name)
        with refused("attach", name):
            attach(zero_model())


if BACKEND == "jax" and keras.__version__ >= "3.16":

    def test_a_moved_type_of_batches_stops_only_executions_of_several_steps(moved):
        adapters = sys.modules["keras.src.trainers.data_adapters.data_adapter_utils"]
        rename(moved, adapters, "PartialBatchList")
        rename(moved, trainer, "PartialBatchList")
        recorder = Recorder()
        with refused("attach and Recorder with steps_per_execution", "PartialBatchList"):
            zero_model().fit(*counting(2), callbacks=[recorder], **QUIET)
        zero_model(steps_per_execution=1).fit(*counting(2), callbacks=[recorder], **QUIET)
        assert recorder.train["loss"] == [0.5]
