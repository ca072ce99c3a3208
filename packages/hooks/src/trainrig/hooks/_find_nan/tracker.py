"""Follows every non-finite element from the op that made it through the ops that pass it on."""

import contextlib
import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor, nn

from .._core.patterns import named_modules
from .._core.values import all_finite, floats, non_finite, widened
from .absorbed_inf import Echoes, difference
from .blame import JOINT, OWN, blame
from .locations import Place, Places
from .ops import Op
from .origins import Origin, Origins, Suspicion, name_values

# State that these wrote is meant, like a running minimum that starts at Inf.
_FILLS = ("full", "full_like", "fill_", "new_full")
# These may turn an Inf finite before anything else has shown that there is one.
_DIVISIONS = ("div", "div_", "reciprocal", "rsqrt", "pow")


class Tracker:
    def __init__(self, model: nn.Module, places: Places) -> None:
        self._places = places
        self._origins = Origins()
        self._echoes = Echoes()
        self._met_inf = False
        self._model = model
        # The last bad value that left as a Python number, which may come back as a constant.
        self.escaped: Origin | None = None

    def _found_bad(self, values: Tensor, bad: Tensor, reader: str) -> int:
        """Make the origin of bad values that no op made: they were there already."""
        place = replace(self._places.of(reader), op="input", phase="forward", detail="")
        what = f"an input of shape {tuple(values.shape)}"
        for name, module in reversed(named_modules(self._model).items()):
            weights = [("weight", *item) for item in module.named_parameters(name, recurse=False)]
            buffers = [("buffer", *item) for item in module.named_buffers(name, recurse=False)]
            for kind, full_name, tensor in weights + buffers:
                owned = None if nn.parameter.is_lazy(tensor) else floats(tensor)
                if owned is not None and owned.untyped_storage() is values.untyped_storage():
                    place, what = replace(place, op=kind, module=name), f"the {kind} {full_name}"
        value = name_values(widened(values)[bad])
        suspicion = Suspicion.FAULT
        if value == "-Inf":
            additive_mask = place.op != "weight" and not widened(values)[~bad].any()
            suspicion = Suspicion.MASK if additive_mask else Suspicion.MINUS_INF
        note = f"{_count(bad)} in {what}, read by {reader}"
        return self._origins.add(place, value, suspicion, note)

    def _ids(self, tensor: Tensor, reader: str) -> Tensor | None:
        """Return the origin number of each element, or None if all are finite."""
        values = floats(tensor)
        if values is None or all_finite(values):
            return None
        ids, unknown = self._origins.read(values)
        if unknown.any():
            ids.masked_fill_(unknown, self._found_bad(values, unknown, reader))
            self._origins.write(values, ids)
        return ids

    def origins(self, tensors: list[Tensor], reader: str) -> list[Origin]:
        """Return the origins of the bad values in `tensors`, the most suspect first."""
        found = (self._ids(tensor, reader) for tensor in tensors)
        return self._origins.among(*(ids for ids in found if ids is not None))

    def written_bad(self, tensor: Tensor) -> bool:
        """Tell whether `tensor` holds bad values that an op of this run made or brought there."""
        values = floats(tensor)
        if values is None or all_finite(values):
            return False
        origins = self._origins.among(self._origins.read(values)[0])
        return any(
            origin.parent or origin.place.op not in ("weight", "buffer")
            for origin in origins
            if origin.suspicion != Suspicion.UNINITIALISED and origin.place.op not in _FILLS
        )

    def _inputs(self, op: Op) -> dict[int, Tensor]:
        """Return the origin numbers of those of `op.tensors` that hold bad values, by index."""
        if op.name == "tensor":
            return {}
        found = {index: self._ids(tensor, op.name) for index, tensor in enumerate(op.tensors)}
        return {index: ids for index, ids in found.items() if ids is not None}

    def before(self, op: Op) -> dict[int, Tensor] | None:
        """Read now what `op` will overwrite. The result is for `after`."""
        if not op.written:
            return None
        if (inputs := self._inputs(op)) or self._echoes.origin(op):
            op.keep_overwritten()
        return inputs

    def after(self, op: Op, inputs: dict[int, Tensor] | None, outputs: list[Tensor]) -> None:
        """Follow the bad values, and the echoes of earlier ones, into what `op` wrote."""
        if not outputs:
            return
        finite, echo = all(map(all_finite, outputs)), self._echoes.origin(op)
        if finite and not (echo or self._met_inf or op.name in _DIVISIONS):
            return
        inputs = self._inputs(op) if inputs is None else inputs
        suspects = self._origins.among(*inputs.values())
        # nan_to_num is how code says that it expects an Inf.
        overflows = [] if "nan_to_num" in op.name else list(filter(_is_computed_inf, suspects))
        others: Sequence[Tensor | None] = [None] * len(outputs)
        if echo or overflows:
            numbers = torch.tensor([origin.number for origin in overflows], dtype=torch.int32)
            infinities = {i: torch.isin(ids, numbers.to(ids.device)) for i, ids in inputs.items()}
            again = self._echoes.rerun(op, infinities)
            if [values.shape for values in again] == [values.shape for values in outputs]:
                others = again
        if not finite:
            self._record(op, inputs, suspects, outputs, others, echo)
        for values, other in zip(outputs, others, strict=True):
            if not echo and (differs := difference(values, other)) is not None:
                echo = self._turned_finite(op, values[differs], overflows[0])
            if echo:
                self._echoes.write(values, other, echo)

    def _record(
        self,
        op: Op,
        inputs: dict[int, Tensor],
        suspects: list[Origin],
        outputs: list[Tensor],
        others: Sequence[Tensor | None],
        echo: Origin | None,
    ) -> None:
        """Give an origin to each bad element. `others` are the outputs as without the `echo`."""
        bad = list(map(non_finite, outputs))
        causal = [o for o in suspects if len(suspects) > 1 and _spares_diagonal(o, inputs)]
        suspects = sorted(suspects, key=lambda origin: (origin.suspicion, origin in causal))
        place = self._places.of(op.name)
        literals = {o.number for o in suspects if _is_literal(o, place)}
        made: dict[int, int] = {}
        blamed = self._blame(op, bad, inputs, suspects)
        for values, other, ids in zip(outputs, others, blamed, strict=True):
            numbers = widened(values)
            for literal in literals:
                ids.masked_fill_(ids == literal, OWN)
            if (joint := ids == JOINT).any():
                ids.masked_fill_(joint, self._joint(place, numbers[joint], suspects))
            is_nan = numbers.isnan()
            for origin in self._origins.among(ids * is_nan):
                if origin.value != "NaN":
                    if origin.number not in made:
                        made[origin.number] = self._turned_nan(place, origin, origin in causal)
                    ids.masked_fill_(is_nan & (ids == origin.number), made[origin.number])
            if (own := ids == OWN).any():
                avoidable = other is not None and not (non_finite(other) & own).any()
                cause = echo if avoidable else None
                ids.masked_fill_(own, self._root(op, place, numbers, own, bool(literals), cause))
            self._origins.write(values, ids)

    def _blame(
        self, op: Op, bad: list[Tensor], inputs: dict[int, Tensor], suspects: list[Origin]
    ) -> list[Tensor]:
        if not suspects:
            return [mask.int() * OWN for mask in bad]
        first = suspects[0]
        # After a fault has spread, most ops read a tensor that is wholly NaN.
        flooded = (
            first.value == "NaN"
            and torch.Tag.pointwise in op.tags
            and any((ids == first.number).all() for ids in inputs.values())
            and op.name.rstrip("_") not in ("where", "masked_fill")
        )
        if op.can_rerun() and not flooded:
            masks = {origin.number for origin in suspects if origin.suspicion >= Suspicion.MASK}
            with contextlib.suppress(RuntimeError):  # the op may refuse the changed values
                return blame(op.rerun, bad, inputs, [o.number for o in suspects], masks)
        if first.suspicion >= Suspicion.MASK and not op.can_rerun():
            return [mask.int() * OWN for mask in bad]
        return [mask.int() * first.number for mask in bad]

    def _root(
        self, op: Op, place: Place, values: Tensor, own: Tensor, literal: bool, cause: Origin | None
    ) -> int:
        value = name_values(values[own])
        constants = op.constants()
        literal = literal or bool(constants) or op.name == "tensor"
        if self.escaped and any(_same_kind(self.escaped, number) for number in constants):
            return self.escaped.number
        if "empty" in op.name:
            note = "uninitialised memory"
            return self._origins.add(place, value, Suspicion.UNINITIALISED, note, literal=True)
        suspicion = Suspicion.FAULT
        if value == "-Inf":
            suspicion = Suspicion.MASK if literal else Suspicion.MINUS_INF
        note = f"{_count(own)}, {str(values.dtype).removeprefix('torch.')}"
        if not (literal or op.targets):
            note += _input_ranges(op)
        self._met_inf |= value != "NaN" and not literal
        return self._origins.add(place, value, suspicion, note, cause, literal=literal)

    def _turned_finite(self, op: Op, values: Tensor, parent: Origin) -> Origin:
        place, value = self._places.of(op.name), f"{float(values[0]):.3g}"
        return self._origins[self._origins.add(place, value, parent.suspicion, "", parent)]

    def _turned_nan(self, place: Place, parent: Origin, causal: bool) -> int:
        note = "a row is fully masked" if _empties_row(place, parent) else ""
        # A -Inf that has become NaN is no mask any more, so a later fault must not outrank it.
        suspicion = Suspicion.FAULT if parent.suspicion <= Suspicion.MASK else parent.suspicion
        if causal and parent.suspicion == Suspicion.MASK:  # the other mask comes first
            suspicion = Suspicion.MINUS_INF
        return self._origins.add(place, "NaN", suspicion, note, parent)

    def _joint(self, place: Place, values: Tensor, suspects: list[Origin]) -> int:
        parent, other, *_ = suspects
        if parent.value == "NaN" or not _empties_row(place, parent):
            return parent.number
        second = other.chain[0].place
        note = (
            f"a row is fully masked, with the mask of {Path(second.filename).name}:{second.lineno}"
        )
        return self._origins.add(place, name_values(values), Suspicion.SHARED_MASK, note, parent)


