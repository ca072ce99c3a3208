"""What HookManager, capture and watch cost, beside the raw hooks that they replace.

Name keys of SECTIONS to run only those: python overhead.py manager tiny
The last two take minutes to compile.
"""

import contextlib
import sys

import torch
from _models import distilgpt2, narrow_encoder, narrow_llama, tiny_gpt
from torch import nn

from benchlib import interleave, print_setup, print_table
from trainrig.hooks import HookManager, capture, watch

SAMPLE_EVERY = 200  # watch's default


class ModulePerHook:
    """The design that HookManager replaces."""

    def __init__(self):
        self.hooks = {}

    def register_hook(self, fn):
        self.hooks[len(self.hooks)] = module = nn.Identity()
        module.register_forward_hook(fn)

    def __call__(self, *args, **kwargs):
        for module in self.hooks.values():
            module(*args, **kwargs)


def manager():
    value = torch.ones(1)
    for count in 1, 10:
        variants = {}
        for kind in HookManager, ModulePerHook:
            hooks = kind()
            for _ in range(count):
                hooks.register_hook(lambda module, args, value: None)
            variants[kind.__name__] = lambda hooks=hooks: [hooks(value) for _ in range(1000)]
        ours, theirs = interleave(variants, rounds=31).values()
        ratio = theirs / ours
        yield f"1,000 dispatches to {count}: speed-up over a module each", theirs, ours, ratio


@contextlib.contextmanager
def raw_capture(blocks):
    kept = []
    with contextlib.ExitStack() as stack:
        for block in blocks:
            hook = block.register_forward_hook(lambda m, a, y: kept.append(y.detach().clone()))
            stack.enter_context(hook)
        yield


def time_capture(build, passes, rounds):
    """Time attaching, `passes` forward passes and removal, all together."""
    model, tokens = build()
    blocks = list(model.eval().transformer.h)

    @torch.no_grad()
    def run(hooks):
        with hooks:
            for _ in range(passes):
                model(tokens)

    variants = {
        "raw": lambda: run(raw_capture(blocks)),
        "ours": lambda: run(capture(model, type(blocks[0]))),
    }
    theirs, ours = interleave(variants, rounds=rounds).values()
    name = f"capture blocks, {build.__name__}, {passes} per attachment"
    return name, theirs, ours, ours / theirs


def captures():
    yield time_capture(tiny_gpt, 1, 201)
    yield time_capture(tiny_gpt, 10, 31)
    yield time_capture(distilgpt2, 1, 11)


def trainer(build, *, watched, compiled=False):
    """Return the kinds of training step, by name."""
    model, tokens = build()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5)
    check = watch(model).check if watched else lambda: None
    run = torch.compile(model, fullgraph=True, isolate_recompiles=True) if compiled else model

    def passes():
        optimizer.zero_grad()
        run(tokens, labels=tokens).loss.backward()

    return {
        "check, then AdamW": lambda: (passes(), check(), optimizer.step()),
        "AdamW, then check": lambda: (passes(), optimizer.step(), check()),
        "check, no optimizer": lambda: (passes(), check()),
    }


def time_watch(build, rounds, *, compiled=False):
    name = f"watch{', compiled' * compiled}, {build.__name__}"
    plain = trainer(build, watched=False, compiled=compiled)
    watched = trainer(build, watched=True, compiled=compiled)
    # The baseline must not pay for the guards that a watch turns on.
    with torch._dynamo.config.patch(skip_nnmodule_hook_guards=True):
        plain["check, then AdamW"]()
    (first,) = interleave({"first": watched["check, then AdamW"]}, rounds=1, warmup=0).values()
    # The first eager step takes histograms. Every step is charged its share of that whole step.
    extra = 0 if compiled else first.median / SAMPLE_EVERY
    # One kind at a time, since what a watch reads at the start of a step depends on the last.
    for kind in plain:
        theirs, ours = interleave({0: plain[kind], 1: watched[kind]}, rounds=rounds).values()
        ours.seconds = [seconds + extra for seconds in ours.seconds]
        yield f"{name}: {kind}", theirs, ours, ours / theirs


SECTIONS = {
    "manager": manager,
    "capture": captures,
    "tiny": lambda: time_watch(tiny_gpt, 41),
    "llama": lambda: time_watch(narrow_llama, 41),
    "encoder": lambda: time_watch(narrow_encoder, 41),
    "distilgpt2": lambda: time_watch(distilgpt2, 9),
    "tiny-compiled": lambda: time_watch(tiny_gpt, 41, compiled=True),
    "distilgpt2-compiled": lambda: time_watch(distilgpt2, 9, compiled=True),
}

if __name__ == "__main__":
    print_setup("hooks: overhead", "torch", "transformers")
    rows = [row for name in sys.argv[1:] or SECTIONS for row in SECTIONS[name]()]
    print_table(["case", "baseline", "trainrig", "ratio (quartiles)"], rows)
