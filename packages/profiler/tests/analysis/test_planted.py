"""Faults planted in real programs.

Only which events occur, and in what order, is taken from a recording. Where a finding depends on
time, the trace is given a clock of the test's own.
"""

import contextlib
import functools
import inspect
import operator
import re
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tensorflow as tf
import torch

from trainrig import profiler
from trainrig.profiler import StepTraceContext, TraceContext, record, summarize

from ..helpers import kinds, only, retimed, row

pytestmark = pytest.mark.slow


def run(framework, step, count=8, marked=True, **options):
    with record(frameworks=[framework], **options) as recording:
        for number in range(count):
            with StepTraceContext("train", number) if marked else contextlib.nullcontext():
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


@pytest.mark.parametrize(
    ("odd", "cause"),
    [
        ((X[:9], 1), "argument `x` went from f32[256,64] to f32[9,64]"),
        ((X, 25), "a static argument went from 1 to 25"),
    ],
)
def test_the_cause_is_the_change_from_the_most_similar_call(odd, cause):
    @functools.partial(jax.jit, static_argnames="scale")
    def train_step(x, scale=2):
        return x.sum() * scale

    def step(number):
        x, scale = odd if number == 2 else (X, 1)
        train_step(x, scale=scale)

    train_step(X)
    step(0)
    trace = run("jax", step, count=3)
    assert only(summarize(trace), "recompile").evidence["causes"] == [cause]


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


def test_tensorflows_cause_is_the_change_from_the_most_similar_call():
    @tf.function
    def model(x, training):
        return x * training

    model(X, True)
    model(X, False)
    trace = run("tensorflow", lambda number: model(X[:9] if number == 2 else X, True), count=3)
    causes = only(summarize(trace), "recompile").evidence["causes"]
    assert causes == ["argument `x` went from float32[256,64] to float32[9,64]"]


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
def matmul(framework):
    x = np.ones((128, 128), np.float32)
    if framework == "torch":
        return functools.partial(torch.mm, *[torch.from_numpy(x)] * 2)
    compile_, array = (jax.jit, jnp.asarray) if framework == "jax" else (tf.function, tf.constant)
    work = functools.partial(compile_(lambda x: x @ x), array(x))
    np.asarray(work())
    return work


@pytest.mark.parametrize("marked", [True, False])
@pytest.mark.parametrize("framework", ["jax", "tensorflow", "torch"])
def test_input_stall_names_the_innermost_annotation(framework, marked):
    work = matmul(framework)

    def step(_):
        with TraceContext("input"), TraceContext("decode"):
            pass
        with TraceContext("compute"):
            profiler.wait(work())

    summary = summarize(retimed(run(framework, step, marked=marked), "decode", 40_000))
    # The last compiled call has no loading after it, so it begins only a fragment of a step.
    count = 8 if marked or framework == "torch" else 7
    assert [step["inferred"] for step in summary.steps] == [not marked] * count
    assert kinds(summary) == ["input_stall"]
    assert summary.findings[0].evidence["annotation"] == "decode"
    assert summary.findings[0].cost_us >= 7 * 40_000


def test_input_stall_in_a_generator_between_steps_that_read_their_loss():
    work = matmul("jax")
    with record(frameworks=["jax"]) as recording:
        for number in profiler.trace_function(lambda: (yield from range(8)), name="loader")():
            with StepTraceContext("train", number):
                jax.device_get(work())
    summary = summarize(retimed(recording.trace, "loader", 40_000))
    assert kinds(summary) == ["input_stall"]
    assert summary.findings[0].evidence["annotation"] == "loader"


@pytest.mark.parametrize(
    ("framework", "loader", "name"),
    [
        ("tensorflow", lambda: tf.data.Dataset.range(8), "IteratorGetNextOp"),
        ("torch", lambda: torch.utils.data.DataLoader(range(8)), "enumerate.DataLoader"),
    ],
)
def test_input_stall_in_the_frameworks_own_loaders(framework, loader, name):
    work, batches = matmul(framework), iter(loader())
    trace = retimed(run(framework, lambda _: (next(batches), work())), name, 40_000)
    assert re.search(name, only(summarize(trace), "input_stall").message)


