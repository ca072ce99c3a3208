"""The recorder with the compiler, LoRA, a language model and a device with its own thread."""

import json
import subprocess
import sys

import peft
import pytest
import torch
import transformers
from torch import nn

from trainrig.hooks import FlightRecorder, NonFiniteError

from ..helpers import Fn, assert_identical, sequential
from ..stand_in_device import run_on_device
from .planted import EXPECTED, Net, mismatches, optimizer_for, steps_for, train
from .test_recorder import loop, summed

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()
    yield
    torch.compiler.reset()


@pytest.mark.parametrize("fault", ["data", "forward", "backward", "spike"])
def test_compiled_model_is_explained_and_never_compiles_again(fault):
    graphs = []

    def counting(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    model = torch.compile(Net(fault), backend=counting, fullgraph=True)
    optimizer, _ = optimizer_for(model)
    recorder = FlightRecorder(model, optimizer, None, on_fault="skip")
    train(model, optimizer, recorder, steps_for(fault) + 40, fault)
    assert not mismatches(recorder.incidents, fault)
    assert len(graphs) == 1


@pytest.mark.filterwarnings("ignore:The .grad attribute")  # from the compiler, at a graph break
def test_graph_breaks_and_a_compiled_optimizer_give_the_same_graphs_and_bits():
    def run(recorded):
        torch.compiler.reset()
        torch.manual_seed(0)
        graphs = []
        backend = lambda graph, inputs: graphs.append(graph) or graph  # noqa: E731
        pause = Fn(torch.compiler.disable(torch.tanh))
        inner = sequential(a=nn.Linear(2, 2), pause=pause, b=nn.Linear(2, 2))
        model = torch.compile(inner, backend=backend)
        optimizer = torch.optim.Adam(model.parameters())
        update = torch.compile(optimizer.step, backend=backend)
        recorder = FlightRecorder(model, optimizer, None) if recorded else None
        for batch in torch.randn(40, 3, 2):
            recorder.run(summed(model), batch) if recorded else summed(model)(batch)
            update()
            optimizer.zero_grad()
        return len(graphs), model.state_dict()

    assert_identical(run(recorded=True), run(recorded=False))


def test_a_fault_of_the_compiler_is_told_from_one_of_the_model(tmp_path):
    def faulty(graph, inputs):
        return lambda *inputs: [result * torch.nan for result in graph(*inputs)]

    model = torch.compile(sequential(fc=nn.Linear(2, 2), act=Fn(torch.tanh)), backend=faulty)
    recorder = FlightRecorder(model, torch.optim.SGD(model.parameters(), 0.1), tmp_path)
    with pytest.raises(NonFiniteError, match="only when compiled") as raised:
        recorder.run(summed(model), torch.ones(2, 2))
    incident = raised.value.incident
    assert (incident.finding.op, incident.recurrence) == ("compiled code", "compiled_only")
    assert incident.replay(model, summed(model)) == incident.finding
    sound = torch.compile(model._orig_mod, backend="eager")
    assert incident.replay(sound, summed(sound)) is None


def test_drift_in_a_compiled_model_is_seen_in_its_weights():
    model = torch.compile(sequential(a=nn.Linear(2, 2), b=nn.Linear(2, 2)), backend="eager")
    optimizer = torch.optim.SGD([{"params": model.a.parameters(), "weight_decay": -0.1}], lr=1.0)
    recorder = FlightRecorder(model, optimizer, None)

    def function(batch):
        loss = 0 * model(batch).sum()
        loss.backward()
        return loss

    with pytest.raises(NonFiniteError):
        loop(recorder, optimizer, function, torch.ones(2000, 1, 2))
    drift, overflow = recorder.incidents
    assert (drift.kind, drift.module, drift.phase) == ("drift", "a", "optimizer")
    assert drift.step < overflow.step / 2


LORA = """
import peft, torch, transformers

def build():
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=500, hidden_size=32, intermediate_size=64, num_hidden_layers=2,
        num_attention_heads=2,
    )
    model = transformers.LlamaForCausalLM(config)
    model = peft.get_peft_model(model, peft.LoraConfig(r=2, lora_dropout=0.1)).train()

    def forward_backward(batch):
        with torch.autocast("cpu", torch.bfloat16):
            loss = model(input_ids=batch.input_ids, labels=batch.labels).loss
        loss.backward()
        return loss

    return model, forward_backward
"""


def test_lora_incident_leaves_out_frozen_weights_and_replays_in_another_process(tmp_path):
    namespace = {}
    exec(LORA, namespace)
    model, function = namespace["build"]()
    assert isinstance(model, peft.PeftModel)
    optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad])
    recorder = FlightRecorder(model, optimizer, tmp_path, max_bytes=200_000)
    tokens = torch.randint(500, (4, 2, 6))
    labels = tokens.clone()
    labels[3] = -100
    batches = [
        transformers.BatchEncoding({"input_ids": ids, "labels": targets})
        for ids, targets in zip(tokens, labels, strict=True)
    ]
    with pytest.raises(NonFiniteError, match="frozen weights are not stored") as raised:
        loop(recorder, optimizer, function, batches)
    incident = raised.value.incident
    assert incident.step == 3
    assert "label" in incident.finding.cure
    assert incident.path.stat().st_size < 100_000

    replay = (
        "import json, sys; from trainrig import hooks\n"
        "print(json.dumps(str(hooks.load_incident(sys.argv[1]).replay(*build()))))"
    )
    printed = subprocess.check_output([sys.executable, "-c", LORA + replay, incident.path])
    assert json.loads(printed.splitlines()[-1]) == str(incident.finding)


def test_on_a_device_whose_backward_pass_has_its_own_thread(tmp_path):
    results = run_on_device(
        f"""
        from tests.recorder import planted

        results = {{}}
        for fault in "data", "forward", "backward", "spike":
            model = planted.Net(fault, 18).to("acc")
            optimizer = torch.optim.SGD(model.parameters(), 1e-3)
            recorder = hooks.FlightRecorder(model, optimizer, {str(tmp_path)!r}, on_fault="skip")
            for step in range(20):
                batch = planted.batch_at(step, fault, 18)
                batch = {{name: values.to("acc") for name, values in batch.items()}}
                recorder.run(planted.step_function(model), batch)
                optimizer.step()
                optimizer.zero_grad()
            on_host = planted.Net(fault, 18)
            found = recorder.incidents[0].replay(on_host, planted.step_function(on_host))
            results[fault] = [planted.mismatches(recorder.incidents, fault, 18), found.op]
        print(json.dumps(results))
        """
    )
    assert results == {fault: [[], EXPECTED[fault][2]] for fault in results}
    assert len(results) == 4
