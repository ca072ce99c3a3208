import keras
import numpy as np
import pytest
import tensorflow as tf

from trainrig.ipu_outfeed import Recorder

from ..keras_models import QUIET, counting, zero_model

pytestmark = pytest.mark.slow


class Decorated(keras.Sequential):
    @tf.function
    def train_step(self, data):
        loss = self.compute_loss(y=data[1], y_pred=self(data[0]))
        if loss > 2:  # needs AutoGraph
            loss = -loss
        return {"loss": loss}


@pytest.mark.parametrize("jit_compile", [False, True])
def test_a_step_that_is_a_tf_function_and_was_traced_before(jit_compile):
    model, recorder = zero_model(model_class=Decorated, jit_compile=jit_compile), Recorder()
    model.fit(*counting(3), batch_size=1, **QUIET)
    model.fit(*counting(3), batch_size=1, callbacks=[recorder], **QUIET)
    assert recorder.train["loss"] == [0, 1, 4]


class Looped(keras.Sequential):
    def test_step(self, data):
        def body(i, _):
            return i + 1, self.compute_loss(y=data[1], y_pred=self(data[0]))

        return {"loss": tf.while_loop(lambda i, _: i < 2, body, (0, 0.0))[1]}


def test_a_loss_inside_a_compiled_loop_is_refused():
    with pytest.raises(RuntimeError, match="inside a compiled loop"):
        zero_model(model_class=Looped).evaluate(*counting(1), callbacks=[Recorder()], verbose=0)


def test_the_steps_before_an_error_in_an_execution_are_delivered():
    x, y = counting(9)
    y[5] = np.nan
    data = tf.data.Dataset.from_tensor_slices((x, y)).batch(1)
    data = data.map(lambda x, y: (x, tf.debugging.check_numerics(y, "bad label")))
    recorder = Recorder()
    with pytest.raises(tf.errors.InvalidArgumentError, match="bad label"):
        zero_model().fit(data, callbacks=[recorder], **QUIET)
    # TensorFlow reads ahead, and cancels however many steps are in flight when a batch fails.
    assert recorder.train["loss"] in [[0, 1, 4, 9, 16][:steps] for steps in range(1, 6)]


class Sparing(keras.Sequential):
    def train_step(self, data):
        assert data[2] is None
        return super().train_step(data) | {"nothing": None}


def test_none_in_the_data_and_in_the_logs():
    data = tf.data.Dataset.from_tensor_slices(counting(3)).batch(1).map(lambda x, y: (x, y, None))
    recorder = Recorder("loss", "sample_weight")
    zero_model(model_class=Sparing).fit(data, callbacks=[recorder], **QUIET)
    assert recorder.train == {"loss": [0, 1, 4], "sample_weight": [None] * 3}