def scalar(framework):
    """Return a function that computes one number."""
    if framework == "torch":
        return torch.ones(64, 64).sum
    if framework == "tensorflow":
        return functools.partial(tf.reduce_sum, tf.ones((64, 64)))
    total = functools.partial(jax.jit(jnp.sum), jnp.ones((64, 64)))
    total().block_until_ready()
    return total


READS = {
    "float": float,
    "print": print,
    "if": bool,
    "asarray": np.asarray,
    "device_get": jax.device_get,
    **{name: operator.methodcaller(name) for name in ("item", "numpy", "tolist")},
}


@pytest.mark.parametrize(
    ("framework", "read"),
    [
        *(("jax", read) for read in ("float", "print", "if", "item", "tolist", "device_get")),
        *(("torch", read) for read in ("float", "print", "if", "item", "tolist", "asarray")),
        *(("tensorflow", read) for read in ("float", "print", "if", "numpy")),
    ],
)
def test_host_sync(framework, read):
    total = scalar(framework)

    def step(_):
        with TraceContext("metrics"):
            for _ in range(8):
                READS[read](total())

    finding = only(summarize(run(framework, step, count=3)), "host_sync")
    assert finding.evidence["annotation"] == "metrics"
    assert finding.evidence["per_step"] >= 8


def test_reads_after_a_selection_are_not_taken_for_printing():
    x = torch.ones(4)

    def step(_):
        for _ in range(6):
            assert x.masked_select(x > 0).isfinite().all()

    assert only(summarize(run("torch", step, count=3)), "host_sync").evidence["per_step"] == 6


def test_eager_jax_is_launch_bound():
    def step(_):
        x = jnp.ones(8)
        for _ in range(110):
            x = profiler.wait(jnp.sin(x))

    step(0)
    trace = retimed(run("jax", step, count=3), "ParseArguments", 100)
    assert only(summarize(trace), "launch_bound").evidence["launches_per_step"] >= 110


def wait_among_torch_reads(x):
    """The two profilers' clocks differ a little, which must not shuffle their events."""
    for call in (lambda: torch.ones(1).numpy(), x.block_until_ready, lambda: torch.ones(1).item()):
        time.sleep(0.003)
        call()
    time.sleep(0.003)


@pytest.mark.parametrize(
    ("framework", "finish"),
    [
        ("jax", profiler.wait),
        ("jax", jax.block_until_ready),
        ("jax", lambda x: jax.block_until_ready([x, x])),
        ("jax", wait_among_torch_reads),
        ("tensorflow", profiler.wait),
        ("tensorflow", lambda x: x.numpy()),
        ("torch", profiler.wait),
        ("torch", print),
    ],
)
def test_a_healthy_run_has_no_findings(framework, finish):
    work = matmul("jax") if framework == "jax" else scalar(framework)
    with record(frameworks={framework, "torch"}) as recording:
        for number in range(8):
            with StepTraceContext("train", number):
                finish(work())
    assert summarize(retimed(recording.trace)).findings == []


def test_diff_names_a_slow_op():
    def trace(slow, rows=256):
        @jax.jit
        def model(x):
            with TraceContext("head"):
                return (jnp.sort(jnp.tile(x, (2, 2)).ravel()) if slow else x).sum()

        x = jnp.ones((rows, 64))
        model(x).block_until_ready()
        return run("jax", lambda _: model(x).block_until_ready())

    before, after = trace(False), trace(True)
    result = profiler.diff(retimed(before), retimed(after, "sort", 50_000), fail_above=50)
    assert result.regression
    assert result.ops[0]["name"].startswith("sort")
    assert row(summarize(after).ops, result.ops[0]["name"])["scope"] == "head"
    others = trace(False), trace(False, rows=300), after
    assert [profiler.diff(before, other).same_work for other in others] == [True, False, False]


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


def test_xla_still_leaves_the_marks_that_time_work_on_its_thread_pool():
    work = matmul("jax")
    trace = run("jax", lambda _: profiler.wait(work()))
    marks = {f"end: {op['name']}" for op in summarize(trace).ops}
    assert {event.name for event in trace.events()} > {"ThreadpoolListener::StartRegion", *marks}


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
    assert {op["count"] for op in summarize(run("jax", advance, count=8)).ops} == {8}
