"""One step in a process of its own, plain or under find_nan; memory.py starts it.

It prints the peak bytes beyond those of the loaded libraries, and the op that find_nan named.
"""

import json
import sys

import torch
from _models import gpt
from transformers import GPT2Config

from benchlib import peak_memory
from trainrig.hooks import find_nan

# In the third of six blocks, so that half of the model gets the bad values.
FAULTY_LAYER = "transformer.h.2.mlp.c_fc"


def every_other_row(output):
    return torch.arange(output.shape[1])[:, None] % 2


def two_nans(output):
    """Two ops spoil different sequences, so that the logits need an origin per element."""
    first, *others = output
    return torch.stack([first.log(), *(other.sqrt() for other in others)])


FAULTS = {
    "healthy": lambda output: output,
    "forward NaN": torch.log,
    "forward overflow": lambda output: (output * 1e3 * every_other_row(output)).exp(),
    "backward NaN": lambda output: output + (output - output.detach()).sqrt(),
    "two NaNs": two_nans,
}


def build(config, shape, fault, optimizes):
    torch.manual_seed(0)
    model, tokens = gpt(config), torch.randint(config.vocab_size, shape)
    optimizer = torch.optim.AdamW(model.parameters())
    layer = model.get_submodule(FAULTY_LAYER)

    def step():
        model.zero_grad()
        model(tokens, labels=tokens).loss.backward()
        if optimizes:
            optimizer.step()

    if optimizes:  # so that there are moments and gradients to restore
        step()
    layer.register_forward_hook(lambda module, args, output: FAULTS[fault](output))
    return model, step


def main(width, shape, fault, optimizes, tracked):
    torch.set_num_threads(1)
    small = GPT2Config(n_layer=3, n_embd=12, vocab_size=50, use_cache=False)
    find_nan(*build(small, (2, 4), fault, optimizes))  # which loads all that either run imports
    before = peak_memory()
    model, step = build(
        GPT2Config(n_layer=6, n_embd=width, use_cache=False), shape, fault, optimizes
    )
    finding = find_nan(model, step) if tracked else step()
    print(json.dumps([peak_memory() - before, finding and finding.op]))


if __name__ == "__main__":
    main(*json.loads(sys.argv[1]))
