"""What the host does while a loop runs, as both the budget and the findings see it.

A *sync* is a read of a value, or a plain wait. Work is *queued* where a call returns before it is
done: on any accelerator, and in JAX on a CPU. On a CPU, torch and TensorFlow have no queue.
"""

import re
from functools import cached_property

import numpy as np

from .. import _labels
from .._model import event_names
from .._model.columns import Array
from .._model.intervals import Intervals
from .._model.table import EventTable, Kind
from .pacing import paced
from .steps import DERIVED_LINE, Steps, whole_trace

# A shorter gap between ops is the cost of getting from one to the next. A longer one is a stall.
LONG_GAP_US = 500.0

_NOT_JAX = rf"{event_names.TORCH_OP}|{re.escape(_labels.READ)}\.numpy"


class Host:
    """The host's side of one loop. Properties are masks of events, or `Intervals` if in -ing.

    `spans` are the steps as the host ran them, and `steps` the same at the device's pace. If the
    trace has none, `has_steps` is false, and one step stands for all of it.
    """

    def __init__(self, table: EventTable, loop: Steps) -> None:
        self.table = table
        self.has_steps = len(loop) > 0
        self.spans = loop if self.has_steps else whole_trace(table)
        self.steps = paced(table, loop) if self.has_steps else self.spans

    @property
    def runs_ahead(self) -> bool:
        """Whether the steps' spans end well before their work."""
        return self.steps is not self.spans

    @cached_property
    def queued(self) -> bool:
        """Whether work runs behind the host's calls."""
        table = self.table
        if not table.on_cpu:
            return bool(table.devices)
        return bool(table.named(event_names.JAX_CALL).any())

    @cached_property
    def loop(self) -> Array:
        """The events on the threads that drive the device."""
        table = self.table
        if not self.has_steps:
            return table.where_track(
                lambda track: not (track.accelerator or track.thread.startswith("tf_"))
            )
        if table.track_of(self.spans.rows[0]).thread == DERIVED_LINE:  # the steps are on no thread
            drivers = np.flatnonzero(table.of_kind(Kind.CALL, Kind.ANNOTATION))
        else:
            # On a GPU, torch runs the backward pass on a thread of its own.
            drivers = np.append(self.spans.rows, table.rows_named(event_names.TORCH_ANY_BACKWARD))
        return table.on_tracks_of(drivers)

    @cached_property
    def framework(self) -> Array:
        """The frameworks' own events on the loop's threads."""
        kinds = Kind.RUNTIME, Kind.CALL, Kind.COMPILE, Kind.READ, Kind.WAIT
        events: Array = self.loop & self.table.of_kind(*kinds)
        return events

    @cached_property
    def loaders(self) -> Array:
        """The frameworks' data loaders, and annotations named as one that run no model."""
        table = self.table
        loaders = table.named(event_names.INPUT)
        named = table.of_kind(Kind.ANNOTATION) & self.loop
        if named.any():
            rows = np.flatnonzero(named & table.where_name(event_names.is_input_name))
            model = table.of_kind(Kind.CALL) & ~table.where_name(event_names.is_eager_call)
            model |= table.named(event_names.MODEL_OP)
            in_model = table.cover(model & self.loop).within(table.start[rows], table.end[rows])
            loaders[rows[in_model == 0]] = True
        return loaders

    @cached_property
    def syncs(self) -> Array:
        """The loop's reads of results and its waits for them, nested ones included."""
        table = self.table
        if not self.queued:  # then there is nothing to wait for, and only reads are of interest
            syncs = table.of_kind(Kind.READ) | table.named(event_names.TORCH_TO_NUMPY)
            if not table.devices:
                syncs |= table.of_kind(Kind.WAIT)
        else:
            syncs = table.of_kind(Kind.READ, Kind.WAIT)
            if table.on_cpu:
                syncs &= ~table.named(_NOT_JAX)  # beside JAX, the others only load its data
        syncs &= self.loop
        _drop_reads_of_host_tensors(table, syncs)
        return syncs

    @cached_property
    def compiling(self) -> Intervals:
        """The time in which any thread compiles."""
        return self.table.cover(self.table.of_kind(Kind.COMPILE))

    @cached_property
    def loading(self) -> Intervals:
        """The time in `loaders`."""
        return self.table.cover(self.loaders)

    @cached_property
    def syncing(self) -> Intervals:
        """The time in `syncs`."""
        return self.table.cover(self.syncs)

    @cached_property
    def copying(self) -> Intervals:
        """The time in which the loop stages a copy."""
        return self.table.cover(self.table.named(event_names.COPY_CALL) & self.loop & ~self.syncs)

    @cached_property
    def dispatching(self) -> Intervals:
        """The time in `calls`."""
        return self.table.cover(self.calls)

    @cached_property
    def calls(self) -> Array:
        """The calls of compiled functions, the launches, and the ops that launch."""
        table = self.table
        calls = table.of_kind(Kind.CALL) | table.named(event_names.TENSORFLOW_EAGER_CALL)
        launches = table.named(event_names.KERNEL_LAUNCH)
        if not table.on_cpu:
            linked = table.launches(table.op_rows)
            launches[linked[linked >= 0]] = True
            launches &= ~self.syncs
        if launches.any():
            ops = table.enclosing(table.named(event_names.TORCH_OP), among=launches)[launches]
            calls[ops[ops >= 0]] = True
        calls |= launches
        return calls


def _drop_reads_of_host_tensors(table: EventTable, syncs: Array) -> None:
    """Reading a torch tensor that is on the host, such as Adam's step count, waits for nothing."""
    torch_reads = syncs & table.named(event_names.TORCH_OP)
    if not torch_reads.any():
        return
    if table.on_cpu:
        # Every tensor is on the host here, so leave out the reads that torch makes for itself.
        internal = table.is_op() | table.named(event_names.TORCH_OPTIMIZER)
        internal |= table.named(event_names.INPUT)
        syncs &= ~(torch_reads & table.inside(internal, among=torch_reads))
    else:
        # A read from the device has the driver's own wait inside it.
        waits = table.cover(syncs & ~torch_reads)
        syncs[torch_reads] = waits.within(table.start[torch_reads], table.end[torch_reads]) > 0
