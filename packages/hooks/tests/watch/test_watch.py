import copy
import gc
import pickle
from math import inf, nan

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from trainrig.hooks import NonFiniteError, watch
from trainrig.hooks._watch import event_log

from .. import faults
from ..helpers import Fn, Wired, assert_identical, checkpointed, gradients, mlp, sequential, trace
from .parts import RootOfWeight, caught, error_of, steep


def linears(*names):
    return {name: nn.Linear(4, 4) for name in names}


def residual(branch):
    block = Wired(lambda self, x: x + self.branch(x), branch=branch)
    return sequential(first=nn.Linear(4, 4), block=block, last=nn.Linear(4, 4))


def between(fn):
    return residual(Wired(lambda self, x: self.b(fn(self.a(x))), **linears("a", "b")))


# A model, the loss, and the module and phase to name.
CASES = {
    "nan": (lambda: mlp(Fn(torch.log)), torch.sum, "act", "forward"),
    "inf": (lambda: mlp(Fn(lambda x: x.abs() / 0)), torch.sum, "act", "forward"),
    "backward": (lambda: mlp(Fn(steep)), torch.sum, "act", "backward"),
    "nested": (
        lambda: residual(sequential(a=sequential(b=nn.Linear(4, 4)), bad=sequential(c=Fn(steep)))),
        torch.sum,
        "block.branch.bad.c",
        "backward",
    ),
    "behind an identity": (
        lambda: mlp(sequential(same=nn.Identity(), bad=Fn(steep))),
        torch.sum,
        "act.bad",
        "backward",
    ),
    "residual": (lambda: residual(Fn(steep)), torch.sum, "block.branch", "backward"),
    "between modules": (lambda: between(steep), torch.sum, "block.branch", "backward"),
    "loss": (mlp, lambda y: steep(y).sum(), None, "backward"),
    "nan in the loss": (mlp, lambda y: (-y.abs()).log().sum(), None, "forward"),
    "loss with finite gradients": (mlp, lambda y: y.sum() - inf, None, "forward"),
    "weight": (lambda: mlp(RootOfWeight()), torch.sum, "act", "backward"),
}


@pytest.mark.parametrize("backend", [None, "eager", "aot_eager"])
@pytest.mark.parametrize("case", CASES)
def test_names_the_first_bad_module_though_later_steps_are_all_nan(case, backend):
    build, loss, module, phase = CASES[case]
    model = build()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    healthy = copy.deepcopy(model.state_dict())
    with watch(model) as watcher:
        run = torch.compile(model, backend=backend, fullgraph=True) if backend else model
        for _ in range(3):
            loss(run(torch.randn(2, 3, 4))).backward()
            optimizer.step()
        error = error_of(watcher)
        assert (error.module, error.phase, error.step) == (module, phase, 0)
        model.load_state_dict(healthy)
        watcher.check()


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("case", ["nan", "backward", "loss with finite gradients"])
def test_checkpointing(case, reentrant):
    build, loss, module, phase = CASES[case]
    model = checkpointed(build(), reentrant)
    with watch(model) as watcher:
        loss(model(torch.randn(3, 4, requires_grad=True))).backward()
    assert caught(watcher) == (module and f"body.{module}", phase)


def test_branches_that_share_an_input_are_listed():
    parallel = Wired(lambda self, x: self.a(x) + self.b(x), a=nn.Tanh(), b=Fn(steep))
    model = mlp(parallel)
    with watch(model) as watcher:
        model(torch.randn(4)).sum().backward()
    with pytest.raises(NonFiniteError, match=r"act\.a or act\.b") as error:
        watcher.check()
    assert pickle.loads(pickle.dumps(error.value)).module == "act"


@pytest.mark.parametrize("backend", [None, "aot_eager"])
def test_more_branches_than_compiled_code_has_room_for(backend):
    def wiring(self, x):
        return self.a(x) + self.b(x) + self.c(x)

    model = mlp(Wired(wiring, a=nn.Tanh(), b=nn.Tanh(), c=Fn(steep)))
    with watch(model) as watcher:
        (torch.compile(model, backend=backend) if backend else model)(
            torch.ones(4)
        ).sum().backward()
    with pytest.raises(NonFiniteError, match=r"act\.a or (act\.b or )?act\.c") as error:
        watcher.check()
    assert error.value.module == "act"


def fan(**branches):
    return Wired(lambda self, x: sum(branch(x) for branch in self.children()), **branches)


def skip_connection():
    down = Wired(lambda self, x: (h := x * 2, self.pool(h)), pool=nn.Tanh())
    up = Fn(lambda skip, x: steep(skip) + x)
    return Wired(lambda self, x: self.up(*self.down(x)), down=down, up=up)


