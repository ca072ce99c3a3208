"""Explains the bad values that no op of the step was seen to make.

Some were there before the step: in the batch, a weight, a buffer or an optimizer's state. Others
were written out of our sight: by a collective, which finishes after its op has returned, by a
kernel that writes through a pointer, as Triton's do, or by another thread.
"""

import weakref
from collections import Counter
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._core.nested import tensors
from .._core.stack import frames
from .._core.values import floats, widened
from .elements import MINUS_INF, all_finite, count_bad, pieces, worst_kind
from .locations import Location, Locator
from .ops import Op, floats_in
from .origins import Origin, Origins, Suspicion, most_suspect_first
from .phases import bucket_in_hook
from .storages import storages_of

# What stands in a location in place of an op's name.
INPUT = "input"
WEIGHT = "weight"
BUFFER = "buffer"
OPTIMIZER_STATE = "optimizer state"
KERNEL = "custom kernel"
OTHER_THREAD = "another thread"

# A kernel that writes through a pointer gets its result's memory from one of these, or an `empty`.
_ZEROS = ("zeros", "zeros_like", "new_zeros")


class _Owner(NamedTuple):
    """Whose state some memory is."""

    kind: str  # WEIGHT, BUFFER or OPTIMIZER_STATE
    module: str | None
    name: str


class _Writer(NamedTuple):
    """A collective or a kernel that may write to some memory, and the origins in what it reads."""

    location: Location
    suspects: list[Origin]
    bad_input: Tensor | None = None  # one whose bad values have no origin yet


