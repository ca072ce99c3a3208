"""Nestings of JAX's control flow and transformations, against the same steps in plain Python."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from numpy.testing import assert_allclose

from . import jax_programs as programs
from .jax_programs import checkpoint, cond, grad, invariant, jit, jvp, scan, while_loop

ARGUMENTS = np.float32(0.5), np.float32(0.75)


def check(program, queue):
    expected = []
    value = program.plain(*ARGUMENTS, expected)
    assert_allclose(jax.jit(program.run)(*ARGUMENTS), value, atol=1e-5, err_msg=program.text)
    assert_allclose([entry.item() for entry in queue], expected, atol=1e-4, err_msg=program.text)


# JAX 0.10.0 has only one implementation of checkpoints.
REMATS = ["remat", "remat3"] if hasattr(jax.config, "jax_remat3") else ["remat"]


@pytest.fixture(params=REMATS)
def either_remat(request):
    if len(REMATS) == 1:
        yield
        return
    before = jax.config.jax_remat3
    jax.config.update("jax_remat3", request.param == "remat3")
    yield
    jax.config.update("jax_remat3", before)


# Each of these once lost or repeated entries.
KNOWN = [
    [grad, scan, cond],
    [grad, scan, invariant, cond],
    [grad, scan, while_loop],
    [grad, scan, invariant, jit],
    [grad, scan, invariant, scan],
    [grad, checkpoint],
    [grad, checkpoint, while_loop],
    [grad, checkpoint, checkpoint, scan, invariant],
    [grad, checkpoint, grad, scan, scan],
    [grad, scan, checkpoint, while_loop, checkpoint],
    [grad, jvp, checkpoint, scan, invariant, checkpoint],
]


@pytest.mark.slow
@pytest.mark.usefixtures("either_remat")
@pytest.mark.parametrize("nesting", KNOWN, ids=lambda each: " ".join(f.__name__ for f in each))
def test_a_hard_nesting(queue, nesting):
    check(programs.nest(nesting, queue.enqueue), queue)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(40))
def test_a_generated_nesting(queue, seed):
    check(programs.generate(seed, queue.enqueue), queue)


def halving(queue):
    def body(z):
        queue.enqueue(z)
        return z / 2

    return lambda z: lax.while_loop(lambda z: z > 1, body, z)


def test_a_while_loop_in_forward_mode_enqueues_once_and_keeps_its_derivative(queue):
    value, slope = jax.linearize(halving(queue), 4.0)
    assert (value, slope(1.0), slope(2.0)) == (1, 0.25, 0.5)
    assert jax.jacfwd(halving(queue))(2.0) == 0.5
    assert queue.dequeue().tolist() == [4, 2, 2]


def test_a_function_with_a_custom_derivative_is_not_hoisted(queue):
    @jax.custom_jvp
    def noted(x):
        queue.enqueue(x)
        return x

    noted.defjvp(lambda primals, tangents: (noted(*primals), *tangents))

    def forward(x, fixed):
        return lax.scan(lambda h, _: (h * noted(fixed), None), x, length=3)[0]

    assert jax.jit(jax.grad(forward))(1.0, 2.0) == 8
    assert queue.dequeue().tolist() == [2] * 3


def test_a_mapped_condition_is_refused_and_a_shared_one_is_not(queue):
    def when(flag, x):
        lax.cond(flag, lambda: queue.enqueue(x), lambda: None)

    lanes = jnp.array([2.0, 8.0])
    with pytest.raises(NotImplementedError, match="cond or switch whose condition is mapped"):
        jax.vmap(when)(lanes > 4, lanes)
    with pytest.raises(NotImplementedError, match="while_loop whose condition is mapped"):
        jax.vmap(halving(queue))(lanes)

    def comes_to_depend(x):
        def body(z):
            queue.enqueue(z)
            return z + x

        return lax.while_loop(lambda z: z < 9, body, 0.0)

    with pytest.raises(NotImplementedError, match="while_loop whose condition is mapped"):
        jax.vmap(comes_to_depend)(lanes)
    assert list(queue) == []
    jax.vmap(when, (None, 0))(jnp.array(True), lanes)
    assert queue.dequeue().tolist() == [[2, 8]]


def test_a_while_loop_that_would_repeat_another_effect_is_refused(queue):
    def body(z):
        queue.enqueue(z)
        jax.debug.print("{}", z)
        return z / 2

    with pytest.raises(NotImplementedError, match="other side effects"):
        jax.jacfwd(lambda z: lax.while_loop(lambda z: z > 1, body, z))(4.0)
