"""The Keras callback that records every step.

Before each execution, the recorder asks the model's `StepFunction` for its quantities, and
afterwards it receives them in blocks. If it streams, it splits those into `Step`s at once.
Otherwise the blocks wait in a backlog, so that the host need not wait for the device.
"""

import functools
import weakref
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

from ._backends import keras_private
from ._core import arrays, tree
from ._core.backlog import Backlog
from ._core.block import Block, Column
from ._files.shards import ShardWriter
from ._files.step import Step
from ._files.writers import CsvWriter, PathLike, TensorBoardWriter, Writer, local_path
from ._keras import replicas, support
from ._keras.quantities import SCALARS, SINKS, SOURCES
from ._keras.step_function import Listener, StepFunction

keras = support.load()

# By the argument of `Recorder` that gives the path.
_WRITERS: dict[str, Callable[..., Writer]] = {
    "csv": CsvWriter,
    "tensorboard": TensorBoardWriter,
    "npz": ShardWriter,
}
# The attributes that tie a recorder to a model and to open files. A copy starts without them.
_NOT_COPIED = ("_target", "_writers", "_backlog")


class _History(dict[str, list[Any]]):
    """One phase's values: for each quantity, a list with an item per step. Pickles name this."""

    def __missing__(self, name: str) -> list[Any]:
        raise KeyError(f"{name!r} is not recorded in this phase, only {list(self)}")


class _Received(NamedTuple):
    """A block that may still be on the device, with what is needed to file its values."""

    phase: str
    block: Block
    output_names: list[str]
    """The names of the model's outputs that have a loss, if "per_sample_loss" is recorded."""


