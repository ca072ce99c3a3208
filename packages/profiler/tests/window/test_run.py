"""`trainrig-profile run`, on scripts that know nothing of this package."""

import json
import os
import subprocess
import sys
import textwrap

import jax
import pytest
import tensorflow as tf
import torch

from trainrig.profiler import load, summarize

from ..helpers import command, row

TORCH = """
import torch
from torch import nn
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList([nn.Linear(8, 8), nn.Linear(8, 8)])
    def forward(self, x):
        return self.blocks[1](self.blocks[0](x))
torch.manual_seed(0)
model, x = Net(), torch.ones(4, 8)
def backward():
    model(x).sum().backward()
def sgd():
    return torch.optim.SGD(model.parameters(), 0.01)
"""
JAX = """
import functools, jax, jax.numpy as jnp
def loss(weights, x):
    return jnp.tanh(x @ weights[0] @ weights[1]).sum()
def train_step(weights, x):
    return [w - 0.1 * g for w, g in zip(weights, jax.grad(loss)(weights, x))]
weights, x = [jnp.eye(8), jnp.eye(8)], jnp.ones((4, 8))
"""
TENSORFLOW = """
import tensorflow as tf
w = tf.Variable(tf.eye(8))
def train_step(x):
    with tf.GradientTape() as tape:
        loss = tf.reduce_sum(x @ w)
    w.assign_sub(tape.gradient(loss, w))
x = tf.ones((4, 8))
"""


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Run a script in this process, skipping 2 steps and recording 3 unless the options differ."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", [])
    monkeypatch.setattr(sys, "path", sys.path.copy())

    def run(prelude, body, *options, arguments=()):
        (tmp_path / "train.py").write_text(prelude + textwrap.dedent(body))
        options = "--skip", 2, "--steps", 3, *options
        return command(capsys, "run", *options, "train.py", *arguments)

    return run


def summary_of(run, prelude, body, *options):
    status, out, err = run(prelude, body, "--json", *options)
    assert status == 0, err
    return json.loads(out)


def numbers(summary):
    return [step["number"] for step in summary["steps"]]


def what_a_step_is(summary):
    (note,) = (note for note in summary["warnings"] if note.startswith("a step here is "))
    return note


@pytest.mark.parametrize(
    ("body", "step", "layers"),
    [
        ("o = sgd()\nfor _ in range(9): backward(); o.step()", "SGD.step", 6),
        # Gradients accumulate over four batches, and a scheduler wraps the optimiser.
        (
            "o = sgd(); s = torch.optim.lr_scheduler.StepLR(o, 1)\n"
            "for _ in range(9): [backward() for _ in range(4)]; o.step(); s.step()",
            "SGD.step",
            24,
        ),
        # An evaluation comes first.
        (
            "[model(x) for _ in range(9)]; o = sgd()\nfor _ in range(9): o.step(backward)",
            "SGD.step",
            6,
        ),
        (
            "a, b = sgd(), sgd()\nfor _ in range(9): backward(); a.step(); backward(); b.step()",
            "SGD.step",
            12,
        ),
        (
            "class Own(torch.optim.SGD):\n def step(self): super().step()\n"
            "sgd(); o = Own(model.parameters())\nfor _ in range(9): backward(); o.step()",
            "Own.step",
            6,
        ),
        # One optimiser warms up for exactly the steps that are skipped.
        (
            "a, b = sgd(), sgd(); a.step(); a.step()\nfor _ in range(9): backward(); b.step()",
            "SGD.step",
            6,
        ),
        ("for _ in range(9): backward()", "backward at train.py:", 6),
        ("for _ in range(9): model(x)", "a call of Net", 6),
        (
            "import threading\ndef train():\n o = sgd()\n for _ in range(9): backward(); o.step()\n"
            "threading.Thread(target=train).start()",
            "SGD.step",
            6,
        ),
    ],
)
def test_the_steps_of_a_torch_script_are_found(run, body, step, layers):
    summary = summary_of(run, TORCH, body)
    assert numbers(summary) == [2, 3, 4]
    assert step in what_a_step_is(summary)
    assert row(summary["ops"], "aten::addmm")["count"] == layers


@pytest.mark.parametrize(
    ("prelude", "body", "step"),
    [
        (JAX, "f = jax.jit(train_step)\nfor _ in range(9): weights = f(weights, x)", "train_step"),
        # Other jitted functions are called earlier, and more often.
        (
            JAX,
            """
            double, evaluate = jax.jit(lambda x: 2 * x), jax.jit(loss)
            f = jax.jit(donate_argnums=0)(train_step)
            [double(x) for _ in range(9)]
            for _ in range(9):
                evaluate(weights, x)
                weights = f(weights, double(double(x)))
            """,
            "train_step",
        ),
        (
            JAX,
            "f = jax.jit(train_step).lower(weights, x).compile()\nfor _ in range(9): f(weights, x)",
            "Compiled",
        ),
        (JAX, "for _ in range(6): weights = train_step(weights, x)", "grad(loss)"),
        (
            TENSORFLOW,
            """
            f, double = tf.function(train_step), tf.function(lambda x: 2 * x, autograph=False)
            for _ in range(9):
                f(double(double(x)))
            """,
            "train_step",
        ),
        (TENSORFLOW, "for _ in range(9): train_step(x)", "a gradient at train.py:7"),
    ],
    ids=["jit", "several", "ahead of time", "eager", "tf.function", "eager tensorflow"],
)
def test_the_steps_of_a_jax_or_tensorflow_script_are_found(run, prelude, body, step):
    summary = summary_of(run, prelude, body)
    assert numbers(summary) == [2, 3, 4]
    assert step in what_a_step_is(summary)
    assert summary["ops"]


