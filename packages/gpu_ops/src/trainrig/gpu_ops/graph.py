"""Hetu's graph interface to `dropout2d`, on NumPy and CuPy arrays.

Make nodes with the three functions, and not with the classes. A node holds no values, and there is
no executor: the caller gives `compute` the inputs and an array for the output. Unlike Hetu's, the
nodes also run on the CPU and have gradients of every order.

Examples:
    The forward node remembers its latest seed, from which its gradient nodes get the same mask.

    >>> node = dropout2d_op(placeholder_op("x"), keep_prob=0.5)
    >>> (gradient,) = node.gradient(placeholder_op("dy"))
    >>> ones = np.ones((2, 8, 3, 3))
    >>> y, dx = np.empty_like(ones), np.empty_like(ones)
    >>> node.compute([ones], y)
    >>> gradient.compute([ones], dx)
    >>> np.array_equal(y, dx)
    True
"""

import abc
from collections.abc import Sequence
from typing import Any

import numpy as np

from . import _checks, _cuda, _rule
from ._arrays import dropout2d

__all__ = [
    "Dropout2dOp",
    "Dropout2d_GradientOp",
    "Op",
    "PlaceholderOp",
    "dropout2d_gradient_op",
    "dropout2d_op",
    "placeholder_op",
]


def __dir__() -> list[str]:
    return list(__all__)


class Op(abc.ABC):
    """A node of a graph, and the base class for nodes of your own.

    Attributes:
        inputs: The list of input nodes.
        ctx: Whatever was passed as `ctx`. It is only carried along, since the values decide where
            the work runs.
        name: A name for messages.
    """

    def __init__(self, inputs: Sequence["Op"], ctx: object = None) -> None:
        self.inputs = list(inputs)
        self.ctx = ctx
        self.name = type(self).__name__

    @abc.abstractmethod
    def compute(
        self,
        input_vals: Sequence[Any],
        output_val: Any,
        stream_handle: Any = None,
        inference: bool = False,
    ) -> None:
        """Write the node's value to `output_val`.

        Args:
            input_vals: A list with a NumPy or CuPy array for each of `inputs`.
            output_val: The array to write to.
            stream_handle: A CuPy stream, or any object with `__cuda_stream__`, to run on in place
                of the current one. It is ignored on the CPU.
            inference: Drop nothing, so that a dropout node copies its input.
        """

    @abc.abstractmethod
    def gradient(self, output_grad: "Op") -> list["Op"]:
        """Return a node for the gradient of each input."""

    @abc.abstractmethod
    def infer_shape(self, input_shapes: Sequence[Sequence[int]]) -> tuple[int, ...]:
        """Return the shape of the node's value."""


class PlaceholderOp(Op):
    """A node whose value is fed in. Its `compute` and `infer_shape` raise `RuntimeError`."""

    def __init__(self, name: str, ctx: object = None) -> None:
        super().__init__([], ctx)
        self.name = name

    def compute(
        self,
        input_vals: Sequence[Any],
        output_val: Any,
        stream_handle: Any = None,
        inference: bool = False,
    ) -> None:
        raise RuntimeError(f"placeholder {self.name!r} computes nothing; feed it a value")

    def gradient(self, output_grad: Op) -> list[Op]:
        return []

    def infer_shape(self, input_shapes: Sequence[Sequence[int]]) -> tuple[int, ...]:
        raise RuntimeError(f"placeholder {self.name!r} has the shape of the value that you feed it")


