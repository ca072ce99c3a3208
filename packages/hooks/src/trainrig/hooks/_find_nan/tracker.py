"""Follows every bad element from the op that made it through the ops that pass it on."""

import contextlib
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor, nn

from .._core.patterns import named_modules
from .._core.values import all_finite, dtype_name, floats, non_finite, widened
from . import cures, masks
from .absorbed_inf import AbsorbedInfs, differing_elements
from .blame import JOINT, OWN, blame
from .locations import Location, Locator
from .ops import Op
from .origins import MINUS_INF, NAN, Origin, Origins, Suspicion, name_number, name_values

# State that these wrote is meant, like a running minimum that starts at Inf.
_FILLS = ("full", "full_like", "fill_", "new_full")
# These may absorb an Inf in the step's inputs, before any other op has shown that there is one.
_DIVISIONS = ("div", "div_", "reciprocal", "rsqrt", "pow")
# Pointwise ops whose result need not be NaN where an input is.
_SELECTIONS = ("where", "masked_fill")
_MOST_INPUT_RANGES = 3

# The ids of those of an op's tensors that hold bad values, by their index in `Op.tensors`.
InputIds = dict[int, Tensor]


@dataclass
class _BadCall:
    """An op that wrote bad values, and what is known of those that it read."""

    op: Op
    location: Location
    suspects: list[Origin]  # the origins in its inputs, the most suspect first
    causal_masks: list[Origin]  # among those
    wrapped_numbers: list[Origin]  # among those, the ones that `_is_wrapped_number`
    absorbed_inf: Origin | None  # that has affected its inputs
    # By a suspect's number, the origin made for its Infs that this op turned into NaN.
    turned_nan: dict[int, Origin]