class Sources:
    """Remembers what it takes to `explain` such values when an op comes to read them."""

    def __init__(self, modules: dict[str, nn.Module], locator: Locator, origins: Origins) -> None:
        self.other_thread_ran = False
        self._locator = locator
        self._origins = origins
        self._owners: weakref.WeakKeyDictionary[torch.UntypedStorage, _Owner]
        self._owners = weakref.WeakKeyDictionary()
        self._writers: weakref.WeakKeyDictionary[torch.UntypedStorage, _Writer]
        self._writers = weakref.WeakKeyDictionary()
        # Memory in which every bad value has had an origin at some point of the step.
        self._accounted_for: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

        for prefix, module in modules.items():
            for name, weight in module.named_parameters(prefix, recurse=False):
                self.add_state(weight, WEIGHT, prefix, name)
            for name, buffer in module.named_buffers(prefix, recurse=False):
                self.add_state(buffer, BUFFER, prefix, name)

    def add_state(self, tensor: Tensor, kind: str, module: str | None, name: str) -> None:
        """Note whose `tensor` is. Of several names for it, the first counts."""
        values = None if nn.parameter.is_lazy(tensor) else floats(tensor)
        if values is None:
            return
        storage = values.untyped_storage()
        is_finite = all_finite(values)
        if storage not in self._owners:
            self._owners[storage] = _Owner(kind, module, name)
            if is_finite:
                self._accounted_for.add(storage)
        elif not is_finite and storage in self._accounted_for:  # several weights in one storage
            self._owners[storage] = _Owner(kind, module, name)
            self._accounted_for.remove(storage)

    def after_allocation(self, op: Op, outputs: list[Tensor]) -> bool:
        """Note the new `outputs` of any op. Tell if a kernel may pass a fault on to them."""
        self._accounted_for.update(values.untyped_storage() for values in outputs)
        if not (op.leaves_memory_unset() or op.name in _ZEROS):
            return False
        # No op shows what a kernel reads. The variables of its caller stand for that.
        suspects, bad_input = set(), None
        for values in floats_in([op.tensors, self._locator.callers_tensors()]):
            if not all_finite(values):
                labels = self._origins.read(values)
                suspects |= {each for each in labels.origins if each.suspicion == Suspicion.FAULT}
                if not labels.origins and count_bad(values).keys() != {MINUS_INF}:
                    bad_input = values
        detail = f"it wrote through a pointer to the result of {op.name}"
        location = replace(self._locator.locate(op.name), op=KERNEL, detail=detail)
        self._expect_write(outputs, _Writer(location, most_suspect_first(suspects), bad_input))
        return bool(suspects) or bad_input is not None

    def after_collective(self, op: Op, result: Any, suspects: list[Origin]) -> None:
        """Prepare to blame what arrives on this rank's own `suspects`, or else on the others."""
        if op.is_wait:
            return
        location = replace(
            self._locator.locate(op.name),
            op=op.name.strip("_"),
            phase="communication",
            detail="from another rank, or made by the reduction",
        )
        # One that works in place may return nothing but a handle to wait on.
        written = tensors(result) + op.receive_buffers() or list(op.tensors)
        # A hook of DDP's fills the bucket from the result, on the backend's thread.
        written += tensors(bucket_in_hook(frames()))
        self._expect_write(written, _Writer(location, suspects))

    def before_copy(self, target: Tensor, source: Tensor) -> None:
        """Notice a collective that delivers its result from memory of its own, as Gloo may."""
        for writer in map(self._writers.get, storages_of([target])):
            if writer and writer.location.phase == "communication":
                for values in floats_in(source):
                    if not self.was_written_in_step(values):
                        self._writers[values.untyped_storage()] = writer

    def after_tensor_from_python(self, op: Op) -> None:
        """Tell values that come back from NumPy or a list in mid-step from those of a batch."""
        if all(map(all_finite, floats_in(op.tensors))):
            return
        location = self._locator.locate(op.name)
        if location.module is not None or location.phase != "forward":
            location = replace(location, op=INPUT, detail="from NumPy or a list")
            self._expect_write(op.tensors, _Writer(location, []))

    def _expect_write(self, written: list[Tensor], writer: _Writer) -> None:
        for storage in storages_of(written):
            self._writers[storage] = writer

    def was_written_in_step(self, values: Tensor) -> bool:
        """Tell whether bad values without an origin must have got here during the step."""
        storage = values.untyped_storage()
        return storage in self._accounted_for or storage in self._writers

    def explain(
        self, values: Tensor, counts: Counter[str], reader: str, location: Location
    ) -> Origin:
        """Return the origin of the `counts` bad elements of `values` that have none yet.

        The op called `reader`, at `location`, is the first to read them.
        """
        value, storage = worst_kind(counts), values.untyped_storage()
        amount = f"{counts.total():,} of {values.numel():,} values"
        suspicion = Suspicion.MINUS_INF if value == MINUS_INF else Suspicion.FAULT
        writer, owner = self._writers.get(storage), self._owners.get(storage)

        if writer:
            for suspect in writer.suspects:
                # A mask passes through as a mask, and is no reason for a NaN.
                if suspect.suspicion == Suspicion.FAULT or suspect.value == value:
                    return suspect
            if writer.bad_input is not None and (theirs := count_bad(writer.bad_input)):
                return self.explain(writer.bad_input, theirs, KERNEL, writer.location)
            location, note = writer.location, amount
        elif self.other_thread_ran and (storage in self._accounted_for or not owner):
            location = replace(location, op=OTHER_THREAD)
            note = f"{amount}, read by {reader}; to find their op, keep the step on one thread"
        elif storage in self._accounted_for:
            location = replace(location, op=KERNEL)
            note = f"{amount}, written through a pointer before {reader} read them"
        else:
            location, what = self._before_step(values, location, owner)
            note = f"{amount} in {what}, read by {reader}"

        if value == MINUS_INF and location.op != WEIGHT and _is_additive_mask(values):
            suspicion = Suspicion.MASK
        return self._origins.add(location, value, suspicion, note=note)

    def _before_step(
        self, values: Tensor, reader: Location, owner: _Owner | None
    ) -> tuple[Location, str]:
        """Return the location of values that were bad from the start, and words for them."""
        reader = replace(reader, detail="")
        if owner is None:
            shape = tuple(values.shape)
            if reader.phase == "optimizer":  # as in the moments of a hand-written update
                return replace(reader, op=OPTIMIZER_STATE), f"a tensor of shape {shape}"
            return replace(reader, op=INPUT, phase="data"), f"an input of shape {shape}"
        location = replace(reader, op=owner.kind, module=owner.module, phase="forward")
        if owner.kind == OPTIMIZER_STATE:
            return replace(location, phase="optimizer"), owner.name
        return location, f"the {owner.kind} {owner.name}"


def _is_additive_mask(values: Tensor) -> bool:
    """Tell whether all finite values are zero."""
    return not any(widened(piece).nan_to_num(0, 0, 0).any() for (piece,) in pieces(values))
