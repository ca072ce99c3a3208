"""The Keras callback that records every step.

Before each execution, the recorder asks the model's `StepFunction` for its quantities, and
afterwards it receives them in blocks. If it streams, it splits those into `Step`s at once.
Otherwise the blocks wait in a backlog, so that the host need not wait for the device.
"""

import functools
import itertools
import weakref
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

from ._backends import keras_private
from ._core.backlog import Backlog
from ._core.block import Block
from ._files.shards import OWN_KEYS, ShardWriter
from ._files.step import LAYERS, PER_EXAMPLE, Step
from ._files.writers import CsvWriter, PathLike, TensorBoardWriter, Writer, local_path
from ._keras import replicas, support
from ._keras.callback import CapturingCallback
from ._keras.quantities import reading
from ._keras.quantities.names import OF_OPTIMIZERS, SOURCES, Request
from ._keras.runners.base import Execution
from ._keras.step_function import Listener

# By the argument of `Recorder` that gives the path.
_WRITERS: dict[str, Callable[..., Writer]] = {
    "csv": CsvWriter,
    "tensorboard": TensorBoardWriter,
    "npz": ShardWriter,
}


class _History(dict[str, list[Any]]):
    """One phase's values: for each quantity, a list with an item per step. Pickles name this."""

    def __missing__(self, name: str) -> list[Any]:
        raise KeyError(f"{name!r} is not recorded in this phase, only {list(self)}")


class _Received(NamedTuple):
    """A block that may still be on the device, with what is needed to file its values."""

    phase: str
    block: Block
    names: Sequence[str]
    """The recorder's quantities that it has."""
    output_names: list[str]
    """The names of the model's outputs that have a loss, if "per_sample_loss" is recorded."""


