import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import Mesh, PartitionSpec
from numpy.testing import assert_allclose, assert_array_equal

from trainrig.ipu_outfeed import OutfeedQueue, collect

from . import jax_programs as programs


def doubling(queue):
    def body(x, _):
        queue.enqueue({"x": x})
        return 2 * x, None

    return lambda x, length=3: lax.scan(body, x, length=length)[0]


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(20))
def test_a_generated_nesting_gives_what_plain_python_does(queue, seed):
    program, expected = programs.generate(seed, queue.enqueue, programs.COUNTABLE), []
    arguments = np.float32(0.5), np.float32(0.75)
    value = program.plain(*arguments, expected)
    result, entries = jax.jit(collect(program.run))(*arguments)
    assert_allclose(result, value, atol=1e-5, err_msg=program.text)
    assert_allclose(entries, expected, atol=1e-4, err_msg=program.text)
    assert list(queue) == []


def test_no_host_callback_is_compiled(queue):
    assert "callback" in jax.jit(doubling(queue)).lower(1.0).as_text()
    assert "callback" not in jax.jit(collect(jax.jit(doubling(queue)))).lower(1.0).as_text()


def test_it_goes_inside_each_transformation_too(queue):
    collected = collect(jax.checkpoint(doubling(queue), static_argnums=1))
    slope, entries = jax.grad(collected, has_aux=True)(1.0, 2)
    assert (slope, entries["x"].tolist()) == (4, [1, 2])

    collected = collect(doubling(queue))
    _, entries = lax.scan(lambda x, _: collected(x, length=2), 1.0, length=2)
    assert entries["x"].tolist() == [[1, 2], [4, 8]]
    _, entries = jax.vmap(collected)(jnp.array([1.0, 3.0]))
    assert entries["x"].tolist() == [[1, 2, 4], [3, 6, 12]]
    assert list(queue) == []


@pytest.mark.parametrize("transform", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_shard_map_gives_an_axis_of_devices(queue, transform):
    def step(shard):
        queue.enqueue({"own": shard.sum(), "all": lax.psum(shard.sum(), "data"), "fixed": 7})
        return shard + 1, None

    def on_device(shard):
        return lax.scan(lambda x, _: step(x), shard, length=2)[0]

    rows = PartitionSpec("data")
    mapping = {"mesh": Mesh(jax.devices(), "data"), "in_specs": rows}
    mapped = jax.shard_map(on_device, out_specs=rows, **mapping)
    result, entries = transform(collect(mapped))(jnp.arange(4.0))
    assert result.tolist() == [2, 3, 4, 5]
    expected = {"own": [[1, 5], [3, 7]], "all": [[6, 6], [10, 10]], "fixed": [[7, 7]] * 2}
    assert jax.tree.map(lambda array: array.tolist(), entries) == expected

    gradient, entries = transform(collect(jax.grad(lambda x: mapped(x).sum())))(jnp.arange(4.0))
    assert (gradient.tolist(), entries["own"].tolist()) == ([1] * 4, expected["own"])

    inside = jax.shard_map(collect(on_device), out_specs=(rows, rows), **mapping)
    assert transform(inside)(jnp.arange(4.0))[1]["own"].tolist() == [1, 3, 5, 7]


def test_a_jitted_function_is_compiled_once_for_any_number_of_calls(queue, caplog):
    collected = collect(jax.jit(doubling(queue)))
    collected(jnp.float32(1))
    with jax.log_compiles():
        assert collected(jnp.float32(3))[1]["x"].tolist() == [3, 6, 12]
    assert not [record for record in caplog.records if "Compiling" in record.message]


def test_queues_are_named_where_there_are_several(queue):
    other, unused = OutfeedQueue(), OutfeedQueue()

    def function(x):
        queue.enqueue(x)
        other.enqueue((x, 2 * x))

    with pytest.raises(ValueError, match="feeds 2 queues"):
        collect(function)(1.0)
    _, entries = collect(function, other, unused, queue)(1.0)
    assert jax.tree.map(lambda array: array.tolist(), entries) == (([1], [2]), None, [1])
    assert jax.jit(collect(function, queue))(5.0)[1].tolist() == [5]
    assert_array_equal(other.dequeue(), [[5], [10]])
    assert collect(lambda x: x)(1.0) == (1, None)


def test_branches_that_enqueue_alike(queue):
    def function(flag):
        lax.cond(flag, lambda: queue.enqueue(1), lambda: queue.enqueue(2))

    assert [jax.jit(collect(function))(flag)[1].item() for flag in (True, False)] == [1, 2]


def test_what_has_no_fixed_count_or_shape_is_refused(queue):
    with pytest.raises(NotImplementedError, match="branches of a cond"):
        collect(lambda flag: lax.cond(flag, lambda: queue.enqueue(1), lambda: None))(True)
    with pytest.raises(NotImplementedError, match="inside while"):
        collect(lambda x: lax.while_loop(lambda x: x < 3, lambda x: queue.enqueue(x) or x + 1, x))(
            0
        )
    with pytest.raises(ValueError, match=r"cannot stack the entries 'int32\[\]' and 'float32\[\]'"):
        collect(lambda: queue.enqueue(1) or queue.enqueue(1.0))()
    with pytest.raises(TypeError, match=r"collect\(function, queue\)"):
        collect(queue)


def test_a_custom_derivative_is_kept_or_refused(queue):
    @jax.custom_vjp
    def reverse_gradient(x):
        queue.enqueue(x)
        return x

    reverse_gradient.defvjp(lambda x: (reverse_gradient(x), None), lambda _, g: (-g,))
    slope, entries = collect(jax.grad(reverse_gradient))(3.0)
    assert (slope, entries.tolist()) == (-1, [3])
    with pytest.raises(NotImplementedError, match="differentiate first"):
        jax.grad(collect(reverse_gradient), has_aux=True)(3.0)
