"""Renames private names of torch one at a time, and prints how each use of each tool then fares.

test_self_checks.py runs this. A name is renamed throughout torch's Python code, as a new release
would do it, so that torch itself goes on working. Each gets a forked process, which imports the
package only afterwards.
"""

import gc
import importlib
import json
import os
import pkgutil
import sys
import types
from pathlib import Path

import torch
from torch import nn
from torch.autograd.function import BackwardCFunction
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.utils.checkpoint import checkpoint

X = torch.tensor([[1.0, -2.0]], requires_grad=True)


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(2, 2), nn.Tanh(), nn.Linear(2, 1))


def gradient_under_edit(hooks, forward):
    model = network()
    with hooks.edit(model, "0", lambda name, output: output + 1):
        loss = forward(model).sum()
    loss.backward()
    return model[0].weight.grad.tolist()


def captured(hooks, model, *, grads=False):
    with hooks.capture(model, nn.Linear, grads) as run:
        model(X).sum().backward()
    return {name: calls[0].tolist() for name, calls in (run.grads or run.outputs).items()}


def attached(hooks):
    model, names = network(), []
    with hooks.attach(model, "*", lambda name, output: names.append(name)):
        model(X)
    return names


def found(hooks):
    model = network()
    finding = hooks.find_nan(model, lambda: (model(X) * 0).sqrt().sum().backward())
    return finding.op, finding.phase


def watched(hooks):
    model = network()
    with hooks.watch(model) as watcher:
        (model(X).sum() + torch.inf).backward()
    try:
        watcher.check()
    except hooks.NonFiniteError as error:
        return str(error)


USES = {
    "attach": attached,
    "capture": lambda hooks: captured(hooks, network()),
    "capture gradients": lambda hooks: captured(hooks, network(), grads=True),
    "capture compiled": lambda hooks: captured(hooks, torch.compile(network(), backend="eager")),
    "capture wrapped": lambda hooks: captured(hooks, checkpoint_wrapper(network())),
    "edit": lambda hooks: gradient_under_edit(hooks, lambda model: model(X)),
    "edit non-reentrant": lambda hooks: gradient_under_edit(
        hooks, lambda model: checkpoint(model, X, use_reentrant=False)
    ),
    "edit reentrant": lambda hooks: gradient_under_edit(
        hooks, lambda model: checkpoint(model, X, use_reentrant=True)
    ),
    "compare": lambda hooks: hooks.compare(network(), network(), X).records,
    "find_nan": found,
    "watch": watched,
}


def use_every_tool():
    for name in [name for name in sys.modules if name.startswith("trainrig.hooks")]:
        del sys.modules[name]
    hooks = importlib.import_module("trainrig.hooks")
    results = {}
    for use, run in USES.items():
        try:
            results[use] = {"result": run(hooks)}
        except Exception as error:
            results[use] = {"error": f"{type(error).__name__}: {error}"}
    return results


def words_in(code):
    words = {*code.co_names, *code.co_varnames}
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            words |= words_in(constant)
        elif isinstance(constant, str):
            words.add(constant)
    return words


def renamed(value, old, new):
    if isinstance(value, types.CodeType):
        fields = "co_names", "co_varnames", "co_freevars", "co_cellvars", "co_consts"
        return value.replace(**{f: renamed(getattr(value, f), old, new) for f in fields})
    if isinstance(value, tuple):
        return tuple(renamed(item, old, new) for item in value)
    return new if isinstance(value, str) and value == old else value


def rename(path, functions):
    """Rename `home:name` where it is defined and used. With no home, it is an instance's."""
    home, _, old = path.rpartition(":")
    new = f"{old}_renamed"
    if home:
        owner = pkgutil.resolve_name(home)
        modules = [module for name, module in sys.modules.items() if name.startswith("torch")]
        value = vars(owner)[old]
        holders = [holder for holder in {owner, *modules} if vars(holder).get(old) is value]
    else:  # the class of each custom Function's node is made early, and has attributes of its own
        holders = [kind for kind in BackwardCFunction.__subclasses__() if old in vars(kind)]
    for holder in holders:
        setattr(holder, new, vars(holder)[old])
        delattr(holder, old)
    for function in functions.get(old, ()):
        function.__code__ = renamed(function.__code__, old, new)


def torch_functions_using(names):
    folder = str(Path(torch.__file__).parent)
    functions = {}
    for value in gc.get_objects():
        if type(value) is types.FunctionType and value.__code__.co_filename.startswith(folder):
            for name in names & words_in(value.__code__):
                functions.setdefault(name, []).append(value)
    return functions


def main(paths):
    print(json.dumps(["nothing", use_every_tool()]), flush=True)
    functions = torch_functions_using({path.rpartition(":")[2] for path in paths})
    gc.freeze()
    for path in paths:
        if os.fork():
            os.wait()
            continue
        try:
            rename(path, functions)
            print(json.dumps([path, use_every_tool()]), flush=True)
        except BaseException as error:
            print(json.dumps([path, repr(error)]), flush=True)
        finally:
            os._exit(0)


if __name__ == "__main__":
    torch.set_num_threads(1)
    main(sys.argv[1:])
