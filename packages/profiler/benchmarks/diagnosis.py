"""Whether planted faults are named, and whether healthy runs are left alone."""

import functools
import itertools
import time

import jax
import jax.numpy as jnp
import numpy as np
import torch

from benchlib import print_setup, print_table
from trainrig import profiler

RUNS, STEPS, FAIL_ABOVE = 20, 30, 10
X = np.random.default_rng(0).standard_normal((256, 256), np.float32)


def jax_model():
    def loss(weights, x, slow):
        for w in weights:
            x = jnp.tanh(x @ w)
        return (jnp.sort(x) if slow else x).mean()

    @functools.partial(jax.jit, static_argnums=(2, 3))
    def train_step(weights, x, rate, slow):
        gradients = jax.grad(loss)(weights, x, slow)
        return [w - rate * g for w, g in zip(weights, gradients, strict=True)]

    weights, norm = [jnp.asarray(X / 16)] * 4, jax.jit(jnp.linalg.norm)

    def step(x=X, rate=0.1, slow=False, reads=0):
        new = train_step(weights, x, rate, slow)
        for index in range(reads):
            float(norm(new[index % 4]))
        jax.block_until_ready(new)

    return step


def torch_model():
    layers = [m for _ in range(4) for m in (torch.nn.Linear(256, 256), torch.nn.Tanh())]
    model = torch.nn.Sequential(*layers)
    optimizer = torch.optim.Adam(model.parameters())

    def step():
        optimizer.zero_grad()
        loss = model(torch.from_numpy(X)).square().mean()
        loss.backward()
        optimizer.step()
        loss.item()

    return step


def run(framework, step, always=None, once=None, stall=0.0):
    step(**always or {})
    with profiler.record(frameworks=[framework]) as recording:
        for number in range(STEPS):
            with profiler.StepTraceContext("train", number):
                with profiler.TraceContext("load"):
                    time.sleep(stall) if stall else None
                step(**(once if once and number == 5 else always or {}))
    return recording.trace


print_setup("Diagnosis", "jax", "torch")
rows = []
for fault, kind, word, options in (
    ("new shape", "recompile", "f32[300,256]", {"once": {"x": np.resize(X, (300, 256))}}),
    ("new dtype", "recompile", "f16[256,256]", {"once": {"x": X.astype(np.float16)}}),
    ("new static argument", "recompile", "static", {"once": {"rate": 0.2}}),
    ("5 ms of loading a step", "input_stall", "`load`", {"stall": 0.005}),
    ("8 reads a step", "host_sync", "np.asarray", {"always": {"reads": 8}}),
):
    findings = profiler.summarize(run("jax", jax_model(), **options)).findings
    named = any(finding.kind == kind and word in finding.message for finding in findings)
    found = ", ".join(finding.kind for finding in findings)
    rows.append([fault, f"{kind} with {word}", found, "yes" if named else "no"])
step = jax_model()
for fault, word, options in (
    ("a sort", "sort", {"slow": True}),
    ("twice the batch", "", {"x": np.resize(X, (512, 256))}),
):
    result = profiler.diff(run("jax", step), run("jax", step, options), fail_above=FAIL_ABOVE)
    first = result.ops[0]["name"]
    expected = f"diff fails, {word} first" if word else "diff fails"
    rows.append([fault, expected, first, "yes" if result.regression and word in first else "no"])
print_table(["planted", "right answer", "found", "named"], rows)

rows = []
for framework, model in (("jax", step), ("torch", torch_model())):
    traces = [run(framework, model) for _ in range(RUNS + 1)]
    findings = sum(bool(profiler.summarize(trace).findings) for trace in traces[1:])
    diffs = [profiler.diff(*pair, fail_above=FAIL_ABOVE) for pair in itertools.pairwise(traces)]
    failures = sum(result.regression for result in diffs)
    drift = max(result.totals[0]["change_percent"] for result in diffs)
    rows.append([f"{RUNS} in {framework}", findings, failures, f"{drift:+.0f}%"])
header = ["healthy runs", "with a finding", f"diff failures at {FAIL_ABOVE}%", "worst drift"]
print_table(header, rows)
