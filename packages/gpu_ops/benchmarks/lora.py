"""A LoRA step on Hugging Face models: the bytes saved for backward, and the step's time.

The models have random weights. Saved bytes count each storage once, and leave out the parameters.
"""

import copy
import warnings

import peft
import torch
import transformers

from benchlib import interleave, print_setup, print_table
from trainrig.gpu_ops import torch as ours

VOCABULARY = 2000
SIZES = {"hidden_size": 512, "num_hidden_layers": 4, "num_attention_heads": 8}


def llama(targets, dtype=torch.float32):
    config = transformers.LlamaConfig(vocab_size=VOCABULARY, intermediate_size=1376, **SIZES)
    model = transformers.LlamaForCausalLM(config).to(dtype)
    lora = peft.LoraConfig(r=16, lora_dropout=0.05, target_modules=targets)
    return peft.get_peft_model(model, lora).train()


CASES = [
    ("every linear layer, float32", lambda: llama("all-linear")),
    ("attention's four projections", lambda: llama(["q_proj", "k_proj", "v_proj", "o_proj"])),
    ("every linear layer, bfloat16 base", lambda: llama("all-linear", torch.bfloat16)),
]


def loss(model, tokens):
    return model(input_ids=tokens, labels=tokens, use_cache=False).loss


def saved_bytes(model, tokens):
    saved = []  # holding each tensor keeps its address from being used again
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda packed: packed):
        loss(model, tokens)
    sizes = {t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in saved}
    for parameter in model.parameters():
        sizes.pop(parameter.data_ptr(), None)
    return sum(sizes.values())


def row(label, plain):
    tokens = torch.randint(VOCABULARY, (2, 256))
    with warnings.catch_warnings(action="ignore"):
        swapped = ours.swap(copy.deepcopy(plain))
    models = {"torch": plain, "swap": swapped, "swap_lora": ours.swap_lora(copy.deepcopy(plain))}
    saved = {name: saved_bytes(model, tokens) for name, model in models.items()}
    steps = {name: lambda m=model: loss(m, tokens).backward() for name, model in models.items()}
    times = interleave(steps, rounds=5)

    share = saved["swap_lora"] / saved["torch"]
    return [
        label,
        f"{saved['torch'] / 1e6:.0f} MB",
        f"{saved['swap'] / saved['torch']:.2f}",
        f"{share:.2f}",
        times["torch"],
        times["torch"] / times["swap_lora"],
    ]


if __name__ == "__main__":
    print_setup(
        "LoRA on a Llama of 4 layers, 512 wide, at 2 x 256", "torch", "transformers", "peft"
    )
    torch.manual_seed(0)
    header = [
        "adapters on",
        "torch saves",
        "after swap",
        "after swap_lora",
        "torch's step",
        "speed",
    ]
    print_table(header, [row(label, build()) for label, build in CASES])
