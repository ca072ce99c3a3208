"""The fused kernel on each instruction set, against the definition."""

import dataclasses
import re
from pathlib import Path

import pytest
import torch

from trainrig.gpu_ops import _cpu
from trainrig.gpu_ops.torch import attention_kernel, scaled_dot_product_attention
from trainrig.gpu_ops.torch._attention import _kernel

from .. import reference
from . import cases

DTYPES = cases.FUSED_DTYPES


def simple_case(batch=1, heads=2, queries=70, keys=50, width=16, dtype=torch.float32, **options):
    lengths = (queries, keys, keys, queries)
    tensors = [torch.randn(batch, heads, length, width).to(dtype) for length in lengths]
    return cases.Case(*tensors, **options)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_generated_cases(attention_isa, dtype):
    first = 100 * DTYPES.index(dtype)
    for number in range(first, first + 60):
        cases.check(cases.generate(number, dtype))


def test_every_instruction_set_that_linux_reports_is_offered():
    flags = set(re.findall(r"\w+", Path("/proc/cpuinfo").read_text()))
    needs = {"avx512_bf16": "avx512_bf16", "avx512": "avx512vl", "avx2": "avx2"}
    expected = [name for name, flag in needs.items() if flag in flags]
    assert list(_cpu.attention_kernels) == [*expected, "portable"]


def test_the_name_is_that_of_the_kernel_that_runs(attention_isa):
    assert attention_kernel() == attention_isa
    assert attention_kernel(torch.ones(1, 1)) == attention_isa.removesuffix("_bf16")


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("offset", [0, 5, 2**35 - 1000, 2**64 - 2 * 3 * 67 * 37])
def test_the_mask_is_the_rules(attention_isa, dtype, offset):
    """Equal weights on an identity matrix of values show each bit."""
    query, key = torch.zeros(2, 3, 67, 8, dtype=dtype), torch.zeros(2, 3, 37, 8, dtype=dtype)
    value = torch.eye(37, dtype=dtype)
    out = scaled_dot_product_attention(query, key, value, dropout_p=0.3, seed=9, offset=offset)
    assert ((out != 0).numpy() == reference.keep_mask(out.shape, 0.3, seed=9, offset=offset)).all()


def test_weights_are_accurate_over_their_whole_range(attention_isa):
    scores = torch.linspace(-60, 0, 256)
    query, key = torch.ones(1, 1), scores[:, None]
    out = scaled_dot_product_attention(query, key, torch.eye(256), dropout_p=1e-9, seed=0)
    torch.testing.assert_close(out[0], scores.double().softmax(0).float(), rtol=5e-6, atol=0)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_mask_of_the_lowest_number_acts_as_in_torch(attention_isa, dtype):
    """Hugging Face's models mask so. A row of it has weights, unlike a row of -inf."""
    case = simple_case(dtype=dtype, p=1e-9)
    case.mask = torch.zeros(70, 50, dtype=dtype)
    case.mask[:, 30:] = case.mask[5] = torch.finfo(dtype).min
    want = torch.nn.functional.scaled_dot_product_attention(
        case.query, case.key, case.value, case.mask, dropout_p=1e-9
    )
    out, *grads = cases.run(case)
    torch.testing.assert_close(out, want, rtol=0, atol=2 * cases.TOLERANCES[dtype])
    assert all(grad.isfinite().all() for grad in grads)


def test_large_scores_do_not_overflow(attention_isa):
    case = simple_case(width=4, scale=1.0)
    case.query, case.key = (50 * case.query).round(), (50 * case.key).round()
    torch.testing.assert_close(cases.run(case)[0].double(), cases.plain(case)[0], rtol=0, atol=1e-5)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_bad_score_shows_in_its_row_and_no_other(attention_isa, dtype, bad):
    case = simple_case(heads=1, queries=9, dtype=dtype)
    case.query[0, 0, 4, 1] = bad
    out, query_grad, key_grad, _ = cases.run(case)
    for result in (out, query_grad):
        assert result[0, 0].isnan().all(dim=1).tolist() == [row == 4 for row in range(9)]
        assert result.isfinite().sum() == 8 * 16
    assert key_grad.isnan().any()


@pytest.mark.parametrize("mask_shape", [(1, 1, 1, 200), (1, 1, 300, 200)])
def test_one_head_is_split_among_threads_with_the_same_result_each_time(attention_isa, mask_shape):
    case = simple_case(heads=1, queries=300, keys=200, mask=torch.randn(mask_shape), threads=4)
    cases.check(case)
    first = cases.run(case)
    for _ in range(3):
        assert all(map(torch.equal, cases.run(case), first))
    # Only the sums over queries depend on the split.
    assert all(map(torch.equal, cases.run(dataclasses.replace(case, threads=1))[:2], first))


@pytest.mark.parametrize(
    ("threads", "key_heads", "parts"), [(4, 1, 4), (4, 6, 2), (4, 8, 1), (2, 17, 1), (16, 12, 4)]
)
def test_every_thread_gets_work(monkeypatch, threads, key_heads, parts):
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    tensor = torch.empty(1, key_heads, 512, 64)
    assert _kernel._split_work(tensor, tensor) == (threads, parts)


def test_a_long_sequence(attention_isa):
    cases.check(simple_case(heads=1, queries=130, keys=4100, width=8, threads=2))
