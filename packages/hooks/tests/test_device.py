"""The tools on a device other than the host, whose backward passes run on a thread of their own."""

import pytest

from .stand_in_device import run_on_device

pytestmark = pytest.mark.slow

CASES = """
    import copy, threading
    from tests.helpers import Fn, checkpointed, gradients, mlp, sequential

    results, x = {}, torch.ones(2, 4).to("acc").requires_grad_()

    def describe(found):
        return found and [found.module, found.op, found.phase]

    def listed(tensors):
        return [tensor.cpu().tolist() for tensor in tensors]

    def build(reentrant, middle=None):
        torch.manual_seed(0)
        stem = sequential(a=nn.Linear(4, 4), b=nn.Tanh(), c=nn.Linear(4, 4))
        return sequential(stem=stem, rest=checkpointed(mlp(middle), reentrant)).to("acc")

    threads, y = [], x * 2
    y.register_hook(lambda gradient: threads.append(threading.current_thread()))
    y.sum().backward()
    results["has a thread"] = threads != [threading.main_thread()]

    FAULTS = {
        "healthy": torch.tanh,
        "forward": lambda x: (x - 9).sqrt(),
        "backward": lambda x: x + (x - x.detach()).sqrt(),
    }
    for reentrant in None, False, True:
        for name, fn in FAULTS.items():
            model = build(reentrant, Fn(fn))
            found = hooks.find_nan(model, lambda: model(x).sum().backward())
            results[f"find_nan {name} {reentrant}"] = describe(found)

        model = build(reentrant)
        with (
            hooks.edit(model, "*.act", lambda name, output: output + 1),
            hooks.edit(model, "*.fc1", lambda name, gradient: gradient * 2, on="grad"),
            hooks.capture(model, "*.fc1", grads=True) as run,
        ):
            loss = model(x).square().sum()
        found = gradients(model, loss) + run.grads["rest.body.fc1"]
        results[f"edited {reentrant}"] = listed(found)

    def penalise():
        (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        slope.square().sum().backward()

    model = build(None, Fn(lambda x: (x - x.detach()) ** 1.5))
    results["second derivative"] = describe(hooks.find_nan(model, penalise))

    def train():
        (model(x).sum() * 1e30).backward()
        optimizer.step()

    model = build(None)
    optimizer = torch.optim.Adam(model.parameters())
    before = listed(gradients(model, model(x).sum()) + list(model.parameters()))
    results["optimizer"] = hooks.find_nan(model, train).phase
    weights = list(model.parameters())
    results["restored"] = listed([weight.grad for weight in weights] + weights) == before

    reference = copy.deepcopy(model).cpu()
    results["same"] = hooks.compare(reference, model, x.detach().cpu()).culprit
    model.stem.c.weight.data *= 1.05
    results["changed"] = hooks.compare(reference, model, x.detach().cpu()).culprit
    print(json.dumps(results))
"""


@pytest.fixture(scope="module")
def results():
    return run_on_device(CASES)


def test_the_device_has_a_thread_for_backward(results):
    assert results["has a thread"]


@pytest.mark.parametrize("reentrant", [None, False, True])
def test_find_nan(results, reentrant):
    assert results[f"find_nan healthy {reentrant}"] is None
    for phase in "forward", "backward":
        assert results[f"find_nan {phase} {reentrant}"] == ["rest.body.act", "sqrt", phase]


def test_find_nan_in_a_second_derivative(results):
    assert results["second derivative"] == ["rest.body.act", "pow", "backward"]


def test_find_nan_in_the_optimizer(results):
    assert (results["optimizer"], results["restored"]) == ("optimizer", True)


@pytest.mark.parametrize("reentrant", [False, True])
def test_edits_and_captures_under_a_checkpoint(results, reentrant):
    assert results[f"edited {reentrant}"] == results["edited None"]


def test_compare_across_devices(results):
    assert (results["same"], results["changed"]) == (None, "stem.c")