@pytest.mark.slow
@pytest.mark.parametrize("backend", [None, "aot_eager"])
@pytest.mark.parametrize(
    ("build", "module"),
    [
        (lambda: fan(a=sequential(inner=nn.Tanh()), bad=Fn(steep)), "act"),
        (lambda: fan(a=fan(q=nn.Tanh(), k=nn.Tanh(), v=nn.Tanh()), bad=Fn(steep)), "act"),
        (lambda: sequential(a=sequential(bad=Fn(steep))), "act.a.bad"),
        (skip_connection, "act.up"),
    ],
    ids=["nested", "parallel", "handed on", "skip connection"],
)
def test_a_healthy_branch_is_not_named_for_its_neighbour(build, module, backend):
    with watch(model := mlp(build())) as watcher:
        run = torch.compile(model, backend=backend) if backend else model
        run(torch.ones(4)).sum().backward()
    assert caught(watcher) == (module, "backward")


@pytest.mark.slow
@pytest.mark.parametrize(("fn", "phase"), [(torch.log, "forward"), (steep, "backward")])
def test_compiled_sizes_that_depend_on_the_data(fn, phase):
    def wiring(self, x, chosen):
        h = self.fc(x)
        return h.sum() + self.expert(-h[chosen].abs()).sum()

    model, x = Wired(wiring, fc=nn.Linear(4, 4), expert=Fn(fn)), torch.ones(3, 4)
    run = torch.compile(model, backend="aot_eager", fullgraph=True)
    with watch(model) as watcher:
        run(x, torch.arange(3) < 0).backward()
        watcher.check()
        run(x, torch.arange(3) < 2).backward()
    assert caught(watcher) == ("expert", phase)


@pytest.mark.parametrize("backend", [None, "aot_eager"])
def test_parent_that_writes_to_its_childs_output(backend):
    parent = Wired(lambda self, x: self.fc(x).mul_(nan), fc=nn.Linear(8, 8))
    with watch(model := mlp(parent)) as watcher:
        (torch.compile(model, backend=backend) if backend else model)(torch.ones(4))
    assert caught(watcher) == ("act", "forward")


@pytest.mark.slow
@pytest.mark.parametrize("case", ["backward", "loss with finite gradients", "weight"])
def test_compiled_function_around_the_model(case):
    build, loss, module, phase = CASES[case]
    with watch(model := build()) as watcher:
        torch.compile(lambda x: loss(model(x)), backend="aot_eager")(torch.ones(4)).backward()
    assert caught(watcher) == (module, phase)


def test_eager_head_on_a_compiled_body():
    body = Wired(lambda self, x: self.fc(x), **linears("fc"))
    body.compile(backend="aot_eager")
    head = Wired(lambda self, x: self.fc(self.bad(x)), bad=Fn(steep), **linears("fc"))
    with watch(model := sequential(body=body, head=head)) as watcher:
        model(torch.ones(4)).sum().backward()
    assert caught(watcher) == ("head.bad", "backward")


def log_of_zero(x):
    return (x.abs() * torch.arange(x.shape[-1])).log()


@pytest.mark.parametrize("reentrant", [None, True])
@pytest.mark.parametrize(
    ("after", "loss", "then"),
    [
        (nn.Identity(), torch.sum, "Inf in the loss"),
        (nn.Identity(), lambda y: y.exp().sum(), "NaN or Inf in the gradient that"),
        (nn.Sigmoid(), torch.sum, "NaN or Inf in the gradient that"),
    ],
)
def test_lone_minus_inf_that_does_harm_later_is_a_forward_fault(after, loss, then, reentrant):
    body = sequential(fc=nn.Linear(4, 4), log=Fn(log_of_zero), after=after)
    with watch(model := checkpointed(body, reentrant)) as watcher:
        loss(model(torch.ones(4, requires_grad=True))).backward()
    with pytest.raises(NonFiniteError, match=rf"^-Inf in .* body\.log, and then {then}") as error:
        watcher.check()
    assert (error.value.module, error.value.phase) == ("body.log", "forward")


def test_harmless_minus_inf_is_not_blamed_for_a_backward_fault_elsewhere():
    mask = Fn(lambda x: x.masked_fill(torch.arange(8) > 5, -inf))
    model = mlp(sequential(bad=Fn(steep), tanh=nn.Tanh(), mask=mask, softmax=nn.Softmax(-1)))
    with watch(model) as watcher:
        model(torch.ones(4)).sum().backward()
    assert caught(watcher) == ("act.bad", "backward")


def test_gradient_of_the_input_alone():
    model = sequential(first=Fn(steep), fc=nn.Linear(4, 4))
    with watch(model) as watcher:
        model(torch.randn(4, requires_grad=True)).sum().backward()
    assert caught(watcher) == ("first", "backward")


