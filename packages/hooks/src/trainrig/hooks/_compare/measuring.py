"""Each layer's total and own error, from one pass of the reference and two of the candidate."""

from dataclasses import dataclass

import torch

from .pairing import ModelCall, Pair
from .passes import MeasuringPass, RecordingPass


@dataclass(frozen=True)
class Measurements:
    """The errors by module name, and what else the passes showed."""

    # The layers that can be compared, in the order that they finished. "" is always among them.
    names: list[str]
    pairs: list[Pair]  # of those layers
    # The paired modules that ran and cannot be compared.
    mismatched: set[str]
    total_errors: dict[str, float]
    own_errors: dict[str, float]
    coarsest: torch.dtype
    record: RecordingPass
    ordinary: MeasuringPass  # of the candidate


def measure(reference: ModelCall, candidate: ModelCall, pairs: list[Pair]) -> Measurements:
    """Record the reference. Then run the candidate as it is, and again with each layer fed."""
    record = RecordingPass([pair.reference for pair in pairs])
    record.run(reference)

    ordinary = MeasuringPass([pair.candidate for pair in pairs], record)
    ordinary.run(candidate)
    if "" not in ordinary.compared:
        raise ValueError(
            "the two models' outputs have no tensor of the same place and shape; wrap one "
            "of them so that it returns what the other does"
        )

    comparable = _comparable_names(record, ordinary)
    comparable_pairs = [pair for pair in pairs if pair.name in comparable]
    coarsest = _coarsest(ordinary.dtypes)
    fed = MeasuringPass([pair.candidate for pair in comparable_pairs], record, feed_as=coarsest)
    fed.run(candidate)

    finished = dict.fromkeys(call.name for call in record.outputs)
    ran = set(record.calls) | set(ordinary.calls)
    return Measurements(
        names=[name for name in finished if name in comparable],
        pairs=comparable_pairs,
        mismatched=ran - comparable,
        total_errors=ordinary.errors,
        own_errors=fed.errors,
        coarsest=coarsest,
        record=record,
        ordinary=ordinary,
    )


def _comparable_names(record: RecordingPass, ordinary: MeasuringPass) -> set[str]:
    """Return the modules whose calls correspond one to one, with outputs of the same shapes."""
    names = {""}
    for name in ordinary.compared - ordinary.reshaped:
        # If one model calls a layer per batch and the other per row, their first calls differ.
        if ordinary.calls[name] == record.calls[name]:
            names.add(name)
    return names


def _coarsest(dtypes: set[torch.dtype]) -> torch.dtype:
    float_types = [dtype for dtype in dtypes if dtype.is_floating_point]
    return max(float_types, key=lambda dtype: torch.finfo(dtype).eps, default=torch.float32)
