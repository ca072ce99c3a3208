"""Finds the modules that drop by themselves, where `swap` has no dropout module to replace.

`swap` gets no input with which to run the model, so this reads each module's settings and code.
"""

import dis
import inspect
from collections import defaultdict
from collections.abc import Iterator
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType

import torch
import torch.nn.functional as F
from torch import nn

# What `swap` replaces, or else reports by itself.
_SWAPPED = (nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d)


def describe(model: nn.Module) -> str:
    """Name each class of module that drops by itself, or return "" if none was found.

    >>> describe(nn.TransformerDecoderLayer(8, 2))
    "MultiheadAttention ('self_attn' and 1 more)"
    """
    modules_by_class = defaultdict(list)
    for name, module in model.named_modules():
        if not isinstance(module, _SWAPPED):
            modules_by_class[type(module)].append((name, module))

    found = []
    for kind, modules in modules_by_class.items():
        calls_dropout = _calls_dropout(kind)
        names = [name for name, module in modules if _drops(module, calls_dropout=calls_dropout)]
        if names:
            first = repr(names[0]) if names[0] else "the model itself"
            more = f" and {len(names) - 1} more" if len(names) > 1 else ""
            found.append(f"{kind.__name__} ({first}{more})")
    return ", ".join(found)


def _drops(module: nn.Module, *, calls_dropout: bool) -> bool:
    if isinstance(module, torch.jit.ScriptModule):
        return "dropout" in module.original_name.lower() or "dropout(" in getattr(
            module, "code", ""
        )

    own_rates = {
        value
        for name, value in vars(module).items()
        if "drop" in name.lower() and type(value) in (int, float) and 0 <= value <= 1
    }
    child_rates = {child.p for child in module.children() if isinstance(child, _SWAPPED)}
    if calls_dropout:
        # Attention often takes its rate from a dropout module that it never calls.
        rates = own_rates | child_rates
        return any(rates) or not rates
    # A rate that no dropout module inside has is used some other way, as that of `nn.LSTM` is.
    inner_rates = {inner.p for inner in module.modules() if isinstance(inner, _SWAPPED)}
    return any(own_rates - inner_rates) and not _is_ours(type(module))


def _is_ours(definition: type | FunctionType) -> bool:
    return (definition.__module__ or "").startswith(__package__)


def _calls_dropout(kind: type) -> bool:
    """Return whether `forward`, or a method or function that it leads to, names torch's dropout."""
    pending, seen = [inspect.getattr_static(kind, "forward")], set()
    while pending:
        function = inspect.unwrap(pending.pop())
        if not isinstance(function, FunctionType) or function in seen or _is_ours(function):
            continue
        seen.add(function)
        for named in _named_objects(function.__code__, function.__globals__, kind):
            if _is_torchs_dropout(named):
                return True
            if named is F.scaled_dot_product_attention and _passes_a_rate(function.__code__):
                return True
            # Only helpers from the same file are followed, or the search would cover all of torch.
            if isinstance(named, FunctionType) and (
                named.__module__ == function.__module__ or hasattr(kind, named.__name__)
            ):
                pending.append(named)
    return False


def _named_objects(code: CodeType, scope: dict[str, object], kind: type) -> Iterator[object]:
    """Yield what the code names through its global scope, or as a method of `kind` or its bases."""
    owner: object = None
    for instruction in dis.get_instructions(code):
        name, previous, owner = instruction.argval, owner, None
        if isinstance(name, CodeType):  # an inner function
            yield from _named_objects(name, scope, kind)
        elif instruction.opname == "LOAD_GLOBAL":
            owner = scope.get(name)
        elif instruction.opname in ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR"):
            if isinstance(previous, ModuleType):
                owner = vars(previous).get(name)  # `getattr` could set off a lazy import
            else:
                yield from (vars(base).get(name) for base in kind.__mro__)
        yield owner


def _is_torchs_dropout(named: object) -> bool:
    if named is F.multi_head_attention_forward:
        return True
    if not isinstance(named, (FunctionType, BuiltinFunctionType)):
        return False
    return (named.__module__ or "").startswith("torch") and "dropout" in named.__name__


def _passes_a_rate(code: CodeType) -> bool:
    """Return whether the code has the keyword `dropout_p`, or reads a dropout module's `p`."""
    keywords = [names for names in code.co_consts if isinstance(names, tuple)]
    return "p" in code.co_names or any("dropout_p" in names for names in keywords)
