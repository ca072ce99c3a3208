"""Time, FLOPs and memory by op and module in real programs, against the frameworks' own counts."""

import re

import jax
import jax.numpy as jnp
import pytest
import tensorflow as tf
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from trainrig.profiler import StepTraceContext, diff, load, record, summarize
from trainrig.profiler._analysis.work import count_work
from trainrig.profiler._formats.trace import table_of

from ..helpers import Kineto, kinds, notes, only, row

pytestmark = pytest.mark.slow


@pytest.fixture
def profiled(tmp_path):
    """Runs a function for some steps under torch's own profiler."""

    def run(step, count=2, **options):
        with torch.profiler.profile(**options) as session:
            for number in range(count):
                with StepTraceContext("train", number):
                    step()
        session.export_chrome_trace(str(tmp_path / "torch.json"))
        return load(tmp_path / "torch.json")

    return run


MODELS = {
    "linear": (lambda: nn.Sequential(nn.Linear(5, 7), nn.Linear(7, 3, bias=False)), (2, 4, 5)),
    "conv2d": (
        lambda: nn.Sequential(nn.Conv2d(3, 8, 3, 2, 1), nn.Conv2d(8, 4, (1, 2), dilation=2)),
        (2, 3, 9, 12),
    ),
    "conv1d": (
        lambda: nn.Sequential(nn.Conv1d(3, 4, 2), nn.ConvTranspose1d(4, 5, 3, 2)),
        (2, 3, 9),
    ),
    "attention": (lambda: nn.TransformerEncoderLayer(8, 2, 16, dropout=0.1), (5, 3, 8)),
}


@pytest.mark.parametrize("name", MODELS)
def test_torchs_flops_are_its_own_counters(profiled, name):
    make, shape = MODELS[name]
    model, x = make(), torch.ones(shape)
    with FlopCounterMode(display=False) as counter:
        model(x).sum().backward()
    trace = profiled(lambda: model(x).sum().backward(), record_shapes=True)
    summary = summarize(trace, peak_tflops=0.5)
    (flops,) = summary.flops
    assert (flops["flops_per_step"], flops["uncounted"]) == (counter.get_total_flops(), [])
    seconds = summary.rank_budgets[0]["step_us"] / 1e6
    assert flops["share_of_peak"] == pytest.approx(counter.get_total_flops() / seconds / 0.5e12)
    assert count_work(table_of(trace)).flops.sum() == 2 * counter.get_total_flops()
    own = sum(op["self_us"] for op in summary.framework_ops)
    assert own == pytest.approx(sum(op["self_us"] for op in summary.ops))


def test_fused_attention_counts_and_an_op_with_no_formula_is_named(profiled):
    query, key = torch.ones(2, 3, 5, 8, requires_grad=True), torch.ones(2, 3, 7, 8)
    recurrent = nn.LSTM(4, 4)

    def step():
        nn.functional.scaled_dot_product_attention(query, key, key).sum().backward()
        recurrent(torch.ones(3, 2, 4))

    summary = summarize(profiled(step, record_shapes=True))
    product = 2 * (2 * 3 * 5 * 7 * 8)
    forward = row(summary.framework_ops, "aten::scaled_dot_product_attention")
    assert forward["flops"] == 2 * (2 * product)
    if any("mkldnn_rnn" in op["name"] for op in summary.ops):  # elsewhere it is made of products
        assert summary.flops[0]["flops_per_step"] == (2 + 5) * product
        assert summary.flops[0]["uncounted"] == ["aten::lstm"]


def test_an_op_is_not_heavy_for_its_namespace():
    job = Kineto()
    shapes = {"Input Dims": [[2, 3], [3, 4]], "Input type": ["float", "float"]}
    for index, op in enumerate(["aten::mm", "fbgemm::bounds_check", "fbgemm::f8_gemm"]):
        job.host(op, index * 100, 20, "cpu_op", **shapes)
        job.kernel("kernel", index * 100 + 30, 50, launched=index * 100 + 5)
    summary = summarize(job.trace())
    assert summary.flops[0]["uncounted"] == ["fbgemm::f8_gemm"]
    assert "FLOPs: at least 48 " in summary.to_text()


def test_a_slow_copy_within_a_product_does_not_take_its_flops():
    job = Kineto()
    shapes = {"Input Dims": [[4], [2, 3], [3, 4]], "Input type": ["float"] * 3}
    job.host("aten::addmm", 0, 100, "cpu_op", **shapes)
    job.host("aten::copy_", 5, 80, "cpu_op")
    ops = summarize(job.trace()).framework_ops
    assert (row(ops, "aten::addmm")["flops"], row(ops, "aten::copy_")["flops"]) == (48, 0)


