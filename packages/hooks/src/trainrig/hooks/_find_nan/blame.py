"""Which input made each bad output element of an op, found by running it again.

Say `a + b` has two NaNs, and so have `a` and `b` one each. With the bad values of `b` replaced by
0.5, one NaN remains, and that one is `a`'s. One that remains with all of them replaced is the op's
own. Asking the op itself needs no table of how each of torch's two thousand ops moves elements.
"""

from collections.abc import Collection, Sequence

import torch
from torch import Tensor

from .._core.values import floats, non_finite, widened
from .elements import all_finite, mark_bad, pieces
from .ops import Op
from .origins import Origin, Suspicion

# In the ids that `blame` returns, these stand in place of an origin's number.
OWN = -1  # the op made the value itself
JOINT = -2  # no origin is enough alone, as when two masks together cover a row

_NO_ORIGIN = 0
_MOST_ORIGINS = 6  # each costs a run; those beyond it count as JOINT
_HARMLESS_VALUES = (0.5, 2.0)  # every op's domain holds one of them


def blame(
    op: Op, bad: list[Tensor], input_ids: dict[int, Tensor], suspects: Sequence[Origin]
) -> list[Tensor]:
    """Return ids for each output of `op`, in which a bad element may also be OWN or JOINT.

    `bad` marks the outputs' bad elements. `input_ids` has the ids of the inputs that hold any, by
    index. `suspects` are the origins in those, the most suspect first. A RuntimeError means that
    the op could not be run on changed values.
    """
    trials = _Trials(op, bad, input_ids)
    own = _both(bad, trials.bad_with_only(_NO_ORIGIN))
    has_own = any(mask.any() for mask in own)

    # What is not the op's own goes to the only suspect, or counts as JOINT until shown otherwise.
    default = suspects[0].number if len(suspects) == 1 else JOINT
    all_ids, inherited = [], []
    for is_bad, is_own in zip(bad, own, strict=True):
        all_ids.append(is_bad.int().mul_(default).masked_fill_(is_own, OWN))
        inherited.append(is_bad & ~is_own)

    # The most suspect comes last, and so has the last word on an element that several would spoil.
    for origin in reversed(suspects[:_MOST_ORIGINS]):
        if len(suspects) > 1:
            _assign(all_ids, _both(inherited, trials.bad_with_only(origin.number)), origin)
        # An element that would have been bad anyway still goes to an earlier fault that reaches it.
        if has_own and origin.suspicion < Suspicion.MASK:
            for fill in _HARMLESS_VALUES:
                _assign(all_ids, _both(own, trials.reached_by(origin.number, fill)), origin)
    return all_ids


def only_passes_on(op: Op, outputs: list[Tensor], bad_inputs: Collection[int]) -> bool:
    """Tell, in little memory, whether all that is bad in `outputs` comes from bad inputs."""
    if op.bad_constants():
        return False
    is_real = not any(tensor.is_complex() or tensor.is_nested for tensor in op.tensors)
    is_dense = all(tensor.layout == torch.strided for tensor in op.tensors)
    # An `out` argument is among the inputs, though it is not read.
    has_out = op.argument("out") is not None
    if torch.Tag.pointwise in op.tags and is_real and is_dense and not has_out:
        inputs = [floats(op.input(index)) for index in bad_inputs]
        return all(_bad_only_where(output, inputs) for output in outputs)

    def repair(index: int, values: Tensor) -> None:
        for (piece,) in pieces(values):
            piece.copy_(torch.where(non_finite(piece), _HARMLESS_VALUES[0], widened(piece)))

    try:
        return all(map(all_finite, op.rerun(repair, bad_inputs)))
    except RuntimeError:  # the op may refuse the changed values
        return True


def _bad_only_where(output: Tensor, inputs: list[Tensor | None]) -> bool:
    """Tell whether each bad element of a pointwise op's `output` has a bad one among `inputs`."""
    expanded = [values.broadcast_to(output.shape) for values in inputs if values is not None]
    for piece, *input_pieces in pieces(output, *expanded):
        own = non_finite(piece)
        for input_piece in input_pieces:
            own &= ~non_finite(input_piece).to(own.device)
        if own.any():
            return False
    return True


class _Trials:
    """Runs an op again on changed inputs. Each method returns a mask for each output."""

    def __init__(self, op: Op, bad: list[Tensor], input_ids: dict[int, Tensor]) -> None:
        self._op = op
        self._shapes = [mask.shape for mask in bad]
        self._input_ids = input_ids

    def bad_with_only(self, origin: int) -> list[Tensor]:
        """Mark what is still bad once the bad values of all other origins are made harmless."""
        return self._run(origin, _HARMLESS_VALUES[0], replace_finite=False)

    def reached_by(self, origin: int, fill: float) -> list[Tensor]:
        """Mark the elements that the values of `origin` flow into.

        All other values become `fill`, the finite ones too, which takes the op's own fault out of
        the picture. What is bad even without the origin's values, as `acosh(0.5)` is, proves
        nothing.
        """
        with_origin = self._run(origin, fill, replace_finite=True)
        without = self._run(_NO_ORIGIN, fill, replace_finite=True)
        return _both(with_origin, [~mask for mask in without])

    def _run(self, kept_origin: int, fill: float, *, replace_finite: bool) -> list[Tensor]:
        def change(index: int, values: Tensor) -> None:
            ids = self._input_ids.get(index)
            if ids is None:
                if replace_finite:
                    values.fill_(fill)
                return
            for piece, its_ids in pieces(values, ids):
                is_bad = its_ids != _NO_ORIGIN
                replaced = ~(is_bad & (its_ids == kept_origin))
                if not replace_finite:
                    replaced &= is_bad
                piece.copy_(torch.where(replaced, fill, widened(piece)))

        changed = range(len(self._op.tensors)) if replace_finite else self._input_ids
        outputs = self._op.rerun(change, changed)
        if [output.shape for output in outputs] != self._shapes:
            raise RuntimeError("the shape of the result depends on the values")
        return list(map(mark_bad, outputs))


def _both(first: list[Tensor], second: list[Tensor]) -> list[Tensor]:
    return [a & b for a, b in zip(first, second, strict=True)]


def _assign(all_ids: list[Tensor], masks: list[Tensor], origin: Origin) -> None:
    for ids, mask in zip(all_ids, masks, strict=True):
        ids.masked_fill_(mask, origin.number)
