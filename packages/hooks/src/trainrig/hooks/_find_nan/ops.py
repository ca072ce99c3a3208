"""One dispatched op: what it reads and writes, and how to run it again without side effects."""

import functools
import itertools
import math
import threading
from collections.abc import Callable, Container
from typing import Any, NamedTuple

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


class _OwnOps(threading.local):
    """Marks the ops that our hooks run, which are not to be tracked.

    The handler of an op needs no such mark, since torch does not intercept the ops inside it.
    """

    depth = 0

    def __enter__(self) -> None:
        self.depth += 1

    def __exit__(self, *exception: object) -> None:
        self.depth -= 1


own_ops = _OwnOps()


class _Traits(NamedTuple):
    """What all calls of one operator have in common."""

    name: str
    tags: list[torch.Tag]
    is_aten: bool
    is_collective: bool
    written_parameters: list[str]


@functools.cache
def _traits_of(operator: Operator) -> _Traits:
    name = torch_private.op_name(operator)
    if torch_private.makes_tensor_from_python(operator):
        name = "tensor"  # as the user wrote it; the operator's own name would tell them nothing
    return _Traits(
        name=name,
        tags=torch_private.op_tags(operator),
        is_aten=torch_private.is_aten(operator),
        is_collective=torch_private.is_collective(operator),
        written_parameters=torch_private.written_parameters(operator),
    )


class Op:
    """A call of an operator, before or after it has run.

    `tensors` are all tensors among the arguments, and `targets` those that it writes to. `written`,
    like the outputs that the methods return, holds dense floating-point values.
    """

    def __init__(self, operator: Operator, args: Any, kwargs: dict[str, Any]) -> None:
        self._operator = operator
        self._traits = _traits_of(operator)
        self.is_collective = self._traits.is_collective
        self.name = self._traits.name
        self.is_wait = self.is_collective and self.name.startswith("wait")
        self.tags = self._traits.tags
        self._arguments = args, kwargs
        self.tensors = tensors(self._arguments)
        self.targets = self._targets_among(args, kwargs)
        self.written = floats_in(self.targets)
        self._overwritten: dict[int, Tensor] = {}  # what the targets held before, by their ids

    def run(self) -> tuple[Any, list[Tensor]]:
        """Return the op's result, and the values that it wrote."""
        args, kwargs = self._arguments
        result = self._operator(*args, **kwargs)
        if self._traits.is_collective:
            return result, []  # it may still be writing
        # Not `self.written`, since an `out` argument may have been resized.
        return result, self._outputs(result, self.tensors, self.targets)

    def keep_overwritten(self) -> None:
        """Copy what the op is about to overwrite, so that `rerun` can start from it."""
        for target in self.targets:
            self._overwritten[id(target)] = target.detach().clone()

    def input(self, index: int) -> Tensor:
        """Return `tensors[index]` as the op read it. A target needs `keep_overwritten` for that."""
        tensor = self.tensors[index]
        return self._overwritten.get(id(tensor), tensor)

    def inputs(self) -> list[Tensor]:
        return [self.input(index) for index in range(len(self.tensors))]

    def rerun(self, change: Change, changed: Container[int]) -> list[Tensor]:
        """Return the outputs of a run on copies of the `changed` inputs, altered by `change`."""
        indices = itertools.count()

        def stand_in(tensor: Tensor) -> Tensor:
            index = next(indices)
            if index not in changed and not any(tensor is target for target in self.targets):
                return tensor
            copy = self.input(index).detach().clone()
            values = floats(copy)
            if values is not None and index in changed:
                change(index, values)
            return copy

        args, kwargs = map_tensors(stand_in, self._arguments)
        copies = tensors((args, kwargs))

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
        return self._traits.is_aten and not has_own_generator

    def is_repeatable(self) -> bool:
        """Tell whether the same inputs give the same outputs."""
        return torch.Tag.nondeterministic_seeded not in self.tags and not self.leaves_memory_unset()

    def leaves_memory_unset(self) -> bool:
        """Tell `empty` and its kin, whose result holds whatever the memory held."""
        return "empty" in self.name

    def argument(self, name: str) -> Any:
        """Return an argument by its name, or None if it was left at its default."""
        return arguments_by_name(self._operator, *self._arguments).get(name)

    def operands_at(self, output: Tensor, index: tuple[int, ...]) -> list[float | None]:
        """Return the numbers from which a pointwise op made `output[index]`; else an empty list.

        One that the op has overwritten is None.
        """
        args = list(self._arguments[0])
        if torch_private.is_foreach(self.name):
            args = self._foreach_operands(output)
        elif torch.Tag.pointwise not in self.tags:
            return []

        operands: list[float | None] = []
        for value in args:
            if isinstance(value, int | float):
                operands.append(value)
            elif not isinstance(value, Tensor):
                continue
            elif value.is_complex() or value.layout != torch.strided or value.is_nested:
                return []
            elif any(value is target for target in self.targets):
                operands.append(None)
            elif value.dim() <= output.dim():
                operands.append(float(value.detach().broadcast_to(output.shape)[index]))
        return operands

    def _foreach_operands(self, output: Tensor) -> list[Any]:
        """Return the items from which a pointwise op on lists updated `output` in place."""
        args = self._arguments[0]
        for position, target in enumerate(self.targets):
            if target.shape == output.shape and target.is_set_to(output):
                # After the third come factors, such as the step sizes of `addcdiv_`.
                return [arg[position] if isinstance(arg, list) else arg for arg in args[:3]]
        return []

    def receive_buffers(self) -> list[Tensor]:
        """Return the tensors that a collective overwrites without reading them."""
        given = arguments_by_name(self._operator, *self._arguments)
        names = torch_private.receiving_parameters(self._operator)
        return tensors([given.get(name) for name in names])

    def bad_constants(self) -> list[float]:
        """Return the non-finite Python numbers among the arguments."""
        constants = []
        for value in leaves(self._arguments).values():
            if isinstance(value, float) and not math.isfinite(value):
                constants.append(value)
        return constants

    def _targets_among(self, args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
        names = self._traits.written_parameters
        if not names:
            return []
        given = arguments_by_name(self._operator, args, kwargs)
        return tensors([given.get(name) for name in names])

    def _outputs(self, result: Any, inputs: list[Tensor], targets: list[Tensor]) -> list[Tensor]:
        """Return the values of the targets and of the results, except views of an input."""
        outputs = floats_in(targets)
        results = floats_in(result)
        if not results:
            return outputs
        if self.name == "tensor" and results[0].dim() == 0:
            return results  # a Python number, which comes in already wrapped
        input_storages = [values.untyped_storage() for values in floats_in(inputs)]
        for values in results:
            if values.untyped_storage() not in input_storages:
                outputs.append(values)
        return outputs


def floats_in(value: Any) -> list[Tensor]:
    """Return the values of each floating-point tensor in `value`."""
    found = []
    for tensor in tensors(value):
        values = floats(tensor)
        if values is not None:
            found.append(values)
    return found