def test_a_scripts_own_marks_are_its_steps(run):
    body = """
        from trainrig.profiler import StepTraceContext
        o = sgd()
        for i in range(10, 19):
            with StepTraceContext(f"pair {i}", i):
                for _ in range(2):
                    backward(); o.step()
    """
    summary = summary_of(run, TORCH, body)
    assert numbers(summary) == [12, 13, 14]
    assert row(summary["ops"], "aten::addmm")["count"] == 12


def test_a_step_may_end_inside_the_scripts_own_annotation(run):
    body = """
        from trainrig.profiler import TraceContext
        o = sgd()
        for _ in range(9):
            with TraceContext("model"):
                backward()
            with TraceContext("update"):
                o.step()
    """
    summary = summary_of(run, TORCH, body)
    assert numbers(summary) == [2, 3, 4]
    assert row(summary["ops"], "aten::addmm")["scope"].startswith("model")


def test_modules_flops_and_memory_are_recorded(run):
    body = "o, kept = sgd(), []\nfor _ in range(9): backward(); o.step(); kept += [x.repeat(99, 1)]"
    summary = summary_of(run, TORCH, body, "--memory", "--skip", 0)
    assert numbers(summary) == [0, 1, 2]
    assert any(module["name"].endswith("blocks.1") for module in summary["modules"])
    assert summary["flops"]
    assert summary["memory"][0]["peak_bytes"] >= 2 * 99 * 4 * 8 * 4
    assert summary["memory"][0]["counted_from_start"]  # the weights are not in it


def test_jaxs_memory_is_sampled_between_steps(run):
    body = """
        f, kept = jax.jit(train_step), []
        for _ in range(9):
            kept.append(jnp.ones(1000))
            weights = f(weights, x)
    """
    summary = summary_of(run, JAX, body, "--memory")
    samples = [event.metadata["Bytes"] for event in load("profile.xplane.pb").events("[memory]")]
    assert len(samples) == 4
    assert samples[2:] == [4000, 4000]
    assert summary["memory"]
    assert not summary["annotations"]


@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's count of resident pages")
def test_tensorflows_memory_on_a_cpu_is_the_processs(run):
    body = "kept = []\nfor _ in range(6): kept.append(tf.ones(10_000_000) * 2); train_step(x)"
    summary = summary_of(run, TENSORFLOW, body, "--memory")
    assert summary["memory"][0]["peak_bytes"] > 5 * 40e6
    assert any("resident memory" in note for note in summary["warnings"])


def test_the_script_computes_the_same_and_everything_is_put_back(run):
    def functions():
        return (
            (
                torch.nn.Module._call_impl,
                torch.Tensor.backward,
                torch.optim.SGD.step,
                torch.compile,
            ),
            (jax.jit, jax.grad, tf.GradientTape.gradient, sys.meta_path.copy()),
        )

    body = "o = sgd()\nfor _ in range(9): backward(); o.step()\nresult = model(x).sum().item()\n"
    exec(TORCH + body, plain := {})
    before = functions()
    status, out, _ = run(TORCH, body + "print(result)")
    assert (status, out.splitlines()[0]) == (0, str(plain["result"]))
    assert "Budget" in out
    assert functions() == before


def test_a_jitted_function_is_still_what_jax_made(run):
    body = """
        import copy, inspect
        f = jax.jit(train_step)
        assert isinstance(f, jax.stages.Wrapped) and f.__name__ == "train_step"
        assert list(inspect.signature(f).parameters) == ["weights", "x"]
        assert jax.export.export(f)(weights, x).fun_name == "train_step"
        assert f.eval_shape(weights, x)[0].shape == (8, 8)
        class Model:
            @functools.partial(jax.jit, static_argnums=0)
            def double(self, x): return 2 * x
        assert Model().double(1) == 2 == copy.deepcopy(jax.jit(lambda x: 2 * x))(1)
        for _ in range(9): f(weights, x)
    """
    assert numbers(summary_of(run, JAX, body)) == [2, 3, 4]


def test_a_short_loop_gives_its_whole_steps_and_says_so(run):
    summary = summary_of(run, TORCH, "o = sgd()\nfor _ in range(4): backward(); o.step()")
    assert numbers(summary) == [2, 3]
    assert any("lacks 1 of the 3 steps" in note for note in summary["warnings"])


