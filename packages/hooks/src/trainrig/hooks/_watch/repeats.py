"""Spares a tensor its second reduction when a parent returns its child's output unchanged."""

from torch import Tensor

from .._core import torch_private


class RemembersReduction:
    """A base for gradient hooks. A hook stays with its tensor, and so can remember for it."""

    __slots__ = ("reduced_version",)
    reduced_version: int  # a subclass sets it to -1 at first

    def needs_reduction(self, output: Tensor) -> bool:
        """Tell whether the hooked tensor has changed since this was last asked."""
        version = torch_private.version(output)
        is_new = version != self.reduced_version
        self.reduced_version = version
        # A leaf's hook is not trusted, since it may be left from an earlier step.
        return is_new or output.is_leaf
