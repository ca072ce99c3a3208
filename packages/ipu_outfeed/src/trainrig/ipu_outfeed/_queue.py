"""`OutfeedQueue`: checks the user's arguments, and joins `dispatch` to a `Buffer`."""

import enum
import numbers
from collections.abc import Callable, Iterator
from typing import Any, Literal, NoReturn, Self

from ._backends import dispatch
from ._backends.keras_private import building_symbolically
from ._backends.tensorflow.private import no_autograph
from ._core import delivery, extras
from ._core.buffer import Buffer

# Pickles from release 0.1.0 look for the error in this module.
from ._core.buffer import OutfeedFullError as OutfeedFullError
from ._core.routes import QueueSink

Phase = Literal["train", "validation", "predict"]
PHASES = ("train", "validation", "predict")

# The bounds of `device_bytes`; the upper one is exclusive.
_MIN_DEVICE_BYTES = 1 << 10
_MAX_DEVICE_BYTES = 1 << 31


class OutfeedMode(enum.Enum):
    """Whether a queue keeps every entry or only the latest."""

    ALL = "all"
    """Every entry is kept until it is dequeued."""
    LAST = "get_last"
    """Only the latest entry is kept."""


class OutfeedQueue:
    """Carries tensors from a compiled computation to the host, each one once and in order.

    Any thread may enqueue or read while another trains. For the sake of that order, a JAX function
    that enqueues returns only once it has finished, in every thread but the main one. A queue
    cannot be pickled or copied.

    Args:
        outfeed_mode: An `OutfeedMode`, `"all"`, `"last"`, or Graphcore's own `IPUOutfeedMode`.
            The default is to keep all entries.
        max_bytes: The bound on the host's memory. Each array counts as its size plus 256 bytes.
        when_full: What happens at a limit. `"error"` raises `OutfeedFullError`, and
            `"drop_oldest"` warns once and counts in `dropped`.
        device_bytes: The size of the buffer that TensorFlow's XLA needs without `attach`, or in a
            loop or branch within the step. It must hold what is enqueued between two reads, at
            four bytes or more for each element.
        return_tensors: `"np"` for NumPy arrays, or `"tf"` for `tf.Tensor`s, as from Graphcore's
            queue.

    Examples:
        >>> queue = OutfeedQueue()
        >>> for step in range(3):
        ...     queue.enqueue({"loss": 0.5**step})
        >>> queue.dequeue()
        {'loss': array([1.  , 0.5 , 0.25])}
    """

    def __init__(
        self,
        outfeed_mode: OutfeedMode | str | None = None,
        *,
        max_bytes: int = 1 << 30,
        when_full: Literal["error", "drop_oldest"] = "error",
        device_bytes: int = 32 << 20,
        return_tensors: Literal["np", "tf"] = "np",
    ) -> None:
        mode = _parse_mode(outfeed_mode)
        if when_full not in ("error", "drop_oldest"):
            raise ValueError(f"when_full must be 'error' or 'drop_oldest', got {when_full!r}")
        _check_sizes(max_bytes, device_bytes)
        self._convert = _converter(return_tensors)
        self._buffer = Buffer(
            last_only=mode is OutfeedMode.LAST,
            drop_oldest=when_full == "drop_oldest",
            max_bytes=max_bytes,
            device_bytes=int(device_bytes),
        )
        self._sink = QueueSink(self._buffer)

    @property
    def enqueued(self) -> bool:
        """Whether `enqueue` was ever called or traced. It does not say that data is waiting."""
        return self._buffer.spec is not None

    @property
    def dropped(self) -> int:
        """How many entries have been lost to the limits."""
        self._buffer.sync()
        return self._buffer.dropped

    @no_autograph
    def enqueue(self, tensors: Any) -> None:
        """Add one entry: tensors and numbers, in dicts, lists, tuples, dataclasses or JAX pytrees.

        In compiled code the entry is added each time that the code runs. No gradient flows back.

        Raises:
            TypeError: A value is a string, or a sparse or ragged tensor.
            NotImplementedError: The call is inside a transformation that could not deliver it
                exactly once, such as `torch.vmap`.
            RuntimeError: The call is in another process than the queue's.
            OutfeedFullError: The queue is at `max_bytes`.
        """
        if not building_symbolically() and not delivery.replaying_a_metric():
            dispatch.send(self._sink, tensors)

    def dequeue(self, *, phase: Phase | None = None, concatenate: bool = False) -> Any:
        """Remove the entries, and return them in the structure in which they were enqueued.

        Args:
            phase: `"train"`, `"validation"` or `"predict"`, to take only those. Needs `attach`.
            concatenate: Whether to join steps and replicas along the batch axis, which also works
                with a ragged last batch.

        Returns:
            Arrays of `[steps, ...]`, or `[steps, replicas, ...]` with several replicas in this
                process. A drained queue gives zero steps. In mode LAST, the result is the latest
                entry, without a step axis, and it stays until a newer one arrives.

        Raises:
            ValueError: Nothing was ever enqueued, or the entries cannot be joined. They then stay
                in the queue.
            OutfeedFullError: Entries were lost inside XLA. The next read returns the rest.
        """
        _check_phase(phase)
        if not self.enqueued:
            raise ValueError(
                "nothing was ever enqueued on this queue; run a step first, or check "
                "queue.enqueued. A wrapped loss or metric must be the one given to compile"
            )
        if self._buffer.last_only:
            return self._convert(self._buffer.latest(phase, concatenate=concatenate))
        return self._convert(self._buffer.take_all(phase, concatenate=concatenate))

    def steps(self, *, phase: Phase | None = None) -> Iterator[Any]:
        """Remove and yield one entry at a time, of one phase or of all, until none is left."""
        if self._buffer.last_only:
            raise ValueError("a queue in mode LAST holds no history to iterate; call dequeue()")
        _check_phase(phase)
        return (self._convert(entry) for entry in self._buffer.take_each(phase))

    def __iter__(self) -> Iterator[Any]:
        return self.steps()

    def close(self) -> None:
        """Wait for the entries that are on their way, and move them all off the device.

        They can still be dequeued. Like any read, this raises `OutfeedFullError` if entries were
        lost inside XLA. The queue stays usable, since compiled code may go on writing to it.
        """
        self._buffer.sync()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "an OutfeedQueue cannot be copied or pickled; dequeue its entries to store them. To "
            "copy a model that enqueues, have it reach the queue through a function or a global"
        )