def _is_computed_inf(origin: Origin) -> bool:
    return origin.value != "NaN" and origin.suspicion < Suspicion.MASK and not origin.literal


def _spares_diagonal(origin: Origin, inputs: dict[int, Tensor]) -> bool:
    """Tell a causal or windowed mask, which lets each position see itself and so empties no row."""
    if origin.value != "-Inf":
        return False
    for ids in inputs.values():
        mask = torch.atleast_2d(ids == origin.number)
        rows, columns = mask.shape[-2:]
        if (mask.diagonal(columns - rows, -2, -1) if 1 < rows <= columns else mask).any():
            return False
    return True


def _is_literal(origin: Origin, reader: Place) -> bool:
    """Tell whether torch only wrapped a Python number for this op, as in `x[0] = inf`."""
    place = origin.place
    same_line = (place.filename, place.lineno) == (reader.filename, reader.lineno)
    return same_line and place.op in ("scalar_tensor", "tensor") and origin.parent is None


def _same_kind(origin: Origin, number: float) -> bool:
    return origin.value == ("NaN" if math.isnan(number) else "Inf" if number > 0 else "-Inf")


def _empties_row(place: Place, parent: Origin) -> bool:
    return parent.value == "-Inf" and "softmax" in place.op and place.phase == "forward"


def _count(bad: Tensor) -> str:
    return f"{int(bad.sum()):,} of {bad.numel():,} values"


def _input_ranges(op: Op) -> str:
    ranges = []
    for tensor in op.tensors[:3]:
        if (values := floats(tensor)) is not None:
            low, high = map(float, torch.aminmax(widened(values)))
            ranges.append(f"{low:.3g}" if low == high else f"[{low:.3g}, {high:.3g}]")
    return f", from {' and '.join(ranges)}" if ranges else ""
