"""The models that the benchmarks time."""

import torch
from transformers import GPT2Config, GPT2LMHeadModel
from transformers.utils import logging

logging.set_verbosity_error()


def gpt(config):
    model = GPT2LMHeadModel(config)
    model.loss_type = "ForCausalLM"  # or it logs a warning, which breaks a compiled graph
    return model


def tiny_gpt():
    """12 layers of width 64 on 32 tokens, where a hook's fixed cost shows most."""
    torch.manual_seed(0)
    config = GPT2Config(n_layer=12, n_embd=64, n_head=4, vocab_size=1000, n_positions=64)
    config.use_cache = False
    return gpt(config), torch.randint(1000, (1, 32))


def distilgpt2():
    """The architecture of distilbert/distilgpt2, on 128 tokens. Weights do not affect time."""
    torch.manual_seed(0)
    config = GPT2Config(n_layer=6, use_cache=False)
    return gpt(config), torch.randint(config.vocab_size, (1, 128))
