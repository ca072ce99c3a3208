"""How torch.compile and TensorFlow's AutoGraph should treat this package's functions.

The marks are the attributes that the frameworks' own decorators set. Those decorators cannot be
used, since annotating imports no framework. Should a mark stop working, no result is wrong, but
torch breaks its graph at an annotation. By default it does not say so: `TORCH_LOGS=graph_breaks`
shows the break, and `fullgraph=True` makes it an error. What notices such a change is the tests of
annotations under both compilers.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from . import lookup

F = TypeVar("F", bound=Callable[..., Any])

# The classes that `trace_classes_as` has handled. torch refuses to be told of one twice.
_substituted: set[type] = set()


def run_as_is(function: F) -> F:
    """Have both compilers call a function while they trace, and take its result as a constant.

    These are the marks of `torch.compiler.assume_constant_result` and `do_not_convert`.
    """
    vars(function).update(_dynamo_marked_constant=True, autograph_info__=None)
    return function


def traced_in_place_of(original: Callable[..., Any]) -> Callable[[F], F]:
    """Have torch.compile trace the decorated function wherever it meets a call of `original`."""

    def decorate(substitute: F) -> F:
        # torch reads the second mark for `Base.method(self)`, once `trace_classes_as` has `Base`.
        vars(original).update(_torchdynamo_inline=substitute, __python_implementation__=substitute)
        return substitute

    return decorate


def break_graph(reason: str) -> None:
    """Stop torch.compile from tracing further. Only code that it is tracing calls this."""
    import torch

    torch._dynamo.graph_break(reason)


def trace_classes_as(function: Callable[..., Any], classes: Sequence[type]) -> None:
    """From now on, have torch.compile trace `function` wherever it meets a call of these classes.

    Call this from a function that is `run_as_is`. torch then starts on the current one anew.
    """
    if _substituted.issuperset(classes):
        return
    _substituted.update(classes)
    tool = "leaving annotations out of torch.compile's guards"
    try:
        substitute_in_graph = lookup.find("torch._dynamo.decorators:substitute_in_graph", tool)
        # After this kind of restart, unlike the others, the second pass may differ from the first.
        restart = lookup.find("torch._dynamo.exc:UnspecializeRestartAnalysis", tool)
        for cls in classes:
            substitute_in_graph(cls, is_embedded_type=True)(function)
    except RuntimeError as problem:
        lookup.warn(problem)
        return
    except (TypeError, ValueError) as error:
        lookup.warn(lookup.moved("torch", tool, f"substitute_in_graph raised {error!r}"))
        return
    raise restart
