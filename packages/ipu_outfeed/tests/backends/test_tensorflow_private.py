"""When one of TensorFlow's names moves, the tool that needs it says so, and the others go on."""

import re
import types

import pytest
import tensorflow as tf
from numpy.testing import assert_array_equal
from tensorflow.compiler.tf2xla.python import xla
from tensorflow.python.ops import custom_gradient, resource_variable_ops
from tensorflow.python.ops.parallel_for import control_flow_ops

from trainrig.ipu_outfeed._backends.tensorflow import private

from ..moving import rename


def refused(tool, name):
    start = f"TensorFlow {re.escape(tf.__version__)} is not supported by"
    return pytest.raises(RuntimeError, match=f"{start} {tool}.*{name}")


def enqueue_in_a_graph(queue, **options):
    tf.function(lambda: queue.enqueue(1), autograph=False, **options)()


def differentiate_a_recomputed_square(queue):
    square = tf.recompute_grad(lambda x: queue.enqueue(x) or x * x)
    x = tf.constant(3.0)
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = square(x)
    return tape.gradient(y, x)


def test_the_name_of_the_recomputing_function_does_not_matter(queue, moved):
    rename(moved, custom_gradient, "inner_recompute_grad")
    assert differentiate_a_recomputed_square(queue) == 6
    assert_array_equal(queue.dequeue(), [3])


def test_a_recompute_grad_of_another_shape_is_refused_and_nothing_else(queue, moved):
    def delegating(f):
        return _recompute_grad_impl(f)  # noqa: F821

    moved.setattr(custom_gradient, "_recompute_grad_impl", tf.recompute_grad, raising=False)
    moved.setattr(
        tf, "recompute_grad", types.FunctionType(delegating.__code__, vars(custom_gradient))
    )
    with refused("enqueue under tf.recompute_grad", "gradient function"):
        differentiate_a_recomputed_square(queue)
    enqueue_in_a_graph(queue)
    queue.enqueue(tf.constant(2))
    assert_array_equal(queue.dequeue(), [1, 2])


def test_vectorized_map_is_still_refused_and_nothing_else(queue, moved):
    rename(moved, control_flow_ops, "_pfor_impl")
    # Outside a graph, AutoGraph would read the old name from TensorFlow's source files.
    with refused("enqueue under tf.vectorized_map", "_pfor_impl"), tf.Graph().as_default():
        tf.vectorized_map(lambda x: queue.enqueue(x) or x, tf.range(2))
    enqueue_in_a_graph(queue)
    assert_array_equal(queue.dequeue(), [1])


def test_without_a_ring_buffer_only_xla_is_refused(queue, moved):
    moved.delattr(xla, "dynamic_update_slice")
    with refused("enqueue in XLA code", "dynamic_update_slice"):
        enqueue_in_a_graph(queue, jit_compile=True)
    enqueue_in_a_graph(queue)
    assert_array_equal(queue.dequeue(), [1])


def test_without_a_test_for_xla_only_graphs_are_refused(queue, moved):
    moved.setattr(tf, "__internal__", types.SimpleNamespace())
    with refused("enqueue in a tf.function", "get_enclosing_xla_context"):
        enqueue_in_a_graph(queue)
    queue.enqueue(tf.constant(2))
    assert_array_equal(queue.dequeue(), [2])


def test_another_mark_for_autograph_is_noticed(queue, moved):
    def do_not_convert(function):
        function.autograph_info_renamed = None
        return function

    moved.setattr(tf.autograph.experimental, "do_not_convert", do_not_convert)
    with refused("enqueue in a tf.function", "autograph_info__"):
        enqueue_in_a_graph(queue)


def test_a_missing_variable_class_is_named(moved):
    moved.delattr(resource_variable_ops, "ResourceVariable")
    with refused("enqueue in XLA code", "ResourceVariable"):
        private.plain_variable(0)


def test_a_function_that_hides_whether_it_wants_xla_is_refused():
    step = tf.function(lambda: None, jit_compile=True)
    assert private.wants_xla(step)
    del step._jit_compile
    with refused("attach and Recorder", "_jit_compile"):
        private.wants_xla(step)