def sink_of(queue: OutfeedQueue) -> QueueSink:
    """Return the sink by which traced code knows a queue."""
    return queue._sink  # noqa: SLF001 - the class is this module's own


def _converter(return_tensors: object) -> Callable[[Any], Any]:
    """Return the function that turns a nest of NumPy arrays into what the user asked for."""
    if return_tensors == "np":
        return _unchanged
    if return_tensors != "tf":
        raise ValueError(f"return_tensors must be 'np' or 'tf', got {return_tensors!r}")
    extras.require("tensorflow", extra="tensorflow", tool="return_tensors='tf'")
    from ._backends.tensorflow.packing import nest_of_tensors

    return nest_of_tensors


def _unchanged(value: Any) -> Any:
    return value


def _parse_mode(mode: Any) -> OutfeedMode:
    if mode is None:
        return OutfeedMode.ALL
    # A member of any enum counts by its name, so that Graphcore's own IPUOutfeedMode fits too.
    name = getattr(mode, "name", mode)
    for known in OutfeedMode:
        if name in (known.name, known.name.lower(), known.value):
            return known
    raise ValueError(f"outfeed_mode must be OutfeedMode.ALL or OutfeedMode.LAST, got {mode!r}")


def _check_sizes(max_bytes: int, device_bytes: int) -> None:
    for name, size in (("max_bytes", max_bytes), ("device_bytes", device_bytes)):
        if not isinstance(size, numbers.Real):
            raise TypeError(f"{name} must be a number of bytes, got {size!r}")
    if not max_bytes > 0:  # written so that NaN fails too
        raise ValueError(f"max_bytes must be positive, got {max_bytes!r}")
    if not _MIN_DEVICE_BYTES <= device_bytes < _MAX_DEVICE_BYTES:
        raise ValueError(f"device_bytes must be from 1 KiB to under 2 GiB, got {device_bytes}")


def _check_phase(phase: object) -> None:
    if phase is not None and phase not in PHASES:
        raise ValueError(f"phase must be one of {PHASES} or None, got {phase!r}")
