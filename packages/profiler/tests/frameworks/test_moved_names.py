"""Each private name is really taken out of its framework, to see what the user then gets."""

import functools
import pkgutil
import re
import sys
import warnings

import jax
import numpy as np
import pytest
import tensorflow as tf
import torch

from trainrig.profiler import TraceContext, record, summarize, wait
from trainrig.profiler._frameworks import compilers_private, jax_private, registry

from ..helpers import only, python

PARTIAL_EVAL = "jax._src.interpreters.partial_eval"
TF_FUNCTIONS = "tensorflow.python.eager.polymorphic_function"
CAUSES = "finding the cause of a recompile"
SYNCS = "the finding host_sync"


def framework_of(path):
    return re.match(r"\w+", path)[0]


def remove(patch, path):
    """Delete "module:attribute.attribute", from a class's bases too."""
    module, _, attributes = path.partition(":")
    owner, _, name = attributes.rpartition(".")
    owner = pkgutil.resolve_name(f"{module}:{owner}")
    assert hasattr(owner, name)
    for holder in getattr(owner, "__mro__", [owner]):
        if name in vars(holder):
            patch.delattr(holder, name)


def complaint(tool, framework):
    return re.escape(f"{tool} will not work with {framework} {sys.modules[framework].__version__}")


def annotations_recorded(**options):
    with record(**options) as recording, TraceContext("work"):
        pass
    return len(list(recording.trace.events("work")))


@pytest.fixture(autouse=True)
def frameworks_in_use():
    """Annotations switch to each framework's own idle check once, so let that happen unharmed."""
    with TraceContext("warm up"):
        pass


def test_a_framework_whose_private_names_moved_warns_and_the_program_goes_on():
    printed = python("""
        import sys, types, warnings
        from trainrig.profiler import TraceContext
        sys.modules["jax"] = types.ModuleType("jax")
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            for _ in range(2):
                with TraceContext("work"):
                    pass
        print(*(warning.message for warning in caught), sep="\\n")
    """)
    (line,) = printed.splitlines()
    assert "trainrig-profiler[jax]" in line


@pytest.mark.parametrize(
    "path",
    [
        "jax._src.core:trace_state_strong_ref",
        "jax._src.core:eval_trace",
        f"{PARTIAL_EVAL}:DynamicJaxprTrace",
        "tensorflow.python.profiler.trace:enabled",
        "torch._C._profiler:_RecordFunctionFast",
        "torch.autograd.profiler:_is_profiler_enabled",
    ],
)
def test_annotations_warn_once_and_still_reach_the_other_frameworks(path, monkeypatch):
    framework = framework_of(path)
    for name, fresh in (("adapters", {}), ("_annotated", ()), ("idle_checks", {})):
        monkeypatch.setattr(registry, name, fresh)
    with monkeypatch.context() as patch:
        remove(patch, path)
        with pytest.warns(RuntimeWarning, match=complaint("annotations", framework)) as caught:
            registry.discover()
            registry.discover()
    assert [warning.filename for warning in caught] == [__file__]
    assert annotations_recorded(frameworks=[framework]) == 0
    assert annotations_recorded() == 1


@pytest.mark.parametrize(
    "path",
    [
        "jax._src.lib:_profiler.ProfilerSession",
        "jax._src.xla_bridge:backends_are_initialized",
        "tensorflow.python.profiler.trace:enabled",
        "torch._C._profiler:_ExperimentalConfig",
    ],
)
def test_a_profiler_out_of_reach_is_an_error_if_asked_for_and_otherwise_left_out(path, monkeypatch):
    framework = framework_of(path)
    remove(monkeypatch, path)
    expected = complaint("recording", framework)
    with pytest.raises(RuntimeError, match=expected), record(frameworks=[framework]):
        pytest.fail("the block ran")
    with pytest.warns(RuntimeWarning, match=expected):
        assert annotations_recorded() == 1


@pytest.mark.parametrize(
    ("path", "tool"),
    [
        (f"{PARTIAL_EVAL}:explain", CAUSES),
        (f"{PARTIAL_EVAL}:diff_tracing_cache_keys", CAUSES),
        (f"{PARTIAL_EVAL}:logger", CAUSES),
        ("jax._src.compiler:logger", CAUSES),
        ("jax._src.compilation_cache:logger", CAUSES),
        ("jax._src.array:ArrayImpl.item", SYNCS),
        ("jax._src.array:ArrayImpl.block_until_ready", SYNCS),
        ("jax._src.api:xc.batched_block_until_ready", SYNCS),
        (f"{TF_FUNCTIONS}.transform:CONCRETE_FUNCTION_CALLBACKS", CAUSES),
        (f"{TF_FUNCTIONS}.tracing_compilation:_create_concrete_function", CAUSES),
        ("tensorflow.python.framework.ops:_EagerTensorBase._numpy", SYNCS),
        pytest.param("torch._dynamo.utils:get_compilation_metrics", CAUSES, marks=pytest.mark.slow),
        pytest.param(
            "torch._dynamo.utils:CompilationMetrics.recompile_reason",
            CAUSES,
            marks=pytest.mark.slow,
        ),
    ],
)
def test_a_recording_goes_on_without_one_of_its_extras(path, tool, monkeypatch):
    framework = framework_of(path)
    remove(monkeypatch, path)
    with pytest.warns(RuntimeWarning, match=complaint(tool, framework)):
        assert annotations_recorded(frameworks=[framework]) == 1
    assert not jax.config.jax_explain_cache_misses


