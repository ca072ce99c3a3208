"""Generates nestings of JAX's control flow and transformations, each with a plain-Python twin.

A program is a function of `(x, fixed)`. It enqueues values that depend on `x`, on `fixed` alone, or
on nothing, since JAX treats the three differently. The twin takes the same steps in plain Python.
"""

import random
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax


class Program(NamedTuple):
    text: str
    run: Callable
    plain: Callable
    """Takes NumPy numbers, and a list to which it appends what `run` enqueues."""


def leaf(rng, enqueue):
    mark = float(rng.randrange(100))
    pick = rng.choice([lambda x, fixed: x, lambda x, fixed: fixed, lambda x, fixed: 0.0])

    def run(x, fixed):
        enqueue(jnp.float32(pick(x, fixed) + mark))
        return lax.sin(x) + fixed / 8

    def plain(x, fixed, entries):
        entries.append(pick(x, fixed) + mark)
        return np.sin(x) + fixed / 8

    return Program(f"enqueue({mark})", run, plain)


def repeat(inner, times):
    def plain(x, fixed, entries):
        for _ in range(times):
            x = inner.plain(x, fixed, entries)
        return x

    return plain


def scan(inner, other, reverse=False):
    def run(x, fixed):
        return lax.scan(lambda h, _: (inner.run(h, fixed), None), x, length=2, reverse=reverse)[0]

    return run, repeat(inner, 2)


def reverse_scan(inner, other):
    return scan(inner, other, reverse=True)


def while_loop(inner, other):
    """Reverse mode cannot differentiate through the loop, so it starts from `fixed`."""

    def run(x, fixed):
        fixed = lax.stop_gradient(fixed)
        step = lambda state: (state[0] + 1, inner.run(state[1], fixed))  # noqa: E731
        return x * lax.while_loop(lambda state: state[0] < 2, step, (0, fixed))[1]

    return run, lambda x, fixed, entries: x * repeat(inner, 2)(fixed, fixed, entries)


def cond(inner, other):
    def run(x, fixed):
        return lax.cond(fixed > 0, inner.run, other.run, x, fixed)

    return run, inner.plain  # `fixed` is positive


def sequence(inner, other):
    def plain(x, fixed, entries):
        return other.plain(inner.plain(x, fixed, entries), fixed, entries)

    return lambda x, fixed: other.run(inner.run(x, fixed), fixed), plain


def invariant(inner, other):
    """The inner program sees nothing that changes from one step of a loop to the next."""

    def plain(x, fixed, entries):
        return x * inner.plain(fixed, fixed, entries)

    return lambda x, fixed: x * inner.run(fixed, fixed), plain


def checkpoint(inner, other):
    return jax.checkpoint(inner.run), inner.plain


def saving_checkpoint(inner, other):
    policy = jax.checkpoint_policies.everything_saveable
    return jax.checkpoint(inner.run, policy=policy), inner.plain


def jit(inner, other):
    return jax.jit(inner.run), inner.plain


def grad(inner, other):
    def run(x, fixed):
        value, slope = jax.value_and_grad(inner.run)(x, fixed)
        return value + 0 * slope

    return run, inner.plain


def jvp(inner, other):
    def run(x, fixed):
        value, slope = jax.jvp(lambda x: inner.run(x, fixed), [x], [jnp.ones_like(x)])
        return value + 0 * slope

    return run, inner.plain


def vmap(inner, other):
    """One lane, so that an entry has the same single number with or without the mapped axis."""
    return lambda x, fixed: jax.vmap(inner.run, (0, None))(x[None], fixed)[0], inner.plain


COUNTABLE = [
    scan, scan, reverse_scan, sequence, invariant, checkpoint, saving_checkpoint, jit, grad, jvp,
]  # fmt: skip
ALL = [*COUNTABLE, while_loop, cond, vmap, checkpoint, grad]


def nest(constructs, enqueue, rng=None):
    """Return the program that has `constructs` around an enqueue, the first one outermost."""
    rng = rng or random.Random(0)
    program = leaf(rng, enqueue)
    for construct in reversed(constructs):
        run, plain = construct(program, leaf(rng, enqueue))
        program = Program(f"{construct.__name__}({program.text})", run, plain)
    return program


def generate(seed, enqueue, constructs=ALL):
    rng = random.Random(seed)
    chosen = rng.choices(constructs, k=rng.randint(2, 5))
    if seed % 2:  # most faults need differentiation outermost
        chosen.insert(0, grad)
    return nest(chosen, enqueue, rng)