class _MaskedOp(Op):
    """Applies a forward node's mask. That is linear, so it is also its own gradient."""

    # The node that draws the seed: this one, or the one that it is a gradient of, of any order.
    # Pickled graphs store the attribute under this name.
    _forward: "Dropout2dOp"

    def __init__(self, node_in: Op, keep_prob: float, ctx: object) -> None:
        super().__init__([node_in], ctx)
        self.keep_prob = _checks.probability(keep_prob, "keep_prob")

    @abc.abstractmethod
    def _apply(self, x: Any, out: Any) -> None:
        """Write `x` to `out` with the mask applied, as in training."""

    def compute(
        self,
        input_vals: Sequence[Any],
        output_val: Any,
        stream_handle: Any = None,
        inference: bool = False,
    ) -> None:
        x = self._only(input_vals)
        if output_val is None:
            raise TypeError("output_val is None; pass the array that compute should write to")
        if isinstance(x, np.ndarray):
            stream_handle = None  # a stream means nothing on the CPU

        with _cuda.on_stream(stream_handle):
            if inference:
                # Dropping nothing is a copy, with the same checks of `output_val` as in training.
                dropout2d(x, 0.0, seed=0, out=output_val)
            else:
                self._apply(x, output_val)

    def gradient(self, output_grad: Op) -> list[Op]:
        return [Dropout2d_GradientOp(output_grad, self.keep_prob, self._forward, self.ctx)]

    def infer_shape(self, input_shapes: Sequence[Sequence[int]]) -> tuple[int, ...]:
        shape = tuple(self._only(input_shapes))
        _checks.channel_rank(shape, spatial=2)
        return shape

    def _only(self, inputs: Sequence[Any]) -> Any:
        """Return the one item of a list. A bare array would pass for a list of its samples."""
        if not isinstance(inputs, list | tuple):
            got = type(inputs).__name__
        elif len(inputs) != 1:
            got = str(len(inputs))
        else:
            return inputs[0]
        raise ValueError(f"{self.name} has one input, got {got}; pass a list of one item")


class Dropout2dOp(_MaskedOp):
    """Keeps each channel of (N, C, H, W) with probability `keep_prob`.

    Attributes:
        keep_prob: The probability of keeping a channel.
        seed: The seed of the latest training `compute`, or None before the first. Each draws a new
            one from NumPy's global generator, which `numpy.random.seed` resets.
    """

    def __init__(self, node_in: Op, keep_prob: float, ctx: object = None) -> None:
        super().__init__(node_in, keep_prob, ctx)
        self._forward = self
        self.seed: int | None = None

    def _apply(self, x: Any, out: Any) -> None:
        seed = int(np.random.randint(_rule.LIMIT, dtype=np.uint64))
        dropout2d(x, 1 - self.keep_prob, seed=seed, out=out)
        # Only now, so that a refused call leaves the gradient nodes with the last real mask.
        self.seed = seed


class Dropout2d_GradientOp(_MaskedOp):
    """Applies the mask of `forward_node`'s latest training `compute` to a gradient.

    Before there has been one, a training `compute` raises `RuntimeError`.

    Attributes:
        keep_prob: The forward node's probability of keeping a channel.
    """

    def __init__(
        self, node_in: Op, keep_prob: float, forward_node: Dropout2dOp, ctx: object = None
    ) -> None:
        super().__init__(node_in, keep_prob, ctx)
        if not isinstance(forward_node, Dropout2dOp):
            raise TypeError(
                f"forward_node must come from dropout2d_op, got {type(forward_node).__name__}"
            )
        if self.keep_prob != forward_node.keep_prob:
            raise ValueError(
                f"keep_prob is {keep_prob} but forward_node's is {forward_node.keep_prob}; "
                "they must be equal for the masks to match"
            )
        self._forward = forward_node

    @property
    def seed(self) -> int | None:
        """The forward node's seed."""
        return self._forward.seed

    def _apply(self, x: Any, out: Any) -> None:
        if self.seed is None:
            raise RuntimeError("forward_node has no mask yet; compute it in training mode first")
        dropout2d(x, 1 - self.keep_prob, seed=self.seed, out=out)


def placeholder_op(name: str, ctx: object = None) -> PlaceholderOp:
    """Return a node called `name` whose value is fed in. It carries `ctx` along."""
    return PlaceholderOp(name, ctx)


def dropout2d_op(node_in: Op, keep_prob: float, ctx: object = None) -> Dropout2dOp:
    """Return a node that drops whole channels.

    Args:
        node_in: The input node, whose value is (N, C, H, W).
        keep_prob: The probability of keeping a channel, from 0 to 1.
        ctx: Anything, for the node to carry along.
    """
    return Dropout2dOp(node_in, keep_prob, ctx)


def dropout2d_gradient_op(
    node_in: Op, keep_prob: float, forward_node: Dropout2dOp, ctx: object = None
) -> Dropout2d_GradientOp:
    """Return a node that applies a forward node's mask to a gradient.

    Args:
        node_in: The node of the output's gradient.
        keep_prob: The same as `forward_node`'s.
        forward_node: A node from `dropout2d_op`.
        ctx: Anything, for the node to carry along.

    Raises:
        TypeError: `forward_node` is another kind of node.
        ValueError: Its `keep_prob` differs.
    """
    return Dropout2d_GradientOp(node_in, keep_prob, forward_node, ctx)
