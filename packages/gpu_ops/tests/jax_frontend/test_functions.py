import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from trainrig import gpu_ops
from trainrig.gpu_ops import _cpu
from trainrig.gpu_ops import jax as ours

from .. import layouts, reference
from ..reference import assert_same_bits, values

CPUS = jax.devices("cpu")


@pytest.fixture(params=["native", "pure", "gpu"])
def path(request, monkeypatch):
    if request.param == "pure":
        monkeypatch.setattr(_cpu, "name", "numpy")
    elif request.param == "gpu":
        request.getfixturevalue("gpu")
    jax.clear_caches()
    with jax.default_device(jax.devices("gpu" if request.param == "gpu" else "cpu")[0]):
        yield request.param
    jax.clear_caches()


@pytest.fixture(autouse=True)
def on_the_cpu_by_default():
    with jax.default_device(CPUS[0]):
        yield


def test_the_kernel_that_is_named_is_the_one_that_runs(path):
    x = jnp.ones(9)
    text = jax.jit(lambda x: ours.dropout(x, 0.5, seed=1)).lower(x).as_text()
    assert ("trainrig_dropout" in text) == (path == "native")
    assert gpu_ops.kernel(x) == (gpu_ops.kernel() if path == "native" else "jax")


@pytest.mark.slow
def test_random_cases_equal_the_reference(path):
    with jax.enable_x64():
        for name, x, p, options, _ in layouts.random_cases(60 if path == "native" else 16, seed=3):
            got = getattr(ours, name)(x, p, **options)
            assert_same_bits(got, reference.apply(name, x, p, **options), (name, x.shape, options))


def test_empty_and_non_finite_input(path):
    for x in (values((0, 3)), values((3, 0)), np.array([np.inf, np.nan, -1] * 30, np.float32)):
        assert_same_bits(ours.dropout(x, 0.5, seed=1), reference.apply("dropout", x, 0.5, seed=1))


def test_channels_last_drops_the_same_channels(path):
    x = values((3, 5, 4, 6))
    got = ours.dropout2d(x.transpose(0, 2, 3, 1), 0.5, seed=1, offset=2, channel_axis=-1)
    assert_same_bits(
        got.transpose(0, 3, 1, 2), reference.apply("dropout2d", x, 0.5, seed=1, offset=2)
    )


def test_fused(path):
    x, residual, bias = values((3, 5, 8)), values((5, 8), seed=1), values(8, seed=2)
    # Scaling by 2 is exact, so it does not matter whether XLA fuses it into the addition.
    with jax.numpy_rank_promotion("raise"):
        got = jax.jit(lambda x, r, b: ours.dropout_add(x, r, 0.5, seed=1, bias=b))(
            x, residual, bias
        )
    assert_same_bits(got, reference.dropout_add(x, residual, 0.5, seed=1, bias=bias))


def test_every_kind_of_seed_traced_or_not():
    x, big = values(100), 0x1234567800000009
    function = functools.partial(ours.dropout, x, 0.5)
    words = np.array([big >> 32, 9], np.uint32)
    for seed, number in (
        (7, 7),
        (np.uint32(2**32 - 1), 2**32 - 1),
        (jnp.int32(7), 7),
        (jax.random.key(7), 7),
        (jax.random.PRNGKey(7), 7),
        (jax.random.wrap_key_data(words), big),
    ):
        want = reference.apply("dropout", x, 0.5, seed=number, offset=3)
        assert_same_bits(function(seed=seed, offset=3), want)
        assert_same_bits(jax.jit(function)(seed=seed, offset=3), want)
    assert_same_bits(jax.jit(function)(seed=-2), function(seed=2**64 - 2))
    with jax.enable_x64():
        assert_same_bits(jax.jit(function)(seed=big, offset=big), function(seed=big, offset=big))
    a, b = (function(seed=jax.random.key(n, impl="rbg")) for n in (1, 2))
    assert not np.array_equal(a, b)


