"""What accelerators and the compiler ask of a watch. Nothing here needs a GPU."""

import contextlib
from math import nan

import pytest
import torch
from functorch.compile import make_boxed_func
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from trainrig.hooks import UnfiredHookWarning, watch

from ..helpers import Wired, assert_identical, gradients, mlp, sequential
from ..stand_in_device import run_on_device
from .parts import RootOfWeight, Switch, caught, caught_at, error_of

# Compiled autograd gives this warning itself, watched or not.
pytestmark = pytest.mark.filterwarnings("ignore:The .grad attribute of a Tensor that is not a leaf")


class Graph(TorchDispatchMode):
    """Acts as torch.cuda.CUDAGraph does: it replays the ops on the same memory, with no Python."""

    def __init__(self):
        super().__init__()
        self.ops = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        assert torch.Tag.data_dependent_output not in op.tags, "a capture must not wait"
        result = op(*args, **(kwargs or {}))
        self.ops.append((op, args, kwargs or {}, result))
        return result

    @contextlib.contextmanager
    def capture(self):
        with pytest.MonkeyPatch.context() as patch, self:
            patch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
            yield

    @torch.no_grad()
    def replay(self):
        for op, args, kwargs, result in self.ops:
            for old, new in zip(tree_leaves(result), tree_leaves(op(*args, **kwargs)), strict=True):
                if torch.is_tensor(old) and old.data_ptr() != new.data_ptr():
                    old.data.copy_(new)


@pytest.mark.parametrize("update_in_graph", [False, True])
@pytest.mark.parametrize(
    ("fault", "module"),
    [("data", None), ("forward", "act"), ("backward", "act"), ("optimizer", "fc2")],
)
def test_first_fault_in_many_replays_of_a_graph(fault, module, update_in_graph):
    model, x, graph = mlp(Switch()), torch.ones(2, 4), Graph()
    optimizer = torch.optim.SGD(model.parameters(), 0.01)

    def replay(times):
        for _ in range(times):
            graph.replay()
            if not update_in_graph:
                optimizer.step()

    with watch(model) as watcher:
        model(x).sum().backward()
        optimizer.zero_grad()
        with graph.capture():
            model(x).sum().backward()
            if update_in_graph:
                optimizer.step()
        replay(2)
        watcher.check()
        with torch.no_grad():
            model(x)  # eager calls and replays do not get in each other's way

        replay(1)
        if fault == "data":
            x[0, 0] = nan
        elif fault == "optimizer":
            model.fc2.bias.data[0] = nan
        else:
            model.act.set(fault)
        replay(1)
        x.fill_(1)
        model.act.set(None)
        replay(3)
        assert caught_at(watcher) == (module, fault, None)


def test_graph_that_was_captured_before_the_watch_shows_in_the_gradients():
    model, x, graph = mlp(), torch.ones(4), Graph()
    with graph.capture():
        model(x).sum().backward()
    watcher = watch(model)
    graph.replay()
    watcher.check()
    x[0] = nan
    graph.replay()
    assert error_of(watcher).phase == "backward"
    with pytest.warns(UnfiredHookWarning):
        watcher.close()


def test_replayed_fault_that_passes_is_reported_once():
    model, x, graph = mlp(Switch()), torch.ones(4), Graph()
    with watch(model) as watcher, torch.no_grad():
        with graph.capture():
            model(x)
        for fault in None, "forward", None:
            model.act.set(fault)
            graph.replay()
        assert caught(watcher) == ("act", "forward")
        graph.replay()
        watcher.check()


def test_compiled_step_stays_fit_for_cuda_graphs():
    # Inductor gives them up for a graph that writes to an input which is not static.
    written, static = set(), set()

    def compile_forward(graph, inputs):
        facts = torch._guards.TracingContext.get().fw_metadata
        written.update(index for index, info in enumerate(facts.input_info) if info.mutates_data)
        static.update(facts.static_input_indices)
        return make_boxed_func(graph.forward)

    backend = aot_autograd(
        fw_compiler=compile_forward,
        bw_compiler=lambda graph, inputs: make_boxed_func(graph.forward),
        keep_inference_input_mutations=True,
    )
    with watch(model := mlp()):
        torch.compile(model, backend=backend)(torch.ones(3, 4))
    assert written
    assert written <= static


def test_meta_as_the_default_device():
    model, x = mlp(Switch()), torch.ones(4)
    with torch.device("meta"), watch(model) as watcher:
        model(x).sum().backward()
        watcher.check()
        assert watcher.health(torch.float8_e5m2, scaling="block").plot().axes
        model.act.set("backward")
        model(x).sum().backward()
        assert caught(watcher) == ("act", "backward")