class Tracker:
    """Keeps an origin for each bad element. Call `before` and `after` around every op."""

    def __init__(self, model: nn.Module, locator: Locator) -> None:
        # The last bad value that left as a Python number, which may come back as a constant.
        self.escaped: Origin | None = None
        self._model = model
        self._locator = locator
        self._origins = Origins()
        self._absorbed = AbsorbedInfs()
        self._met_computed_inf = False  # from then on, any op may be the one that absorbs it

    # Questions about tensors

    def origins(self, tensors: list[Tensor], reader: str) -> list[Origin]:
        """Return the origins of the bad values in `tensors`, the most suspect first.

        Values that no op of the run made get an origin now, which says that `reader` read them.
        """
        return self._origins.among(*self._ids_by_index(tensors, reader).values())

    def written_bad(self, tensor: Tensor) -> bool:
        """Tell whether `tensor` holds bad values that an op of this run made or brought there."""
        values = floats(tensor)
        if values is None or all_finite(values):
            return False
        ids, _ = self._origins.read(values)
        for origin in self._origins.among(ids):
            op_name = origin.location.op
            is_meant = origin.suspicion == Suspicion.UNINITIALISED or op_name in _FILLS
            was_there = origin.parent is None and op_name in ("weight", "buffer")
            if not (is_meant or was_there):
                return True
        return False

    def _ids_by_index(self, tensors: list[Tensor], reader: str) -> InputIds:
        found = {}
        for index, tensor in enumerate(tensors):
            values = floats(tensor)
            if values is None or all_finite(values):
                continue
            ids, unknown = self._origins.read(values)
            if unknown.any():
                ids.masked_fill_(unknown, self._add_preexisting(values, unknown, reader).number)
                self._origins.write(values, ids)
            found[index] = ids
        return found

    def _add_preexisting(self, values: Tensor, bad: Tensor, reader: str) -> Origin:
        """Make the origin of bad values that no op made, in an input, a weight or a buffer."""
        location = replace(self._locator.locate(reader), op="input", phase="data", detail="")
        what = f"an input of shape {tuple(values.shape)}"
        owner = _owner_of(values, self._model)
        if owner:
            kind, module_name, tensor_name = owner
            location = replace(location, op=kind, module=module_name, phase="forward")
            what = f"the {kind} {tensor_name}"

        numbers = widened(values)
        value = name_values(numbers[bad])
        suspicion = Suspicion.FAULT
        if value == MINUS_INF:
            is_additive_mask = location.op != "weight" and not numbers[~bad].any()
            suspicion = Suspicion.MASK if is_additive_mask else Suspicion.MINUS_INF
        note = f"{_count(bad)} in {what}, read by {reader}"
        return self._origins.add(location, value, suspicion, note=note)

    # Following an op

    def before(self, op: Op) -> InputIds | None:
        """Read now what `op` will overwrite, if anything. The result is for `after`."""
        if not op.written:
            return None
        input_ids = self._input_ids(op)
        if input_ids or self._absorbed.affecting(op):
            op.keep_overwritten()
        return input_ids

    def after(self, op: Op, input_ids: InputIds | None, outputs: list[Tensor]) -> None:
        """Follow the bad values, and the effects of absorbed ones, into what `op` wrote."""
        if not outputs:
            return
        finite = all(map(all_finite, outputs))
        # An earlier op may have turned an Inf finite, and so affected this one's inputs.
        absorbed_inf = self._absorbed.affecting(op)
        may_absorb = self._met_computed_inf or op.name in _DIVISIONS
        # Most ops leave here, without their inputs having been looked at.
        if finite and not absorbed_inf and not may_absorb:
            return

        if input_ids is None:  # `before` reads them only for an op that overwrites some
            input_ids = self._input_ids(op)
        suspects = self._origins.among(*input_ids.values())
        overflows = _unexpected_infs(op, suspects)

        # An output's alternative is what it would be had those Infs been large finite numbers.
        alternatives: list[Tensor | None] = [None] * len(outputs)
        if absorbed_inf or overflows:
            alternatives = self._alternative_outputs(op, outputs, input_ids, overflows)

        if not finite:
            call = self._describe(op, input_ids, suspects, absorbed_inf)
            output_ids = self._blame(call, outputs, input_ids)
            for values, ids, alternative in zip(outputs, output_ids, alternatives, strict=True):
                self._record_output(call, values, ids, alternative)

        self._keep_alternatives(op, outputs, alternatives, absorbed_inf, overflows)

    def _keep_alternatives(
        self,
        op: Op,
        outputs: list[Tensor],
        alternatives: list[Tensor | None],
        absorbed_inf: Origin | None,
        overflows: list[Origin],
    ) -> None:
        """Store the alternatives for later ops, under the origin of the Inf that was absorbed.

        If none had been, and yet an output differs from its alternative, `op` has absorbed one:
        `1 / inf` gives 0, where `1 / 2e37` would not.
        """
        for values, alternative in zip(outputs, alternatives, strict=True):
            if not absorbed_inf:
                differs = differing_elements(values, alternative)
                if differs is None:
                    continue
                absorbed_inf = self._add_absorbed(op, values[differs], parent=overflows[0])
            self._absorbed.write(values, alternative, absorbed_inf)

    def _input_ids(self, op: Op) -> InputIds:
        if op.name == "tensor":  # its input is its result, which comes from Python
            return {}
        return self._ids_by_index(op.tensors, op.name)

    def _alternative_outputs(
        self, op: Op, outputs: list[Tensor], input_ids: InputIds, overflows: list[Origin]
    ) -> list[Tensor | None]:
        """Return what each output would be if no computed Inf had been infinite, where known."""
        numbers = torch.tensor([origin.number for origin in overflows], dtype=torch.int32)
        infinities = {}
        for index, ids in input_ids.items():
            infinities[index] = torch.isin(ids, numbers.to(ids.device))
        again = self._absorbed.rerun(op, infinities)
        if [values.shape for values in again] != [values.shape for values in outputs]:
            return [None] * len(outputs)
        return list(again)

    def _describe(
        self, op: Op, input_ids: InputIds, suspects: list[Origin], absorbed_inf: Origin | None
    ) -> _BadCall:
        location = self._locator.locate(op.name)
        causal_masks = []
        if len(suspects) > 1:  # a mask that is alone gets the blame, causal or not
            causal_masks = [origin for origin in suspects if masks.is_causal(origin, input_ids)]
        return _BadCall(
            op=op,
            location=location,
            suspects=sorted(
                suspects, key=lambda origin: (origin.suspicion, origin in causal_masks)
            ),
            causal_masks=causal_masks,
            wrapped_numbers=[origin for origin in suspects if _is_wrapped_number(origin, location)],
            absorbed_inf=absorbed_inf,
            turned_nan={},
        )

    def _blame(self, call: _BadCall, outputs: list[Tensor], input_ids: InputIds) -> list[Tensor]:
        """Return, for each output, the number of the origin to blame for each bad element."""
        op = call.op
        bad = list(map(non_finite, outputs))
        if not call.suspects:
            return _blame_all_on(OWN, bad)

        prime_suspect = call.suspects[0]
        if not op.can_rerun():
            # We can only guess. A custom kernel that is given a mask is expected to cope with it,
            # so a fused attention that makes NaN of a -Inf mask is itself at fault.
            if prime_suspect.suspicion >= Suspicion.MASK:
                return _blame_all_on(OWN, bad)
        elif not _is_flooded(op, prime_suspect, input_ids):
            with contextlib.suppress(RuntimeError):  # the op may refuse the changed values
                return blame(op, bad, input_ids, call.suspects)
        return _blame_all_on(prime_suspect.number, bad)

    def _record_output(
        self, call: _BadCall, values: Tensor, ids: Tensor, alternative: Tensor | None
    ) -> None:
        """Make the new origins that the `ids` from `_blame` call for, and store the result."""
        numbers = widened(values)
        for origin in call.wrapped_numbers:
            ids.masked_fill_(ids == origin.number, OWN)

        joint = ids == JOINT
        if joint.any():
            ids.masked_fill_(joint, self._joint_origin(call, numbers[joint]).number)

        # An Inf that has become NaN, as in `inf - inf`, gets a further link in its chain.
        is_nan = numbers.isnan()
        for origin in self._origins.among(ids * is_nan):
            if origin.value == NAN:
                continue
            if origin.number not in call.turned_nan:
                call.turned_nan[origin.number] = self._add_turned_nan(call, origin)
            link = call.turned_nan[origin.number]
            ids.masked_fill_(is_nan & (ids == origin.number), link.number)

        own = ids == OWN
        if own.any():
            was_avoidable = alternative is not None and not (non_finite(alternative) & own).any()
            cause = call.absorbed_inf if was_avoidable else None
            ids.masked_fill_(own, self._own_origin(call, numbers, own, cause).number)
        self._origins.write(values, ids)

    # Making origins

    def _own_origin(
        self, call: _BadCall, values: Tensor, own: Tensor, cause: Origin | None
    ) -> Origin:
        """Return the origin of the elements that the op made bad by itself, as `log(-1)` does."""
        op, location = call.op, call.location
        constants = op.bad_constants()
        # As in `x / loss.item()`, where the number left torch and has come back.
        if self.escaped and self.escaped.value in map(name_number, constants):
            return self.escaped

        value = name_values(values[own])
        if op.leaves_memory_unset():
            note = "uninitialised memory"
            return self._origins.add(
                location, value, Suspicion.UNINITIALISED, note=note, literal=True
            )

        literal = bool(call.wrapped_numbers or constants) or op.name == "tensor"
        suspicion = Suspicion.FAULT
        if value == MINUS_INF:
            suspicion = Suspicion.MASK if literal else Suspicion.MINUS_INF
        if value != NAN and not literal:
            self._met_computed_inf = True

        note = f"{_count(own)}, {dtype_name(values.dtype)}"
        if not literal and not op.targets:  # an in-place op has overwritten its input
            note += _input_ranges(op)
        cure = None if literal else cures.suggest(op, location, values, own)
        return self._origins.add(
            location, value, suspicion, note=note, parent=cause, literal=literal, cure=cure
        )

    def _add_absorbed(self, op: Op, values: Tensor, parent: Origin) -> Origin:
        """Make the origin of the finite `values` that `op` made of the parent's Inf."""
        location = self._locator.locate(op.name)
        value = f"{float(values[0]):.3g}"
        return self._origins.add(location, value, parent.suspicion, parent=parent)

    def _add_turned_nan(self, call: _BadCall, parent: Origin) -> Origin:
        """Make the origin of the NaN that the op made of the parent's Inf."""
        if parent.suspicion == Suspicion.MASK and parent in call.causal_masks:
            suspicion = Suspicion.MINUS_INF  # the NaN from the other mask comes first
        elif parent.suspicion <= Suspicion.MASK:
            # A -Inf that has become NaN is no mask any more, so a later fault must not outrank it.
            suspicion = Suspicion.FAULT
        else:
            suspicion = parent.suspicion
        note, cure = "", None
        if masks.empties_row(call.location, parent):
            note, cure = "a row is fully masked", cures.MASKED_ROW
        return self._origins.add(call.location, NAN, suspicion, note=note, parent=parent, cure=cure)

    def _joint_origin(self, call: _BadCall, values: Tensor) -> Origin:
        """Return the origin of `values`, which no suspect would have made bad alone."""
        first, second, *_ = call.suspects
        if not masks.empties_row(call.location, first):
            return first
        other_mask = second.root.location
        line = f"{Path(other_mask.filename).name}:{other_mask.lineno}"
        note = f"a row is fully masked, with the mask of {line}"
        value = name_values(values)
        return self._origins.add(
            call.location,
            value,
            Suspicion.SHARED_MASK,
            note=note,
            parent=first,
            cure=cures.MASKED_ROW,
        )


