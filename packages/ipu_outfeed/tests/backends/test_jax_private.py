"""When one of JAX's names moves, the tool that needs it says so, and the others go on."""

import re
import subprocess
import sys

import jax
import jax.numpy as jnp
import pytest
from jax._src import callback, core, sharding_impls
from jax._src.interpreters import mlir, partial_eval
from jax._src.lax.control_flow import loops
from jax.extend.core import primitives
from numpy.testing import assert_array_equal

from trainrig.ipu_outfeed._backends.jax import harvest, nesting_private, private, support


def refused(tool, name):
    version = re.escape(jax.__version__)
    return pytest.raises(RuntimeError, match=f"JAX {version} is not supported by {tool}.*{name}")


def scan_of_a_constant(queue):
    def body(carry, _):
        queue.enqueue(7)
        return jnp.sin(carry), None

    return lambda x: jax.lax.scan(body, x, length=3)[0]


def hoist_unseen(moved):
    """As if the function that hoists had another name, under which we would not have wrapped it."""
    moved.setattr(loops, "_scan_known_hoisting", loops._scan_known_hoisting.__wrapped__)


def hoist_unseen_under_remat(moved):
    split = partial_eval.partial_eval_jaxpr_nounits
    moved.setattr(partial_eval, split.__name__, split.__wrapped__)


@pytest.mark.parametrize(
    ("change", "transform"),
    [
        (hoist_unseen, jax.grad),
        (hoist_unseen_under_remat, lambda f: jax.grad(jax.checkpoint(f))),
    ],
    ids=["grad", "grad of remat"],
)
def test_a_scan_is_refused_if_and_only_if_it_hoists_unseen(queue, moved, change, transform):
    if hasattr(loops, "_scan_known_hoisting"):  # JAX 0.12 does not hoist
        change(moved)
        with refused("enqueue in a differentiated scan", "out of the loop"):
            transform(scan_of_a_constant(queue))(1.0)
    else:
        transform(scan_of_a_constant(queue))(1.0)
        assert_array_equal(queue.dequeue(), [7] * 3)

    jax.jit(scan_of_a_constant(queue))(1.0)
    jax.grad(lambda x: queue.enqueue(8) or x)(1.0)
    assert_array_equal(queue.dequeue(), [7, 7, 7, 8])


@pytest.mark.usefixtures("moved")
def test_the_self_check_passes_where_jit_is_disabled_except_around_the_scan(queue):
    jax.config.update("jax_disable_jit", val=True)
    try:
        with jax.disable_jit(disable=False):
            jax.grad(scan_of_a_constant(queue))(1.0)
    finally:
        jax.config.update("jax_disable_jit", val=False)
    assert_array_equal(queue.dequeue(), [7] * 3)


TRAINING_IN_A_THREAD = """
import threading, jax
from trainrig.ipu_outfeed import OutfeedQueue

def train():
    threading.main_thread().join()
    queue = OutfeedQueue()
    def body(carry, _):
        queue.enqueue(7)
        return jax.lax.sin(carry), None
    jax.grad(lambda x: jax.lax.scan(body, x, length=3)[0])(1.0)
    print(queue.dequeue())

threading.Thread(target=train).start()
"""


@pytest.mark.slow
def test_the_self_check_passes_in_a_thread_that_outlives_the_main_one():
    command = [sys.executable, "-c", TRAINING_IN_A_THREAD]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert result.stdout.strip() == "[7 7 7]", result.stderr


def test_a_table_of_rules_that_has_moved_stops_only_jax_code(queue, moved):
    moved.delitem(sys.modules, nesting_private.__name__)
    with pytest.MonkeyPatch.context() as while_loading:
        while_loading.delattr(partial_eval, "partial_eval_jaxpr_custom_rules")
        with refused("enqueue in JAX code", "partial_eval_jaxpr_custom_rules"):
            jax.make_jaxpr(lambda: queue.enqueue(2))()
    queue.enqueue(1)
    assert_array_equal(queue.dequeue(), [1])


@pytest.mark.parametrize(
    ("module", "name"),
    [(callback, "emit_python_callback"), (callback, "_callback_op_sharding")],
    ids=["emit", "sharding"],
)
def test_without_host_callbacks_a_step_still_returns_its_entries(queue, moved, module, name):
    moved.delattr(module, name)
    with refused("enqueue through a host callback", name):
        jax.jit(lambda x: queue.enqueue(x))(1.0)
    _, taken = jax.jit(lambda x: harvest.harvest(queue.enqueue, x))(3.0)
    assert taken.leaves == [[3]]


@pytest.mark.parametrize(
    ("module", "name"),
    [(sharding_impls, "ShardingContext"), (mlir, "TokenSet")],
    ids=["axes", "tokens"],
)
def test_a_class_that_lowering_needs_is_named(queue, moved, module, name):
    # JAX could not lower anything without these, so call the rule as it would.
    route = private.Route(queue._sink, "leaf")
    moved.delattr(module, name)
    with refused("enqueue through a host callback", name):
        private._lower_to_callback(None, route=route)


def test_a_name_that_every_enqueue_needs_stops_only_jax_code(queue, moved):
    moved.delitem(sys.modules, private.__name__)
    with pytest.MonkeyPatch.context() as while_loading:  # JAX itself needs it back
        while_loading.delattr(core, "trace_state_clean")
        queue.enqueue(1)
    with refused("enqueue in JAX code", "trace_state_clean"):
        jax.make_jaxpr(lambda: queue.enqueue(2))()
    assert_array_equal(queue.dequeue(), [1])


def test_a_name_that_only_capture_needs_leaves_plain_loops_working(queue, moved):
    moved.delitem(sys.modules, harvest.__name__)
    moved.delattr(primitives, "closed_call_p")
    with refused("attach", "closed_call_p"):
        support.check_capture(tool="attach")
    jax.jit(lambda x: queue.enqueue(x))(1.0)
    assert_array_equal(queue.dequeue(), [1])


def test_the_name_of_a_call_primitive_does_not_matter(queue, moved):
    moved.setattr(primitives.remat_p, "name", "remat3")
    inner = jax.checkpoint(lambda x: queue.enqueue(x))
    _, taken = jax.jit(lambda x: harvest.harvest(inner, x))(3.0)
    assert (taken.leaves, list(queue)) == ([[3]], [])


@pytest.mark.usefixtures("moved")
def test_the_self_check_passes_where_constants_are_evaluated_at_once(queue):
    def body(carry, _):
        queue.enqueue(carry)
        return carry * 2, None

    with jax.ensure_compile_time_eval():
        jax.grad(lambda x: jax.lax.scan(body, x, length=3)[0])(1.0)
    assert_array_equal(queue.dequeue(), [1, 2, 4])