def test_the_backward_pass_of_an_old_torch_has_no_events_of_the_engine():
    job, numbered = Kineto(), {"Sequence number": 7}
    job.host("encoder", 0, 50)
    job.host("aten::conv2d", 5, 30, "cpu_op", **numbered)
    job.kernel("forward", 40, 10, launched=10)
    job.host("CudnnConvolutionBackward", 100, 30, "cpu_op", tid=2, **numbered)
    job.kernel("gradient", 140, 25, launched=110, tid=2)
    encoder = row(summarize(job.trace()).scopes, "encoder")
    assert (encoder["forward_us"], encoder["backward_us"]) == (10, 25)


def test_a_recording_counts_a_larger_batch_by_default():
    def run(rows, **options):
        x, weights = torch.ones(rows, 8), torch.ones(8, 8)
        with record(frameworks=["torch"], **options) as recording:
            for number in range(5):
                with StepTraceContext("train", number):
                    torch.mm(x, weights)
        return recording.trace

    before = run(10)
    flops = row(diff(before, run(12)).work["totals"], "FLOPs")
    assert flops["change_percent"] == pytest.approx(20)
    without = diff(before, run(12, shapes=False))
    assert [total["name"] for total in without.work["totals"]] == ["calls"]


def test_a_peak_with_no_shapes_says_what_to_record(profiled):
    trace = profiled(lambda: torch.ones(4, 4) @ torch.ones(4, 4))
    assert summarize(trace).flops == []
    assert "record_shapes=True" in notes(summarize(trace, peak_tflops=1))
    for peak in (0, -1, float("nan"), float("inf")):
        with pytest.raises(ValueError, match="peak_tflops must be a number above 0"):
            summarize(trace, peak_tflops=peak)


@pytest.mark.parametrize(
    "mode", [lambda: FlopCounterMode(display=False), lambda: torch.autocast("cpu")]
)
def test_a_call_that_is_dispatched_again_counts_once(profiled, mode):
    x = torch.ones(32, 32)
    with mode():
        summary = summarize(profiled(lambda: torch.mm(x, x), 20, record_shapes=True))
    for table in (summary.ops, summary.framework_ops):
        assert row(table, "aten::mm")["count"] == 20
    assert summary.flops[0]["flops_per_step"] == 2 * 32**3


def test_a_closures_forward_and_backward_are_not_the_optimisers(profiled):
    model, x = nn.Linear(8, 8), torch.ones(4, 8)
    optimiser = torch.optim.SGD(model.parameters(), 0.01)
    summary = summarize(profiled(lambda: optimiser.step(lambda: model(x).sum().backward())))
    in_optimiser = {op["name"] for op in summary.ops if re.match("Optimizer", op["scope"])}
    assert in_optimiser.isdisjoint({"aten::addmm", "aten::mm", "aten::sum"})
    assert row(summary.scopes, "Optimizer.step#SGD.step")["backward_us"] == 0


@pytest.mark.parametrize("leak", [0, 1])
def test_tensors_kept_in_every_step_are_found(profiled, leak):
    model, x, kept = nn.Linear(512, 512), torch.ones(64, 512), []

    def step():
        output = model(x)
        output.sum().backward()
        kept.extend([output] * leak)

    summary = summarize(profiled(step, 8, profile_memory=True))
    assert ("memory_growth" in kinds(summary)) == bool(leak)
    if leak:
        evidence = only(summary, "memory_growth").evidence
        assert evidence["bytes_per_step"] == 64 * 512 * 4
        assert evidence["holders"][0]["op"] == "aten::linear"


def test_a_real_failure_to_allocate(profiled):
    def step():
        held = torch.ones(1000)
        with pytest.raises(RuntimeError, match="allocate"):
            torch.empty(2**58, dtype=torch.uint8)
        del held

    failure = only(summarize(profiled(step, 1, profile_memory=True)), "out_of_memory").evidence
    assert (failure["requested_bytes"], failure["step"]) == (2**58, 0)
    assert {"name": "(no scope)", "op": "aten::ones", "bytes": 4000} in failure["holders"]