def test_minus_inf_is_blamed_only_if_it_leads_straight_to_trouble():
    def attention(self, x):
        return self.after((x @ x.mT + self.mask(x)).softmax(-1) @ x)

    mask = Fn(lambda x: torch.full((3, 3), -inf).triu(1))
    x = torch.randn(3, 4)
    with watch(model := mlp(Wired(attention, mask=mask, after=nn.Identity()))) as watcher:
        model(x).sum().backward()
        watcher.check()
    with watch(model := mlp(Wired(attention, mask=mask, after=Fn(torch.log)))) as watcher:
        model(x)
        assert caught(watcher) == ("act.after", "forward")
    with watch(model := mlp(Fn(lambda x: x.relu().log()))) as watcher:
        model(x)
        assert caught(watcher) == ("act", "forward")


@pytest.mark.parametrize("name", faults.HEALTHY)
def test_no_alarm_on_healthy_masked_models(name):
    model, step = faults.HEALTHY[name]()
    with watch(model) as watcher:
        step()
    assert watcher.check() is None


@pytest.mark.parametrize(
    "make",
    [
        lambda x: x.half(),
        lambda x: x.to(torch.float8_e4m3fn),
        lambda x: x.to(torch.complex64).conj(),
        lambda x: x.to_sparse(),
        lambda x: torch.nested.as_nested_tensor([x, x[:1]], layout=torch.jagged),
        lambda x: {"a": [None, x[:0], x.isnan(), x.double().expand(2, -1)]},
    ],
)
def test_kinds_of_tensor(make):
    model = Fn(lambda x: make(x.sqrt()))
    with watch(model) as watcher, torch.inference_mode():
        model(torch.full((4,), 400.0**2))
        watcher.check()
        model(torch.tensor([1.0, -1.0]))
    assert caught(watcher) == ("", "forward")


def test_frozen_weight_that_is_thawed_later():
    model = mlp(RootOfWeight()).requires_grad_(False)
    with watch(model) as watcher:
        assert not model.act.weight.requires_grad
        model.requires_grad_(True)(torch.ones(4)).sum().backward()
    assert caught(watcher) == ("act", "backward")


def test_function_transforms_still_work():
    model, x = mlp(), torch.randn(3, 4)
    want = torch.vmap(torch.func.jacrev(model))(x)
    with watch(model):
        model(x)
        assert_identical(torch.vmap(torch.func.jacrev(model))(x), want)


@pytest.mark.parametrize("transform", [torch.func.jacrev, torch.func.jacfwd, lambda f: f])
@pytest.mark.parametrize("is_inside_model", [False, True])
@pytest.mark.filterwarnings("ignore:`torch.jit.script` is")  # from forward mode, watched or not
def test_outputs_under_a_function_transform(transform, is_inside_model):
    net = mlp(Fn(lambda x: (x + 9).log()))
    model = Wired(lambda self, x: torch.vmap(transform(self.net))(x), net=net)
    run = model if is_inside_model else torch.vmap(transform(net))
    with watch(model) as watcher:
        run(torch.ones(3, 4))
        watcher.check()
        run(torch.tensor([[0.0], [1e6], [-1e6]]).repeat(1, 4))
        assert caught(watcher) == ("net.act", "forward")


def test_batched_gradients_still_work():
    model, x = mlp(), torch.randn(4, requires_grad=True)
    want = torch.autograd.functional.jacobian(model, x)
    with watch(model) as watcher:
        y = model(x)
        mapped = torch.vmap(lambda v: torch.autograd.grad(y, x, v, retain_graph=True)[0])
        got = mapped(torch.eye(2)), torch.autograd.functional.jacobian(model, x, vectorize=True)
        watcher.check()
    torch.testing.assert_close(got, (want, want))


def test_exported_and_traced_graphs_hold_nothing_of_the_watch():
    model, x = mlp(), torch.ones(4)
    with watch(model):
        model(x)
        graphs = torch.export.export(model, (x,)).graph, trace(model, x).inlined_graph
    assert not any("max" in str(graph) for graph in graphs)


def test_nothing_reads_the_device_before_check():
    class Ops(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            syncing = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
            syncs.extend(syncing & set(func.tags))
            return func(*args, **(kwargs or {}))

    model, syncs = mlp().double(), []  # which takes the path of an accelerator
    with watch(model) as watcher, Ops():
        for _ in range(20):
            model(torch.ones(4).double()).sum().backward()
        assert syncs == []
        watcher.check()
    assert len(syncs) == 1


@pytest.mark.slow
def test_first_fault_outlasts_many_steps_in_fixed_memory(monkeypatch):
    monkeypatch.setattr(event_log, "_SLOTS_PER_POOL", 64)
    model, x = mlp().double(), torch.ones(4).double().requires_grad_()

    def live_objects(steps):
        for _ in range(steps):
            loss = model(x).sum()  # alive during the next forward pass, as in a real loop
            loss.backward()
        gc.collect()
        return len(gc.get_objects())

    with watch(model) as watcher:
        live_objects(10)
        with model.act.register_forward_hook(lambda m, a, output: output * nan, prepend=True):
            model(x)
        before = live_objects(1)
        assert live_objects(500) - before < 500  # the log holds a few steps, and no more
    assert caught(watcher) == ("act", "forward")


class Counter:
    def __init__(self):
        self.graphs = 0

    def __call__(self, graph, inputs):
        self.graphs += 1
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)


