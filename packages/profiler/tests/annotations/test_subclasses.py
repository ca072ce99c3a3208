"""`TraceContext` and `StepTraceContext` are classes that can be extended, as JAX's are."""

import contextlib
import pickle

import jax
import pytest

from trainrig.profiler import StepTraceContext, TraceContext, record, summarize

from ..helpers import python_counting_graphs


class Layer(TraceContext):
    def __init__(self, index, log):
        super().__init__(f"layer {index}", index=index)
        self.log = log

    def __enter__(self):
        self.log.append("enter")
        return super().__enter__()

    def __exit__(self, *error):
        self.log.append("exit")
        return super().__exit__(*error)


class Train(StepTraceContext, contextlib.ContextDecorator):
    def __init__(self, number):
        super().__init__("train", step_num=number, phase="warm")


def test_a_subclass_runs_its_own_methods_idle_and_recording():
    log = []
    with Layer(0, log):
        pass
    with record(frameworks=["jax"]) as recording, Train(4), Layer(1, log) as layer:
        assert layer.log is log
    assert log == ["enter", "exit"] * 2
    assert [event.metadata for event in recording.trace.events("layer 1")] == [{"index": 1}]
    assert [step["number"] for step in summarize(recording.trace).steps] == [4]


def test_instances_are_of_their_classes():
    assert type(TraceContext("a")) is TraceContext
    assert type(StepTraceContext("a", 1)) is StepTraceContext
    assert isinstance(Train(1), TraceContext)
    assert not isinstance(Layer(1, []), StepTraceContext)
    assert TraceContext("a") is not TraceContext("a")


def test_a_subclass_pickles_with_its_own_attributes():
    copy = pickle.loads(pickle.dumps(Layer(2, ["made"])))
    with record(frameworks=["jax"]) as recording, copy:
        pass
    assert copy.log == ["made", "enter", "exit"]
    assert len(list(recording.trace.events("layer 2"))) == 1


def test_any_keyword_can_be_metadata():
    with (
        record(frameworks=["jax"]) as recording,
        StepTraceContext(name="train", step_num=1, self=1, cls=2),
        TraceContext(name="work", self=3, cls=4),
    ):
        pass
    assert next(recording.trace.events("train")).metadata == {"step_num": 1, "self": 1, "cls": 2}
    assert next(recording.trace.events("work")).metadata == {"self": 3, "cls": 4}


def test_inside_jit_a_subclass_is_a_scope():
    @jax.jit
    def step(x):
        with Layer(3, []):
            return x * 2

    assert "layer 3/mul" in step.lower(1.0).as_text(debug_info=True)


@pytest.mark.slow
@pytest.mark.parametrize("first", ["subclass", "graph_break"])
def test_under_torch_compile_whichever_use_it_meets_first(first):
    python_counting_graphs(
        """
        import contextlib, pickle, sys, torch, warnings
        from trainrig.profiler import StepTraceContext, TraceContext, record

        entries = torch.zeros(1)

        class Logged(StepTraceContext):
            def __init__(self, number):
                super().__init__("logged", number, size=3)
                self.number = number
            def __enter__(self):
                entries.add_(1)
                return super().__enter__()
            def __exit__(self, *error):
                return super().__exit__(*error)

        def subclass():
            def step(x):
                with Logged(2) as span:
                    return x * span.number
            compiled = torch.compile(step, fullgraph=True, backend=backend)
            assert compiled(torch.ones(1)) == 2
            with record():
                assert compiled(torch.ones(1)) == 2
            assert entries == 2

        def graph_break():
            def step(x):
                with StepTraceContext("step", 1):
                    x = x + 1
                    torch._dynamo.graph_break()
                    return x * 2
            assert torch.compile(step, backend=backend)(torch.ones(1)) == 4

        for use in sorted([subclass, graph_break], key=lambda use: use.__name__ != sys.argv[1]):
            use()
        assert len(graphs) == 3, graphs

        # Outside compiled code, everything is as it was before.
        class Named(TraceContext, contextlib.ContextDecorator):
            pass
        spans = [Logged(5), Named("named", cls=1), pickle.loads(pickle.dumps(TraceContext("copy")))]
        with record() as recording, spans[0], spans[1], spans[2]:
            pass
        assert {event.name for event in recording.trace.events()} >= {"logged", "named", "copy"}
        """,
        first,
    )


@pytest.mark.slow
@pytest.mark.parametrize("first", range(3))
def test_the_first_annotation_that_torch_compile_meets_can_be_anywhere(first):
    python_counting_graphs(
        """
        import sys, torch
        from torch.utils.checkpoint import checkpoint
        from trainrig.profiler import StepTraceContext, TraceContext

        calls = []

        def annotated(x):
            with TraceContext("inner"):
                return x.sin()

        def after_a_break_and_a_side_effect(x):
            x = x + 1
            torch._dynamo.graph_break()
            calls.append(1)
            with torch.no_grad(), StepTraceContext("step", 1):
                x = x * 2
                torch._dynamo.graph_break()
                return x.cos()

        def in_a_checkpoint(x):
            return checkpoint(annotated, x + 1, use_reentrant=False)

        class Scaled:
            def __new__(cls, *args):
                made = super().__new__(cls)
                made.scale = 5
                return made

        class Mixed(TraceContext, Scaled):
            pass

        class Plain(TraceContext):
            pass

        def with_a_base_that_has_its_own_new(x):
            with Plain("before"), Mixed("mixed") as span, Plain("after"):
                return x * span.scale

        class Explicit(StepTraceContext):
            def __init__(self):
                StepTraceContext.__init__(self, "explicit", 1)
            def __enter__(self):
                return TraceContext.__enter__(self)
            def __exit__(self, *error):
                return TraceContext.__exit__(self, *error)

        def with_calls_of_the_base_by_name(x):
            with Explicit() as span:
                return x * 2 + isinstance(span, TraceContext)

        cases = [
            (after_a_break_and_a_side_effect, 3),
            (in_a_checkpoint, 1),
            (with_a_base_that_has_its_own_new, 1),
            (with_calls_of_the_base_by_name, 1),
        ]
        cases.insert(0, cases.pop(int(sys.argv[1])))
        x = torch.ones(2, requires_grad=True)
        for step, count in cases:
            graphs.clear()
            assert torch.equal(torch.compile(step, backend=backend)(x), step(x))
            assert len(graphs) == count, (step, graphs)
        assert calls == [1, 1] and torch.is_grad_enabled()
    """,
        str(first),
    )
