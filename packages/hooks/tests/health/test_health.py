import io
import json
import sys

import pytest
import torch
from torch import nn

from trainrig.hooks import capture, watch

from ..helpers import checkpointed, mlp, sequential

DTYPES = [torch.float16, torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2]


def shares(values, dtype):
    """Overflow and flush, from a real cast."""
    cast = values.to(dtype).float()
    overflow = values.abs() > 464 if dtype == torch.float8_e4m3fn else cast.isinf()
    flush = (cast == 0) & (values != 0)
    return int(overflow.sum()) / values.numel(), int(flush.sum()) / values.numel()


def by_key(health):
    return {(r["module"], r["kind"]): r for r in health.records}


@pytest.mark.parametrize("dtype", DTYPES)
def test_shares_equal_those_of_real_casts(dtype):
    edges = [2.0**-134, 2.0**-25, 2.0**-17, 2.0**-10, 448, 464, 57344, 61440, 65504, 65520]
    edges = torch.tensor([*edges, (2 - 2**-8) * 2.0**127])
    near = [edges.nextafter(edges * factor) for factor in (0, 1, 2)]
    spread = torch.randn(20_000) * 2.0 ** torch.randint(-149, 125, (20_000,))
    values = torch.cat([*near, -edges, spread, torch.zeros(7)])
    model = nn.Identity()
    with watch(model) as watcher:
        model(values)
    (record,) = watcher.health(dtype).records
    assert (record["overflow"], record["flush"]) == shares(values, dtype)
    assert record["zero"] == int((values == 0).sum()) / len(values)


@pytest.mark.parametrize("reentrant", [None, False, True])
def test_gradients_and_the_loss_scale(reentrant):
    model = checkpointed(mlp(nn.ReLU(inplace=True)), reentrant)
    with watch(model) as watcher, capture(model, "body.fc1", grads=True) as run:
        (model(torch.randn(5, 9, 4, requires_grad=True)).square().sum() * 1e-7).backward()
    health = watcher.health(torch.float16)
    (gradient,) = run.grads["body.fc1"]
    record = by_key(health)["body.fc1", "gradient"]
    assert record["flush"] == shares(gradient, torch.float16)[1] > 0.1
    assert by_key(health)["body.fc1", "weight_gradient"]["count"] == 4 * 8 + 8
    assert by_key(health)["body.fc1", "activation"]["count"] == gradient.numel()
    for tensor in gradient, *(p.grad for p in model.parameters()):
        assert shares(tensor * health.loss_scale, torch.float16) == (0, 0)
    assert watcher.health(torch.bfloat16).loss_scale == 1
    assert json.loads(json.dumps(health.records)) == health.records


def test_loss_scale_falls_below_one_for_large_gradients():
    model = nn.Linear(1, 1)
    with watch(model) as watcher:
        (model(torch.ones(1)) * 1e6).backward()
    assert 65504 / 8 < watcher.health().loss_scale * 1e6 < 65504


def test_samples_the_first_training_step_and_then_one_in_many():
    model, steps = mlp(), []
    with watch(model, health_every=3) as watcher:
        for training in [False, True, True, True, False, True, True]:
            with torch.set_grad_enabled(training):
                model(torch.ones(4))
            steps.append(watcher.health().step)
    assert steps == [1, 2, 2, 2, 2, 6, 6]


def test_compiled_model_says_how_to_get_a_sample():
    model = sequential(net=mlp())
    compiled = torch.compile(model, backend="aot_eager")
    with watch(model) as watcher:
        compiled(torch.ones(4)).sum().backward()
        with pytest.raises(RuntimeError, match="force_eager"):
            watcher.health()
        with torch.compiler.set_stance("force_eager"):
            compiled(torch.ones(4)).sum().backward()
        assert ("net.fc1", "gradient") in by_key(watcher.health())
    torch.compiler.reset()


@pytest.mark.parametrize("training", [False, True])
def test_samples_each_module_once_when_the_model_itself_is_not_called(training):
    # As in PEFT's `generate`. The embedding is shared by two halves, as in T5.
    model = sequential(shared=nn.Linear(4, 4), encoder=nn.Tanh(), decoder=nn.Tanh())
    with watch(model) as watcher, torch.set_grad_enabled(training):
        for _ in range(50):
            hidden = model.encoder(model.shared(torch.ones(1, 4)))
            output = model.decoder(model.shared(hidden))
            if training:
                output.sum().backward()
    records = by_key(watcher.health())
    for kind in ["activation", "gradient"][: 1 + training]:
        assert [records[name, kind]["count"] for name in ("shared", "encoder", "decoder")] == [
            4
        ] * 3


def test_weights_are_covered_once_each_and_do_not_move_the_loss_scale():
    model = sequential(
        frozen=nn.Linear(2, 2, False), tied=nn.Linear(2, 2, False), fc=nn.Linear(2, 1)
    )
    model.frozen.weight.requires_grad_(False).copy_(torch.tensor([[1e-9, 1], [0, 1e5]]))
    model.tied.weight = model.frozen.weight
    with watch(model) as watcher:
        model(torch.tensor([1e9, 0.0])).sum().backward()
    weights = {r["module"]: r for r in watcher.health().records if r["kind"] == "weight"}
    assert {name: record["count"] for name, record in weights.items()} == {"frozen": 4, "fc": 3}
    assert [weights["frozen"][outcome] for outcome in ("overflow", "flush", "zero")] == [0.25] * 3
    assert watcher.health().loss_scale > 0.1


def test_a_modules_records_begin_with_its_weights():
    with watch(model := nn.Linear(2, 2)) as watcher:
        model(torch.ones(2)).sum().backward()
    kinds = [record["kind"] for record in watcher.health().records]
    assert kinds == ["weight", "activation", "gradient", "weight_gradient"]


def test_table_and_plot(monkeypatch):
    model = sequential(**{"$a_$": nn.Identity(), "fc": nn.Linear(4, 2)})
    with watch(model) as watcher:
        model(torch.tensor([1e5, 1e-9, 1, 1])).sum().backward()
    health = watcher.health(torch.float16)
    assert ["$a_$", "25.0%", "25.0%"] in [line.split() for line in str(health).splitlines()]
    figure = health.plot()
    figure.savefig(io.BytesIO())
    assert [t.get_text() for t in figure.axes[0].get_yticklabels()] == ["(model)", "$a_$", "fc"]
    assert figure.axes[0].images[0].get_array()[1, 127] == 0.5

    monkeypatch.delitem(sys.modules, "trainrig.hooks._health.heatmap")
    monkeypatch.setitem(sys.modules, "matplotlib.colors", None)
    with pytest.raises(ModuleNotFoundError, match=r"trainrig-hooks\[plot\]"):
        health.plot()


def test_bad_arguments():
    with pytest.raises(ValueError, match="health_every"):
        watch(mlp(), health_every=-1)
    model = mlp()
    with watch(model, health_every=0) as watcher:
        model(torch.ones(4))
    with pytest.raises(ValueError, match=r"torch\.float16"):
        watcher.health("half")
    with pytest.raises(ValueError, match="'tensor', 'block', 'mx'"):
        watcher.health(torch.float8_e5m2, scaling="row")
    with pytest.raises(ValueError, match="scaling is for"):
        watcher.health(torch.float16, scaling="tensor")
    with pytest.raises(RuntimeError, match="no step has been sampled"):
        watcher.health()