def test_modules_from_a_recording_hold_their_children_in_both_directions():
    model = nn.Sequential(nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)), nn.Tanh())
    with record(frameworks=["torch"], modules=True) as recording:
        model(torch.ones(4, 8)).sum().backward()
    summary = summarize(recording.trace)
    paths = ["Sequential.0", "Sequential.0.0", "Sequential.0.1", "Sequential.1", "Sequential"]
    block, first, second, tanh, root = (row(summary.modules, path) for path in paths)
    for key in ("forward_us", "backward_us"):
        assert min(first[key], second[key], tanh[key]) > 0
        assert block[key] == pytest.approx(first[key] + second[key])
        assert root[key] == pytest.approx(block[key] + tanh[key])
    assert (root["self_us"], summary.annotations) == (0, [])
    assert summary.flops[0]["flops_per_step"] == 5 * (2 * 4 * 8 * 8)


def test_a_kernels_time_and_flops_go_to_the_op_that_launched_it():
    job = Kineto()
    shapes = {"Input Dims": [[10, 20], [20, 30]], "Input type": ["float"] * 2}
    job.host("nn.Module: Net_0", 0, 100, "python_function")
    job.host("nn.Module: Linear_0", 1, 90, "python_function")
    job.host("aten::matmul", 2, 80, "cpu_op")
    job.host("aten::mm", 3, 50, "cpu_op", **shapes)
    job.kernel("gemm", 500, 60, launched=10)
    job.kernel("copy", 560, 15, launched=70)
    summary = summarize(job.trace())
    assert [list(op.values())[:6] for op in summary.framework_ops] == [
        ["aten::mm", 1, 60, 60, 12_000, 2e8],
        ["aten::matmul", 1, 75, 15, 12_000, 1.6e8],
    ]
    assert [(m["name"], m["total_us"], m["self_us"]) for m in summary.modules] == [
        ("Net_0", 75, 0),
        ("Net_0/Linear_0", 75, 75),
    ]


def jax_dense(w, x):
    with jax.named_scope("encoder"), jax.named_scope("mlp"):
        return jnp.einsum("bij,jk->bik", x, w)


def jax_convolution(w, x):
    with jax.named_scope("encoder"), jax.named_scope("mlp"):
        return jax.lax.conv(x, w, (2, 2), "VALID")


@pytest.mark.parametrize(
    ("function", "shapes", "op", "flops"),
    [
        (jax_dense, [(48, 64), (3, 32, 48)], "dot_general", 2 * 3 * 32 * 48 * 64),
        (jax_convolution, [(8, 3, 2, 2), (4, 3, 16, 16)], "conv_general_dilated", 2 * 4 * 64 * 96),
    ],
)
def test_jaxs_flops_come_from_its_programs(function, shapes, op, flops):
    step, arguments = jax.jit(function), list(map(jnp.ones, shapes))
    assert step.lower(*arguments).cost_analysis()["flops"] == flops
    step(*arguments).block_until_ready()
    with record(frameworks=["jax"]) as recording:
        for number in range(3):
            with StepTraceContext("train", number):
                step(*arguments).block_until_ready()
    summary = summarize(recording.trace)
    assert (summary.flops[0]["flops_per_step"], row(summary.framework_ops, op)["flops"]) == (
        flops,
        3 * flops,
    )
    assert [module["name"] for module in summary.modules] == ["encoder", "encoder/mlp"]


@pytest.mark.parametrize("op_starts", [[50, 150, 250, 401], [1, 101, 201, 301, 401]])
def test_flops_of_a_step_whose_ops_start_after_its_span(op_starts):
    """Only the last step's ops are late, or else every step's, and also those of the one before."""
    job = Kineto()
    for start in op_starts:
        job.kernel("fusion", start, 2, flops=600, bytes_accessed=8, hlo_op="fusion")
    for number in range(4):
        job.step(number, 100 * number, 100)
        job.host("PjitFunction(step)", 100 * number + 10, 20)
    for event in job.events:
        del event["cat"]
    for kind, name in (("process_name", "/device:TPU:0"), ("thread_name", "XLA Ops")):
        job.events.append({"ph": "M", "name": kind, "pid": 0, "tid": 7, "args": {"name": name}})
    assert summarize(job.trace()).flops[0]["flops_per_step"] == 600


def test_tensorflows_ops_by_type_and_name_scope():
    @tf.function
    def step(x):
        with tf.name_scope("encoder"):
            return tf.tanh(x @ x)

    x = tf.ones((64, 64))
    step(x)
    with record(frameworks=["tensorflow"]) as recording:
        step(x)
    summary = summarize(recording.trace)
    assert any("MatMul" in op["name"] and "/" not in op["name"] for op in summary.framework_ops)
    assert row(summary.modules, "encoder")["total_us"] > 0
