import asyncio
import contextlib
import copy
import functools
import inspect
import pickle
import random
import threading
import time

import jax
import jax.numpy as jnp
import pytest
import tensorflow as tf
import torch

from trainrig import profiler
from trainrig.profiler import StepTraceContext, TraceContext, record, trace_function

from ..helpers import python_counting_graphs, row

FRAMEWORKS = ["jax", "tensorflow", "torch"]
each_framework = pytest.mark.parametrize("framework", FRAMEWORKS)


def durations(recording, name):
    return [event.duration_us for event in recording.trace.events(name)]


def test_annotations_land_under_each_frameworks_own_profiler(tmp_path):
    with (
        jax.profiler.trace(tmp_path / "jax"),
        tf.profiler.experimental.Profile(str(tmp_path / "tensorflow")),
        torch.profiler.profile(
            on_trace_ready=torch.profiler.tensorboard_trace_handler(str(tmp_path / "torch"))
        ) as torch_profile,
        StepTraceContext("train", 7),
        TraceContext("work", shard="007", size=3),
    ):
        pass
    assert "work" in [entry.key for entry in torch_profile.key_averages()]
    for framework in FRAMEWORKS:
        trace = profiler.load(tmp_path / framework)
        assert [event.metadata for event in trace.events("work")] == [{"shard": "007", "size": 3}]
        assert [step["number"] for step in profiler.summarize(trace).steps] == [7]


@each_framework
def test_text_comes_back_as_it_went_in(framework):
    texts = ["007", "1e5", "-3", "nan", "0x1F", "", " padded ", "a,b=c#d", 'say "hi"', "it's [{("]
    texts += ["C:\\new", "two\nlines\0", "100%", "%41%2C%_", "naïve 模型 🙂", "\udc80", "a:B", "$x"]
    texts += ["Loader::next", "end: x", "7"]
    draw = random.Random(0)
    texts += ["".join(draw.choices("%#,=\"'\\[]_ 0127ACu.e-é", k=6)) for _ in range(60)]
    texts = list(dict.fromkeys(texts))
    with record(frameworks=[framework]) as recording:
        for text in texts:
            with TraceContext(text, value=text, count=-5, ratio=0.25, **{f"key{text}": 1}):
                pass
    for text in texts:
        (event,) = recording.trace.events(text)
        assert event.metadata == {"value": text, "count": -5, "ratio": 0.25, f"key{text}": 1}
    assert {entry["name"] for entry in profiler.summarize(recording.trace).annotations} == {*texts}


def test_only_the_decorators_metadata_reaches_the_trace(tmp_path):
    @trace_function(name="login", site="eu")
    def login(user, password, name):
        return user, password, name

    with record(tmp_path / "run.xplane.pb") as recording:
        assert login("ada", password="hunter2", name="n") == ("ada", "hunter2", "n")
    assert [event.metadata for event in recording.trace.events("login")] == [{"site": "eu"}]
    assert b"hunter2" not in recording.path.read_bytes()


class Model:
    def __call__(self, x):
        return x + 1

    @trace_function
    def method(self, x):
        """Add one."""
        return self(x)

    @trace_function
    @staticmethod
    def static(x):
        return x + 1

    @trace_function
    @classmethod
    def of_class(cls, x):
        return cls()(x)


def add(x, y=1):
    return x + y


def test_every_way_to_decorate_and_every_kind_of_callable():
    cases = {
        "Model.method": Model().method,
        "Model.static": Model().static,
        "Model.of_class": Model.of_class,
        "Model": trace_function(Model()),
        "add": trace_function(functools.partial(add, y=1)),
        "by position": trace_function(add, "by position"),
        "by keyword": trace_function(name="by keyword")(add),
        "name alone": trace_function("name alone")(add),
        "by partial": functools.partial(trace_function, name="by partial", k=1)(add),
    }
    with record(frameworks=["jax"]) as recording:
        assert [function(1) for function in cases.values()] == [2] * len(cases)
    assert [len(durations(recording, name)) for name in cases] == [1] * len(cases)
    assert (Model.method.__name__, Model.method.__doc__) == ("method", "Add one.")
    assert list(inspect.signature(Model().method).parameters) == ["x"]
    with pytest.raises(TypeError, match="something to call"):
        trace_function(3)


