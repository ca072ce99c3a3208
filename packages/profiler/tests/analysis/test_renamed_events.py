"""Events are renamed in traces of real recompiles, as a later release of a framework might."""

import contextlib
import json
import re

import jax
import numpy as np
import pytest
import tensorflow as tf
import torch

from trainrig.profiler import StepTraceContext, diff, record, summarize
from trainrig.profiler._formats import perfetto
from trainrig.profiler._formats.trace import parse_trace

from ..helpers import kinds

JAX_CALLS = "PjitFunction"
JAX_PHASES = "backend_compile|lower_sharding_computation|RunBackend"


def new_step():
    def step(x):
        return (x * 2 + 1) ** 2

    return step


def run(framework, function, array=np.ones):
    with record(frameworks=[framework]) as recording:
        for number, rows in enumerate((2, 2, 3, 3)):
            with StepTraceContext("train", number):
                jax.block_until_ready(function(array(rows)))
    return recording.trace


def recompiling(framework):
    if framework == "torch":
        torch.compiler.reset()
        return run("torch", torch.compile(new_step(), backend="eager"), torch.ones)
    compile_ = jax.jit if framework == "jax" else tf.function
    return run(framework, compile_(new_step()))


def renamed(trace, pattern):
    events = list(perfetto.events([trace]))
    changed = [event for event in events if re.search(pattern, event["name"])]
    assert changed
    for event in changed:
        event["name"] = re.sub(pattern, "Renamed", event["name"])
    return parse_trace(json.dumps(events).encode(), "renamed")


def about_renaming(result):
    return [warning for warning in result.warnings if "renamed its events" in warning]


@pytest.mark.parametrize(
    ("framework", "pattern"),
    [
        ("jax", JAX_CALLS),
        ("jax", JAX_PHASES),
        ("jax", f"{JAX_CALLS}|{JAX_PHASES}"),
        ("tensorflow", "graph_building"),
        pytest.param("torch", "compile_inner|entire_frame_compile", marks=pytest.mark.slow),
        pytest.param("torch", "(?<!re)compile|dynamo", marks=pytest.mark.slow),
    ],
)
def test_a_recompile_does_not_vanish_in_silence(framework, pattern):
    trace = recompiling(framework)
    assert "recompile" in kinds(summarize(trace))
    assert about_renaming(summarize(trace)) == []

    later = renamed(trace, pattern)
    summary = summarize(later)
    assert "recompile" not in kinds(summary)
    (warning,) = about_renaming(summary)
    assert warning.startswith(f"{framework} noted a recompile of `step`")
    assert about_renaming(diff(trace, later)) == [f"renamed: {warning}"]


def test_a_function_defined_anew_does_not_vanish_in_silence():
    trace = run("jax", lambda x: jax.jit(new_step())(x))
    assert len(about_renaming(summarize(renamed(trace, JAX_CALLS)))) == 1


def test_a_first_compilation_gives_no_warning_under_any_name():
    trace = run("jax", jax.jit(new_step()), lambda rows: np.ones(2))
    assert about_renaming(summarize(renamed(trace, JAX_CALLS))) == []


# Each is given a jitted function that has been compiled for 2 rows, and may trace it again.
ORDINARY = {
    "ahead of time": lambda step, x: step.lower(x).compile()(x),
    "lowered only": lambda step, x: step.lower(x),
    "eval_shape": jax.eval_shape,
    "eval_shape beside calls": lambda step, x: (jax.eval_shape(step, x), step(np.ones(2))),
    "a call in eval_shape": lambda step, x: (
        jax.eval_shape(lambda y: step(y), x),
        step(np.ones(2)),
    ),
    "make_jaxpr": lambda step, x: str(jax.make_jaxpr(step)(x)),
    "checkpoint": lambda step, x: jax.checkpoint(step)(x),
    "grad": lambda step, x: jax.grad(lambda y: step(y).sum())(x),
    "vmap": lambda step, x: jax.vmap(step)(x),
    "scan": lambda step, x: jax.lax.scan(lambda carry, y: (carry, step(y)), 0, x),
}


@pytest.mark.parametrize("use", ORDINARY)
def test_tracing_again_in_jax_is_not_taken_for_a_renaming(use):
    step = jax.jit(new_step())
    step(np.ones(2))
    trace = run("jax", lambda x: ORDINARY[use](step, x))
    assert list(trace.events("trainrig.recompile"))
    assert about_renaming(summarize(trace)) == []


def test_a_call_that_fails_while_tracing_is_not_taken_for_a_renaming():
    @jax.jit
    def step(x):
        return x @ np.ones(2)

    def attempt(x):
        with contextlib.suppress(TypeError):
            step(x)
        return step(np.ones(2))

    assert about_renaming(summarize(run("jax", attempt))) == []


def test_a_concrete_function_is_not_taken_for_a_renaming():
    trace = run("tensorflow", tf.function(new_step()).get_concrete_function)
    assert list(trace.events("trainrig.recompile"))
    assert about_renaming(summarize(trace)) == []


@pytest.mark.slow
def test_torchs_limit_on_recompiles_is_not_taken_for_a_renaming():
    torch.compiler.reset()
    step = torch.compile(new_step(), backend="eager")
    with torch._dynamo.config.patch(recompile_limit=1):
        step(torch.ones(2))
        trace = run("torch", step, torch.ones)
    assert about_renaming(summarize(trace)) == []
