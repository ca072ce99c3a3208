"""One dispatched op: what it reads and writes, and how to run it again without side effects."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._core import torch_private
from .._core.nested import leaves, map_tensors, tensors
from .._core.operators import arguments_by_name
from .._core.restore import same_random_state
from .._core.torch_private import Operator
from .._core.values import floats

# Alters, in place, the values of a copy of `Op.tensors[index]`: a function of (index, values).
Change = Callable[[int, Tensor], object]


class Op:
    """A call of an operator, before or after it has run.

    `tensors` are all tensors among the arguments, and `targets` those that it writes to. `written`,
    like the outputs that the methods return, holds dense floating-point values.
    """

    def __init__(self, operator: Operator, args: Any, kwargs: dict[str, Any]) -> None:
        # `torch.tensor(...)` reaches the dispatcher under a name that would tell users nothing.
        self.name = torch_private.op_name(operator).replace("lift_fresh", "tensor")
        self.tags = getattr(operator, "tags", ())
        self._operator = operator
        self._namespace: str = getattr(operator, "namespace", "")
        self._arguments = args, kwargs
        self.tensors = tensors(self._arguments)
        self.targets = self._targets_among(args, kwargs)
        self.written = _floats_in(self.targets)
        self._overwritten: dict[int, Tensor] = {}  # what the targets held before, by their ids

    def run(self) -> tuple[Any, list[Tensor]]:
        """Return the op's result, and the values that it wrote."""
        args, kwargs = self._arguments
        result = self._operator(*args, **kwargs)
        if self._namespace.endswith(("c10d", "c10d_functional")):
            return result, []  # a collective may still be writing
        # Not `self.written`, since an `out` argument may have been resized.
        return result, self._outputs(result, self.tensors, self.targets)

    def keep_overwritten(self) -> None:
        """Copy what the op is about to overwrite, so that `rerun` can start from it."""
        for target in self.targets:
            self._overwritten[id(target)] = target.detach().clone()

    def rerun(self, change: Change) -> list[Tensor]:
        """Run on copies of the inputs, after `change` has altered them, and return the outputs."""

        def copy_of(tensor: Tensor) -> Tensor:
            return self._overwritten.get(id(tensor), tensor).detach().clone()

        args, kwargs = map_tensors(copy_of, self._arguments)
        copies = tensors((args, kwargs))
        for index, copy in enumerate(copies):
            values = floats(copy)
            if values is not None:
                change(index, values)

        if torch.Tag.nondeterministic_seeded in self.tags:
            with same_random_state():
                result = self._operator(*args, **kwargs)
        else:
            result = self._operator(*args, **kwargs)
        return self._outputs(result, copies, self._targets_among(args, kwargs))

    def can_rerun(self) -> bool:
        """Tell whether the op is torch's own, and draws from no generator that we cannot rewind."""
        arguments = leaves(self._arguments).values()
        has_own_generator = any(isinstance(value, torch.Generator) for value in arguments)
        return self._namespace == "aten" and not has_own_generator

    def is_repeatable(self) -> bool:
        """Tell whether the same inputs give the same outputs."""
        return torch.Tag.nondeterministic_seeded not in self.tags and not self.leaves_memory_unset()

    def leaves_memory_unset(self) -> bool:
        """Tell `empty` and its kin, whose result holds whatever the memory held."""
        return "empty" in self.name

    def bad_constants(self) -> list[float]:
        """Return the non-finite Python numbers among the arguments."""
        constants = []
        for value in leaves(self._arguments).values():
            if isinstance(value, float) and not math.isfinite(value):
                constants.append(value)
        return constants

    def _targets_among(self, args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
        names = _written_parameters(self._operator)
        if not names:
            return []
        given = arguments_by_name(self._operator, args, kwargs)
        return tensors([given.get(name) for name in names])

    def _outputs(self, result: Any, inputs: list[Tensor], targets: list[Tensor]) -> list[Tensor]:
        """Return the values of the targets and of the results, except views of an input."""
        outputs = _floats_in(targets)
        results = _floats_in(result)
        if not results:
            return outputs
        if self.name == "tensor" and results[0].dim() == 0:
            return results  # a Python number, which comes in already wrapped
        input_storages = [values.untyped_storage() for values in _floats_in(inputs)]
        for values in results:
            if values.untyped_storage() not in input_storages:
                outputs.append(values)
        return outputs


@functools.cache
def _written_parameters(operator: Operator) -> list[str]:
    """Return the names of the parameters whose values the operator overwrites."""
    if torch.Tag.inplace_view in getattr(operator, "tags", ()):
        return []  # such as `t_`, which changes only the strides
    # Batch norm updates its statistics without declaring it.
    is_batch_norm = torch_private.op_name(operator).endswith("batch_norm")
    names = []
    for name, is_written in torch_private.op_arguments(operator):
        if is_written or (is_batch_norm and name.startswith("running_")):
            names.append(name)
    return names


def _floats_in(value: Any) -> list[Tensor]:
    found = []
    for tensor in tensors(value):
        values = floats(tensor)
        if values is not None:
            found.append(values)
    return found