@each_framework
def test_coroutines_and_generators_record_their_real_duration(framework):
    @trace_function(name="coroutine")
    async def coroutine():
        await asyncio.sleep(0.05)
        return 1

    @trace_function(name="generator")
    def generator():
        for item in range(2):
            time.sleep(0.025)
            yield item

    @trace_function(name="stream")
    async def stream():
        for item in range(2):
            await asyncio.sleep(0.025)
            yield item

    async def consume():
        return await coroutine(), [item async for item in stream()]

    assert inspect.iscoroutinefunction(coroutine)
    assert inspect.iscoroutinefunction(trace_function(functools.partial(coroutine)))
    assert inspect.isgeneratorfunction(generator)
    assert inspect.isasyncgenfunction(stream)
    with record(frameworks=[framework]) as recording:
        assert asyncio.run(consume()) == (1, [0, 1])
        for _ in generator():
            with TraceContext("consumer"):
                pass
    for name in ("coroutine", "generator", "stream"):
        assert sum(durations(recording, name)) > 48_000
    totals = row(profiler.summarize(recording.trace).annotations, "generator")
    assert totals["self_us"] == pytest.approx(totals["total_us"])  # the consumer is not inside


def test_generators_keep_their_protocol():
    log = []

    @trace_function
    def echo():
        try:
            log.append((yield 1))
            try:
                yield 2
            except KeyError:
                yield 3
            return 4
        finally:
            log.append("closed")

    running = echo()
    assert [next(running), running.send("sent"), running.throw(KeyError())] == [1, 2, 3]
    with pytest.raises(StopIteration, match="4"):
        next(running)
    abandoned = echo()
    next(abandoned)
    abandoned.close()
    assert log == ["sent", "closed", "closed"]


def test_async_generators_keep_their_protocol():
    log = []

    @trace_function
    async def echo():
        try:
            log.append((yield 1))
            yield 2
        except KeyError:
            yield 3
        finally:
            log.append("closed")

    async def drive():
        running = echo()
        items = [await anext(running), await running.asend("sent"), await running.athrow(KeyError)]
        await running.aclose()
        return items

    assert asyncio.run(drive()) == [1, 2, 3]
    assert log == ["sent", "closed"]


@each_framework
def test_the_clock_starts_on_entry_and_an_object_can_be_reused(framework):
    with record(frameworks=[framework]) as recording:
        span = TraceContext("again")
        with TraceContext("before"):
            pass
        with span, span:
            pass
        with pytest.raises(KeyError), span:
            raise KeyError
    (before,) = recording.trace.events("before")
    starts = [event.start_us for event in recording.trace.events("again")]
    assert len(starts) == 3
    assert min(starts) >= before.start_us + before.duration_us - 0.01


@each_framework
def test_an_object_made_while_idle_records_later(framework):
    idle_span = TraceContext("idle")
    spans = [idle_span, copy.deepcopy(idle_span), pickle.loads(pickle.dumps(idle_span))]
    with record(frameworks=[framework]) as recording:
        for span in (*spans, TraceContext("idle", sizes=[1])):
            with span as entered, contextlib.ExitStack() as stack:
                assert entered is span is stack.enter_context(span)
    metadata = [event.metadata for event in recording.trace.events("idle")]
    assert metadata == [{}] * 6 + [{"sizes": "[1]"}] * 2


def test_spans_of_one_name_can_overlap_on_one_thread():
    def hold():
        with TraceContext("idle"):
            yield

    first, second = hold(), hold()
    with record(frameworks=["jax"]) as recording:
        for generator in (first, second, first, second):
            next(generator, None)
            with TraceContext("in between"):
                pass
    ends = [event.start_us + event.duration_us for event in recording.trace.events("idle")]
    assert ends[0] < ends[1]


@pytest.mark.parametrize("name", [3, ["a"], b"a"])
def test_a_name_that_is_not_text_is_refused_before_anything_records(name):
    for annotate in (
        TraceContext,
        functools.partial(TraceContext, size=1),
        functools.partial(StepTraceContext, step_num=1),
        functools.partial(trace_function, add),
    ):
        with pytest.raises(TypeError, match="name must be a str"):
            annotate(name)


def test_threads_can_share_one_object():
    span, entered, leave = TraceContext("shared"), threading.Event(), threading.Event()

    def long_one():
        with span:
            entered.set()
            leave.wait()
            time.sleep(0.02)

    worker = threading.Thread(target=long_one)
    with record(frameworks=["jax"]) as recording:
        with span:
            worker.start()
            entered.wait()
        leave.set()
        worker.join()
    first, second = recording.trace.events("shared")
    assert second.start_us + second.duration_us > first.start_us + first.duration_us + 15_000


@each_framework
def test_interleaved_tasks_never_give_negative_self_time(framework):
    async def task(number):
        await asyncio.sleep(0.003 * number)
        with TraceContext(f"task {number}"):
            await asyncio.sleep(0.02)

    async def main():
        with TraceContext("all"):
            await asyncio.gather(*map(task, range(5)))

    with record(frameworks=[framework]) as recording:
        asyncio.run(main())
    table = profiler.summarize(recording.trace).annotations
    assert len(table) == 6
    assert all(0 <= entry["self_us"] <= entry["total_us"] + 1e-6 for entry in table)
    assert all(entry["total_us"] > 19_000 for entry in table)