def test_a_trace_does_not_claim_that_waits_are_marked_when_they_are_not(monkeypatch):
    remove(monkeypatch, "jax._src.array:ArrayImpl.item")
    with pytest.warns(RuntimeWarning), record(frameworks=["jax"]) as recording:
        pass
    assert not list(recording.trace.events("trainrig.block"))


def test_wait_warns_and_returns_its_value(monkeypatch):
    value = torch.ones(1)
    with record(frameworks=["jax"]), monkeypatch.context() as patch:
        remove(patch, "torch.utils._pytree:tree_leaves")
        with pytest.warns(RuntimeWarning, match=complaint("wait()", "torch")):
            assert wait(value) is value


@pytest.mark.slow
@pytest.mark.parametrize(
    "path",
    [
        "torch._dynamo.exc:UnspecializeRestartAnalysis",
        "torch._dynamo.decorators:substitute_in_graph",
    ],
)
def test_compiling_goes_on_if_a_class_cannot_be_replaced(monkeypatch, path):
    class Annotation:
        pass

    remove(monkeypatch, path)
    with pytest.warns(RuntimeWarning, match=complaint("torch.compile's guards", "torch")):
        compilers_private.trace_classes_as(lambda: None, [Annotation])


# Each framework's way to compile, and the function of its own that is looked for in the stack.
COMPILERS = {
    "jax": (jax.jit, f"{PARTIAL_EVAL}:explain"),
    "tensorflow": (tf.function, f"{TF_FUNCTIONS}.tracing_compilation:_create_concrete_function"),
}


def causes_of_a_new_shape(framework):
    compile_, _ = COMPILERS[framework]
    function = compile_(lambda x: x * 2)
    with record(frameworks=[framework]) as recording:
        for rows in (2, 3):
            function(np.ones(rows, "float32"))
    notes = [event.metadata["why"] for event in recording.trace.events("trainrig.recompile")]
    return [why for why in notes if " went from " in why]


@pytest.mark.parametrize("framework", COMPILERS)
def test_a_function_in_the_stack_is_known_by_its_code_and_not_its_name(framework, monkeypatch):
    function = pkgutil.resolve_name(COMPILERS[framework][1])
    monkeypatch.setattr(function, "__code__", function.__code__.replace(co_name="renamed"))
    assert "[2] to " in causes_of_a_new_shape(framework)[-1]


@pytest.mark.parametrize("framework", COMPILERS)
def test_a_function_whose_variables_were_renamed_is_reported(framework, monkeypatch):
    function = pkgutil.resolve_name(COMPILERS[framework][1])
    code = function.__code__
    rename = {"keys": "earlier", "tracing_options": "options"}
    renamed = code.replace(co_varnames=tuple(rename.get(name, name) for name in code.co_varnames))
    monkeypatch.setattr(function, "__code__", renamed)
    with pytest.warns(RuntimeWarning, match=complaint(CAUSES, framework)):
        assert causes_of_a_new_shape(framework) == []


@pytest.mark.parametrize("framework", COMPILERS)
def test_a_function_whose_work_another_has_taken_over_is_reported(framework, monkeypatch):
    module, _, name = COMPILERS[framework][1].partition(":")
    original = getattr(sys.modules[module], name)

    def leftover(*args, keys=None, key=None, in_avals=None, tracing_options=None):
        pytest.fail("nothing calls this any more")

    # It still has the name and the variables, but the framework runs the original.
    replacement = functools.partial(original)
    replacement.__code__ = leftover.__code__
    monkeypatch.setattr(sys.modules[module], name, replacement)
    with pytest.warns(RuntimeWarning, match=complaint(CAUSES, framework)):
        assert causes_of_a_new_shape(framework) == []


def reword(patch, name, old, new):
    """Change the text in one of the functions with which JAX explains a cache miss."""
    function = pkgutil.resolve_name(f"{PARTIAL_EVAL}:{name}")
    constants = function.__code__.co_consts
    reworded = tuple(
        text.replace(old, new) if isinstance(text, str) else text for text in constants
    )
    assert reworded != constants
    patch.setattr(function, "__code__", function.__code__.replace(co_consts=reworded))


