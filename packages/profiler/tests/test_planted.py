"""Faults planted in real programs. Only those that dwarf any noise are asserted."""

import functools
import inspect
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tensorflow as tf
import torch

from trainrig import profiler
from trainrig.profiler import StepTraceContext, TraceContext, record, summarize

from .helpers import kinds, only, row


def run(framework, step, count=8, **options):
    with record(frameworks=[framework], **options) as recording:
        for number in range(count):
            with StepTraceContext("train", number):
                step(number)
    return recording.trace


X = np.ones((256, 64), np.float32)
CHANGES = {
    "shape": ((np.ones((300, 64), np.float32), 1), "`x` went from f32[256,64] to f32[300,64]"),
    "dtype": ((X.astype(np.float16), 1), "`x` went from f32[256,64] to f16[256,64]"),
    "static": ((X, 25), "static argument"),
}


@pytest.mark.parametrize("own_profiler", [False, True])
@pytest.mark.parametrize("change", CHANGES)
def test_jax_recompile(change, own_profiler, tmp_path):
    @functools.partial(jax.jit, static_argnums=2)
    def train_step(params, x, scale):
        return (x @ params["w"]).sum() * scale

    params = {"w": jnp.ones((64, 8))}
    odd, cause = CHANGES[change]
    train_step(params, X, 1)
    with jax.profiler.trace(tmp_path) if own_profiler else record(tmp_path / "t.xplane.pb"):
        for number in range(8):
            with StepTraceContext("train", number):
                train_step(params, *(odd if number == 5 else (X, 1))).block_until_ready()
    summary = summarize(tmp_path)
    finding = only(summary, "recompile")
    assert finding.message.startswith("step 5 took ")
    assert "`train_step` recompiled because " in finding.message
    assert cause in finding.message
    if change == "static" and not own_profiler:
        assert finding.message.endswith("from 1 to 25")
    assert 0 < summary.steps[5]["compile_us"] <= finding.cost_us <= summary.steps[5]["duration_us"]


def test_a_function_jitted_anew_in_each_step():
    trace = run("jax", lambda _: jax.jit(lambda x: x * 3)(X), count=3)
    finding = only(summarize(trace), "recompile")
    assert finding.evidence["count"] == 2
    assert "defined anew" in finding.message


def test_eager_ops_that_meet_new_shapes_make_one_finding():
    trace = run("jax", lambda number: jnp.cos(X[: 201 + number]) * 2, count=4)
    finding = only(summarize(trace), "recompile")
    assert finding.evidence["steps"] == [1, 2, 3]


def test_first_compilations_are_not_recompiles():
    @jax.jit
    def activation(x):
        return jnp.tanh(x)

    @jax.jit
    def first_step(x):
        return activation(activation(x)[:5])

    @jax.jit
    def first_evaluation(x):
        return activation(x[:7])

    def step(number):
        if number == 0:
            jnp.zeros((3, 11)) + jnp.zeros(11) + jnp.zeros((2, 3, 11))
        profiler.wait(first_evaluation(X) if number == 3 else first_step(X))

    summary = summarize(run("jax", step))
    assert "recompile" not in kinds(summary)
    assert summary.steps[3]["compile_us"] > 0


@pytest.mark.parametrize(
    ("odd", "cause"),
    [
        ((X[:9], 1), "`x` went from float32[256,64] to float32[9,64]"),
        ((X.astype(np.float64), 1), "`x` went from float32[256,64] to float64[256,64]"),
        ((X, 25), "`scale` went from 1 to 25"),
    ],
)
def test_tensorflow_recompile(odd, cause):
    @tf.function
    def train_step(x, scale):
        return tf.reduce_sum(x) * scale

    trace = run("tensorflow", lambda number: train_step(*(odd if number == 5 else (X, 1))))
    finding = only(summarize(trace), "recompile")
    assert finding.evidence["steps"] == [5]
    assert f"`train_step` recompiled because argument {cause}" in finding.message


