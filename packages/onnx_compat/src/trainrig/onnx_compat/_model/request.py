"""What the user says about a model's inputs, and the source and trace that follow from it."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from .serving import (
    checked_axes,
    with_any_sizes,
    with_channels_first,
    with_dynamic_axes,
    with_state,
)
from .source import Source, resolve
from .tracing import Trace


@dataclass(frozen=True, kw_only=True)
class Request:
    """These are the arguments of `export` of the same names."""

    sample_inputs: Any = None
    input_signature: Any = None
    channels_first: bool = False
    dynamic_axes: Mapping[str, Mapping[int, str | None]] = field(default_factory=dict)

    def source_for(self, model: Any) -> Source:
        source = resolve(
            model,
            self.sample_inputs,
            self.input_signature,
            may_be_channels_first=self.channels_first,
        )
        if self.channels_first:
            source = with_channels_first(source)
        source = with_dynamic_axes(source, self.dynamic_axes)
        if source.layers and (self.dynamic_axes or self.input_signature is not None):
            source = with_any_sizes(source)
        return with_state(source)

    def with_axis_names(self, source: Source, trace: Trace) -> Trace:
        """Give a trace the user's names for axes, or raise ValueError if they cannot be right."""
        specs = {spec.name: spec for spec in (*trace.inputs, *trace.outputs)}
        names = {}
        for name, axes in self.dynamic_axes.items():
            if name not in specs:
                raise ValueError(
                    f"dynamic_axes names {name!r}, but the inputs are {trace.input_names} and the "
                    f"outputs {trace.output_names}"
                )
            labels = checked_axes(specs[name], axes)
            for axis in labels:  # Those of the inputs are free by now.
                if (size := specs[name].shape[axis]) is not None:
                    raise ValueError(
                        f"dynamic_axes names axis {axis} of the output {name!r}, whose size is "
                        f"always {size} in this model; leave that out of dynamic_axes"
                    )
            names[name] = {axis: label for axis, label in labels.items() if label}

        sizes: dict[str, int] = {}
        for spec, sample in zip(source.inputs, source.samples or (), strict=False):
            for axis, label in names.get(spec.name, {}).items():
                if sizes.setdefault(label, sample.shape[axis]) != sample.shape[axis]:
                    raise ValueError(
                        f"dynamic_axes calls several axes {label!r}, but in the samples their "
                        f"sizes are {sizes[label]} and {sample.shape[axis]}"
                    )
        return dataclasses.replace(trace, axis_names=names)
