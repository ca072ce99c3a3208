"""Random programs with several planted NaNs, against an oracle that plants one at a time."""

import random

import pytest
import torch
from torch import nn

from trainrig.hooks import find_nan
from trainrig.hooks._find_nan import elements

SIZE = 6


def overwrite_row(x, i, j):
    x = x.clone()
    x[i] = x[j].clone()
    return x


def clear_column(x, i, j):
    x = x * 1
    x.T[i].zero_()
    return x


MOVES = [
    overwrite_row,
    clear_column,
    lambda x, i, j: x.T,
    lambda x, i, j: x.roll(i, j % 2),
    lambda x, i, j: x.tanh(),
    lambda x, i, j: x.clone().add_(x.flip(i % 2)),
    lambda x, i, j: x[torch.arange(SIZE).clamp(max=i)],
    lambda x, i, j: x.masked_fill(torch.arange(SIZE) <= i, 0),
    lambda x, i, j: torch.cat([x[:i].softmax(-1), x[i:]]),
    lambda x, i, j: x[i].expand(SIZE, SIZE),
    lambda x, i, j: x.half().float(),
]
# Each makes NaN of a negative number, and is an op that the moves do not use.
FAULTS = ["log", "sqrt", "rsqrt"]


def run(program, active):
    x = torch.ones(SIZE, SIZE)
    for action, i, j in program:
        if action not in FAULTS:
            x = action(x, i, j)
            continue
        operand = torch.ones(SIZE, SIZE)
        operand[i, j] = -1 if action in active else 1
        x = x + getattr(operand, action)()
    return x[:3]


@pytest.mark.parametrize("piece_length", [4, 2**18])
@pytest.mark.parametrize("seed", range(30))
def test_the_root_is_the_first_nan_that_would_reach_the_result_alone(
    seed, piece_length, monkeypatch
):
    monkeypatch.setattr(elements, "_PIECE_LENGTH", piece_length)
    choose = random.Random(seed)
    actions = [*FAULTS, *choose.choices(MOVES, k=6)]
    choose.shuffle(actions)
    program = [(action, choose.randrange(SIZE), choose.randrange(SIZE)) for action in actions]

    planted = [action for action in actions if action in FAULTS]
    want = next((op for op in planted if run(program, [op]).isnan().any()), None)
    found = find_nan(nn.Identity(), lambda: run(program, FAULTS))
    assert (found and found.op) == want