def test_inside_jit_it_is_a_scope_even_if_traced_while_idle():
    @trace_function(name="inner")
    def inner(x):
        return jnp.tanh(x @ x)

    @jax.jit
    def step(x):
        with TraceContext("outer"):
            return profiler.wait(inner(x))

    x = jnp.ones((64, 64))
    step(x)
    with record(frameworks=["jax"]) as recording:
        profiler.wait(step(x))
        profiler.wait(step(x[:32, :32]))
    summary = profiler.summarize(recording.trace)
    assert row(summary.scopes, "outer/inner")["total_us"] > 0
    assert summary.annotations == []


def test_under_eager_grad_it_is_still_a_span():
    with record(frameworks=["jax"]) as recording:
        jax.grad(trace_function(lambda x: x * x, "loss"))(2.0)
    assert len(durations(recording, "loss")) == 1


def test_inside_tf_function_it_does_not_time_the_tracing_and_autograph_still_converts():
    @tf.function
    @trace_function(name="block")
    def step(x):
        if tf.reduce_sum(x) > 0:
            x = -x
        with TraceContext("head"):
            return profiler.wait(tf.tanh(x))

    assert step(tf.ones(1)).numpy()[0] < 0
    with record(frameworks=["tensorflow"]) as recording:
        assert step(tf.ones(2)).numpy()[0] < 0
    assert profiler.summarize(recording.trace).annotations == []


@pytest.mark.slow
def test_torch_compile_sees_no_graph_break_and_does_not_recompile():
    # In a fresh process, so that the first annotation ever is met by the compiler.
    python_counting_graphs("""
        from trainrig.profiler import StepTraceContext, TraceContext, record, trace_function, wait
        import torch, warnings

        double = trace_function(lambda x: x * 2, "double", k=1)
        def step(x):
            with StepTraceContext("step", 1), TraceContext("block", size=3):
                return wait(double(x)) + 1

        compiled = torch.compile(step, fullgraph=True, backend=backend)
        assert compiled(torch.ones(1)) == 3
        with record():
            with TraceContext("outside"):
                assert compiled(torch.ones(1)) == 3
            assert torch.compile(double, fullgraph=True, backend=backend)(torch.ones(1)) == 2
        assert len(graphs) == 2, graphs

        # Code that breaks the graph for its own reasons is still compiled on both sides.
        def broken(x):
            with TraceContext("block"):
                x = x + 1
                torch._dynamo.graph_break()
                return x * 2

        assert torch.compile(broken, backend=backend)(torch.ones(1)) == 4
        assert len(graphs) == 4, graphs

        # An object from outside is entered eagerly, with the compiler watching each call.
        outside = TraceContext("block")
        def eager(x):
            with outside, TraceContext("block"), TraceContext("block", x=x):
                return double(x)

        warnings.simplefilter("error")
        assert torch.compile(eager, backend=backend)(torch.ones(1)) == 2
        with record() as recording:
            assert torch.compile(eager, backend=backend)(torch.ones(1)) == 2
        assert len(list(recording.trace.events("block"))) == 3
    """)


@pytest.mark.slow
def test_torch_compile_does_not_recompile_when_an_annotations_arguments_change():
    python_counting_graphs("""
        import torch
        from trainrig.profiler import StepTraceContext, TraceContext

        class Model(torch.nn.Module):
            def forward(self, x, name, rate):
                with StepTraceContext("train", self.step), TraceContext(name, shard=name, lr=rate):
                    return x + 1

        model = Model()
        compiled = torch.compile(model, fullgraph=True, backend=backend)
        for step in range(12):
            model.step = step
            assert compiled(torch.ones(1), f"shard {step}", step / 10) == 2
        assert len(graphs) == 1, graphs
    """)


def test_wait_keeps_asynchronous_work_inside_the_span():
    work = jax.jit(lambda x: jnp.tanh(x @ x) @ x)
    x = jax.block_until_ready(work(jnp.ones((600, 600))))
    with record(frameworks=["jax"]) as recording, TraceContext("work"):
        result = profiler.wait({"y": work(x), "other": (tf.ones(1), torch.ones(1), "text")})
        assert result["y"].is_ready()
    (span,) = recording.trace.events("work")
    starts = [event.start_us for event in recording.trace.events() if "hlo_op" in event.metadata]
    assert span.start_us < max(starts) < span.start_us + span.duration_us
