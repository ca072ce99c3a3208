"""Decides whether a bad value reached anything that counts.

Healthy models are full of -Inf, and some compute a NaN and then mask it. So a bad value matters
only once it reaches the loss, a gradient, a weight, a buffer or the step's result, or makes a check
raise.
"""

import contextlib
import math
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._core import torch_private
from .._core.nested import leaves, tensors
from .._core.restore import TrainingState
from .._core.stack import backward_calls, frames
from .._core.values import floats, widened
from .finding import Finding, finding_from
from .ops import Op
from .origins import Origin, Suspicion
from .phases import GradientData
from .tracker import Tracker

# A check such as `assert x.isfinite().all()` raises within this many ops of reading `x`.
_MOST_OPS_IN_A_CHECK = 16


class _Harm(NamedTuple):
    """Bad values from `origin`, and what they reached, in words."""

    origin: Origin
    reached: str


class _Test(NamedTuple):
    """An op that turned bad values into a flag or the like, which the step may act on."""

    op_number: int
    origin: Origin


class Judge:
    """Sees each op of the step. At its end, it gives a `verdict` or can `explain` its error."""

    def __init__(
        self,
        modules: dict[str, nn.Module],
        state: TrainingState,
        tracker: Tracker,
        gradient_data: GradientData,
    ) -> None:
        # Whether the ops that run now are the judge's own, which are not to be tracked.
        self.is_reading = False
        self._modules = modules
        self._state = state
        self._tracker = tracker
        self._gradient_data = gradient_data
        self._thread = threading.get_ident()
        self._op_count = 0
        self._model_ran = False
        self._backward_ids: set[int] = set()
        self._last_test: _Test | None = None
        # Only the first harm is kept: bad gradients after a bad loss say nothing new.
        self._first_harm: list[_Harm] = []
        # In the results of `autograd.grad`. It is judged with the other gradients of its pass.
        self._harm_in_requested_gradients: list[_Harm] = []
        # Bad values that count only if the step gives us nothing better to judge.
        self._possible_harm: list[_Harm] = []

    # During the step

    def before_op(self, op: Op) -> None:
        """Notice a backward pass that is about to begin, or has just begun."""
        self._op_count += 1
        backward_id = torch_private.backward_id()
        if backward_id == torch_private.NO_BACKWARD:
            if _seeds_gradient(op):
                self._note_harm(self._harm_in(op.tensors, "the loss"))
        elif backward_id not in self._backward_ids:
            self._backward_ids.add(backward_id)
            self._begin_backward()

    def after_op(self, op: Op, result: Any) -> None:
        """Notice bad values that leave the tracker's sight, as a number or in another dtype."""
        if isinstance(result, float) and not math.isfinite(result):
            origin = self._note_test(op)
            self._tracker.escaped = origin
            if origin:
                self._possible_harm.append(_Harm(origin, "a number that the step read"))
        elif isinstance(result, bool) or not all(t.is_floating_point() for t in tensors(result)):
            self._note_test(op)  # a flag, an index or an error code may now hold the damage

    def on_failed_op(self, op: Op) -> None:
        """Notice an op that raised, as `multinomial` does for a NaN."""
        self._note_test(op)

    def on_model_output(self, module: nn.Module, args: Any, output: Any) -> None:
        """A forward hook for the model."""
        self._model_ran = True
        if not torch_private.transforming():
            with self._reading():
                self._possible_harm += self._harm_in_results(tensors(output), "the model's output")

    def _note_test(self, op: Op) -> Origin | None:
        """Return the most suspect origin among the inputs of `op`, and remember it."""
        origins = self._tracker.origins(op.tensors, op.name)
        if not origins:
            return None
        self._last_test = _Test(self._op_count, origins[0])
        # After `if loss.isnan(): return`, there will be no backward pass to judge.
        subject = op.tensors[0]
        if subject.requires_grad and subject.numel() == 1:
            self._possible_harm.append(_Harm(origins[0], "a loss that the step tested"))
        return origins[0]

    def _begin_backward(self) -> None:
        """Judge what this pass starts from, and arrange to judge its gradients."""
        torch_private.after_backward(self._judge_gradients)  # before the step can clear them
        calls = backward_calls(self._thread)
        if len(calls) != 1:  # a checkpoint's inner pass starts from values that may yet be masked
            return
        roots, requested = torch_private.backward_ends(calls[0])
        self._note_harm(self._harm_in_results(roots, "the loss"))
        for tensor in requested:  # whose gradients will not land in `.grad`
            self._state.enter_context(tensor.register_hook(self._on_requested_gradient))

    def _on_requested_gradient(self, gradient: Tensor | None) -> None:
        with self._reading():
            harm = self._harm_in(tensors(gradient), "a result of autograd.grad")
        self._harm_in_requested_gradients += harm

    def _judge_gradients(self) -> None:
        names = self._weight_names()
        harm, self._harm_in_requested_gradients = self._harm_in_requested_gradients, []
        with self._reading():
            for leaf_id, leaf in self._state.leaves.items():
                if leaf.grad is not None:
                    self._gradient_data.add([leaf.grad])
                    name = names.get(leaf_id, f"a tensor of shape {tuple(leaf.shape)}")
                    harm += self._harm_in([leaf.grad], f"the gradient of {name}")
        self._note_harm(harm)

    def _weight_names(self) -> dict[int, str]:
        """Return each weight's name by its id; for a tied weight, the first."""
        names: dict[int, str] = {}
        for prefix, module in self._modules.items():
            for name, weight in module.named_parameters(prefix, recurse=False):
                names.setdefault(id(weight), name)
        return names

    # After the step

    def verdict(self, result: Any) -> Finding | None:
        """Return the finding for a step that returned `result`, or None if no harm was done."""
        self._judge_gradients()  # again, since the step may have scaled or clipped them
        self._note_harm(self._harm_in_step_result(result) + self._harm_in_model_state())
        if not self._first_harm:
            return None
        return finding_from(*self._worst_harm())

    def explain(self, error: Exception) -> Finding | None:
        """Return a finding if the step raised after harm was done, or on meeting a bad value."""
        first_line, _, _ = str(error).partition("\n")
        raised = f"raised {type(error).__name__}: {first_line}"
        if isinstance(error, FloatingPointError):  # as from a watch, which looks long afterwards
            self._note_harm(self._possible_harm)
        if self._first_harm:
            origin, reached = self._worst_harm()
            return finding_from(origin, f"{reached}; then the step {raised}")

        test = self._last_test
        if test is None or self._op_count - test.op_number > _MOST_OPS_IN_A_CHECK:
            return None
        # An argmax over masked scores is no reason for whatever error comes next.
        is_unchanged_mask = test.origin.suspicion >= Suspicion.MASK and test.origin.parent is None
        if is_unchanged_mask:
            return None
        return finding_from(test.origin, f"a check, which {raised}")

    def _harm_in_step_result(self, result: Any) -> list[_Harm]:
        returned = tensors(result)
        numbers = [leaf for leaf in leaves(result).values() if isinstance(leaf, float)]
        harm = self._harm_in_results(returned, "the step's result")
        if not all(map(math.isfinite, numbers)):
            # A Python number has no origin, so we look at what the step has read.
            if self._possible_harm:
                harm += self._possible_harm
            else:
                harm += self._harm_in([torch.tensor(numbers)], "the step's result")

        if not (self._backward_ids or numbers or returned):
            if not self._model_ran:
                raise ValueError(
                    "step() did not call the model, run backward or return a tensor, so there is "
                    "nothing to judge; pass a function such as `lambda: loss(model(x)).backward()`"
                )
            harm += self._possible_harm
        return harm

    def _harm_in_model_state(self) -> list[_Harm]:
        harm = []
        for prefix, module in self._modules.items():
            weights = module.named_parameters(prefix, recurse=False)
            buffers = module.named_buffers(prefix, recurse=False)
            for name, tensor in (*weights, *buffers):
                # What was bad before the step counts only if it reached something else.
                if not nn.parameter.is_lazy(tensor) and self._tracker.written_bad(tensor):
                    harm += self._harm_in_results([tensor], name)
        return harm

    # Looking at tensors

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        """For hooks. Inside `before_op` and the like, torch does not intercept our ops anyway."""
        self.is_reading = True
        try:
            yield
        finally:
            self.is_reading = False

    def _harm_in(self, found: list[Tensor], what: str) -> list[_Harm]:
        """Return the harm from the most suspect origin in these tensors, or an empty list."""
        origins = self._tracker.origins(found, "the step")
        if not origins:
            return []
        return [_Harm(origins[0], what)]

    def _harm_in_results(self, found: list[Tensor], what: str) -> list[_Harm]:
        """Like `_harm_in` on each tensor, but allow for logits that are masked on purpose."""
        harms = []
        for tensor in found:
            for harm in self._harm_in([tensor], what):
                values = floats(tensor)
                some_finite = values is not None and widened(values).max().isfinite()
                if not (harm.origin.suspicion == Suspicion.MASK and some_finite):
                    harms.append(harm)
        return harms

    def _note_harm(self, harm: list[_Harm]) -> None:
        if not self._first_harm:
            self._first_harm = harm

    def _worst_harm(self) -> _Harm:
        """Return that of the most suspect and earliest root; among equals, the first one found."""
        return min(
            self._first_harm, key=lambda harm: (harm.origin.suspicion, harm.origin.root.number)
        )


def _seeds_gradient(op: Op) -> bool:
    """Tell whether `op` is the `ones_like(loss)` with which torch prepares a backward pass."""
    if op.name != "ones_like":
        return False
    seeding = torch_private.gradient_seeding_code()
    return any(frame.f_code is seeding for frame in frames())
