"""What `enable()` does to a whole training step on the CPU, in time and in peak tensor memory.

A step is the forward pass, the backward pass and AdamW, on Hugging Face's models as they are, with
random weights. torch's step with no dropout at all shows how much there is to gain. Name cases to
run only those. With --avx2, both torch and we use nothing newer.
"""

from _avx2 import ONLY_AVX2  # noqa: F401  # isort: skip

import argparse
import contextlib
import itertools
from functools import partial
from typing import NamedTuple

import torch
import transformers
from torch.profiler import ProfilerActivity, profile

from benchlib import interleave, print_setup, print_table
from trainrig.gpu_ops.torch import attention_kernel, enable


def bert_small():
    config = transformers.BertConfig(
        num_hidden_layers=4, hidden_size=512, num_attention_heads=8, intermediate_size=2048
    )
    return transformers.BertForSequenceClassification(config)


def distilgpt2():
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=6, use_cache=False))


class Case(NamedTuple):
    build: object
    tokens: tuple[int, int]
    precision: str  # "float32", "bfloat16" for weights and all, or "autocast" to bfloat16
    fused_adamw: bool = True  # as in Hugging Face's Trainer; torch's default is not fused


CASES = {
    "bert": Case(bert_small, (2, 512), "float32"),
    "bert-bfloat16": Case(bert_small, (2, 512), "bfloat16"),
    "bert-autocast": Case(bert_small, (2, 512), "autocast"),
    "bert-short": Case(bert_small, (8, 128), "float32"),
    "bert-unfused-adamw": Case(bert_small, (2, 512), "float32", fused_adamw=False),
    "distilgpt2": Case(distilgpt2, (1, 1024), "float32"),
    "distilgpt2-short": Case(distilgpt2, (2, 256), "float32"),
}


def make_steps(case, *, compiled, both):
    """Return a step for each variant. They share a model, so that its memory lies the same way."""
    model = case.build().train()
    if case.precision == "bfloat16":
        model.bfloat16()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=case.fused_adamw)
    tokens = torch.randint(1000, 30000, case.tokens)
    labels = tokens if model.can_generate() else torch.randint(2, case.tokens[:1])

    def step(forward, switch):
        with switch():
            with torch.autocast("cpu", enabled=case.precision == "autocast"):
                loss = forward(tokens, labels=labels).loss
            loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    def step_without_dropout():
        model.eval()
        step(model, contextlib.nullcontext)
        model.train()

    steps = {
        "ours": partial(step, model, enable),
        "torch": partial(step, model, contextlib.nullcontext),
    }
    if compiled:
        torch.compiler.reset()  # or an earlier case would make this one's shapes dynamic
        # Until it has met the compiler, each `enable` discards what has been compiled.
        with enable():
            torch.compile(lambda x: torch.dropout(x, 0.5, train=True), backend="eager")(
                torch.ones(1)
            )
        steps["compile"] = partial(step, torch.compile(model), contextlib.nullcontext)
        if both:
            steps["both"] = partial(step, torch.compile(model), enable)
    else:
        steps["no dropout"] = step_without_dropout
    return steps


def peak_bytes(run):
    """The most that the step's own allocations hold at once, from the allocator's events."""
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as recording:
        run()
    events = (e for e in recording.profiler.kineto_results.events() if e.name() == "[memory]")
    return max(itertools.accumulate(e.nbytes() for e in sorted(events, key=lambda e: e.start_ns())))


def measure(name, *, compiled, both, rounds):
    case = CASES[name]
    steps = make_steps(case, compiled=compiled, both=both)
    times = interleave(steps, rounds=rounds, warmup=1)
    row = [
        f"{name}, {case.tokens[0]} x {case.tokens[1]}",
        times["torch"],
        times["torch"] / times["ours"],
    ]
    if compiled:
        against_compile = times["compile"] / times["ours"]
        return [*row, against_compile, times["torch"] / times["both"] if both else ""]

    before, after = peak_bytes(steps["torch"]), peak_bytes(steps["ours"])
    memory = f"{after / before:.2f} ({before / 1e6:.0f} MB to {after / 1e6:.0f} MB)"
    return [*row, times["torch"] / times["no dropout"], memory]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(CASES))
    parser.add_argument("--avx2", action="store_true")
    parser.add_argument("--compile", action="store_true", help="compare with torch.compile too")
    parser.add_argument("--both", action="store_true", help="with --compile, combine the two too")
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()

    torch.manual_seed(0)
    transformers.logging.set_verbosity_error()
    kernels = f"{attention_kernel()} against {torch.backends.cpu.get_cpu_capability()}"
    print_setup(f"A training step with and without enable(): {kernels}", "torch", "transformers")
    rows = [
        measure(name, compiled=options.compile, both=options.both, rounds=options.rounds)
        for name in options.cases or CASES
    ]
    header = ["case", "torch's step", "speed with enable()"]
    if options.compile:
        header += ["its speed against torch.compile", "speed with both"]
    else:
        header += ["speed with no dropout at all", "peak memory of the step"]
    print_table(header, rows)


if __name__ == "__main__":
    main()
