"""What holds for the package as a whole."""

import ast
import copy
import importlib.metadata
import inspect
import pickle
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from trainrig import hooks

from .helpers import Fn, assert_identical, mlp

SOURCE = Path(hooks.__file__).parent


def test_version_and_dir():
    assert hooks.__version__ == importlib.metadata.version("trainrig-hooks")
    assert dir(hooks) == sorted([*hooks.__all__, "__version__"])


@pytest.mark.parametrize("kind", [hooks.NonFiniteError, hooks.UnfiredHookWarning])
def test_tracebacks_show_the_public_path(kind):
    assert kind.__module__ == "trainrig.hooks"


def test_old_paths_do_not_pose_as_files_or_invent_names():
    stand_in = sys.modules["trainrig.hooks._attachment"]
    assert not hasattr(stand_in, "__file__")
    assert not hasattr(stand_in, "no_such_name")
    assert inspect.getmodule(stand_in.inert).__name__ == "trainrig.hooks._core.attachment"


@pytest.mark.slow
def test_errors_and_results_cross_to_another_process_and_back():
    model, x = mlp(Fn(torch.log)), torch.ones(4)
    with hooks.watch(model) as watcher, hooks.capture(model, "fc1", inputs=True) as run:
        model(x).sum().backward()
    with pytest.raises(hooks.NonFiniteError) as error:
        watcher.check()
    with pytest.warns(hooks.UnfiredHookWarning) as warned:
        hooks.capture(model, "fc1").close()
    sent = {
        "error": error.value,
        "warning": warned[0].message,
        "finding": hooks.find_nan(model, lambda: model(x)),
        "comparison": hooks.compare(healthy := mlp(), copy.deepcopy(healthy).half(), x),
        "health": watcher.health(),
        "capture": run,
    }

    echo = "import pickle, sys; pickle.dump(pickle.load(sys.stdin.buffer), sys.stdout.buffer)"
    back = pickle.loads(
        subprocess.check_output([sys.executable, "-c", echo], input=pickle.dumps(sent))
    )
    assert list(map(type, back.values())) == list(map(type, sent.values()))
    for name in "error", "warning", "finding", "comparison":
        assert (str(back[name]), vars(back[name])) == (str(sent[name]), vars(sent[name]))
    assert (str(back["health"]), back["health"].records) == (
        str(sent["health"]),
        sent["health"].records,
    )
    assert_identical(back["capture"].outputs, run.outputs)
    assert_identical(back["capture"].inputs["fc1"][0].args, (x,))


def private_names_of_torch(tree):
    """Yield what ruff's SLF001 does not see: imports, and names in strings."""
    for node in ast.walk(tree):
        paths = []
        if isinstance(node, ast.Import):
            paths = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and not node.level:
            paths = [f"{node.module}.{alias.name}" for alias in node.names]
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            paths = [node.value]
        yield from (path for path in paths if re.fullmatch(r"torch(\.\w+)*\._[\w.]+", path))


def test_private_names_of_torch_stay_in_one_module():
    users = {
        path.name
        for path in SOURCE.rglob("*.py")
        if any(private_names_of_torch(ast.parse(path.read_text("utf-8"))))
    }
    assert users == {"torch_private.py"}


def test_no_function_or_class_of_torch_is_replaced():
    owners = torch, torch.Tensor, torch.nn.Module, torch.autograd, torch.utils.checkpoint

    def step():
        model(torch.ones(4)).sum().backward()
        for owner, members in zip(owners, before, strict=True):
            for name, member in members.items():
                assert not callable(member) or vars(owner)[name] is member, name
        checked.append(True)

    model, checked = mlp(), []
    hooks.find_nan(model, lambda: model(torch.ones(4)))  # loads the compiler, which patches torch
    before = [dict(vars(owner)) for owner in owners]
    with hooks.watch(model), hooks.edit(model, "act", lambda name, output: output + 1):
        assert hooks.find_nan(model, step) is None
    assert checked
