"""The Keras callback that records every step."""

import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from . import _keras, _keras_private, _paths, _replicas, _tree
from ._backlog import Backlog
from ._block import Block, Column, unstack, whole_batches
from ._paths import PathLike
from ._shards import ShardWriter
from ._step import Step
from ._taps import SCALARS, SOURCES
from ._transport import Listener, Transport
from ._writers import CsvWriter, TensorBoardWriter, Writer

keras = _keras.load()
_WRITERS: dict[str, Callable[..., Writer]] = {
    "csv": CsvWriter,
    "tensorboard": TensorBoardWriter,
    "npz": ShardWriter,
}


class _History(dict[str, list[Any]]):
    def __missing__(self, name: str) -> list[Any]:
        raise KeyError(f"{name!r} is not recorded in this phase, only {list(self)}")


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
        super().__init__()
        for name in names:
            if not isinstance(name, str) or name not in SOURCES:
                raise ValueError(f"cannot record {name!r}; pass any of {', '.join(SOURCES)}")
        train = tuple(dict.fromkeys(names or ["loss"]))
        self._names = {"train": train, "validation": tuple(n for n in train if n != "grad_norm")}
        self._scalars = [name for name in train if name in SCALARS]
        if on_step is not None and not callable(on_step):
            raise TypeError(f"on_step must be a function that takes a Step, got {on_step!r}")
        if not self._scalars and (csv is not None or tensorboard is not None):
            raise ValueError(f"csv and tensorboard take only {SCALARS}; record one, or use npz")
        self._on_step = on_step
        paths = {"csv": csv, "tensorboard": tensorboard, "npz": npz}
        self._paths = {key: _paths.local(key, p) for key, p in paths.items() if p is not None}
        self._streams = on_step is not None or bool(self._paths)
        self._keep = not self._streams if keep is None else keep
        if not (self._keep or self._streams):
            raise ValueError("keep=False would discard every step; pass on_step or a file too")

        self._history = {p: _History({n: [] for n in self._names[p]}) for p in self._names}
        self._counts = dict.fromkeys(self._names, 0)
        self._epoch: int | None = None
        self._start_unbound()

    def _start_unbound(self) -> None:
        super().set_model(None)
        self._target: Any = None
        self._writers: list[Writer] = []
        self._backlog: Backlog[tuple[str, Block, list[str]]] = Backlog(lambda x: self._take(*x))

    def __getstate__(self) -> dict[str, Any]:
        # Tuners and scikit-learn's clone copy their callbacks, for use with another model.
        self._backlog.clear()
        bound = (_keras_private.CALLBACK_MODEL, "_target", "_writers", "_backlog")
        return {name: value for name, value in vars(self).items() if name not in bound}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self._start_unbound()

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
        self._backlog.clear()
        return self._history[phase]

    def set_model(self, model: Any) -> None:
        _keras.check_model(model)
        super().set_model(model)
        # On JAX, each use of `self.model` copies the whole state back into the variables.
        self._target = model
        self._epoch = None
        if self._paths and not self._writers:
            worker = _replicas.worker_name(_keras.backend(), model)
            self._writers = [
                _WRITERS[key](path, self._scalars, worker) for key, path in self._paths.items()
            ]
            weakref.finalize(self, _flush, self._writers)

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._epoch = epoch

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        self._listen("train", batch)

    def on_test_batch_begin(self, batch: int, logs: Any = None) -> None:
        self._listen("test", batch)

    def on_predict_begin(self, logs: Any = None) -> None:
        raise ValueError("a Recorder records fit and evaluate; predict already returns its steps")

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._settle()

    def on_test_end(self, logs: Any = None) -> None:
        self._settle()
        if self._epoch is None:
            self._close()

    def on_train_end(self, logs: Any = None) -> None:
        self._close()

    def _close(self) -> None:
        for writer in self._writers:
            writer.close()

    def _settle(self) -> None:
        self._backlog.clear()
        _flush(self._writers)

    def _listen(self, kind: str, batch: int) -> None:
        phase = _keras.KINDS[kind]
        listener = Listener(
            self._names[phase], lambda blocks: self._receive(phase, batch, blocks), self._settle
        )
        Transport.install(self._target, kind).listen_once(self, listener)

    def _receive(self, phase: str, batch: int, blocks: list[Block]) -> None:
        for block in blocks:
            found = {column.route.sink for column in block.columns}
            for name in self._names[phase]:
                if name not in found:
                    raise RuntimeError(
                        f"cannot record {name!r}: the model's {phase} step never calls "
                        f"{SOURCES[name]}. Call that, or send the value to an OutfeedQueue"
                    )
        outputs = [name for name, _ in _keras_private.output_losses(self._target)]
        if not self._streams:
            for block in blocks:
                self._backlog.add((phase, block, outputs), sum(c.nbytes for c in block.columns))
            return
        steps: list[Step] = []
        for block in blocks:
            values = self._take(phase, block, outputs)
            for i in range(block.steps):
                step = {name: column[i] for name, column in values.items()}
                steps.append(
                    Step(phase, self._epoch, batch + len(steps), self._counts[phase], step)
                )
                self._counts[phase] += 1
        for writer in self._writers:
            writer.write(steps)
        if self._on_step is not None:
            for one in steps:
                self._on_step(one)

    def _take(self, phase: str, block: Block, outputs: list[str]) -> dict[str, list[Any]]:
        """Return each quantity's value in each step of a block, and keep them if asked to."""
        values = {}
        for name in self._names[phase]:
            calls = [_per_step(c, block.steps) for c in block.columns if c.route.sink == name]
            if len(calls) == 1:
                values[name] = calls[0]
            elif name == "per_sample_loss" and len(calls) == len(set(outputs)) == len(outputs):
                rows = zip(*calls, strict=True)
                values[name] = [dict(zip(outputs, row, strict=True)) for row in rows]
            else:
                values[name] = [list(row) for row in zip(*calls, strict=True)]
        if self._keep:  # only now, so that an interrupt leaves no name ahead of the others
            for name, steps in values.items():
                self._history[phase][name].extend(steps)
        return values


def _per_step(column: Column, steps: int) -> list[Any]:
    shared = column.route.sink in SCALARS
    leaves = [
        unstack(shards[0] if shared else whole_batches(shards))
        for shards in zip(*column.fetch(), strict=True)
    ]
    if column.route.spec == _tree.LEAF:
        return leaves[0]
    return [_tree.unflatten(column.route.spec, (x[i] for x in leaves)) for i in range(steps)]


def _flush(writers: Sequence[Writer]) -> None:
    for writer in writers:
        writer.flush()