def test_the_scripts_own_profiler_ends_the_window(run):
    body = """
        o = sgd()
        for _ in range(4): backward(); o.step()
        with torch.profiler.profile() as own:
            for _ in range(3): backward(); o.step()
        calls = {event.key: event.count for event in own.key_averages()}
        assert calls["aten::addmm"] == 6 and "train" not in calls
    """
    summary = summary_of(run, TORCH, body)
    assert numbers(summary) == [2, 3]
    assert "a profiler of its own" in " ".join(summary["warnings"])


def test_a_long_evaluation_ends_the_window(run):
    body = "o = sgd()\nfor _ in range(3): backward(); o.step()\nfor _ in range(999): model(x)"
    assert row(summary_of(run, TORCH, body)["ops"], "aten::addmm")["count"] < 500


@pytest.mark.parametrize(
    ("ending", "status", "steps"),
    [("1 / 0", 2, 2), ("raise SystemExit(7)", 7, 2), ("raise KeyboardInterrupt", 130, 1)],
)
def test_a_script_that_ends_badly_still_gets_its_summary(run, ending, status, steps):
    got, out, err = run(TORCH, f"o = sgd()\nfor _ in range(3): backward(); o.step()\n{ending}")
    assert (got, len(summarize("profile.xplane.pb").steps)) == (status, steps)
    assert "Budget" in out
    assert ("lacks the rest of step 3" in out) == (steps == 2)
    assert (err.count("  File "), 'train.py", line' in err) == (status == 2, status == 2)


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("pass", "found no steps"),
        ("raise SystemExit(2)", "first mend the script's own failure"),
        ("o = sgd(); o.step()", "ended after 1 steps (a call of SGD.step)"),
        (
            "o = sgd()\nwith torch.profiler.profile():\n for _ in range(9): o.step()\nprint('end')",
            "torch's profiler is already running",
        ),
    ],
)
def test_when_nothing_is_recorded_the_reason_takes_one_line(run, body, cause):
    status, out, err = run(TORCH, body)
    assert (status, err.count("\n"), out) == (2, 1, "end\n" * ("end" in body))
    assert cause in err


def test_bad_arguments_are_refused_before_the_script_runs(run, capsys):
    for output in ("train.py", ".", "gs://bucket/run.pb"):
        status, out, err = run("", "print('ran')", "-o", output)
        assert (status, out, err.count("\n")) == (2, "", 1)
    assert command(capsys, "run", "python", "train.py")[0] == 2


def test_the_script_gets_its_own_arguments(run, tmp_path):
    arguments = ["--steps", "9", "--", "-o", "x"]
    _, out, _ = run("", "import sys; print(sys.argv, __name__, __file__)", arguments=arguments)
    script = str(tmp_path / "train.py")
    assert out == f"{[script, *arguments]} __main__ {script}\n"


@pytest.mark.slow
def test_a_compiled_function_that_holds_the_optimiser_lies_within_its_step(run):
    body = """
        o = sgd()
        @torch.compile(backend="eager")
        def step(x):
            model(x).sum().backward()
            o.step()
        for _ in range(9): step(x)
    """
    summary = summary_of(run, TORCH, body)
    assert "SGD.step" in what_a_step_is(summary)
    trace = load("profile.xplane.pb")
    regions = [event for event in trace.events() if event.name.startswith("Torch-Compiled")]
    for step in trace.events("train"):
        inside = [e for e in regions if 0 <= e.start_us - step.start_us < step.duration_us]
        assert max(e.start_us + e.duration_us for e in inside) <= step.start_us + step.duration_us


@pytest.mark.slow
def test_a_fresh_process_with_workers_and_a_compiled_model(tmp_path):
    (tmp_path / "network.py").write_text(TORCH)
    script = """
        import os, sys
        assert not {"numpy", "torch"} & set(sys.modules)
        assert "OPENBLAS_NUM_THREADS" not in os.environ
        from network import *
        graphs = []
        compiled = torch.compile(model, backend=lambda g, _: graphs.append(g) or g.forward)
        o = sgd()
        for batch in torch.utils.data.DataLoader([x] * 9, num_workers=1):
            compiled(batch).sum().backward()
            o.step()
        assert len(graphs) == 1
    """
    (tmp_path / "train.py").write_text(textwrap.dedent(script))
    environment = {key: value for key, value in os.environ.items() if "OPENBLAS" not in key}
    arguments = ["-m", "trainrig.profiler", "run", "--json", "--skip=2", "--steps=3", "-m", "train"]
    done = subprocess.run(
        [sys.executable, *arguments], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-3000:]
    summary = json.loads(done.stdout)
    assert numbers(summary) == [2, 3, 4]
    assert "recompile" not in [finding["kind"] for finding in summary["findings"]]
    notes = " ".join(summary["warnings"])
    assert "worker processes" in notes
    assert "names of torch's modules" in notes
