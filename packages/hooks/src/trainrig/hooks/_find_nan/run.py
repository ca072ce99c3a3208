"""`find_nan` runs a step op by op, and decides whether a bad value reached anything that counts."""

import contextlib
import math
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from .._core import torch_private
from .._core.attachment import eager, takes_hooks
from .._core.nested import leaves, tensors
from .._core.patterns import named_modules, require_arguments
from .._core.restore import TrainingState, same_buffers, same_random_state
from .._core.values import floats, widened
from .finding import Finding, finding_from
from .locations import Places, backward_calls, frames
from .ops import Op
from .origins import Origin, Suspicion
from .tracker import Tracker

# A check such as `assert x.isfinite().all()` raises within this many ops of reading `x`.
_CHECK_LENGTH = 16


class _Run(torch_private.TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, model: nn.Module, state: TrainingState) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._modules = named_modules(model)
        self._state = state
        self._places = Places(model)
        self._tracker = Tracker(model, self._places)
        self._paused = False
        self._ops = 0
        self._backward_passes: set[int] = set()
        self._tested: tuple[int, Origin] | None = None
        self._failures: list[tuple[Origin, str]] = []  # the first harm, which later harm follows
        self._asked_gradients: list[tuple[Origin, str]] = []
        self._thread = threading.get_ident()
        self._unjudged: list[tuple[Origin, str]] = []  # count only if the step gives no verdict
        self._model_ran = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self._paused:
            return func(*args, **(kwargs or {}))
        if any(map(torch_private.dispatches_itself, types)):
            return NotImplemented
        op = Op(func, args, kwargs or {})
        self._note(op)
        for values in op.written:
            self._state.before_write(values)
        inputs = self._tracker.before(op)
        try:
            result, outputs = op.run()
        except RuntimeError:
            self._note_test(op)
            raise
        self._tracker.after(op, inputs, outputs)
        if isinstance(result, float) and not math.isfinite(result):
            self._tracker.escaped = origin = self._note_test(op)
            self._unjudged += [(origin, "a number that the step read")] if origin else []
        elif isinstance(result, bool) or not all(t.is_floating_point() for t in tensors(result)):
            self._note_test(op)  # a flag, an index or an error code may now hold the damage
        return result

    def _note(self, op: Op) -> None:
        self._ops += 1
        views = any(torch_private.view_base(target) is not None for target in op.targets)
        self._places.note(op.name, writes_view=views)
        backward = torch_private.backward_id()
        if backward == -1:
            for tensor in op.tensors:
                if tensor.requires_grad and tensor.is_leaf:
                    self._state.add_leaf(tensor)
            if op.name == "ones_like" and any(map(torch_private.seeds_backward, frames())):
                self._harm(self._bad(op.tensors, "the loss"))
        elif backward not in self._backward_passes:
            self._backward_passes.add(backward)
            torch_private.after_backward(self._judge_gradients)  # before the step can clear them
            self._begin_backward()

    def _harm(self, failures: list[tuple[Origin, str]]) -> None:
        self._failures = self._failures or failures

    def _begin_backward(self) -> None:
        """Judge what this pass starts from, and the gradients that will not land in `.grad`."""
        calls = backward_calls(self._thread)
        if len(calls) != 1:  # a checkpoint's inner pass starts from values that may yet be masked
            return
        roots, asked = torch_private.backward_ends(calls[0])
        self._harm(self._bad_results(roots, "the loss"))
        for tensor in asked:
            self._state.enter_context(tensor.register_hook(self._on_asked_gradient))

    def _on_asked_gradient(self, gradient: Tensor | None) -> None:
        with self._pause():
            self._asked_gradients += self._bad(tensors(gradient), "a result of autograd.grad")

    def _note_test(self, op: Op) -> Origin | None:
        if not (origins := self._tracker.origins(op.tensors, op.name)):
            return None
        self._tested = self._ops, origins[0]
        if any(tensor.requires_grad and tensor.numel() == 1 for tensor in op.tensors[:1]):
            self._unjudged.append((origins[0], "a loss that the step tested"))  # and may skip
        return origins[0]

    @contextlib.contextmanager
    def _pause(self) -> Iterator[None]:
        self._paused = True
        try:
            yield
        finally:
            self._paused = False

    def _bad(self, found: list[Tensor], what: str) -> list[tuple[Origin, str]]:
        return [(origin, what) for origin in self._tracker.origins(found, "the step")[:1]]

    def _bad_results(self, found: list[Tensor], what: str) -> list[tuple[Origin, str]]:
        """Like `_bad`, but allow for results such as logits that are masked on purpose."""
        failures = []
        for tensor in found:
            for origin, _ in self._bad([tensor], what):
                values = floats(tensor)
                some_finite = values is not None and widened(values).max().isfinite()
                if not (origin.suspicion == Suspicion.MASK and some_finite):
                    failures.append((origin, what))
        return failures

    def _names(self) -> dict[int, str]:
        return {
            id(parameter): name
            for prefix, module in reversed(self._modules.items())
            for name, parameter in module.named_parameters(prefix, recurse=False)
        }

    def _judge_gradients(self) -> None:
        names = self._names()
        failures, self._asked_gradients = self._asked_gradients, []
        with self._pause():
            for key, leaf in self._state.leaves.items():
                if leaf.grad is not None:
                    name = names.get(key, f"a tensor of shape {tuple(leaf.shape)}")
                    failures += self._bad([leaf.grad], f"the gradient of {name}")
        self._harm(failures)

    def on_output(self, module: nn.Module, args: Any, output: Any) -> None:
        self._model_ran = True
        with self._pause():
            if not torch_private.transforming():
                self._unjudged += self._bad_results(tensors(output), "the model's output")

    def verdict(self, result: Any) -> Finding | None:
        self._judge_gradients()  # the step may have scaled or clipped them
        numbers = [leaf for leaf in leaves(result).values() if isinstance(leaf, float)]
        failures = self._bad_results(tensors(result), "the step's result")
        if not all(map(math.isfinite, numbers)):
            failures += self._unjudged or self._bad([torch.tensor(numbers)], "the step's result")
        if not (self._backward_passes or numbers or tensors(result)):
            if not self._model_ran:
                raise ValueError(
                    "step() did not call the model, run backward or return a tensor, so there is "
                    "nothing to judge; pass a function such as `lambda: loss(model(x)).backward()`"
                )
            failures += self._unjudged
        for prefix, module in self._modules.items():
            state = *module.named_parameters(prefix, False), *module.named_buffers(prefix, False)
            for name, tensor in state:
                # What was bad before the step counts only if it reached something else.
                if not nn.parameter.is_lazy(tensor) and self._tracker.written_bad(tensor):
                    failures += self._bad_results([tensor], name)
        self._harm(failures)
        return finding_from(*self._root()) if self._failures else None

    def explain(self, error: Exception) -> Finding | None:
        """Return a finding if the step raised after harm was done, or on meeting a bad value."""
        message = str(error).partition("\n")[0]
        raised = f"raised {type(error).__name__}: {message}"
        if isinstance(error, FloatingPointError):  # as from a watch, which looks long afterwards
            self._harm(self._unjudged)
        if self._failures:
            origin, reached = self._root()
            return finding_from(origin, f"{reached}; then the step {raised}")
        if self._tested is None or self._ops - self._tested[0] > _CHECK_LENGTH:
            return None
        if (origin := self._tested[1]).suspicion > Suspicion.MINUS_INF and origin.parent is None:
            return None
        return finding_from(origin, f"a check, which {raised}")

    def _root(self) -> tuple[Origin, str]:
        return min(self._failures, key=lambda failure: failure[0].rank[:2])


def find_nan(model: nn.Module, step: Callable[[], object]) -> Finding | None:
    """Run `step()` once, and return the root of any NaN or Inf that does harm, or None.

    `step` does the forward and usually the backward pass. Harm is a bad value in the loss, in a
    gradient, in what `step` returns, or newly in a weight or buffer; values that are masked away
    are ignored. Random state, buffers, gradients, weights and optimizer state are restored.

    >>> model = nn.Linear(2, 2)
    >>> finding = find_nan(model, lambda: (model(torch.ones(2)) * 0).sqrt().sum().backward())
    >>> finding.op, finding.phase
    ('sqrt', 'backward')
    """
    root = named_modules(model)[""]
    require_arguments(step)
    with same_random_state(), same_buffers(model), eager, TrainingState(model) as state:
        run = _Run(model, state)
        if takes_hooks(root):
            state.enter_context(root.register_forward_hook(run.on_output))
        try:
            with run:
                result = step()
        except Exception as error:
            if finding := run.explain(error):
                return finding
            raise
        return run.verdict(result)
