import contextlib
import dataclasses
import functools
import os
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from numpy.testing import assert_array_equal

from trainrig.ipu_outfeed import OutfeedFullError, OutfeedQueue
from trainrig.ipu_outfeed._backends.jax import private, support
from trainrig.ipu_outfeed._backends.jax.harvest import harvest

TRANSFORMS = {
    "plain": lambda f: f,
    "jit": jax.jit,
    "grad": jax.grad,
    "jit of grad": lambda f: jax.jit(jax.grad(f)),
    "grad of jit": lambda f: jax.grad(jax.jit(f)),
    "grad of remat": lambda f: jax.grad(jax.checkpoint(f)),
    "jit of grad of remat": lambda f: jax.jit(jax.grad(jax.checkpoint(f))),
    "second derivative": lambda f: jax.grad(jax.grad(f)),
    "jvp": lambda f: lambda x: jax.jvp(f, (x,), (jnp.float32(1),))[1],
}
each_transform = pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)


def doubling(enqueue, wrap=lambda f: f):
    def function(x):
        def body(carry, _):
            enqueue(carry, x)
            return carry * x, None

        return jax.lax.scan(wrap(body), jnp.float32(1), length=5)[0]

    return function


@each_transform
@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit, jax.checkpoint])
@pytest.mark.slow
def test_a_scan_enqueues_once_per_step(queue, transform, wrap):
    constants = OutfeedQueue()

    def enqueue(carry, x):
        queue.enqueue({"carry": carry})
        constants.enqueue(7)
        constants.enqueue(x.astype(int))

    got = transform(doubling(enqueue, wrap))(jnp.float32(2))
    assert got == transform(doubling(lambda *_: None))(jnp.float32(2))
    assert_array_equal(queue.dequeue()["carry"], [1, 2, 4, 8, 16])
    assert_array_equal(constants.dequeue(), [7, 2] * 5)


@each_transform
def test_each_call_enqueues_once(queue, transform):
    def cube(x):
        queue.enqueue(x * x)
        return x**3

    function = transform(cube)
    for x in (2.0, 3.0):
        function(jnp.float32(x))
        queue.enqueue(np.float32(0))
    assert_array_equal(queue.dequeue(), [4, 0, 9, 0])


def test_loops_and_branches_enqueue_only_when_they_run(queue):
    def body(i):
        jax.lax.cond(i % 2, lambda: queue.enqueue(i), lambda: None)
        return i + 1

    jax.jit(lambda n: jax.lax.while_loop(lambda i: i < n, body, 0))(6)
    assert_array_equal(queue.dequeue(), [1, 3, 5])


def test_vmap_gives_one_entry_with_the_mapped_axis_first(queue):
    x = np.arange(6).reshape(2, 3)
    jax.vmap(queue.enqueue, in_axes=1)(x)
    assert_array_equal(queue.dequeue(), [x.T])


def test_tracing_alone_delivers_nothing(queue):
    jax.eval_shape(lambda x: queue.enqueue({"a": x}), 1.0)
    assert queue.enqueued
    assert len(queue.dequeue()["a"]) == 0


def test_sharded_arrays_arrive_whole_and_shard_map_is_refused(queue):
    mesh = Mesh(jax.devices(), "data")
    x = jax.device_put(jnp.arange(4), NamedSharding(mesh, PartitionSpec("data")))
    assert len(x.devices()) == 2
    jax.jit(lambda x: queue.enqueue(x * 2))(x)
    assert_array_equal(queue.dequeue(), [[0, 2, 4, 6]])
    mapped = jax.shard_map(queue.enqueue, mesh=mesh, in_specs=PartitionSpec("data"), out_specs=None)
    with pytest.raises(NotImplementedError, match="enqueue it outside"):
        jax.jit(mapped)(x)


def test_a_full_queue_stops_the_loop_and_recovers():
    queue = OutfeedQueue(max_bytes=3 * 260)
    function = jax.jit(doubling(lambda carry, _: queue.enqueue(carry)))
    with pytest.raises((jax.errors.JaxRuntimeError, OutfeedFullError), match="max_bytes"):
        function(2.0).block_until_ready()
    assert_array_equal(queue.dequeue(), [1, 2, 4])
    jax.jit(queue.enqueue)(5.0)
    assert_array_equal(queue.dequeue(), [5])