class Recorder(CapturingCallback):
    """A Keras callback that records the named quantities at every step of `fit` and `evaluate`.

    It needs no wrapper and no `attach`, and leaves the model as it found it. The first run of a
    model with a given set of names compiles its step once more. A deep copy or a pickle has the
    steps so far, and no model.

    These quantities are of a whole step. The last four exist in training only.

    - `"loss"`: the step's own reduced loss, with sample weights, masks, loss weights and
      regularisers, and without loss scaling.
    - The name of any metric or tracker, such as `"accuracy"` or `"head_loss"`: its value on this
      batch alone. The metric runs a second time for that, so all its state must be in variables.
    - `"grad_norm"`: the L2 norm of all the gradients, unscaled, before clipping and accumulation.
    - `"layers"`: for each innermost layer that gets a gradient, by its path, a dict of `grad_norm`,
      `weight_norm` from before the step, and `update_ratio`. That is the norm of the change that
      the optimizer really made, over `weight_norm`. It is 0 in a step that only accumulates, and
      infinite for weights that start at zero. The step holds one more copy of the weights for it.
    - `"learning_rate"`: the rate that the step used, also under a schedule.
    - `"iteration"`: `optimizer.iterations` before the step. It counts on in a resumed run.

    These have an item for each example:

    - `"row"`: its position or id from `numbered`; None for validation data that is not numbered.
    - `"per_sample_loss"`: what the compiled loss's `call` returns, before weights and masks. With
      several outputs it is a dict by their names, with None for a loss that never uses its `call`.
    - `"mask"`: Keras's mask on the model's output, which is false at padding; or None.
    - `"y_pred"`: the model's output, in its own dtype.
    - `"x"`, `"y_true"` and `"sample_weight"`: the batch as Keras feeds it to the step, or None.
      Integer labels stay integers, which on JAX have 32 bits by default.

    A quantity that a step computes several times is a list, with one value for each time. CSV and
    TensorBoard get their mean. Paths are local and may start with `~`. Missing folders are made,
    and files are added to, never replaced.

    Args:
        *names: The quantities to record. The default is `"loss"`.
        on_step: A function that gets a `Step` for each step, after each execution. It may read and
            write the model, whose weights are those after the whole execution. A new learning rate
            or `model.stop_training` takes effect before the next.
        csv: A file for the quantities of a whole step, apart from `"layers"`.
        tensorboard: A folder for the quantities of a whole step. Needs the extra `tensorboard`.
        npz: A folder for everything, in shards that `read_shards` and `read_table` open.
        keep: Whether to keep the steps in `train` and `validation`. By default they are kept
            unless one of the four arguments above is given.

    Raises:
        ValueError: In the run, the step has no metric of a given name, `"row"` is asked of data
            that is not numbered, or the run is `predict`.
        RuntimeError: In the run, a custom step never computes a given quantity.
        FileExistsError: At the start of the run, `csv` is a file with other columns.

    Examples:
        >>> import keras, numpy as np
        >>> model = keras.Sequential([keras.layers.Dense(1, kernel_initializer="zeros")])
        >>> model.compile(loss="mse")
        >>> recorder = Recorder("loss")
        >>> x, y = np.ones((4, 1)), np.arange(4.0)
        >>> model.evaluate(x, y, batch_size=1, callbacks=[recorder], verbose=0)
        3.5
        >>> np.array(recorder.validation["loss"])
        array([0., 1., 4., 9.], dtype=float32)
    """

    _NOT_COPIED = ("_models", "_writers", "_backlog", "_layouts")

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
        self._scalars = [
            name for name in self._names["train"] if name not in (*PER_EXAMPLE, LAYERS)
        ]
        if on_step is not None and not callable(on_step):
            raise TypeError(f"on_step must be a function that takes a Step, got {on_step!r}")
        if not self._scalars and csv is not None:
            raise ValueError("csv takes only numbers of a whole step; record one, or use npz")
        if not self._scalars and LAYERS not in names and tensorboard is not None:
            raise ValueError(
                "tensorboard takes only numbers of a whole step; record one, or use npz"
            )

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

    def _start_without_model(self) -> None:
        super()._start_without_model()
        self._writers: list[Writer] = []
        self._backlog: Backlog[_Received] = Backlog(self._unpack)
        # The quantities that a block has, by its phase and the routes of its columns.
        self._layouts: dict[Any, Sequence[str]] = {}

    def __getstate__(self) -> dict[str, Any]:
        self._backlog.flush()
        return super().__getstate__()

    @property
    def train(self) -> Mapping[str, list[Any]]:
        """For each name, a list with one NumPy array, or nest of them, per training step.

        The lists grow over all the runs that the recorder is passed to. After an error in `fit`,
        they have every execution that finished, and perhaps the first steps of the one that failed.

        Raises:
            RuntimeError: The recorder streams its steps, and was not given `keep=True`.
        """
        return self._read("train")

    @property
    def validation(self) -> Mapping[str, list[Any]]:
        """The same for the steps of validation and of `evaluate`, which use no optimizer."""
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
        self._stop_listening()
        self._backlog.flush()
        self._close_writers()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    # What Keras calls

    def set_model(self, model: Any) -> None:
        """Check the model and the paths, at the start of each run."""
        super().set_model(model)
        self._layouts.clear()
        for writer in self._writers:
            writer.start()
        if self._paths and not self._writers:
            worker = replicas.worker_name(support.backend(), model)
            writers = []
            for argument, path in self._paths.items():
                writers.append(_WRITERS[argument](path, self._scalars, worker))
            self._writers = writers
            # If a run fails and nobody closes the recorder, write its last steps when it is freed.
            weakref.finalize(self, _flush_all, writers)

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        self._record("train", batch)

    def on_test_batch_begin(self, batch: int, logs: Any = None) -> None:
        self._record("test", batch)

    def on_predict_begin(self, logs: Any = None) -> None:
        raise ValueError("a Recorder records fit and evaluate; predict already returns its steps")

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._flush()

    def on_test_end(self, logs: Any = None) -> None:
        super().on_test_end(logs)
        self._flush()
        if self._epoch is None:  # an `evaluate` of its own, rather than the validation of a `fit`
            self._close_writers()

    def on_train_end(self, logs: Any = None) -> None:
        super().on_train_end(logs)
        self._close_writers()

    def _flush(self) -> None:
        self._backlog.flush()
        _flush_all(self._writers)

    def _close_writers(self) -> None:
        for writer in self._writers:
            writer.close()

    # From blocks to steps

    def _record(self, kind: str, first_batch: int) -> None:
        """Ask for the execution that is about to start at batch number `first_batch`."""
        listener = Listener(
            Request(frozenset(self._names[support.PHASE_OF_KIND[kind]])),
            functools.partial(self._receive, kind, first_batch),
            interrupted=self._flush,
            reads_at_once=self._streams,
            uses_model=self._on_step is not None,
        )
        self._listen(kind, listener)

    def _receive(self, kind: str, first_batch: int, execution: Execution) -> None:
        """Take the steps of one execution."""
        phase = support.PHASE_OF_KIND[kind]
        output_names = []
        if "per_sample_loss" in self._names[phase]:
            output_names = [each.name for each in keras_private.output_losses(self._models[kind])]

        received = []
        for block in execution.blocks:
            received.append(_Received(phase, block, self._names_in(block, phase), output_names))
        if self._streams:
            self._stream(received, first_batch)
        else:
            for item in received:
                self._backlog.add(item, item.block.nbytes)

    def _names_in(self, block: Block, phase: str) -> Sequence[str]:
        """Return the quantities to take from a block, or refuse a step that lacks one."""
        layout = (phase, *[column.route for column in block.columns])
        if layout not in self._layouts:
            names = []
            for name in self._names[phase]:
                is_validation = phase != "train" and self._epoch is not None
                if reading.is_present(name, block) or (name == "row" and is_validation):
                    names.append(name)
                # A tracker may belong to the training step alone, where its name was checked.
                elif name in SOURCES or not is_validation:
                    raise _missing(name, block, phase)
            self._layouts[layout] = names
        return self._layouts[layout]

    def _stream(self, received: list[_Received], first_batch: int) -> None:
        """Hand each step of one execution to the files, and then to `on_step`, which may raise."""
        blocks: list[list[Step]] = []
        batch = first_batch
        for item in received:
            phase, count = item.phase, item.block.steps
            values = reading.dict_per_step(self._unpack(item), count)
            phases, epochs = itertools.repeat(phase), itertools.repeat(self._epoch)
            batches, numbers = itertools.count(batch), itertools.count(self._counts[phase])
            blocks.append(list(map(Step, phases, epochs, batches, numbers, values)))
            batch += count
            self._counts[phase] += count

        for writer in self._writers:
            writer.write_blocks(blocks)
        if self._on_step is not None:
            for step in itertools.chain.from_iterable(blocks):
                self._on_step(step)

    def _unpack(self, received: _Received) -> dict[str, list[Any]]:
        """Return each quantity's value in each step of a block, and keep them if asked to."""
        values_by_name = {}
        for name in received.names:
            values_by_name[name] = reading.values_of(name, received.block, received.output_names)
        if self._keep:  # only now, so that an interrupt leaves no name ahead of the others
            for name, by_step in values_by_name.items():
                self._history[received.phase][name].extend(by_step)
        return values_by_name