@pytest.mark.parametrize(
    ("odd", "cause"),
    [((X[:9], 1), "expected 256, actual 9"), ((X.astype(float), 1), "dtype"), ((X, 25), "scale")],
)
def test_torch_recompile(odd, cause):
    torch.compiler.reset()

    @torch.compile(backend="eager", dynamic=False)
    def train_step(x, scale):
        return x.sum() * scale

    def step(number):
        x, scale = odd if number == 5 else (X, 1)
        train_step(torch.from_numpy(x), scale)

    finding = only(summarize(run("torch", step)), "recompile")
    assert finding.evidence["steps"] == [5]
    assert "`train_step` recompiled because" in finding.message
    assert cause in finding.message


@functools.cache
def matmul(framework, size=128):
    x = np.ones((size, size), np.float32)
    if framework == "torch":
        return functools.partial(torch.mm, *[torch.from_numpy(x)] * 2)
    compile_, array = (jax.jit, jnp.asarray) if framework == "jax" else (tf.function, tf.constant)
    work = functools.partial(compile_(lambda x: x @ x), array(x))
    np.asarray(work())
    return work


@pytest.mark.parametrize("framework", ["jax", "tensorflow", "torch"])
def test_input_stall_names_the_innermost_annotation(framework):
    work = matmul(framework)

    def step(_):
        with TraceContext("input"), TraceContext("decode"):
            time.sleep(0.04)
        with TraceContext("compute"):
            profiler.wait(work())

    finding = only(summarize(run(framework, step)), "input_stall")
    assert "`decode`" in finding.message
    assert finding.cost_us > 7 * 38_000


def test_input_stall_between_steps_that_are_not_marked():
    work = matmul("jax")

    @profiler.trace_function(name="loader")
    def batches():
        for _ in range(8):
            yield time.sleep(0.04)

    with record(frameworks=["jax"]) as recording:
        for _ in batches():
            work().block_until_ready()
    summary = summarize(recording.trace)
    assert [step["inferred"] for step in summary.steps] == [True] * 8
    assert only(summary, "input_stall").evidence["annotation"] == "loader"


def test_input_stall_in_the_frameworks_own_loaders():
    def slow(item):
        time.sleep(0.04)
        return item

    dataset = tf.data.Dataset.from_generator(
        lambda: map(slow, range(8)), output_signature=tf.TensorSpec((), tf.int32)
    )
    loaders = {
        "tensorflow": (iter(dataset), "IteratorGetNext"),
        "torch": (iter(torch.utils.data.DataLoader(range(8), collate_fn=slow)), "DataLoader"),
    }
    for framework, (batches, name) in loaders.items():
        work = matmul(framework)
        trace = run(framework, lambda _, batches=batches, work=work: (next(batches), work()))
        assert name in only(summarize(trace), "input_stall").message


@pytest.mark.parametrize(("framework", "read"), [("jax", float), ("torch", torch.Tensor.item)])
def test_host_sync(framework, read):
    total = jax.jit(jnp.sum) if framework == "jax" else torch.sum
    x = jnp.ones((64, 64)) if framework == "jax" else torch.ones(64, 64)
    total(x)

    def step(_):
        with TraceContext("metrics"):
            for _ in range(40):
                read(total(x))

    finding = only(summarize(run(framework, step, count=21)), "host_sync")
    assert finding.evidence["annotation"] == "metrics"
    assert finding.evidence["per_step"] >= 20


def test_eager_jax_is_launch_bound():
    def step(_):
        x = jnp.ones(8)
        for _ in range(110):
            x = jnp.sin(x)

    step(0)
    finding = only(summarize(run("jax", step, count=61)), "launch_bound")
    assert finding.evidence["launches_per_step"] >= 110


@pytest.mark.parametrize("framework", ["jax", "tensorflow", "torch"])
def test_a_healthy_run_has_no_findings(framework):
    work = matmul(framework, 512)
    assert summarize(run(framework, lambda _: profiler.wait(work()), count=21)).findings == []


