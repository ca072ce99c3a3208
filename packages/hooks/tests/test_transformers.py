"""Every tool on Hugging Face architectures, built small from their configs.

With TRAINRIG_PRETRAINED=1 the same tests run on the real checkpoints, which they download.
"""

import copy
import os

import peft
import pytest
import torch
import transformers

from trainrig.hooks import NonFiniteError, attach, capture, compare, edit, find_nan, watch

from .helpers import assert_identical, gradients, hook_count

pytestmark = pytest.mark.slow

PRETRAINED = os.environ.get("TRAINRIG_PRETRAINED") == "1"


def gpt2():
    kind = transformers.GPT2LMHeadModel
    config = transformers.GPT2Config(
        n_layer=2, n_embd=16, n_head=2, vocab_size=50, bos_token_id=0, eos_token_id=0
    )
    model = kind.from_pretrained("distilbert/distilgpt2") if PRETRAINED else kind(config)
    tokens = torch.randint(50, (2, 7))
    mask = (torch.arange(7) < torch.tensor([[7], [4]])).long()
    batch = {"input_ids": tokens, "attention_mask": mask, "labels": tokens, "use_cache": False}
    return model.eval(), batch, "transformer.h.1.mlp.c_fc"


def resnet():
    kind = transformers.ResNetForImageClassification
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[16, 32], depths=[1, 2])
    model = kind.from_pretrained("microsoft/resnet-50") if PRETRAINED else kind(config)
    batch = {"pixel_values": torch.randn(2, 3, 32, 32), "labels": torch.tensor([0, 1])}
    return model.eval(), batch, "resnet.encoder.stages.1.layers.1.layer.2.convolution"


each_model = pytest.mark.parametrize("build", [gpt2, resnet])


@each_model
def test_observing_changes_no_bit_and_captures_are_what_each_module_returned(build):
    model, batch, _ = build()
    want = gradients(model, model(**batch).loss)
    leaves = {name: m for name, m in model.named_modules() if not list(m.children())}
    returned = {}
    for name, leaf in leaves.items():
        leaf.register_forward_hook(lambda m, a, y, name=name: returned.update({name: y.clone()}))
    model(**batch)
    with capture(model, ["", *returned], grads=True) as run, watch(model) as watcher:
        output = model(**batch)
        assert_identical(gradients(model, output.loss), want)
    watcher.check()
    assert_identical({name: run.outputs[name][0] for name in returned}, returned)
    assert type(run.outputs[""][0]) is type(output)
    assert run.grads[""][0].loss == 1
    assert run.grads[""][0].logits.shape == output.logits.shape
    assert watcher.health(torch.float16).loss_scale >= 1


@each_model
def test_attach_sees_inputs_outputs_and_gradients(build):
    model, batch, name = build()
    want, layer, seen = gradients(model, model(**batch).loss), model.get_submodule(name), {}
    with (
        attach(model, name, lambda _, call: seen.update(x=call.args[0].clone()), on="input"),
        attach(model, name, lambda _, output: seen.update(y=output.clone())),
        attach(model, name, lambda _, gradient: seen.update(dy=gradient.clone()), on="grad"),
    ):
        assert_identical(gradients(model, model(**batch).loss), want)
    assert_identical(output := layer(seen["x"].detach()), seen["y"])
    torch.testing.assert_close(
        torch.autograd.grad(output, layer.weight, seen["dy"])[0], layer.weight.grad
    )


@each_model
def test_edits_equal_the_change_of_weights_that_they_stand_for(build):
    model, batch, name = build()
    before, hooks, layer = model(**batch).logits, hook_count(model), model.get_submodule(name)
    with edit(model, name, lambda _, gradient: gradient * 0, on="grad"):
        model(**batch).loss.backward()
    assert not layer.weight.grad.any()
    with edit(model, name, lambda _, output: output * 0):
        no_output = model(**batch).logits
    with edit(model, name, lambda _, call: ((call.args[0] * 0,), {}), on="input"):
        no_input = model(**batch).logits
    assert_identical((model(**batch).logits, hook_count(model)), (before, hooks))
    assert not torch.equal(no_output, before)
    torch.nn.init.zeros_(layer.weight)
    assert_identical(model(**batch).logits, no_input)
    if layer.bias is not None:
        torch.nn.init.zeros_(layer.bias)
    assert_identical(model(**batch).logits, no_output)


