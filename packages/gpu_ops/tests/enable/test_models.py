"""`enable` on Hugging Face's models as they are written.

Their "eager" attention calls `F.dropout` on the weights. Under the switch that has the mask of the
fused kernel, so it checks the kernel with code that is not ours.
"""

import pytest
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode

from trainrig.gpu_ops.torch import enable

pytestmark = pytest.mark.slow

SIZES = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 4, "vocab_size": 50}
CONFIGS = {
    "bert": SIZES,
    "gpt2": SIZES,
    "llama": SIZES | {"intermediate_size": 48, "num_key_value_heads": 2, "attention_dropout": 0.1},
    "bart": SIZES | {"decoder_layers": 1, "attention_dropout": 0.1, "activation_dropout": 0.1},
    "t5": SIZES | {"num_decoder_layers": 1},  # which learns a bias
}


class TorchsMasks(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.count += "bernoulli" in str(op) or "native_dropout" in str(op)
        return op(*args, **(kwargs or {}))


def output_and_gradients(name, attention, *, padded):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(name, **CONFIGS[name])
    model = transformers.AutoModel.from_config(config, attn_implementation=attention).train()
    inputs = {"input_ids": torch.randint(3, 50, (2, 11))}
    if padded:
        inputs["attention_mask"] = (torch.arange(11) < torch.tensor([[11], [7]])).long()
    if config.is_encoder_decoder:
        inputs["decoder_input_ids"] = torch.randint(3, 50, (2, 6))
    out = model(**inputs).last_hidden_state
    out.backward(torch.randn(out.shape))
    return [out, *(parameter.grad for parameter in model.parameters())]


@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize("name", CONFIGS)
def test_fused_attention_equals_the_models_own_and_torch_draws_no_mask(name, padded):
    with enable():
        want = output_and_gradients(name, "eager", padded=padded)
    with enable() as handle:
        got = output_and_gradients(name, "sdpa", padded=padded)
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4)
    assert handle.served["scaled_dot_product_attention"] > 0
    assert handle.declined == {}

    with enable(), TorchsMasks() as masks:
        output_and_gradients(name, "sdpa", padded=padded)
    assert masks.count == 0