@pytest.mark.parametrize("fix", ["install jax>=", "install an earlier JAX"])
def test_an_unfit_jax_is_refused_only_where_it_is_used(queue, monkeypatch, fix):
    monkeypatch.setattr(support, "_load", functools.cache(support._load.__wrapped__))
    if fix == "install jax>=":
        monkeypatch.setattr(jax, "__version__", "0.4.30")
    else:
        monkeypatch.setitem(sys.modules, private.__name__, None)
    queue.enqueue(1)
    with pytest.raises(RuntimeError, match=fix):
        jax.jit(lambda: queue.enqueue(2))()
    assert_array_equal(queue.dequeue(), [1])


@pytest.mark.parametrize("wrap", [jax.jit, jax.checkpoint, "custom_jvp", "custom_vjp"])
def test_harvest_reaches_into_calls(queue, wrap):
    def inner(x):
        queue.enqueue(x)
        return x * x

    if wrap == "custom_jvp":
        function = jax.custom_jvp(inner)
        function.defjvp(lambda xs, ts: (inner(xs[0]), 2 * xs[0] * ts[0]))
    elif wrap == "custom_vjp":
        function = jax.custom_vjp(inner)
        function.defvjp(lambda x: (inner(x), x), lambda x, g: (2 * x * g,))
    else:
        function = wrap(inner)
    for outer, expected in ((function, 9), (jax.grad(function), 6)):
        result, taken = jax.jit(lambda x, outer=outer: harvest(outer, x))(3.0)
        assert (result, taken.leaves, list(queue)) == (expected, [[3]], [])


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Metrics:
    loss: jax.Array
    parts: dict
    title: str = dataclasses.field(metadata={"static": True}, default="train")


def test_any_pytree_arrives_as_itself_and_dicts_join_in_any_order(queue):
    value = Metrics(1.0, {"b": jnp.ones(2), "a": jax.tree_util.Partial(print, 2)})
    queue.enqueue(jax.tree.map(jnp.asarray, value))
    jax.jit(queue.enqueue)(value)  # which sorts the keys
    got = queue.dequeue()
    assert (type(got), got.title, got.loss.tolist()) == (Metrics, "train", [1, 1])
    assert (got.parts["b"].shape, got.parts["a"].args[0].tolist()) == ((2, 2), [2, 2])


def test_entries_from_several_threads_in_turn_are_all_there_and_in_order(queue):
    rows = NamedSharding(Mesh(jax.devices(), "data"), PartitionSpec("data"))
    x = jax.device_put(np.ones((128, 128), np.float32), rows)

    # On two devices, a call returns before its host callbacks have run.
    @jax.jit
    def step(number, length):
        total = jax.lax.fori_loop(0, length, lambda _, y: jnp.tanh(y @ y.T), x).sum()
        queue.enqueue({"number": number, "total": total})

    with ThreadPoolExecutor(1) as worker:
        step(0, 100)
        worker.submit(step, 1, 1).result()
        worker.submit(step, 2, 100).result()
        step(3, 100)
        worker.submit(queue.enqueue, {"number": np.int32(4), "total": np.float32(0)}).result()
        worker.submit(step, 5, 100).result()
        assert queue.dequeue()["number"].tolist() == list(range(6))


ON_EACH_HOST = """
import sys, jax, numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from trainrig.ipu_outfeed import OutfeedQueue, collect

address, rank = sys.argv[1], int(sys.argv[2])
jax.distributed.initialize(
    address, 2, rank, coordinator_bind_address=address, cluster_detection_method="deactivate"
)
rows = NamedSharding(Mesh(jax.devices(), "data"), PartitionSpec("data"))
x = jax.make_array_from_process_local_data(rows, np.full(2, rank + 1))
queue = OutfeedQueue()
step = lambda x: queue.enqueue(x.sum())
try:
    jax.jit(step)(x)
except NotImplementedError as error:
    refused = "several hosts" in str(error)
jax.jit(step)(np.array([rank]))
print(refused, queue.dequeue().item() == rank, jax.jit(collect(step))(x)[1].item())
"""


@pytest.mark.slow
def test_a_computation_over_two_hosts_is_refused_unless_it_is_collected():
    env = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{free.getsockname()[1]}"
    with contextlib.ExitStack() as stack:
        hosts = []
        for rank in "01":
            command = [sys.executable, "-c", ON_EACH_HOST, address, rank]
            host = subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=env)
            hosts.append(stack.enter_context(host))
            stack.callback(host.kill)
        for host in hosts:
            assert host.communicate(timeout=300)[0].endswith("True True 6\n")