def test_diff_names_a_slow_op():
    def trace(slow):
        @jax.jit
        def model(x):
            with TraceContext("head"):
                return (jnp.sort(jnp.tile(x, (4, 4)).ravel()) if slow else x).sum()

        x = jnp.asarray(np.random.default_rng(0).random(X.shape))
        model(x).block_until_ready()
        return run("jax", lambda _: model(x).block_until_ready(), count=9)

    result = profiler.diff(trace(False), trace(True), fail_above=50)
    assert result.regression
    assert "sort" in result.ops[0]["name"]
    assert result.scopes[0]["name"] == "head"


def test_jax_ops_have_scopes_lines_and_directions():
    def loss(w, x):
        with jax.named_scope("encoder"):
            h = jnp.tanh(x @ w)  # the line
        return (h * h).sum()

    gradient, x = jax.jit(jax.grad(loss)), jnp.ones((512, 512))
    gradient(x, x).block_until_ready()
    summary = summarize(run("jax", lambda _: profiler.wait(gradient(x, x))))
    line = inspect.getsourcelines(loss)[1] + 2
    for entry in (row(summary.scopes, "encoder"), row(summary.sources, f"{__file__}:{line}")):
        assert min(entry["forward_us"], entry["backward_us"]) > 0


def test_work_handed_to_the_thread_pool_counts_as_the_ops_time():
    convolve = jax.jit(lambda x: jax.lax.conv(x, x[:, :, :5, :5], (1, 1), "SAME"))
    x = jnp.ones((32, 32, 32, 32))
    convolve(x).block_until_ready()
    summary = summarize(run("jax", lambda _: profiler.wait(convolve(x)), count=5))
    assert max(step["busy_us"] / step["duration_us"] for step in summary.steps) > 0.5


def test_torch_ops_have_scopes_lines_and_directions():
    layer = torch.nn.Linear(64, 64)

    def step(_):
        with TraceContext("encoder"):
            loss = layer(torch.from_numpy(X)).sum()
        loss.backward()

    summary = summarize(run("torch", step, python_tracer=True))
    scope = row(summary.scopes, "encoder/Linear_0")
    (source,) = (
        e for e in summary.sources if e["name"].endswith(f":{step.__code__.co_firstlineno}")
    )
    for entry in (scope, source):
        assert min(entry["forward_us"], entry["backward_us"]) > 0


def test_tensorflow_ops_have_scopes_and_directions():
    @tf.function
    def gradient(x):
        with tf.GradientTape() as tape, tf.name_scope("encoder"):
            tape.watch(x)
            y = tf.tanh(x)
        return tape.gradient(y, x)

    entry = row(summarize(run("tensorflow", lambda _: gradient(X))).scopes, "encoder")
    assert min(entry["forward_us"], entry["backward_us"]) > 0


@pytest.mark.parametrize("name", ["_train_step", "_update", "dynamic_loss"])
def test_a_function_is_not_taken_for_an_eager_op_by_its_prefix(name):
    def function(x):
        return x.sum()

    function.__name__ = function.__qualname__ = name
    step = jax.jit(function)
    step(X)
    with record(frameworks=["jax"]) as recording:
        for number in range(6):
            step(X[:9] if number == 4 else X).block_until_ready()
    summary = summarize(recording.trace)
    assert [step["name"] for step in summary.steps] == [name] * 6
    assert only(summary, "recompile").evidence["steps"] == [4]


def test_eager_ops_that_warm_up_on_several_shapes_are_not_recompiles():
    def step(number):
        for size in (13, 17) * (number == 0):
            x = jax.random.normal(jax.random.key(0), (size,))
            jnp.where(x > 0, jax.nn.sigmoid(x), jnp.log1p(x)).cumsum().mean()

    assert "recompile" not in kinds(summarize(run("jax", step, count=3)))


def test_a_loop_that_never_waits_is_recorded_whole_and_without_its_warm_up():
    step, state = jax.jit(lambda x: x @ x / 512), [jnp.ones((512, 512))]

    def advance(_):
        state[0] = step(state[0])

    for number in range(4):
        advance(number)
    assert summarize(run("jax", advance, count=8)).ops[0]["count"] == 8
