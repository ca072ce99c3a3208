"""Decides whether a bad value reached anything that counts.

Healthy models are full of -Inf, and some compute a NaN and then mask it. So a bad value matters
only once it reaches the loss, a gradient, the state of the model or of an optimizer, a decision or
the step's result, or makes a check raise.
"""

import math
import threading
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from .._core import torch_private
from .._core.nested import leaves, tensors, tensors_by_path
from .._core.stack import backward_calls, frames
from .._core.values import floats
from . import sources
from .decisions import Decision, Decisions
from .elements import value_range
from .finding import Finding, finding_from
from .locations import Locator
from .ops import Op, floats_in, own_ops
from .origins import Origin, Suspicion
from .tracker import Tracker
from .training_state import TrainingState

# A check such as `assert x.isfinite().all()` raises within this many ops of reading `x`.
_MOST_OPS_IN_A_CHECK = 16

_STALE_GRADIENTS = (
    "the gradients that had accumulated before the step were already NaN or Inf, and counted as "
    "zeros; to include their sum, call zero_grad() and run all micro-batches in the step"
)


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
        locator: Locator,
    ) -> None:
        self.unseen: list[str] = []  # what a verdict of None does not cover, as clauses
        self._modules = modules
        self._state = state
        self._tracker = tracker
        self._locator = locator
        self._decisions = Decisions()
        self._thread = threading.get_ident()
        self._op_count = 0
        self._model_ran = False
        self._has_used_gradients = False  # in a backward pass or an optimizer's step
        self._backward_ids: set[int] = set()
        self._last_test: _Test | None = None
        # Only the first harm is kept: bad gradients after a bad loss say nothing new.
        self._first_harm: list[_Harm] = []
        # In the results of `autograd.grad`. It is judged with the other gradients of its pass.
        self._harm_in_requested_gradients: list[_Harm] = []
        # Bad values that count only if the step gives us nothing better to judge.
        self._possible_harm: list[_Harm] = []
        # In state that no `Optimizer` or module owns, as a hand-written optimizer's or an average.
        self._harm_in_other_state: list[_Harm] = []

    @property
    def has_found_harm(self) -> bool:
        """Whether the verdict is settled, so that the remaining ops need no tracking."""
        return bool(self._first_harm)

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
        in_backward = torch_private.backward_id() != torch_private.NO_BACKWARD
        if not in_backward:
            self._decisions.follow(op, result)
        if op.written and self._locator.works_on_gradients and not self._harm_in_other_state:
            self._note_other_state(op)

        if isinstance(result, float) and not math.isfinite(result):
            origins = self._note_test(op)
            self._tracker.escaped = origins[0] if origins else None
            if origins:
                self._possible_harm.append(_Harm(origins[0], "a number that the step read"))
        elif isinstance(result, bool) or not all(t.is_floating_point() for t in tensors(result)):
            origins = self._note_test(op)  # a flag, an index or an error code may hold the damage
            if origins and tensors(result) and not in_backward:
                is_new = self._state.is_new(op.tensors[0])
                self._decisions.add(op, result, origins, reads_new_memory=is_new)

    def _note_other_state(self, op: Op) -> None:
        for values in op.written:
            if not self._state.is_new(values) and self._tracker.written_bad(values):
                what = f"a tensor of shape {tuple(values.shape)} that the step updates"
                self._harm_in_other_state = self._harm_in([values], what)
                return

    def before_optimizer_step(self, optimizer: Optimizer) -> None:
        """Learn whose the optimizer's tensors are, and which of them are bad already."""
        self._notice_stale_gradients()
        for name, tensor in self._optimizer_state(optimizer).items():
            self._tracker.sources.add_state(tensor, sources.OPTIMIZER_STATE, None, name)

    def after_optimizer_step(self, optimizer: Optimizer) -> None:
        """Judge what the optimizer wrote. A fused one's own faults get their origin only now."""
        if self.has_found_harm:
            return
        reader, names = type(optimizer).__name__, self._weight_names()
        harm = []
        for group in optimizer.param_groups:
            for weight in group["params"]:
                if self._tracker.written_bad(weight):
                    harm += self._harm_in([weight], _name_of(weight, names), reader)
        for name, tensor in self._optimizer_state(optimizer).items():
            # An Inf that was there before counts too, since it has frozen its weight. But a single
            # number may be a best loss so far, or the like.
            if tensor.dim() or self._tracker.written_bad(tensor):
                found = self._harm_in([tensor], name, reader)
                harm += [each for each in found if not each.origin.literal]
        if harm:
            self._note_harm(harm + self._harm_in_gradient_overflow())

    def _optimizer_state(self, optimizer: Optimizer) -> dict[str, Tensor]:
        """Return the tensors of the state, by names such as "Adam's exp_avg of fc.weight"."""
        names, found = self._weight_names(), {}
        for weight, state in optimizer.state.items():
            owner = _name_of(weight, names) if isinstance(weight, Tensor) else weight
            for path, tensor in tensors_by_path(state).items():
                name = f"{type(optimizer).__name__}'s {'.'.join(map(str, path))} of {owner}"
                while name in found:  # weights outside the model have no names to tell them apart
                    name += "'"
                found[name] = tensor
        return found

    def on_failed_op(self, op: Op) -> None:
        """Notice an op that raised, as `multinomial` does for a NaN."""
        self._note_test(op)

    def on_model_output(self, module: nn.Module, args: Any, output: Any) -> None:
        """A forward hook for the model."""
        self._model_ran = True
        if not torch_private.transforming():
            with own_ops:
                self._possible_harm += self._harm_in_results(tensors(output), "the model's output")

    def _note_test(self, op: Op) -> list[Origin]:
        """Return the origins among the inputs of `op`, and remember the most suspect."""
        origins = self._tracker.origins(op.tensors, op.name)
        if not origins:
            return []
        self._last_test = _Test(self._op_count, origins[0])
        # After `if loss.isnan(): return`, there will be no backward pass to judge.
        subject = op.tensors[0]
        if subject.requires_grad and subject.numel() == 1:
            self._possible_harm += self._harm_in([subject], "a loss that the step tested")
        return origins

    def _begin_backward(self) -> None:
        """Judge what this pass starts from, and arrange to judge its gradients."""
        # After the callbacks in which DDP and FSDP wait for them, and before the step clears them.
        torch_private.after_backward(lambda: torch_private.after_backward(self._judge_gradients))
        self._notice_stale_gradients()
        calls = backward_calls(self._thread)
        if len(calls) != 1:  # a checkpoint's inner pass starts from values that may yet be masked
            return
        roots, requested = torch_private.backward_ends(calls[0])
        self._note_harm(self._harm_in_results(roots, "the loss"))
        self._note_harm(_harm_by(self._decisions.affecting(roots), "the loss"))
        for tensor in requested:  # whose gradients will not land in `.grad`
            self._state.enter_context(tensor.register_hook(self._on_requested_gradient))

    def _notice_stale_gradients(self) -> None:
        """Call this when gradients are first used. By then the step may have cleared them."""
        if not self._has_used_gradients and self._state.has_zeroed_gradients():
            self.unseen.append(_STALE_GRADIENTS)
        self._has_used_gradients = True

    def _on_requested_gradient(self, gradient: Tensor | None) -> None:
        with own_ops:
            harm = self._harm_in(tensors(gradient), "a result of autograd.grad")
        self._harm_in_requested_gradients += harm

    def _judge_gradients(self) -> None:
        names = self._weight_names()
        zeroed = []
        harm, self._harm_in_requested_gradients = self._harm_in_requested_gradients, []
        with own_ops:
            for leaf in list(self._state.leaves.values()):
                values = None if leaf.grad is None else floats(leaf.grad)
                if values is None:
                    continue
                self._locator.gradient_data.add([values])
                if self.has_found_harm:
                    continue
                what = f"the gradient of {_name_of(leaf, names)}"
                harm += self._harm_in([values], what)
                if origin := self._tracker.absorbed.zeroed_by(values):
                    zeroed.append(_Harm(origin, f"{what}, and made it zero"))
        self._note_harm(harm or zeroed)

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
        if not self.has_found_harm:
            harm = self._harm_in_step_result(result) + self._harm_in_model_state()
            self._note_harm(harm + self._harm_in_gradient_overflow() + self._harm_in_other_state)
            self._note_harm(self._harm_in_decisions(result))
        if not self.has_found_harm:
            return None
        return finding_from(*self._worst_harm())

    def explain(self, error: Exception) -> Finding | None:
        """Return a finding if the step raised after harm was done, or on meeting a bad value."""
        first_line, _, _ = str(error).partition("\n")
        raised = f"raised {type(error).__name__}: {first_line}"
        if isinstance(error, FloatingPointError):  # as from a watch, which looks long afterwards
            self._note_harm(self._possible_harm)
        self._note_harm(self._harm_in_gradient_overflow())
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
        returned, numbers = tensors(result), _numbers_in(result)
        harm = self._harm_in_results(returned, "the step's result")
        if not all(map(math.isfinite, numbers)):
            # A Python number has no origin, so we look at what the step has read or made.
            if self._possible_harm:
                harm += self._possible_harm
            elif origin := self._tracker.latest_fault:
                harm.append(_Harm(origin, "the step's result"))
            else:
                harm += self._harm_in([torch.tensor(numbers)], "the step's result")

        if self._has_used_gradients or floats_in(returned):
            return harm
        # Nothing shows whether the values on the way were good: not tokens, a text or an accuracy.
        if result is None and not self._model_ran:
            raise ValueError(
                "step() did not call the model, run backward or return a tensor, so there is "
                "nothing to judge; pass a function such as `lambda: loss(model(x)).backward()`"
            )
        if not numbers:
            harm += self._possible_harm
        origin = self._tracker.latest_fault
        # A number that is returned is most likely the loss, unless the model's output was bad too.
        if origin and (self._possible_harm or not (numbers or self._model_ran)):
            self.unseen.append(
                f"{origin.root.location.op} made {origin.root.value}, and the step returned no "
                "floating-point tensor that shows whether it was masked"
            )
        return harm

    def _harm_in_decisions(self, result: Any) -> list[_Harm]:
        harm = _harm_by(self._decisions.affecting(tensors(result)), "the step's result")
        # With no loss to judge, the decisions are the step's work, and may have left by `tolist`.
        decision = self._decisions.first()
        if decision and not self._backward_ids:
            harm.append(_Harm(decision.origin, f"{decision.op_name}, whose result means nothing"))
        return harm

    def _harm_in_gradient_overflow(self) -> list[_Harm]:
        """Such an Inf seldom lasts: clipping divides by it, and so turns every gradient to zero."""
        origin = self._tracker.gradient_overflow
        if origin is None:
            return []
        return [_Harm(origin, "a value computed from the gradients, as their norm for clipping is")]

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

    def _harm_in(self, found: list[Tensor], what: str, reader: str = "the step") -> list[_Harm]:
        """Return the harm from the most suspect origin in these tensors, or an empty list."""
        origins = self._tracker.origins(found, reader)
        if not origins:
            return []
        return [_Harm(origins[0], what)]

    def _harm_in_results(self, found: list[Tensor], what: str) -> list[_Harm]:
        """Like `_harm_in` on each tensor, but allow for logits that are masked on purpose."""
        harms = []
        for tensor in found:
            for harm in self._harm_in([tensor], what):
                values = floats(tensor)
                some_finite = values is not None and math.isfinite(value_range(values)[1])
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


def _harm_by(decision: Decision | None, what: str) -> list[_Harm]:
    if decision is None:
        return []
    return [_Harm(decision.origin, f"{decision.op_name}, and through its result {what}")]


def _name_of(tensor: Tensor, weight_names: dict[int, str]) -> str:
    return weight_names.get(id(tensor), f"a tensor of shape {tuple(tensor.shape)}")


def _numbers_in(result: Any) -> list[float]:
    """Return the Python and NumPy floats in `result`; for an array, its greatest."""
    numbers: list[float] = []
    for leaf in leaves(result).values():
        if isinstance(leaf, float):
            numbers.append(leaf)
        elif getattr(getattr(leaf, "dtype", None), "kind", None) == "f" and leaf.size:
            greatest = float(leaf.max())  # which is NaN if any is, and passes over a mask's -Inf
            numbers.append(greatest)
    return numbers


def _seeds_gradient(op: Op) -> bool:
    """Tell whether `op` is the `ones_like(loss)` with which torch prepares a backward pass."""
    if op.name != "ones_like":
        return False
    seeding = torch_private.gradient_seeding_code()
    return any(frame.f_code is seeding for frame in frames())
