"""How torch.compile and TensorFlow's AutoGraph should treat this package's functions.

The marks are the attributes that the frameworks' own decorators set. Those decorators cannot be
used, since annotating imports no framework. Should a mark stop working, no result is wrong, but
torch breaks its graph at an annotation. By default it does not say so: `TORCH_LOGS=graph_breaks`
shows the break, and `fullgraph=True` makes it an error. What notices such a change is the tests of
annotations under both compilers.
"""

from collections.abc import Callable
from typing import Any, TypeVar

from . import lookup

F = TypeVar("F", bound=Callable[..., Any])


def run_as_is(function: F) -> F:
    """Have both compilers call a function while they trace, and take its result as a constant.

    These are the marks of `torch.compiler.assume_constant_result` and `do_not_convert`.
    """
    vars(function).update(_dynamo_marked_constant=True, autograph_info__=None)
    return function


def traced_in_place_of(original: Callable[..., Any]) -> Callable[[F], F]:
    """Have torch.compile trace the decorated function wherever it meets a call of `original`."""

    def decorate(substitute: F) -> F:
        vars(original).update(_torchdynamo_inline=substitute)
        return substitute

    return decorate


def break_graph(reason: str) -> None:
    """Stop torch.compile from tracing further. Only code that it is tracing calls this."""
    import torch

    torch._dynamo.graph_break(reason)


def trace_again() -> None:
    """From a function that is `run_as_is`, make torch.compile start on the current one anew."""
    tool = "compiling both sides of a graph break inside a TraceContext"
    try:
        # After this kind of restart, unlike the others, the second pass may differ from the first.
        restart = lookup.find("torch._dynamo.exc:UnspecializeRestartAnalysis", tool)
    except RuntimeError as problem:
        lookup.warn(problem)
        return
    raise restart