def test_compiles_to_one_graph_also_when_added_late_and_removed():
    model, counter, x = residual(nn.Tanh()), Counter(), torch.ones(4)
    model = Wired(lambda self, x: self.net(x), net=model)
    compiled = torch.compile(model, backend=counter)
    want = gradients(model, compiled(x).sum())
    with watch(compiled) as watcher:
        for _ in range(3):
            assert_identical(gradients(model, compiled(x).sum()), want)
            watcher.check()
        assert counter.graphs == 2
        (compiled(x) + compiled(x * nan)).sum().backward()
        with pytest.raises(NonFiniteError, match=r"input.* the output of net\.first"):
            watcher.check()
    compiled(x * nan)
    watcher.check()


def test_does_not_reuse_the_graph_of_an_unwatched_twin():
    twin, model = (Wired(lambda self, x: self.net(x), net=mlp()) for _ in range(2))
    model.wiring = twin.wiring
    with watch(model) as watcher:
        for each in twin, model:
            torch.compile(each, backend="aot_eager")(torch.full((4,), nan))
    with pytest.raises(NonFiniteError, match=r"the output of net\.fc1"):
        watcher.check()
    assert torch._dynamo.config.skip_nnmodule_hook_guards


def test_blocks_compiled_one_by_one_share_a_graph():
    counter = Counter()
    blocks = [Wired(lambda self, x: self.fc(x), **linears("fc")) for _ in range(10)]
    model = nn.Sequential(*blocks)
    for block in blocks:
        block.compile(backend=counter, fullgraph=True)
    nn.init.constant_(model[7].fc.weight, 3e38)
    nn.init.constant_(model[6].fc.bias, 9)
    with watch(model) as watcher:
        model(torch.ones(4, requires_grad=True)).sum().backward()
    assert caught(watcher) == ("7.fc", "forward")
    assert counter.graphs <= 2


def test_one_compiled_function_for_many_blocks_stays_under_the_limit_of_graphs():
    counter, x = Counter(), torch.ones(4)
    model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(10)))
    call = torch.compile(lambda block, x: block(x), backend=counter, fullgraph=True)
    nn.init.constant_(model[8].weight, 3e38)
    nn.init.constant_(model[7].bias, 9)
    with watch(model) as watcher, torch.no_grad():
        for block in model:
            x = call(block, x)
    assert caught(watcher) == ("8", "forward")
    assert counter.graphs == 3


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The .grad attribute of a Tensor that is not a leaf")
@pytest.mark.parametrize(("fn", "phase"), [(torch.log, "forward"), (steep, "backward")])
def test_graph_break(fn, phase):
    def wiring(self, x):
        x = self.bad(self.a(x))
        torch._dynamo.graph_break()
        return self.b(x)

    model = residual(Wired(wiring, bad=Fn(fn), **linears("a", "b")))
    with watch(model) as watcher:
        torch.compile(model, backend="aot_eager")(torch.randn(3, 4)).sum().backward()
    assert caught(watcher) == ("block.branch.bad", phase)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning:torch")
def test_compiled_step_that_calls_backward():
    # The compiler then also reads the eager hooks that the backward pass runs.
    torch.compiler.reset()
    model = mlp()
    step = torch.compile(lambda x: model(x).sum().backward(), backend="aot_eager")
    with watch(model) as watcher:
        step(torch.ones(4))
        watcher.check()
        step(torch.full((4,), nan))
    with pytest.raises(NonFiniteError, match="the output of fc1"):
        watcher.check()


@pytest.mark.slow
def test_inductor():
    # Two rows: with one, torch 2.14 cannot compile a checkpointed Linear, watched or not.
    model = checkpointed(mlp(Fn(torch.sqrt)), reentrant=False)
    with watch(model) as watcher, torch.no_grad():
        model.body.fc1.weight.fill_(1)
        model.body.fc1.bias.zero_()
        compiled = torch.compile(model, fullgraph=True)
        with torch.enable_grad():
            compiled(torch.ones(2, 4)).sum().backward()
            watcher.check()
            compiled(torch.zeros(2, 4)).sum().backward()
            assert caught(watcher) == ("body.act", "backward")
            compiled(-torch.ones(2, 4)).sum().backward()
            assert caught(watcher) == ("body.act", "forward")
