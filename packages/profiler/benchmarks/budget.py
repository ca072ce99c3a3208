"""Whether the budget adds up on public traces, and whether a what-if comes true in a real program.

`python budget.py FOLDER` reads the traces in FOLDER. Without one, that part is left out.
"""

import functools
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from benchlib import print_setup, print_table
from trainrig import profiler

ROUNDS, STEPS = 5, 20
X = np.random.default_rng(0).standard_normal((384, 384), np.float32) / 20


def adds_up(folder):
    rows = []
    for path in sorted([*folder.glob("*.gz"), *folder.glob("*.pb")]):
        summary = profiler.summarize(path)
        budget = sum(row["us"] for row in summary.budget)
        if summary.steps:
            step = statistics.mean(step["period_us"] for step in summary.steps)
            span = f"{statistics.mean(step['duration_us'] for step in summary.steps) / 1e3:.2f}"
        else:  # all of the work counts as one step
            whole = summary.devices[0]["span_us"] if summary.devices else None
            step, span = whole or summary.traces[0]["duration_us"], "no steps"
        error = abs(budget / step - 1)
        rows.append([path.name, span, f"{step / 1e3:.2f}", f"{budget / 1e3:.2f}", f"{error:.3%}"])
    print_table(["trace", "mean span, ms", "mean step, ms", "budget, ms", "error"], rows)


# Each program takes the step's number, and whether the cause is planted.


def pause(name, seconds):
    with profiler.TraceContext(name):
        time.sleep(seconds)


@functools.cache
def torch_work():
    import torch

    torch.set_num_threads(1)
    model = torch.nn.Sequential(*[torch.nn.Linear(384, 384) for _ in range(3)])
    return lambda: model(torch.from_numpy(X)).sum().backward()


def torch_loading(_, planted):
    pause("load", 0.008 * planted)
    torch_work()()


def torch_logging(number, planted):
    torch_work()()
    pause("log", 0.04 * (planted and number % 5 == 0))


@functools.cache
def tensorflow_work():
    import tensorflow as tf

    x = tf.constant(X)
    work = tf.function(lambda x: functools.reduce(lambda y, _: tf.tanh(y @ x), range(12), x))
    return lambda: work(x)


def tensorflow_loading(_, planted):
    pause("load", 0.008 * planted)
    tensorflow_work()()


class Jax:
    """A chain of steps, each of which needs the one before. They run behind the host."""

    def __init__(self):
        import jax

        self.jit = lambda: jax.jit(
            lambda y: functools.reduce(lambda y, _: jax.numpy.tanh(y @ X), range(16), y)
        )
        self.work, self.state = self.jit(), jax.numpy.asarray(X)

    def step(self):
        self.state = self.work(self.state)
        return self.state


jax_chain = functools.cache(Jax)


def jax_loading_in_turn(_, planted):
    pause("load", 0.01 * planted)
    jax_chain().step().block_until_ready()


def jax_loading_partly_hidden(_, planted):
    pause("load", 0.04 * planted)
    jax_chain().step()


def jax_loading_all_hidden(_, planted):
    pause("load", 0.004 * planted)
    jax_chain().step()


def jax_reading(_, planted):
    pause("load", 0.008)
    result = jax_chain().step()
    if planted:
        np.asarray(result)


def jax_recompiling(number, planted):
    chain = jax_chain()
    if planted and number == STEPS // 2:
        chain.work = chain.jit()
    chain.step().block_until_ready()


def run(framework, program, *, planted, path=None):
    """Return the mean step by the wall clock, in microseconds, and the recording."""
    program(1, planted)
    with profiler.record(path, frameworks=[framework]) as recording:
        start = time.perf_counter()
        for number in range(STEPS):
            with profiler.StepTraceContext("train", number):
                program(number, planted)
        if framework == "jax":
            jax_chain().state.block_until_ready()
        seconds = time.perf_counter() - start
    return seconds / STEPS * 1e6, recording


def in_one_process(framework, program):
    for _ in range(ROUNDS):
        before, recording = run(framework, program, planted=True)
        yield before, profiler.summarize(recording.trace), run(framework, program, planted=False)[0]


def gloo_rank(rank, folder, times):
    import torch
    import torch.distributed as dist

    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=2)

    def program(number, planted):
        for _ in range(4 if planted and rank and number % 3 == 0 else 1):
            torch_work()()
        dist.all_reduce(torch.ones(1000))

    for number in range(ROUNDS):
        path = f"{folder}/{number}/rank{rank}.xplane.pb"
        before, _ = run("torch", program, planted=True, path=path)
        after, _ = run("torch", program, planted=False)
        if not rank:
            times.put((before, after))
    dist.destroy_process_group()


def in_two_processes():
    context = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as folder:
        times = context.Queue()
        ranks = [context.Process(target=gloo_rank, args=(n, folder, times)) for n in range(2)]
        for process in ranks:
            process.start()
        measured = [times.get(timeout=300) for _ in range(ROUNDS)]
        for process in ranks:
            process.join()
        for number, (before, after) in enumerate(measured):
            yield before, profiler.summarize(f"{folder}/{number}"), after


def comes_true():
    rows = []
    for planted, cause, rounds in (
        ("torch, loading", "input", in_one_process("torch", torch_loading)),
        ("torch, logging every fifth step", "other_host", in_one_process("torch", torch_logging)),
        ("torch, a rank slow every third step", "waiting_for_ranks", in_two_processes()),
        ("JAX, loading in turn with compute", "input", in_one_process("jax", jax_loading_in_turn)),
        ("JAX, loading partly hidden", "input", in_one_process("jax", jax_loading_partly_hidden)),
        ("JAX, loading all hidden", "input", in_one_process("jax", jax_loading_all_hidden)),
        ("JAX, a read that exposes loading", "host_sync", in_one_process("jax", jax_reading)),
        ("JAX, one recompile", "compile", in_one_process("jax", jax_recompiling)),
        ("TensorFlow, loading", "input", in_one_process("tensorflow", tensorflow_loading)),
    ):
        figures = []
        for before, summary, after in rounds:
            predicted = next(row["step_us"] for row in summary.what_if if row["cause"] == cause)
            figures.append((before, predicted, after, predicted / after - 1))
        *times, error = np.median(figures, axis=0)
        rows.append([planted, cause, *(f"{us / 1e3:.1f}" for us in times), f"{error:+.1%}"])
    print_table(["planted", "cause", "with it, ms", "predicted", "without it", "error"], rows)


if __name__ == "__main__":
    print_setup("The step budget", "jax", "tensorflow", "torch")
    for folder in sys.argv[1:]:
        adds_up(Path(folder))
    comes_true()