@each_model
def test_nan_tools_agree_on_a_planted_overflow(build):
    model, batch, name = build()

    def step():
        model(**batch).loss.backward()

    assert find_nan(model, step) is None
    with edit(model, name, lambda name, output: (output * 1e9).exp()), watch(model) as watcher:
        found = find_nan(model, step)
    assert (found.module, found.op, found.filename) == (name, "exp", __file__)
    with pytest.raises(NonFiniteError) as error:
        watcher.check()
    assert error.value.module == name


@each_model
def test_compare_in_bfloat16(build):
    model, batch, name = build()
    candidate = copy.deepcopy(model).bfloat16()
    healthy = compare(model, candidate, **batch)
    assert (healthy.culprit, healthy.skipped) == (None, [])
    candidate.get_submodule(name).weight.data *= 1.05
    assert compare(model, candidate, **batch).culprit == name


def test_compare_a_mixture_of_experts_in_bfloat16():
    sizes = {"hidden_size": 32, "intermediate_size": 32, "vocab_size": 500, "num_hidden_layers": 2}
    config = transformers.MixtralConfig(**sizes, num_attention_heads=2, num_key_value_heads=2)
    model = transformers.MixtralModel(config).eval()
    candidate, batch = copy.deepcopy(model).bfloat16(), torch.randint(500, (8, 16))
    assert compare(model, candidate, batch, use_cache=False).culprit is None
    candidate.layers[1].mlp.gate.weight.data *= 1.1
    assert compare(model, candidate, batch, use_cache=False).culprit == "layers.1.mlp.gate"


def test_compare_attention_implementations():
    model, batch, _ = gpt2()
    candidate = copy.deepcopy(model)
    candidate.set_attn_implementation("eager")
    assert compare(model, candidate, **batch).culprit is None


@pytest.mark.parametrize("reentrant", [False, True])
def test_edit_removed_before_a_checkpointed_backward(reentrant):
    model, batch, name = gpt2()

    def run():
        torch.manual_seed(1)
        with edit(model.train(), name, lambda name, output: output.sin()):
            loss = model(**batch).loss
        return gradients(model, loss)

    want = run()
    model.activation_checkpointing_enable({"use_reentrant": reentrant})
    assert_identical(run(), want)


@pytest.mark.parametrize(
    "options",
    [{}, {"num_beams": 2}, {"do_sample": True, "top_p": 0.9}, {"cache_implementation": "static"}],
)
@pytest.mark.parametrize("with_lora", [False, True])
def test_find_nan_sees_through_generate(options, with_lora):
    model, batch, name = gpt2()
    layer = model.get_submodule(name)
    if with_lora:
        model = peft.get_peft_model(model, lora_config())
        name = f"base_model.model.{name}"

    def step():
        prompt = batch["input_ids"][:1]
        return model.generate(prompt, max_new_tokens=3, pad_token_id=0, **options).tolist()

    assert find_nan(model, step) is None
    layer.register_forward_hook(lambda module, args, output: output.log())
    found = find_nan(model, step)
    assert (found.module, found.op) == (name, "log")


def lora_config():
    return peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["c_attn"], fan_in_fan_out=True)


def test_compare_says_that_peft_has_changed_the_base_in_place():
    config = transformers.GPT2Config(n_layer=1, n_embd=8, n_head=1, vocab_size=9)
    base = transformers.GPT2LMHeadModel(config)
    adapters = peft.LoraConfig(fan_in_fan_out=True, init_lora_weights=False)
    tuned = peft.get_peft_model(base, adapters).eval()
    with pytest.warns(RuntimeWarning, match="very same layers"):
        compare(base, tuned, torch.arange(4)[None])


def test_compare_a_lora_model_with_its_base_and_its_merged_form():
    base, batch, _ = gpt2()
    adapted = peft.get_peft_model(copy.deepcopy(base), lora_config()).eval()
    assert compare(base, adapted, **batch).culprit is None

    name = "transformer.h.1.attn.c_attn"
    torch.nn.init.normal_(adapted.base_model.model.get_submodule(name).lora_B["default"].weight)
    assert compare(base, adapted, **batch).culprit == name
    assert compare(adapted, base, **batch).culprit == f"base_model.model.{name}"
    merged = copy.deepcopy(adapted).merge_and_unload()
    assert compare(merged, adapted, **batch).culprit is None