def _names_by_phase(names: Sequence[str]) -> dict[str, tuple[str, ...]]:
    """Check the user's names, and return those that each phase has, without repeats."""
    for name in names:
        if not isinstance(name, str) or not name or name in OWN_KEYS:
            raise ValueError(
                f"cannot record {name!r}; pass any of {', '.join(SOURCES)}, or the name of a "
                f"metric that is none of {', '.join(OWN_KEYS)}"
            )
    train = tuple(dict.fromkeys(names or ["loss"]))
    validation = tuple(name for name in train if name not in OF_OPTIMIZERS)
    return {"train": train, "validation": validation}


def _missing(name: str, block: Block, phase: str) -> Exception:
    """Return the error for a quantity that the step of this phase does not have."""
    if name == "row":
        return ValueError("cannot record 'row': the data has no rows; pass numbered(x) for x")
    if name in SOURCES:
        return RuntimeError(
            f"cannot record {name!r}: the model's {phase} step never calls {SOURCES[name]}. Call "
            "that, record the name of a tracker, or send the value to an OutfeedQueue"
        )
    return ValueError(
        f"cannot record {name!r}: the model's {phase} step updates no such metric with its state "
        f"in variables. It has {reading.metric_names(block)}; or pass any of {', '.join(SOURCES)}"
    )


def _flush_all(writers: Sequence[Writer]) -> None:
    for writer in writers:
        writer.flush()
