"""The models that the benchmarks time."""

from types import SimpleNamespace

import torch
from torch import nn
from transformers import GPT2Config, GPT2LMHeadModel, LlamaConfig, LlamaForCausalLM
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


def narrow_llama():
    """12 layers of width 64 on 32 tokens, with nine weights in each layer and no biases."""
    torch.manual_seed(0)
    config = LlamaConfig(
        num_hidden_layers=12,
        hidden_size=64,
        intermediate_size=172,
        num_attention_heads=4,
        vocab_size=1000,
        use_cache=False,
    )
    return LlamaForCausalLM(config), torch.randint(1000, (1, 32))


class Encoder(nn.Module):
    """torch's own transformer, called as the others are. Its layers run little Python."""

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(1000, 64)
        layer = nn.TransformerEncoderLayer(64, 4, 256, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, 12)
        self.head = nn.Linear(64, 1000)

    def forward(self, tokens, labels):
        logits = self.head(self.encoder(self.embedding(tokens)))
        return SimpleNamespace(loss=nn.functional.cross_entropy(logits.mT, labels))


def narrow_encoder():
    """12 layers of width 64 on 32 tokens."""
    torch.manual_seed(0)
    return Encoder(), torch.randint(1000, (1, 32))
