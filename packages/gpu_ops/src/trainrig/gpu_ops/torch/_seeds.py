"""Seeds, drawn from torch's generators so that torch.manual_seed and checkpointing replay them.

In eager mode a seed is a Python integer. Under a tracer it is a tensor, since an integer would be
frozen into the graph and give every call one mask. Two operators draw it for `torch.compile`:

- `trainrig::random_seed` is the draw itself, which the compiler cannot see into.
- `trainrig::saved_seed` expands into that draw, with tags that have the backward pass get the
  same seed as the forward pass.

Exported programs store both names.
"""

import array
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import CheckpointPolicy

from .. import _rule
from . import _private

# Drawn seeds are below this, the largest int64. Another bound would change the masks that follow
# from each `torch.manual_seed`.
_BOUND = 2**63 - 1


class _Scratch(threading.local):
    """The `random_` of a tensor, and its memory, to read the number from. Each thread has its own.

    To make a tensor and call `item` would take three times as long.
    """

    pair: "tuple[Callable[[int], Tensor], array.array[int]] | None" = None


_scratch = _Scratch()


def check_tensor(seed: Tensor) -> Tensor:
    """Return a tensor that was given as a seed, or refuse it."""
    if seed.dtype != torch.int64 or seed.numel() != 1:
        raise TypeError(
            f"a seed tensor must hold one int64, got {seed.dtype} of shape {tuple(seed.shape)}; "
            "pass one such as torch.tensor(7), or an integer"
        )
    return seed


def as_int64(value: int) -> int:
    """Return the int64 with the bits of a uint64, since an operator takes no unsigned integer.

    >>> as_int64(7), as_int64(2**64 - 1)
    (7, -1)
    """
    # The shift tests `value >= 2**63` in a way that torch.compile can follow; see `_checks`.
    if not isinstance(value, torch.SymInt) and value >> 32 >= 2**31:
        return value - _rule.LIMIT
    return value


def keep(ctx: Any, seed: Tensor | None) -> None:
    """Keep an operator's seed tensor, if it has one, for `kept` to return in the backward pass.

    Checkpointing wants the same saved tensors when it recomputes. It may do so the direct way,
    which saves none, so a real seed is copied instead of saved.
    """
    ctx.seed = None
    if type(seed) is Tensor:
        ctx.seed = seed.clone()
    else:
        # A compiler's stand-in. Inductor would remove a clone, and the backward pass would then
        # read a later write to the seed with no error. Saved, such a write is noticed.
        ctx.save_for_backward(seed)


def kept(ctx: Any) -> Tensor | None:
    seed: Tensor | None = ctx.saved_tensors[0] if ctx.seed is None else ctx.seed
    return seed


def draw_eagerly(x: Tensor) -> int | Tensor:
    """Use the CPU's generator, so that one manual_seed gives one mask on every device.

    A CUDA graph would replay that number, so while capturing, the device's generator draws.
    """
    if x.is_cuda and torch.cuda.is_current_stream_capturing():
        return _random_seed(x)
    pair = _scratch.pair
    if pair is None:
        memory = array.array("q", [0])
        # A tensor made in inference mode could not be written to outside it.
        with torch.inference_mode(mode=False):
            pair = _scratch.pair = torch.frombuffer(memory, dtype=torch.int64).random_, memory
    draw_below, memory = pair
    draw_below(_BOUND)
    return memory[0]


def draw_traced(x: Tensor) -> Tensor:
    """Draw with operations that tracers record and that obey vmap's `randomness`."""
    if torch.compiler.is_compiling():
        if _private.in_transform():  # vmap knows that `randint` is random, but not our operators
            return _random_seed(x)
        return draw_compiled(x)

    # Any other tracer or mode gets the number that `draw_eagerly` would have drawn.
    if x.is_cuda and torch.cuda.is_current_stream_capturing():
        return _random_seed(x)
    return torch.randint(_BOUND, (), device="cpu")


def draw_compiled(x: Tensor) -> Tensor:
    """Draw a seed in a graph of `torch.compile`, which its backward pass gets too."""
    # torch.compile merges equal calls of an operator, but never two calls of `empty`. So two
    # layers on one input still get a seed each.
    seed: Tensor = torch.ops.trainrig.saved_seed(torch.empty((), device=x.device))
    return seed


def _random_seed(like: Tensor) -> Tensor:
    """Draw from the generator of the device that `like` is on."""
    return torch.randint(_BOUND, (), device=like.device)


def _saved_seed(like: Tensor) -> Tensor:
    """Draw a seed that a compiled backward pass cannot get wrong.

    Under a low `activation_memory_budget`, torch 2.13 repeats random operations in the backward
    pass with new numbers. The gradient would then follow another mask than the output did.
    """
    draw: Callable[[Tensor], Tensor] = torch.ops.trainrig.random_seed
    if not _private.tracing_a_backward_pass():  # any other graph refuses the tags
        return draw(like)

    # At a budget of 0 torch saves nothing. This tag has it restore the generator's state before it
    # draws again.
    with _private.recompute_policy(CheckpointPolicy.PREFER_RECOMPUTE):
        seed = draw(like)
    # Above a budget of 0, this tag has it save the seed.
    with _private.recompute_policy(CheckpointPolicy.MUST_SAVE):
        # Two steps that undo each other give the tag a node to sit on.
        return seed.bitwise_not().bitwise_not()


_library = torch.library.Library("trainrig", "FRAGMENT")

# "Explicit" keeps an operator whole in a compiled graph, and "implicit" has it traced through.
_library.define("random_seed(Tensor like) -> Tensor", tags=[torch.Tag.nondeterministic_seeded])
_library.impl("random_seed", _random_seed, "CompositeExplicitAutograd")
torch.library.register_fake("trainrig::random_seed", _random_seed, lib=_library)

_library.define("saved_seed(Tensor like) -> Tensor", tags=[torch.Tag.nondeterministic_seeded])
_library.impl("saved_seed", _saved_seed, "CompositeImplicitAutograd")