def _owner_of(values: Tensor, model: nn.Module) -> tuple[str, str, str] | None:
    """If `values` share memory with the model's state, return its kind, module and full name."""
    storage = values.untyped_storage()
    for module_name, module in named_modules(model, "find_nan").items():
        state = {
            "weight": module.named_parameters(module_name, recurse=False),
            "buffer": module.named_buffers(module_name, recurse=False),
        }
        owner = None  # of several in one module, the last
        for kind, named_tensors in state.items():
            for name, tensor in named_tensors:
                owned = None if nn.parameter.is_lazy(tensor) else floats(tensor)
                if owned is not None and owned.untyped_storage() is storage:
                    owner = kind, module_name, name
        if owner:
            return owner
    return None


def _blame_all_on(number: int, bad: list[Tensor]) -> list[Tensor]:
    """Return ids that hold `number` where the masks in `bad` are set, and 0 elsewhere."""
    return [mask.int() * number for mask in bad]


def _unexpected_infs(op: Op, suspects: list[Origin]) -> list[Origin]:
    """Return the origins of the computed Infs that `op` reads, unless it is there to catch them."""
    if "nan_to_num" in op.name:
        return []
    return list(filter(_is_computed_inf, suspects))


def _is_computed_inf(origin: Origin) -> bool:
    """Tell an overflow or a division by zero from a NaN, and from an Inf that was meant."""
    return origin.value != NAN and origin.suspicion < Suspicion.MASK and not origin.literal


