import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

from trainrig.hooks import capture

from ..helpers import Wired, mlp, sequential


def matched(model, pattern):
    with capture(model, pattern) as run:
        model(torch.ones(4))
    return list(run.outputs)


@pytest.mark.parametrize(
    ("pattern", "names"),
    [
        ("", [""]),
        ("*", ["", "net", "net.fc1", "net.act", "net.fc2"]),
        ("*.fc[12]", ["net.fc1", "net.fc2"]),
        (nn.Tanh, ["net.act"]),
        (lambda name, module: getattr(module, "out_features", 0) == 2, ["net.fc2"]),
        ([nn.Linear, "net.fc1", "net"], ["net", "net.fc1", "net.fc2"]),
    ],
)
def test_kinds_of_pattern(pattern, names):
    assert matched(sequential(net=mlp()), pattern) == names


def test_module_as_pattern_and_name_with_glob_characters():
    model = sequential(**{"a[0]": nn.Tanh(), "a0": nn.Tanh()})
    assert matched(model, "a[0]") == ["a[0]"]
    assert matched(model, model.a0) == ["a0"]


def test_wrappers_are_stripped_by_type_and_not_by_name():
    inner = sequential(module=checkpoint_wrapper(mlp()))
    model = nn.DataParallel(torch.compile(inner, backend="eager"))
    assert matched(model, nn.Linear) == ["module.fc1", "module.fc2"]


def test_containers_and_cycles_are_passed_over():
    model = Wired(lambda self, x: self.layers[0](x), layers=nn.ModuleList([nn.Tanh()]))
    model.layers[0].owner = model
    assert matched(model, "*") == ["", "layers.0"]
    with pytest.raises(ValueError, match=r"only containers.*'layers\.\?'"):
        capture(model, "layers")


@pytest.mark.parametrize(
    ("pattern", "error", "message"),
    [
        ("net.fx1", ValueError, "did you mean 'net.fc1'"),
        ("act", ValueError, "did you mean 'net.act'"),
        (["net.fc1", "zzzzzz"], ValueError, "no module matches 'zzzzzz'; names begin with"),
        (nn.Conv2d, ValueError, "classes are Linear, Sequential, Tanh"),
        ([], ValueError, "empty"),
        (3, TypeError, "expected a glob"),
        (lambda module: True, TypeError, r"function of \(name, module\)"),
    ],
)
def test_bad_patterns(pattern, error, message):
    with pytest.raises(error, match=message):
        capture(sequential(net=mlp()), pattern)
