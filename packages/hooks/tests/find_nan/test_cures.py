"""A cure is given when the evidence fits it, and only then."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from trainrig.hooks import find_nan

from .. import faults
from ..helpers import Fn

CURES = {
    "log_of_zero": "log of zero",
    "softmax_without_max": "exp overflowed",
    "overflow_that_turns_into_zero_before_a_log": "exp overflowed",
    "norm_without_epsilon": "divisor is zero",
    "loss_divided_by_a_count_of_zero": "empty mask",
    "float16_normalize_whose_epsilon_is_zero": "float16 rounds 1e-8 to zero",
    "mean_of_nothing": "empty selection",
    "every_label_ignored": "every label is the ignore_index",
    "variance_of_one_value": "correction=0",
    "transcript_longer_than_the_input": "zero_infinity",
    "fully_masked_row": "every row attend",
    "left_padding_under_a_causal_mask": "every row attend",
    "large_negative_mask_cast_to_float16": "every row attend",
    "float16_autocast": "use bfloat16",
    "float16_gradient_overflow": "lower the loss scale",
    "sqrt_at_zero": "slope of sqrt",
    "distance_to_itself": "slope of sqrt",
    "acos_at_one": "slope of acos",
    # The op is a usual suspect in these, and the cause is not the usual one.
    "log_of_negative": None,
    "acos_out_of_range": None,
    "tiny_denominator": None,
    "recurrence_that_explodes": None,
    "mask_times_infinity": None,
    "custom_function": None,
    "gradient_hook": None,
}


@pytest.mark.parametrize("name", CURES)
def test_the_cure_for_a_planted_fault(name):
    found = find_nan(*faults.FAULTS[name].build())
    if CURES[name] is None:
        assert found.cure is None
        assert "cure" not in str(found).splitlines()[-1]
    else:
        assert CURES[name] in found.cure
        assert str(found).splitlines()[-1] == f"cure: {found.cure}"


@pytest.mark.parametrize(
    ("fn", "number", "words"),
    [
        (torch.acos, 1.000001, "clamp its input"),
        (torch.sqrt, -1e-7, "looks like rounding"),
        (torch.atanh, 1.0, "clamp its input"),
        (lambda x: x.half() / 1e-3, 1e3, "float16 ends"),
        (lambda x: x / x.std(), 1.0, "divisor is zero"),
    ],
)
def test_the_cure_goes_by_the_numbers(fn, number, words):
    model = Fn(fn)
    assert words in find_nan(model, lambda: model(torch.full((3,), number))).cure


def test_a_loss_with_weights_of_zero_has_not_ignored_every_label():
    model, labels = nn.Linear(2, 2), torch.tensor([0, -100])
    weight = torch.tensor([0.0, 1.0])
    found = find_nan(model, lambda: F.cross_entropy(model(torch.ones(2, 2)), labels, weight))
    assert (found.op, found.cure) == ("nll_loss_forward", None)


@pytest.mark.parametrize(
    ("dtype", "options", "is_cured"),
    [
        (torch.float16, {}, True),
        (torch.float16, {"foreach": True}, True),
        (torch.float32, {"eps": 0.0}, False),
    ],
)
@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.AdamW, torch.optim.RMSprop])
def test_epsilon_in_float16(kind, dtype, options, is_cured):
    def train(**more):
        optimizer = kind(model.parameters(), **options | more)
        return find_nan(model, lambda: (model(x).sum().backward(), optimizer.step()))

    model, x = nn.Linear(3, 1, dtype=dtype), torch.zeros(3, dtype=dtype)
    assert ("pass eps=1e-4" in (train().cure or "")) == is_cured
    assert train(eps=1e-4) is None