class Recorder(keras.callbacks.Callback):  # type: ignore[name-defined, misc]
    """Records the named quantities at every step of `fit` and `evaluate`.

    The names are `"loss"` (the default), `"per_sample_loss"`, `"grad_norm"`, `"x"`, `"y_true"`,
    `"y_pred"` and `"sample_weight"`. They are kept in `train` and `validation`, unless they are
    streamed: to `on_step`, which takes a `Step`; the scalars to the file `csv` or the folder
    `tensorboard`; or everything to shards in the folder `npz`. `keep=True` does both.

    >>> import numpy as np
    >>> model = keras.Sequential([keras.layers.Dense(1, kernel_initializer="zeros")])
    >>> model.compile(loss="mse")
    >>> recorder = Recorder("loss")
    >>> x, y = np.ones((4, 1)), np.arange(4.0)
    >>> model.evaluate(x, y, batch_size=1, callbacks=[recorder], verbose=0)
    3.5
    >>> np.array(recorder.validation["loss"])
    array([0., 1., 4., 9.], dtype=float32)
    """

    def __init__(
        self,
        *names: str,
        on_step: Callable[[Step], object] | None = None,
        csv: PathLike | None = None,
        tensorboard: PathLike | None = None,
        npz: PathLike | None = None,
        keep: bool | None = None,
    ) -> None:
        # Users' pickles hold the attributes that are set here, so their names must not change.
        super().__init__()
        self._names = _names_by_phase(names)
        self._scalars = [name for name in self._names["train"] if name in SCALARS]
        if on_step is not None and not callable(on_step):
            raise TypeError(f"on_step must be a function that takes a Step, got {on_step!r}")
        if not self._scalars and (csv is not None or tensorboard is not None):
            raise ValueError(f"csv and tensorboard take only {SCALARS}; record one, or use npz")

        self._on_step = on_step
        self._paths: dict[str, Path] = {}
        for argument, path in (("csv", csv), ("tensorboard", tensorboard), ("npz", npz)):
            if path is not None:
                self._paths[argument] = local_path(argument, path)
        self._streams = on_step is not None or bool(self._paths)
        if keep is None:
            keep = not self._streams
        if not (keep or self._streams):
            raise ValueError("keep=False would discard every step; pass on_step or a file too")
        self._keep = keep

        self._history: dict[str, _History] = {}
        for phase, recorded in self._names.items():
            self._history[phase] = _History({name: [] for name in recorded})
        self._counts = dict.fromkeys(self._names, 0)  # the steps streamed so far, by phase
        self._epoch: int | None = None  # None outside `fit`
        self._start_without_model()

    def _start_without_model(self) -> None:
        super().set_model(None)
        # The model. On JAX, each use of `self.model` copies the whole state into the variables.
        self._target: Any = None
        self._writers: list[Writer] = []
        self._backlog: Backlog[_Received] = Backlog(self._unpack)

    def __getstate__(self) -> dict[str, Any]:
        # Tuners and scikit-learn's clone copy their callbacks, for use with another model.
        self._backlog.flush()
        twin = object.__new__(type(self))
        twin.__dict__.update(self.__dict__)
        keras.callbacks.Callback.set_model(twin, None)  # Keras knows where it keeps the model
        state = dict(twin.__dict__)
        for name in _NOT_COPIED:
            del state[name]
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self._start_without_model()

    @property
    def train(self) -> Mapping[str, list[Any]]:
        """For each name, a list with one NumPy array, or nest of them, per training step."""
        return self._read("train")

    @property
    def validation(self) -> Mapping[str, list[Any]]:
        """The same for the steps of validation and of `evaluate`, which have no `grad_norm`."""
        return self._read("validation")

    def _read(self, phase: str) -> Mapping[str, list[Any]]:
        if not self._keep:
            raise RuntimeError("this recorder streams its steps and keeps none; pass keep=True")
        self._backlog.flush()
        return self._history[phase]

    def close(self) -> None:
        """Write the steps that are held back, close the files, and leave the model as it was.

        A run that ends normally does all this itself, but Keras tells a callback nothing of an
        exception. The recorder keeps its steps, and can be passed to another run.
        """
        if self._target is not None:
            for kind in ("train", "test"):
                function = StepFunction.installed(self._target, kind)
                if function is not None:
                    function.stop_listening(self)
        self._backlog.flush()
        self._close_writers()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    # What Keras calls

    def set_model(self, model: Any) -> None:
        """Check the model and the paths, at the start of each run."""
        support.check_model(model, tool="Recorder")
        super().set_model(model)
        self._target = model
        self._epoch = None
        if self._paths and not self._writers:
            worker = replicas.worker_name(support.backend(), model)
            writers = []
            for argument, path in self._paths.items():
                writers.append(_WRITERS[argument](path, self._scalars, worker))
            self._writers = writers
            # If a run fails and nobody closes the recorder, write its last steps when it is freed.
            weakref.finalize(self, _flush_all, writers)

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._epoch = epoch

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        self._listen("train", batch)

    def on_test_batch_begin(self, batch: int, logs: Any = None) -> None:
        self._listen("test", batch)

    def on_predict_begin(self, logs: Any = None) -> None:
        raise ValueError("a Recorder records fit and evaluate; predict already returns its steps")

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._flush()

    def on_test_end(self, logs: Any = None) -> None:
        self._flush()
        if self._epoch is None:  # an `evaluate` of its own, rather than the validation of a `fit`
            self._close_writers()

    def on_train_end(self, logs: Any = None) -> None:
        self._close_writers()

    def _flush(self) -> None:
        self._backlog.flush()
        _flush_all(self._writers)

    def _close_writers(self) -> None:
        for writer in self._writers:
            writer.close()

    # From blocks to steps

    def _listen(self, kind: str, first_batch: int) -> None:
        """Ask for the execution that is about to start at batch number `first_batch`."""
        phase = support.PHASE_OF_KIND[kind]
        receive = functools.partial(self._receive, phase, first_batch)
        listener = Listener(self._names[phase], receive, interrupted=self._flush)
        StepFunction.install(self._target, kind).listen_once(self, listener)

    def _receive(self, phase: str, first_batch: int, blocks: list[Block]) -> None:
        """Take the steps of one execution."""
        names = self._names[phase]
        for block in blocks:
            _check_all_present(names, block, phase)
        output_names = []
        if "per_sample_loss" in names:
            output_names = [output.name for output in keras_private.output_losses(self._target)]

        received = [_Received(phase, block, output_names) for block in blocks]
        if self._streams:
            self._stream(received, first_batch)
        else:
            for item in received:
                self._backlog.add(item, item.block.nbytes)

    def _stream(self, received: list[_Received], first_batch: int) -> None:
        """Hand each step of one execution to the files, and then to `on_step`, which may raise."""
        steps: list[Step] = []
        for item in received:
            phase = item.phase
            values_by_name = self._unpack(item)
            for index in range(item.block.steps):
                values = {name: by_step[index] for name, by_step in values_by_name.items()}
                batch = first_batch + len(steps)
                steps.append(Step(phase, self._epoch, batch, self._counts[phase], values))
                self._counts[phase] += 1

        for writer in self._writers:
            writer.write(steps)
        if self._on_step is not None:
            for step in steps:
                self._on_step(step)

    def _unpack(self, received: _Received) -> dict[str, list[Any]]:
        """Return each quantity's value in each step of a block, and keep them if asked to."""
        values_by_name = {}
        for name in self._names[received.phase]:
            values_by_name[name] = _values_of(name, received)
        if self._keep:  # only now, so that an interrupt leaves no name ahead of the others
            for name, by_step in values_by_name.items():
                self._history[received.phase][name].extend(by_step)
        return values_by_name


