"""What release 0.2.0 added to the things that users store through PyTorch still holds."""

import json
import pickle
from pathlib import Path

import torch

from trainrig.gpu_ops import torch as ours

from . import write

FOLDER = Path(__file__).with_name("0.2.0")
OUTPUTS = json.loads((FOLDER / "outputs.json").read_bytes())


def test_pickled_functions_and_classes():
    stored = pickle.loads((FOLDER / "torch_names.pickle").read_bytes())
    assert "swap_lora" in stored
    for name, value in stored.items():
        assert value is getattr(ours, name)


def test_a_swapped_adapter_saved_whole():
    adapter = torch.load(FOLDER / "adapter.pt", weights_only=False)
    assert list(map(type, adapter)) == list(map(type, write.adapter()))
    assert write.seeded_output(adapter, torch.ones(3, 8)).tolist() == OUTPUTS["adapter"]


def test_attention_keeps_its_mask_also_in_an_exported_program():
    program = torch.export.load(FOLDER / "attention.pt2")
    assert "trainrig.attention" in str(program.graph)
    for attention in (write.AttentionMask(), program.module()):
        assert write.as_hex(attention(write.attention_input())) == OUTPUTS["attention"]