def _is_wrapped_number(origin: Origin, reader: Location) -> bool:
    """Tell whether torch only wrapped a Python number for this op, as in `x[0] = inf`.

    The user wrote one op there, so that is the one to name.
    """
    made = origin.location
    same_line = (made.filename, made.lineno) == (reader.filename, reader.lineno)
    return same_line and made.op in ("scalar_tensor", "tensor") and origin.parent is None


def _is_flooded(op: Op, origin: Origin, input_ids: InputIds) -> bool:
    """Tell whether an input is wholly NaN from `origin`, so that the result must be too.

    Once a fault has spread, that holds for most ops, and spares running them again.
    """
    passes_nan_on = torch.Tag.pointwise in op.tags and op.name.rstrip("_") not in _SELECTIONS
    if origin.value != NAN or not passes_nan_on:
        return False
    return any((ids == origin.number).all() for ids in input_ids.values())


def _count(bad: Tensor) -> str:
    return f"{int(bad.sum()):,} of {bad.numel():,} values"


def _input_ranges(op: Op) -> str:
    """Return text such as ", from [-134, 134] and 2", or "" if the op read no floats."""
    ranges = []
    for tensor in op.tensors[:_MOST_INPUT_RANGES]:
        values = floats(tensor)
        if values is None:
            continue
        low, high = map(float, torch.aminmax(widened(values)))
        if low == high:
            ranges.append(f"{low:.3g}")
        else:
            ranges.append(f"[{low:.3g}, {high:.3g}]")
    if not ranges:
        return ""
    return f", from {' and '.join(ranges)}"