def _names_by_phase(names: Sequence[str]) -> dict[str, tuple[str, ...]]:
    """Check the user's names, and return those that each phase has, without repeats."""
    for name in names:
        if not isinstance(name, str) or name not in SOURCES:
            raise ValueError(f"cannot record {name!r}; pass any of {', '.join(SOURCES)}")
    train = tuple(dict.fromkeys(names or ["loss"]))
    validation = tuple(name for name in train if name != "grad_norm")
    return {"train": train, "validation": validation}


def _check_all_present(names: Sequence[str], block: Block, phase: str) -> None:
    """Refuse a custom step that never calls the method from which a quantity is taken."""
    present = {column.route.sink for column in block.columns}
    for name in names:
        if SINKS[name] not in present:
            raise RuntimeError(
                f"cannot record {name!r}: the model's {phase} step never calls "
                f"{SOURCES[name]}. Call that, or send the value to an OutfeedQueue"
            )


def _values_of(name: str, received: _Received) -> list[Any]:
    """Return one quantity's value in each step of a block.

    A step that computes it more than once has a list of values. If those are the per-sample losses
    of the model's outputs, one each, it has a dict by output name instead.
    """
    steps_by_call = []
    for column in received.block.columns:
        if column.route.sink is SINKS[name]:
            steps_by_call.append(_per_step(column, received.block.steps))
    if len(steps_by_call) == 1:
        return steps_by_call[0]

    calls_by_step = zip(*steps_by_call, strict=True)
    outputs = received.output_names
    one_call_per_output = len(steps_by_call) == len(outputs) == len(set(outputs))
    if name == "per_sample_loss" and one_call_per_output:
        return [dict(zip(outputs, calls, strict=True)) for calls in calls_by_step]
    return list(map(list, calls_by_step))


def _per_step(column: Column, steps: int) -> list[Any]:
    """Fetch a column, and return each step's value for the whole batch, nested as it was sent."""
    same_on_all_replicas = column.route.sink.key in SCALARS
    steps_by_leaf = []
    for shards in zip(*arrays.fetch(column.replicas), strict=True):
        stacked = shards[0] if same_on_all_replicas else arrays.whole_batches(shards)
        steps_by_leaf.append(arrays.unstack(stacked))

    spec = column.route.spec
    if spec == tree.LEAF:  # the usual case, with nothing to nest
        return steps_by_leaf[0]
    values = []
    for step in range(steps):
        values.append(tree.unflatten(spec, [by_step[step] for by_step in steps_by_leaf]))
    return values


def _flush_all(writers: Sequence[Writer]) -> None:
    for writer in writers:
        writer.flush()