@pytest.mark.slow
@pytest.mark.parametrize("forward", ["eager", "compiled", "traced with its hooks"])
def test_compiled_autograd(forward):
    model, x = mlp(sequential(switch=Switch(), root=RootOfWeight())), torch.ones(4)
    nn.init.ones_(model.act.root.weight)
    if forward == "compiled":
        model = Wired(
            lambda self, x: self.fc2(self.act(self.fc1(x))), **dict(model.named_children())
        )
    want = gradients(model, model(x).sum())
    run = model if forward == "eager" else torch.compile(model, backend="aot_eager")
    compiler = torch.compile(backend="aot_eager", fullgraph=True)

    with watch(model, health_every=0) as watcher, torch._dynamo.compiled_autograd._enable(compiler):
        assert_identical(gradients(model, run(x).sum()), want)
        watcher.check()
        for step, fault in enumerate(["forward", "backward"], 1):
            model.act.switch.set(fault)
            gradients(model, run(x).sum())
            counted = None if forward == "traced with its hooks" else step
            assert caught_at(watcher) == ("act.switch", fault, counted)
        model.act.switch.set(None)
        nn.init.zeros_(model.act.root.weight)
        gradients(model, run(x).sum())
        assert caught(watcher) == ("act.root", "backward")


@pytest.mark.slow
def test_compiled_autograd_in_a_compiled_step():
    model = mlp(Switch())
    with torch._dynamo.config.patch(compiled_autograd=True), watch(model) as watcher:
        step = torch.compile(lambda x: model(x).sum().backward(), backend="aot_eager")
        step(torch.ones(4))
        watcher.check()
        model.act.set("backward")
        step(torch.ones(4))
        assert caught(watcher) == ("act", "backward")


@pytest.mark.slow
def test_compiled_autograd_in_a_sampled_step():
    model = mlp()
    compiler = torch.compile(backend="aot_eager", fullgraph=True)
    with watch(model) as watcher, torch._dynamo.compiled_autograd._enable(compiler):
        model(torch.ones(2, 3, 4, requires_grad=True)).sum().backward()
    assert {record["kind"] for record in watcher.health().records} == {"activation", "weight"}


@pytest.mark.slow
def test_compiled_optimizer():
    model = sequential(fc=nn.Linear(3, 1))
    optimizer = torch.optim.SGD(model.parameters(), 1e30)
    with watch(model) as watcher:
        update = torch.compile(optimizer.step, backend="aot_eager")
        for size in 0, 1e30, 1:
            model(torch.full((3,), float(size))).sum().backward()
            update()
    assert "step 1" in str(error_of(watcher))


@pytest.fixture(scope="module")
def on_device():
    return run_on_device("""
        from torch._subclasses.fake_tensor import FakeTensorMode
        from tests.helpers import Wired, checkpointed, mlp
        from tests.watch.parts import Switch, caught_at

        def outcome(fault, reentrant, watch_first):
            model = checkpointed(mlp(Switch()), reentrant)
            # Histograms take many ops, and those of this device are slow.
            every = 200 if watch_first else 0
            watcher = hooks.watch(model if watch_first else model.to("acc"), health_every=every)
            model.to("acc")
            optimizer = torch.optim.SGD(model.parameters(), 0.01, foreach=False)
            x = torch.ones(2, 4).to("acc").requires_grad_()
            with watcher:
                for step in range(4):
                    is_due = step == 2
                    model.body.act.set(fault if is_due and fault != "loss" else None)
                    optimizer.zero_grad()
                    (model(x).sum() + (torch.inf if is_due and fault == "loss" else 0)).backward()
                    optimizer.step()
            if every:
                results["records"] = len(watcher.health().records)
            return caught_at(watcher)

        results = {}
        for fault in "forward", "backward", "loss":
            for reentrant in None, False, True:
                results[f"{fault} {reentrant}"] = outcome(fault, reentrant, watch_first=False)
        results["moved"] = outcome("backward", None, watch_first=True)

        with FakeTensorMode(allow_non_fake_inputs=True), torch.no_grad():
            torch._C._set_only_lift_cpu_tensors(True)
            stages = Wired(
                lambda self, x: self.second(self.first(x).to("acc:1")),
                first=nn.Linear(4, 4, device="acc:0"),
                second=nn.Linear(4, 4, device="acc:1"),
            )
            hooks.watch(stages, health_every=0)
            output = torch.compile(stages, backend="eager")(torch.ones(2, 4, device="acc:0"))
            results["two devices"] = str(output.device)
        print(json.dumps(results))
    """)


@pytest.mark.slow
@pytest.mark.parametrize("reentrant", [None, False, True])
@pytest.mark.parametrize(
    ("fault", "want"),
    [
        ("forward", ["body.act", "forward", 2]),
        ("backward", ["body.act", "backward", 2]),
        ("loss", [None, "forward", 2]),
    ],
)
def test_backward_on_a_device_thread(on_device, fault, want, reentrant):
    assert on_device[f"{fault} {reentrant}"] == want


@pytest.mark.slow
def test_model_that_moves_to_its_device_later(on_device):
    assert on_device["moved"] == ["body.act", "backward", 2]
    # Five modules have an activation and its gradient, and two a weight and its gradient.
    assert on_device["records"] == 14


@pytest.mark.slow
def test_compiled_model_that_spans_two_devices(on_device):
    assert on_device["two devices"] == "acc:1"