@pytest.mark.parametrize("p", [0.3, 1.0])
@pytest.mark.slow
def test_derivatives(path, p):
    x, function = values((4, 9)), functools.partial(ours.dropout, p=p, seed=jax.random.key(1))
    want = reference.apply("dropout", x, p, seed=1)
    assert_same_bits(jax.jvp(function, (2 * x,), (x,))[1], want)
    assert_same_bits(jax.jit(jax.grad(lambda y: (jax.checkpoint(function)(y) * x).sum()))(x), want)
    factor = reference.apply("dropout", np.ones(9, np.float32), p, seed=1)
    hessian = jax.jit(jax.hessian(lambda y: (function(y) ** 2).sum()))(x[0])
    np.testing.assert_allclose(hessian, np.diag(2 * factor**2), rtol=1e-6)


def test_only_the_seed_and_offset_are_kept_for_the_backward_pass():
    _, backward = jax.vjp(lambda x: ours.dropout(x, 0.5, seed=jax.random.key(1)), jnp.ones(1000))
    assert sum(leaf.nbytes for leaf in jax.tree.leaves(backward)) == 16


@pytest.mark.slow
def test_vmap(path):
    x, seeds = values((2, 3, 4, 5, 3)), jnp.arange(2)

    def function(x, seed):
        return ours.dropout1d(x, 0.5, seed=seed)

    def want(x, seed):
        return reference.apply("dropout1d", x, 0.5, seed=seed)

    seeds_outside = jax.vmap(jax.vmap(function, (0, None)))(x, seeds)
    assert_same_bits(seeds_outside, [[want(row, i) for row in x[i]] for i in range(2)])
    seeds_inside = jax.vmap(jax.vmap(function), (1, None), 1)(x, seeds)
    assert_same_bits(seeds_inside, seeds_outside)
    only_seeds = jax.vmap(function, (None, 0))(x[0, 0], jax.vmap(jax.random.key)(seeds))
    assert_same_bits(only_seeds, [want(x[0, 0], i) for i in range(2)])
    rows = jax.vmap(lambda x, i: ours.dropout(x, 0.5, seed=1, offset=i * x.size))(
        x[0], jnp.arange(3)
    )
    assert_same_bits(rows, reference.apply("dropout", x[0], 0.5, seed=1))


def test_scan_and_disable_jit():
    x = values(40)
    want = [reference.apply("dropout", x, 0.5, seed=seed) for seed in range(3)]
    for disabled in (False, True):
        with jax.disable_jit(disabled):
            assert_same_bits(
                jax.lax.map(lambda s: ours.dropout(x, 0.5, seed=s), jnp.arange(3)), want
            )


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("name", ["dropout", "dropout2d"])
@pytest.mark.slow
def test_sharded_arrays_get_the_whole_mask_without_communication(kind, name):
    mesh = jax.make_mesh((2, 2), ("data", "model"), (kind, kind), devices=CPUS)
    x = values((4, 64, 3, 32))
    sharded = jax.device_put(x, NamedSharding(mesh, P("data", "model")))

    def both(x, seed):
        out, backward = jax.vjp(lambda x: getattr(ours, name)(x, 0.3, seed=seed), x)
        return out, *backward(x)

    with jax.set_mesh(mesh):
        compiled = jax.jit(both).lower(sharded, 1).compile()
        outputs = *compiled(sharded, 1), getattr(ours, name)(sharded, 0.3, seed=1)
    for out in outputs:
        assert_same_bits(out, reference.apply(name, x, 0.3, seed=1))
        assert out.sharding.is_equivalent_to(sharded.sharding, 4)
    assert not any(op in compiled.as_text() for op in ("all-gather", "all-to-all", "all-reduce"))
    assert gpu_ops.kernel(sharded) == "jax"


