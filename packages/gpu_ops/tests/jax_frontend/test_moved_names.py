"""When an unstable name of JAX moves, what needs it says so, and everything else still works."""

import functools
import re
import subprocess
import sys
import textwrap

import jax
import jax.extend.core
import jax.numpy as jnp
import numpy as np
import pytest
from jax.interpreters import ad, batching, mlir
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

from trainrig import gpu_ops
from trainrig.gpu_ops import jax as ours
from trainrig.gpu_ops.jax import _primitive

KEPT = [2, 0, 2, 2]


@pytest.fixture(autouse=True)
def first_use(monkeypatch):
    """Have the primitive defined and lowered anew."""
    monkeypatch.setattr(
        _primitive, "_primitive", functools.cache(_primitive._primitive.__wrapped__)
    )
    jax.clear_caches()


def names_jax_and(tool):
    return re.escape(f"trainrig.gpu_ops.jax cannot run {tool} on jax {jax.__version__}")


def dropout(x, offset=0):
    return ours.dropout(x, 0.5, seed=0, offset=offset)


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (jax.extend.core, "Primitive"),
        (ad, "defjvp"),
        (ad, "primitive_transposes"),
        (batching, "fancy_primitive_batchers"),
        (mlir, "lower_fun"),
        (mlir, "register_lowering"),
        (mlir, "SPMDAxisContext"),
        (jax, "typeof"),
    ],
)
def test_what_the_primitive_needs(monkeypatch, owner, name):
    x = jnp.ones(4)
    monkeypatch.delattr(owner, name)
    with pytest.raises(RuntimeError, match=f"{names_jax_and('dropout')}.*{name}"):
        dropout(x)
    assert gpu_ops.kernel(x) in ("avx512", "avx2", "portable", "jax")
    assert gpu_ops.dropout(np.ones(4), 0.5, seed=0).tolist() == KEPT


def test_what_gradients_need(monkeypatch):
    monkeypatch.delattr(ad, "Zero")
    with pytest.raises(RuntimeError, match=names_jax_and("the gradient of dropout")):
        jax.grad(lambda x: dropout(x).sum())(jnp.ones(4))
    assert dropout(jnp.ones(4)).tolist() == KEPT


def test_what_shard_map_needs(monkeypatch):
    mesh = jax.make_mesh((4,), ("data",), (AxisType.Auto,), devices=jax.devices("cpu"))

    def shard(x):
        return dropout(x, offset=jax.lax.axis_index("data"))

    monkeypatch.delattr(jax.lax, "pcast")
    with pytest.raises(RuntimeError, match=names_jax_and("dropout inside shard_map")):
        jax.jit(jax.shard_map(shard, mesh=mesh, in_specs=P(), out_specs=P("data")))(np.ones(4))
    assert dropout(jnp.ones(4)).tolist() == KEPT


@pytest.mark.slow
def test_the_import_needs_none_of_them():
    code = """
        import sys
        import jax

        sys.modules["jax.extend.core"] = None
        del jax.interpreters.ad, jax.interpreters.batching, jax.interpreters.mlir
        for name in ("ad", "batching", "mlir"):
            sys.modules[f"jax.interpreters.{name}"] = None

        import trainrig.gpu_ops.jax

        print("imported")
    """
    command = [sys.executable, "-c", textwrap.dedent(code)]
    result = subprocess.run(command, text=True, capture_output=True)
    assert result.stdout == "imported\n", result.stderr