def test_a_difference_under_an_unknown_heading_keeps_jaxs_words(monkeypatch):
    reword(monkeypatch, "diff_types", "different input types", "other avals")
    function = jax.jit(lambda x: x * 2)
    with record(frameworks=["jax"]) as recording:
        for rows in (2, 3):
            function(np.ones(rows, "float32"))
    (cause,) = only(summarize(recording.trace), "recompile").evidence["causes"]
    assert cause == "other avals: * at x, now f32[3] and before f32[2]"


def test_a_reworded_remark_on_a_function_defined_anew_is_reported(monkeypatch):
    reword(monkeypatch, "explain", "same line", "same spot")
    with (
        pytest.warns(RuntimeWarning, match="worded differently"),
        record(frameworks=["jax"]) as recording,
    ):
        for _ in range(3):
            jax.jit(lambda x: x * 2)(np.ones(2, "float32"))
    assert only(summarize(recording.trace), "recompile").evidence["count"] == 2


@pytest.mark.parametrize("path", ["batching:BatchTrace", "ad:JVPTrace", "ad:LinearizeTrace"])
def test_a_trace_whose_link_to_its_parent_has_moved_is_reported(path, monkeypatch):
    trace_class = pkgutil.resolve_name(f"jax._src.interpreters.{path}")
    original = trace_class.__init__

    def init(self, *args, **kwargs):
        original(self, *args, **kwargs)
        del self.parent_trace

    monkeypatch.setattr(trace_class, "__init__", init)
    for name, fresh in (("adapters", {}), ("_annotated", ()), ("idle_checks", {})):
        monkeypatch.setattr(registry, name, fresh)
    with pytest.warns(RuntimeWarning, match=complaint("inside jit", "jax") + ".*parent_trace"):
        registry.discover()
    assert annotations_recorded(frameworks=["jax"]) == 1


@pytest.mark.parametrize("transform", [jax.jit, jax.grad, jax.vmap, jax.checkpoint])
def test_the_check_of_parent_traces_passes_under_a_transformation(transform):
    def first_annotation(x):
        jax_private.JaxAdapter().prepare_annotations()
        return x.sum()

    with warnings.catch_warnings(action="error"):
        transform(first_annotation)(np.ones(2, "float32"))


def test_an_explanation_in_other_words_is_reported(monkeypatch):
    reword(monkeypatch, "explain", "closest previous key", "nearest key")
    with pytest.warns(RuntimeWarning, match="worded differently"):
        assert causes_of_a_new_shape("jax") == []


def test_ordinary_cache_misses_are_not_taken_for_a_change_in_jax():
    def body(carry, x):
        return carry + x.sum(), None

    @functools.partial(jax.jit, static_argnames="mode")
    def step(tree, mode=None):
        x = tree["x"]
        total, _ = jax.lax.scan(body, 0.0, x)
        return jax.lax.cond(total > 0, jax.numpy.sin, jax.numpy.cos, jax.checkpoint(abs)(total))

    with warnings.catch_warnings(action="error"), record(frameworks=["jax"]) as recording:
        step({"x": np.ones((2, 2))})
        step({"x": np.ones((2, 3))})
        step({"x": np.ones((2, 3)), "y": 1})
        step({"x": np.ones((2, 3))}, mode="eval")
        jax.grad(step)({"x": np.ones((2, 4))})
        with jax.default_matmul_precision("highest"):
            step({"x": np.ones((2, 2))})
    assert summarize(recording.trace).findings[0].evidence["count"] >= 4


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["_torchdynamo_inline", "_dynamo_marked_constant", "UnspecializeRestartAnalysis"]
)
def test_compiled_code_stays_right_without_a_name_that_annotations_use(name):
    python(
        """
        import sys, torch, torch._dynamo.exc, types
        from trainrig.profiler import StepTraceContext, TraceContext, record
        from trainrig.profiler._annotations import span

        # A mark that torch no longer reads is as good as absent from our functions.
        functions = [*vars(span).values(), TraceContext.__enter__]
        functions += [TraceContext.__init__, StepTraceContext.__init__]
        # torch's own code keeps the real module, and only a new look-up finds this copy.
        errors = sys.modules["torch._dynamo.exc"] = types.ModuleType("torch._dynamo.exc")
        vars(errors).update(vars(torch._dynamo.exc))
        holders = [errors, *filter(callable, functions)]
        holders = [holder for holder in holders if sys.argv[1] in getattr(holder, "__dict__", ())]
        assert holders
        for holder in holders:
            delattr(holder, sys.argv[1])

        calls = []
        def step(x):
            calls.append(1)
            with StepTraceContext("step", 1), TraceContext("work"):
                x = x + 1
                torch._dynamo.graph_break()
                return x * 2

        compiled = torch.compile(step, backend="eager")
        assert compiled(torch.ones(1)) == 4
        with record() as recording, TraceContext("outside"):
            assert compiled(torch.ones(1)) == 4
        assert calls == [1, 1]
        assert len(list(recording.trace.events("outside"))) == 1
        """,
        name,
    )
