"""Follows every bad element from the op that made it through the ops that pass it on."""

import contextlib
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor, nn

from .._core.stack import frames
from .._core.values import dtype_name, floats, widened
from . import cures, elements, masks, sources
from .absorbed_inf import AbsorbedInfs, differing_elements
from .blame import JOINT, OWN, blame, only_passes_on
from .elements import MINUS_INF, NAN, all_finite, count_bad, count_marked, mark_bad, worst_kind
from .locations import Location, Locator
from .ops import Op, floats_in
from .origins import Labels, Origin, Origins, Suspicion, most_suspect_first
from .phases import bucket_in_hook

# State that these wrote is meant, like a running minimum that starts at Inf.
_FILLS = ("full", "full_like", "fill_", "new_full")
# These may absorb an Inf in the step's inputs, before any other op has shown that there is one.
_DIVISIONS = ("div", "div_", "reciprocal", "rsqrt", "pow")
# Pointwise ops whose result need not be NaN where an input is.
_SELECTIONS = ("where", "masked_fill")
_MOST_INPUT_RANGES = 3

# For those of an op's tensors that hold bad values, by their index in `Op.tensors`.
InputLabels = dict[int, Labels]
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

    def __init__(self, modules: dict[str, nn.Module], locator: Locator) -> None:
        # The last bad value that left as a Python number, which may come back as a constant.
        self.escaped: Origin | None = None
        # The first Inf that an op made of finite gradients, or of what was computed from them.
        self.gradient_overflow: Origin | None = None
        self.absorbed = AbsorbedInfs()
        self._locator = locator
        self._origins = Origins()
        self.sources = sources.Sources(modules, locator, self._origins)
        self._met_computed_inf = False  # from then on, any op may be the one that absorbs it

    # Questions about tensors

    def origins(self, found: list[Tensor], reader: str) -> list[Origin]:
        """Return the origins of the bad values in these tensors, the most suspect first.

        Values that no op of the run made get an origin now, which says that `reader` read them.
        """
        return _suspects_in(self._labels_by_index(found, reader))

    @property
    def latest_fault(self) -> Origin | None:
        """The last origin of computed values that are no mask, whatever became of them."""
        return self._origins.latest_fault

    def written_bad(self, tensor: Tensor) -> bool:
        """Tell whether `tensor` holds bad values that this run made or brought there."""
        values = floats(tensor)
        if values is None or all_finite(values):
            return False
        labels = self._origins.read(values)
        if not labels.is_complete and self.sources.was_written_in_step(values):
            return True
        for origin in labels.origins:
            op_name = origin.location.op
            is_meant = origin.suspicion == Suspicion.UNINITIALISED or op_name in _FILLS
            was_there = origin.parent is None and op_name in (sources.WEIGHT, sources.BUFFER)
            if not (is_meant or was_there):
                return True
        return False

    def _labels_by_index(self, found: list[Tensor], reader: str) -> InputLabels:
        by_index = {}
        for index, tensor in enumerate(found):
            values = floats(tensor)
            if values is None or all_finite(values):
                continue
            labels = self._origins.read(values)
            if not labels.is_complete:
                self._explain_unknown(values, labels, reader)
                labels = self._origins.read(values)
            by_index[index] = labels
        return by_index

    def _explain_unknown(self, values: Tensor, labels: Labels, reader: str) -> None:
        """Give an origin to the bad elements of `values` that have none in `labels`."""
        location = self._locator.locate(reader)
        if not labels.origins:
            counts = count_bad(values)
            origin = self.sources.explain(values, counts, reader, location)
            self._origins.write_by_kind(values, dict.fromkeys(counts, origin))
            return
        ids = labels.ids(values)
        unknown = mark_bad(values) & (ids == 0)
        origin = self.sources.explain(values, count_marked(values, unknown), reader, location)
        self._origins.write(values, ids.masked_fill_(unknown, origin.number))

    # Following an op

    def before(self, op: Op) -> InputLabels | None:
        """Read now what `op` will overwrite, if anything. The result is for `after`."""
        if not op.written:
            return None
        if op.name == "copy_" and len(op.tensors) == 2:
            self.sources.before_copy(*op.tensors)
        inputs = self._input_labels(op)
        if inputs or self.absorbed.affecting(op):
            op.keep_overwritten()
        return inputs

    def after(self, op: Op, inputs: InputLabels | None, outputs: list[Tensor]) -> None:
        """Follow the bad values, and the effects of absorbed ones, into what `op` wrote."""
        if not outputs:
            if op.name == "tensor":
                self.sources.after_tensor_from_python(op)
            return
        if not op.targets and self.sources.after_allocation(op, outputs):
            return  # what the memory holds now must not pass for the cause of what it will hold
        finite = all(map(all_finite, outputs))
        # An earlier op may have turned an Inf finite, and so affected this one's inputs.
        absorbed_inf = self.absorbed.affecting(op)
        may_absorb = self._met_computed_inf or op.name in _DIVISIONS
        # Most ops leave here, without their inputs having been looked at.
        if finite and not absorbed_inf and not may_absorb:
            return

        if inputs is None:  # `before` reads them only for an op that overwrites some
            inputs = self._input_labels(op)
        suspects = _suspects_in(inputs)
        overflows = self._infs_to_follow(op, suspects)

        # An output's alternative is what it would be had those Infs been large finite numbers.
        alternatives: list[Tensor | None] = [None] * len(outputs)
        if absorbed_inf or overflows:
            alternatives = self._alternative_outputs(op, outputs, inputs, overflows)

        if not finite:
            location = self._locator.locate(op.name)
            wrapped = [origin for origin in suspects if _is_wrapped_number(origin, location)]
            call = _BadCall(op, location, suspects, [], wrapped, absorbed_inf, {})
            self._record(call, inputs, outputs, alternatives)

        self._keep_alternatives(op, outputs, alternatives, absorbed_inf, overflows)

    def _record(
        self,
        call: _BadCall,
        inputs: InputLabels,
        outputs: list[Tensor],
        alternatives: list[Tensor | None],
    ) -> None:
        """Store the origins of the bad outputs: by kind if that is exact, or else one by one."""
        if not call.suspects:
            for values, alternative in zip(outputs, alternatives, strict=True):
                if counts := count_bad(values):
                    origin = self._own_origin(call, values, None, alternative)
                    self._origins.write_by_kind(values, dict.fromkeys(counts, origin))
        elif _has_one_cause(call) and only_passes_on(call.op, outputs, inputs):
            for values in outputs:
                by_kind = {kind: self._passed_on(call, kind) for kind in count_bad(values)}
                self._origins.write_by_kind(values, by_kind)
        else:
            input_ids = {index: _ids_of(call.op, index, inputs[index]) for index in inputs}
            _put_causal_masks_last(call, input_ids)
            output_ids = _blame(call, outputs, input_ids)
            for values, ids, alternative in zip(outputs, output_ids, alternatives, strict=True):
                self._record_ids(call, values, ids, alternative)

    def _passed_on(self, call: _BadCall, kind: str) -> Origin:
        """Return the origin for outputs of one kind, when all suspects have the same root."""
        for origin in call.suspects:
            if (origin.value == NAN) == (kind == NAN):
                return origin
        if kind == NAN:
            return self._turned_nan(call, call.suspects[0])
        return call.suspects[0]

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
                example = float(values[elements.first_bad_index(values, differs)])
                absorbed_inf = self._add_absorbed(op, example, parent=overflows[0])
            self.absorbed.write(values, alternative, absorbed_inf)

    def before_collective(self, op: Op) -> list[Origin]:
        """Return the origins in what this rank sends, for `Sources.after_collective`."""
        if op.is_wait:  # its input is still being written
            return []
        buffers = op.receive_buffers()
        sent = [tensor for tensor in op.tensors if not any(tensor is other for other in buffers)]
        suspects = self.origins(sent, op.name)
        # What arrives must not go to an origin that is left over from earlier contents.
        now_finite = filter(all_finite, floats_in([sent, bucket_in_hook(frames())]))
        for values in [*floats_in(buffers), *now_finite]:
            self._origins.forget(values)
        return suspects

    def _input_labels(self, op: Op) -> InputLabels:
        if op.name == "tensor":  # its input is its result, which comes from Python
            return {}
        return self._labels_by_index(op.tensors, op.name)

    def _infs_to_follow(self, op: Op, suspects: list[Origin]) -> list[Origin]:
        """Return the origins of the computed Infs that `op` reads, and may turn finite."""
        # The one is there to catch them, and the other is harm wherever it goes.
        if "nan_to_num" in op.name or self.gradient_overflow in suspects:
            return []
        return [origin for origin in suspects if origin.is_computed_inf]

    def _alternative_outputs(
        self, op: Op, outputs: list[Tensor], inputs: InputLabels, overflows: list[Origin]
    ) -> list[Tensor | None]:
        """Return what each output would be if no computed Inf had been infinite, where known."""
        infinities = {}
        for index, labels in inputs.items():
            if labels.origins.intersection(overflows):
                ids = _ids_of(op, index, labels)
                infinities[index] = torch.zeros_like(ids, dtype=torch.bool)
                for origin in overflows:
                    infinities[index] |= ids == origin.number
                del ids  # before the op runs again
        again = self.absorbed.rerun(op, infinities)
        if [values.shape for values in again] != [values.shape for values in outputs]:
            return [None] * len(outputs)
        return list(again)

    def _record_ids(
        self, call: _BadCall, values: Tensor, ids: Tensor, alternative: Tensor | None
    ) -> None:
        """Make the new origins that the `ids` from `_blame` call for, and store the result."""
        for origin in call.wrapped_numbers:
            ids.masked_fill_(ids == origin.number, OWN)

        joint = ids == JOINT
        if joint.any():
            ids.masked_fill_(joint, self._joint_origin(call, count_marked(values, joint)).number)

        # An Inf that has become NaN, as in `inf - inf`, gets a further link in its chain.
        is_nan = widened(values).isnan()
        for origin in most_suspect_first(self._origins.among(ids)):
            if origin.value != NAN and (turned := is_nan & (ids == origin.number)).any():
                ids.masked_fill_(turned, self._turned_nan(call, origin).number)

        own = ids == OWN
        if own.any():
            ids.masked_fill_(own, self._own_origin(call, values, own, alternative).number)
        self._origins.write(values, ids)

    # Making origins

    def _own_origin(
        self, call: _BadCall, values: Tensor, own: Tensor | None, alternative: Tensor | None
    ) -> Origin:
        """Return the origin of the elements that the op made bad by itself, as `log(-1)` does.

        `own` marks them, or is None if all bad `values` are the op's own.
        """
        op, location = call.op, call.location
        constants = op.bad_constants()
        # As in `x / loss.item()`, where the number left torch and has come back.
        if self.escaped and self.escaped.value in map(elements.kind_of, constants):
            return self.escaped

        counts = count_bad(values) if own is None else count_marked(values, own)
        value = worst_kind(counts)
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

        note = f"{counts.total():,} of {values.numel():,} values, {dtype_name(values.dtype)}"
        cause = call.absorbed_inf if _is_finite_at(alternative, values, own) else None
        if literal:
            return self._origins.add(
                location, value, suspicion, note=note, parent=cause, literal=True
            )

        if not op.targets:  # an in-place op has overwritten its input
            note += _input_ranges(op)
        evidence = cures.evidence_of(op, location, values, own)
        origin = self._origins.add(
            location, value, suspicion, note=note, parent=cause, cure=cures.suggest(evidence)
        )
        if location.phase == "optimizer" and evidence.overflows and not self.gradient_overflow:
            self.gradient_overflow = origin
        return origin

    def _add_absorbed(self, op: Op, number: float, parent: Origin) -> Origin:
        """Make the origin of the finite `number` that `op` made of the parent's Inf."""
        location = self._locator.locate(op.name)
        return self._origins.add(location, f"{number:.3g}", parent.suspicion, parent=parent)

    def _turned_nan(self, call: _BadCall, parent: Origin) -> Origin:
        """Return the origin of the NaN that the op made of the parent's Inf."""
        if parent.number in call.turned_nan:
            return call.turned_nan[parent.number]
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
        link = self._origins.add(call.location, NAN, suspicion, note=note, parent=parent, cure=cure)
        call.turned_nan[parent.number] = link
        return link

    def _joint_origin(self, call: _BadCall, counts: Counter[str]) -> Origin:
        """Return the origin of the elements that no suspect would have made bad alone."""
        first, second, *_ = call.suspects
        if not masks.empties_row(call.location, first):
            return first
        other_mask = second.root.location
        line = f"{Path(other_mask.filename).name}:{other_mask.lineno}"
        note = f"a row is fully masked, with the mask of {line}"
        value = worst_kind(counts)
        return self._origins.add(
            call.location,
            value,
            Suspicion.SHARED_MASK,
            note=note,
            parent=first,
            cure=cures.MASKED_ROW,
        )


