"""Seeds, drawn from torch's generators so that torch.manual_seed and checkpointing replay them."""

import threading
from collections.abc import Callable

import torch
from torch import Tensor
from torch.utils.checkpoint import CheckpointPolicy

from . import _private

_BOUND = 2**63 - 1


class _Slot(threading.local):
    """A tensor to draw into, which takes half the time of making one. Each thread has its own."""

    tensor: Tensor | None = None


_slot = _Slot()


def check_tensor(seed: Tensor) -> Tensor:
    if seed.dtype != torch.int64 or seed.numel() != 1:
        raise TypeError(
            f"a seed tensor must hold one int64, got {seed.dtype} of shape {tuple(seed.shape)}; "
            "pass one such as torch.tensor(7), or an integer"
        )
    return seed


def draw_eagerly(x: Tensor) -> int | Tensor:
    """Use the CPU's generator, so that one manual_seed gives one mask on every device.

    A CUDA graph would replay that number, so while capturing, the device's generator draws.
    """
    if x.is_cuda and torch.cuda.is_current_stream_capturing():
        return _random_seed(x)
    if _slot.tensor is None:
        with torch.inference_mode(False):
            _slot.tensor = torch.empty((), dtype=torch.int64, device="cpu")
    return _slot.tensor.random_(_BOUND).item()  # type: ignore[return-value]


def draw_traced(x: Tensor) -> Tensor:
    """Draw with operations that tracers record and that obey vmap's `randomness`."""
    if torch.compiler.is_compiling() and not _private.in_transform():
        # torch.compile merges equal calls of an operator, but never two calls of `empty`.
        seed: Tensor = torch.ops.trainrig.saved_seed(torch.empty((), device=x.device))
        return seed
    if torch.compiler.is_compiling() or (x.is_cuda and torch.cuda.is_current_stream_capturing()):
        return _random_seed(x)
    return torch.randint(_BOUND, (), device="cpu")


def _random_seed(like: Tensor) -> Tensor:
    return torch.randint(_BOUND, (), device=like.device)


def _saved_seed(like: Tensor) -> Tensor:
    draw: Callable[[Tensor], Tensor] = torch.ops.trainrig.random_seed
    if not _private.tracing_a_backward_pass():  # any other graph refuses the tags
        return draw(like)
    # Under a low activation_memory_budget, torch 2.13 repeats random operations in the backward
    # pass with new numbers. Above a budget of 0 the second tag has it save the seed. At 0 it saves
    # nothing, and the first tag has it restore the generator before it draws again.
    with _private.recompute_policy(CheckpointPolicy.PREFER_RECOMPUTE):
        seed = draw(like)
    with _private.recompute_policy(CheckpointPolicy.MUST_SAVE):
        # Two steps that undo each other give the tag a node to sit on.
        return seed.bitwise_not().bitwise_not()


_library = torch.library.Library("trainrig", "FRAGMENT")
_library.define("random_seed(Tensor like) -> Tensor", tags=[torch.Tag.nondeterministic_seeded])
_library.impl("random_seed", _random_seed, "CompositeExplicitAutograd")
_library.define("saved_seed(Tensor like) -> Tensor", tags=[torch.Tag.nondeterministic_seeded])
_library.impl("saved_seed", _saved_seed, "CompositeImplicitAutograd")
torch.library.register_fake("trainrig::random_seed", _random_seed, lib=_library)
