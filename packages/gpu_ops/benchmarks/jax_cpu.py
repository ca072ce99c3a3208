"""The public JAX functions under jit on the CPU, against jax.random.bernoulli and where."""

from functools import partial

import jax
import jax.numpy as jnp

from benchlib import interleave, print_setup, print_table
from trainrig import gpu_ops
from trainrig.gpu_ops import jax as ours

P = 0.1


def usual(x, key):
    return jnp.where(jax.random.bernoulli(key, 1 - P, x.shape), x / (1 - P), 0)


def seeded(x, key):
    return ours.dropout(x, P, seed=key)


def with_backward(function, x, key):
    out, backward = jax.vjp(lambda x: function(x, key), x)
    return out, backward(x)


def measure(x, wrap):
    def run(compiled):
        jax.block_until_ready(compiled(x, key))

    key = jax.random.key(0)
    functions = {"ours": seeded, "usual": usual}
    return interleave({n: partial(run, jax.jit(wrap(f))) for n, f in functions.items()}, rounds=11)


if __name__ == "__main__":
    jax.config.update("jax_platforms", "cpu")
    print_setup("Dropout in JAX on the CPU", "jax")
    rows = []
    for shape in ((32, 64, 56, 56), (128, 512, 7, 7)):
        for dtype in ("float32", "bfloat16"):
            x = jax.random.normal(jax.random.key(1), shape, dtype)
            one, both = measure(x, lambda f: f), measure(x, lambda f: partial(with_backward, f))
            label = f"{'x'.join(map(str, shape))} {dtype}"
            speed = one["usual"] / one["ours"]
            rows.append(
                [label, gpu_ops.kernel(x), one["ours"], speed, both["usual"] / both["ours"]]
            )
    print_table(["dropout", "kernel", "ours", "speed vs bernoulli + where", "with backward"], rows)
