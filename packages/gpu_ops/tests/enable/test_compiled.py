"""`enable` with torch.compile and torch.export."""

import contextlib
import threading

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from trainrig.gpu_ops.torch import enable

pytestmark = pytest.mark.slow

BACKEND = "aot_eager_decomp_partition"


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()
    yield
    torch.compiler.reset()


def block(x):
    x = functional.dropout(x, 0.25).sin()
    x = functional.scaled_dot_product_attention(x, x, x, dropout_p=0.25, is_causal=True)
    return functional.dropout(x * 2, 0.25, inplace=True)


def step(function, length=9):
    torch.manual_seed(0)
    x = torch.randn(2, 3, length, 8, requires_grad=True)
    out = function(x)
    out.square().sum().backward()
    return out.detach(), x.grad


@pytest.mark.parametrize(("budget", "dynamic"), [(1.0, True), (0.0, False)])
def test_a_compiled_graph_has_the_eager_masks(budget, dynamic):
    compiled = torch.compile(block, fullgraph=True, dynamic=dynamic, backend=BACKEND)
    with enable() as handle, torch._functorch.config.patch(activation_memory_budget=budget):
        torch.testing.assert_close(step(compiled), step(block))
        x = torch.ones(2, 3, 9, 8, requires_grad=True)
        assert not torch.equal(compiled(x), compiled(x))
    assert "scaled_dot_product_attention, traced by torch.compile" in handle.served
    assert handle.declined == {}


def test_compiled_code_follows_the_switch_and_is_compiled_once_for_each_setting():
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(block, fullgraph=True, backend=counter)
    torchs = step(compiled)
    for _ in range(3):
        with enable():
            torch.testing.assert_close(step(compiled), step(block))
        torch.testing.assert_close(step(compiled), torchs)
    assert counter.frame_count == 3  # with the first, which `enable` had to discard


def test_our_kernel_is_not_compiled_where_the_graph_breaks():
    counter = CompileCounterWithBackend("eager")

    @torch.compiler.disable(recursive=False)
    def eager_part(x):
        return torch.dropout(x, 0.5, True)

    with enable() as handle:
        torch.compile(lambda x: eager_part(x.sin()), backend=counter)(torch.ones(4))
    assert (handle.served, counter.frame_count) == ({"dropout": 1}, 1)


def test_a_checkpoint_inside_a_compiled_graph():
    def function(x):
        return checkpoint(block, x, use_reentrant=False).sin()

    with enable():
        got = step(torch.compile(function, fullgraph=True, backend=BACKEND))
        torch.testing.assert_close(got, step(function))


def test_a_checkpoint_around_compiled_code_with_the_backward_pass_after_the_block():
    compiled = torch.compile(block, fullgraph=True, backend=BACKEND)

    def forward(x):
        with enable():
            return checkpoint(compiled, x, use_reentrant=True)

    with enable():
        want = step(block)
    torch.testing.assert_close(step(forward), want)


class Layer(nn.Module):
    def forward(self, x):
        p = 0.25 if self.training else 0.0
        return functional.dropout(
            functional.scaled_dot_product_attention(x, x, x, dropout_p=p), 0.25, self.training
        )


@pytest.mark.filterwarnings("ignore:.*LeafSpec:FutureWarning")
@pytest.mark.parametrize(("training", "strict"), [(False, False), (True, True)])
def test_an_exported_program_is_as_without_the_switch(training, strict):
    def graphs():
        program = torch.export.export(
            Layer().train(training), (torch.ones(2, 3, 9, 8),), strict=strict
        )
        # An empty table keeps attention whole, as the ONNX exporter does.
        forms = program, program.run_decompositions({}), program.run_decompositions()
        return [[node.target for node in form.graph.nodes] for form in forms]

    want = graphs()
    with enable():
        assert graphs() == want


@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.inference_mode])
def test_compiled_evaluation(mode):
    layer, x = Layer().eval(), torch.randn(2, 3, 9, 8)
    with mode(), enable():
        assert torch.equal(torch.compile(layer, fullgraph=True, backend=BACKEND)(x), layer(x))


def test_a_thread_that_compiles_tags_its_own_caches():
    tags = []

    def backend(graph, inputs):
        tags.append(torch.compiler.config.cache_key_tag)
        return graph

    with enable():
        thread = threading.Thread(target=step, args=[torch.compile(block, backend=backend)])
        thread.start()
        thread.join()
    assert tags == ["+trainrig.gpu_ops.enable:cpu"]
    assert torch.compiler.config.cache_key_tag == ""


def test_inductors_caches_on_disk_keep_the_settings_apart():
    def drop(x):
        return functional.dropout(x, 0.5)

    with enable():
        ours = step(drop)
        assert all(map(torch.equal, step(torch.compile(drop)), ours))
    torch.compiler.reset()
    assert not torch.equal(step(torch.compile(drop))[0], ours[0])


def test_a_handle_says_when_code_that_was_traced_earlier_has_run():
    compiled = torch.compile(lambda x: functional.dropout(x), backend="aot_eager")
    with enable() as first:
        compiled(torch.ones(8))
    with enable() as second:
        compiled(torch.ones(8))
    assert "not counted" not in str(first)
    assert str(second) == "not counted: code that torch.compile traced before this handle opened"


@pytest.mark.filterwarnings("ignore:There is a performance drop")
@pytest.mark.parametrize("p", [0.0, 0.5])
def test_attention_under_vmap_compiles_to_torchs_own(p):
    def attend(x):
        return functional.scaled_dot_product_attention(x, x, x, dropout_p=p)

    mapped, x = torch.vmap(attend, randomness="different"), torch.randn(2, 1, 2, 5, 8)
    torch.manual_seed(0)
    want = mapped(x)
    with enable() as handle:
        torch.manual_seed(0)
        got = torch.compile(mapped, backend="aot_eager", fullgraph=True)(x)
    torch.testing.assert_close(got, want)
    assert handle.served == {}


def test_a_compiled_step_may_turn_the_switch_on_itself():
    def step(x):
        with enable() as handle:
            return functional.dropout(x), handle

    out, handle = torch.compile(step, backend="aot_eager")(torch.ones(64))
    assert set(out.tolist()) == {0, 2}
    assert "ours" in str(handle)
