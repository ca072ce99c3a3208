"""One dispatched op: what it reads and writes, and how to run it again without side effects."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._core import torch_private
from .._core.nested import leaves, map_tensors, tensors
from .._core.restore import same_random_state
from .._core.values import floats


@functools.cache
def _written_arguments(op: torch_private.Operator) -> list[tuple[int, str]]:
    if torch.Tag.inplace_view in getattr(op, "tags", ()):
        return []
    # Batch norm updates its statistics without declaring it.
    statistics = torch_private.op_name(op).endswith("batch_norm")
    return [
        (index, name)
        for index, (name, written) in enumerate(torch_private.op_arguments(op))
        if written or (statistics and name.startswith("running_"))
    ]


def _floats_in(value: Any) -> list[Tensor]:
    return [values for tensor in tensors(value) if (values := floats(tensor)) is not None]


class Op:
    """A call of an operator. Tensors are given as their dense floating-point values."""

    def __init__(self, op: torch_private.Operator, args: Any, kwargs: dict[str, Any]) -> None:
        self.name = torch_private.op_name(op).replace("lift_fresh", "tensor")
        self.tags = getattr(op, "tags", ())
        self._op = op
        self._arguments = args, kwargs
        self.tensors = tensors(self._arguments)
        self.targets = self._targets(args, kwargs)
        self.written = _floats_in(self.targets)
        self._overwritten: dict[int, Tensor] = {}

    def _targets(self, args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
        written = _written_arguments(self._op)
        return tensors([args[i] if i < len(args) else kwargs.get(name) for i, name in written])

    def _outputs(self, result: Any, given: list[Tensor], written: list[Tensor]) -> list[Tensor]:
        """Leave out the results that are views of an input, since they hold nothing new."""
        if not (results := _floats_in(result)):
            return written
        if self.name == "tensor" and results[0].dim() == 0:
            return results  # a Python number, which comes in already wrapped
        inputs = [values.untyped_storage() for values in _floats_in(given)]
        return written + [values for values in results if values.untyped_storage() not in inputs]

    def run(self) -> tuple[Any, list[Tensor]]:
        """Return the op's result, and the values that it wrote."""
        args, kwargs = self._arguments
        result = self._op(*args, **kwargs)
        if getattr(self._op, "namespace", "").endswith(("c10d", "c10d_functional")):
            return result, []  # a collective may still be writing
        # An `out` argument may have been resized.
        return result, self._outputs(result, self.tensors, _floats_in(self.targets))

    def keep_overwritten(self) -> None:
        """Copy what the op is about to overwrite, so that `rerun` can start from it."""
        self._overwritten = {id(target): target.detach().clone() for target in self.targets}

    def constants(self) -> list[float]:
        """Return the non-finite Python numbers among the arguments."""
        numbers = (v for v in leaves(self._arguments).values() if isinstance(v, float))
        return [number for number in numbers if not math.isfinite(number)]

    def can_rerun(self) -> bool:
        """Tell whether the op is torch's own, and draws from no generator that we cannot rewind."""
        values = leaves(self._arguments).values()
        private_generator = any(isinstance(value, torch.Generator) for value in values)
        return getattr(self._op, "namespace", "") == "aten" and not private_generator

    def is_repeatable(self) -> bool:
        """Tell whether the same inputs give the same outputs."""
        return torch.Tag.nondeterministic_seeded not in self.tags and "empty" not in self.name

    def rerun(self, change: Callable[[int, Tensor], object]) -> list[Tensor]:
        """Run on copies, after `change(index, values)` on the copy of each of `self.tensors`."""
        args, kwargs = map_tensors(
            lambda tensor: self._overwritten.get(id(tensor), tensor).detach().clone(),
            self._arguments,
        )
        copies = tensors((args, kwargs))
        for index, copy in enumerate(copies):
            if (values := floats(copy)) is not None:
                change(index, values)
        if torch.Tag.nondeterministic_seeded in self.tags:
            with same_random_state():
                result = self._op(*args, **kwargs)
        else:
            result = self._op(*args, **kwargs)
        return self._outputs(result, copies, _floats_in(self._targets(args, kwargs)))