def _suspects_in(inputs: InputLabels) -> list[Origin]:
    return most_suspect_first({origin for labels in inputs.values() for origin in labels.origins})


def _ids_of(op: Op, index: int, labels: Labels) -> Tensor:
    values = floats(op.input(index))
    assert values is not None  # or it would have no labels
    return labels.ids(values)


def _has_one_cause(call: _BadCall) -> bool:
    """Tell whether it makes no difference to the root which suspect an output is blamed on."""
    first, *others = call.suspects
    if call.wrapped_numbers or not call.op.can_rerun():
        return False
    return all((other.root, other.suspicion) == (first.root, first.suspicion) for other in others)


def _put_causal_masks_last(call: _BadCall, input_ids: InputIds) -> None:
    if len(call.suspects) > 1:  # a mask that is alone gets the blame, causal or not
        causal = [origin for origin in call.suspects if masks.is_causal(origin, input_ids)]
        call.causal_masks = causal
        call.suspects = sorted(call.suspects, key=lambda o: (o.suspicion, o in causal))


def _blame(call: _BadCall, outputs: list[Tensor], input_ids: InputIds) -> list[Tensor]:
    """Return, for each output, the number of the origin to blame for each bad element."""
    op, prime_suspect = call.op, call.suspects[0]
    bad = list(map(mark_bad, outputs))
    if not op.can_rerun():
        # We can only guess. A custom kernel that is given a mask is expected to cope with it, so a
        # fused attention that makes NaN of a -Inf mask is itself at fault.
        if prime_suspect.suspicion >= Suspicion.MASK:
            return _blame_all_on(OWN, bad)
    elif not _is_flooded(op, prime_suspect, input_ids):
        with contextlib.suppress(RuntimeError):  # the op may refuse the changed values
            return blame(op, bad, input_ids, call.suspects)
    return _blame_all_on(prime_suspect.number, bad)


def _is_finite_at(alternative: Tensor | None, values: Tensor, own: Tensor | None) -> bool:
    """Tell whether an absorbed Inf is the reason for every one of the op's own bad values."""
    if alternative is None:
        return False
    return not count_marked(alternative, mark_bad(values) if own is None else own)


def _blame_all_on(number: int, bad: list[Tensor]) -> list[Tensor]:
    """Return ids that hold `number` where the masks in `bad` are set, and 0 elsewhere."""
    return [mask.int().mul_(number) for mask in bad]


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


def _input_ranges(op: Op) -> str:
    """Return text such as ", from [-134, 134] and 2", or "" if the op read no floats."""
    ranges = []
    for tensor in op.tensors[:_MOST_INPUT_RANGES]:
        values = floats(tensor)
        if values is None:
            continue
        low, high = elements.value_range(values)
        if low == high:
            ranges.append(f"{low:.3g}")
        else:
            ranges.append(f"[{low:.3g}, {high:.3g}]")
    if not ranges:
        return ""
    return f", from {' and '.join(ranges)}"