def test_shard_map_runs_the_native_kernel_on_each_shard():
    mesh, x = jax.make_mesh((4,), ("data",), (AxisType.Auto,), devices=CPUS), values((8, 5))

    def shard(x):
        return ours.dropout(x, 0.5, seed=1, offset=jax.lax.axis_index("data") * x.size)

    def mapped(spec):
        return jax.jit(jax.shard_map(shard, mesh=mesh, in_specs=spec, out_specs=P("data")))

    assert "trainrig_dropout" in mapped(P("data")).lower(x).as_text()
    assert_same_bits(mapped(P("data"))(x), reference.apply("dropout", x, 0.5, seed=1))
    gradient = jax.grad(lambda x: mapped(P())(x).sum())(x[:2])
    assert_same_bits(
        gradient, gpu_ops.dropout(np.ones_like(x), 0.5, seed=1).reshape(4, 2, 5).sum(0)
    )


def test_vmap_over_sharded_keys():
    mesh, x = jax.make_mesh((4,), ("data",), (AxisType.Explicit,), devices=CPUS), values((4, 40))
    inputs = jax.device_put(
        (x, jax.vmap(jax.random.key)(np.arange(4))), NamedSharding(mesh, P("data"))
    )
    with jax.set_mesh(mesh):
        got = jax.jit(jax.vmap(lambda x, key: ours.dropout(x, 0.5, seed=key)))(*inputs)
    assert_same_bits(got, [reference.apply("dropout", x[i], 0.5, seed=i) for i in range(4)])


def test_other_platforms_get_plain_jax():
    function = jax.jit(lambda x, seed: ours.dropout(x, 0.5, seed=seed))
    exported = jax.export.export(function, platforms=["cuda", "tpu"])(values((4, 50)), 1)
    assert "trainrig_dropout" not in exported.mlir_module()


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: ours.dropout(x, 2, seed=1), ValueError, "between 0 and 1"),
        (lambda x: jax.jit(ours.dropout)(x, 0.5, seed=1), TypeError, "static_argnames"),
        (lambda x: ours.dropout(x.astype(int), 0.5, seed=1), TypeError, "got int32"),
        (lambda x: ours.dropout(x, 0.5, seed=jnp.int32(-1)), ValueError, "seed must be"),
        (lambda x: ours.dropout(x, 0.5, seed=2**64), ValueError, "seed must be"),
        (lambda x: jax.jit(lambda s: ours.dropout(x, 0.5, seed=s))(1.0), TypeError, "one integer"),
        (lambda x: ours.dropout(x, 0.5, seed=jax.random.key(0)[None]), ValueError, "one key"),
        (lambda x: ours.dropout(x, 0.5, seed=1, offset=2**64 - 1), ValueError, "smaller offset"),
        (lambda x: ours.dropout(x, 0.5, seed=np.zeros(4, "u4")), TypeError, "wrap_key_data"),
        (lambda x: jax.jit(gpu_ops.kernel)(x), TypeError, "outside jit"),
        (lambda x: ours.dropout2d(x, 0.5, seed=1), ValueError, r"x\[None\]"),
        (lambda x: ours.dropout1d(x, 0.5, seed=1, channel_axis=-3), ValueError, "channel_axis"),
        (lambda x: ours.dropout1d(x, 0.5, seed=1, channel_axis=1.0), ValueError, "channel_axis"),
        (lambda x: ours.dropout_add(x[0], x, 0.5, seed=1), ValueError, "does not broadcast"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call(jnp.ones((2, 3, 4)))


def test_dir_shows_the_public_names():
    assert dir(ours) == sorted(ours.__all__)


def test_the_numpy_functions_point_here():
    for function in (gpu_ops.dropout, jax.jit(gpu_ops.dropout, static_argnums=1)):
        with pytest.raises(TypeError, match=r"use trainrig\.gpu_ops\.jax"):
            function(jnp.ones(4), 0.5, seed=1)
