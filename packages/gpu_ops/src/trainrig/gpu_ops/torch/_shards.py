"""Dropout on a `DTensor`: each rank gives its shard the mask that it has in the whole tensor.

`torch.distributed.tensor` is slow to import, so it is imported only where there is a `DTensor`.
"""

import sys
from typing import Any

import torch
from torch import Tensor

from .. import _rule
from . import _parts, _private, _seeds


def is_dtensor(x: Tensor) -> bool:
    if type(x) is Tensor:
        return False
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(x, module.DTensor)


def alongside(tensor: Tensor, other: Any) -> Tensor:
    """Return a tensor that every rank has, in a form that can be combined with `other`."""
    if is_dtensor(tensor) or not is_dtensor(other):
        return tensor
    from torch.distributed.tensor import DTensor

    return DTensor.from_local(tensor, other.device_mesh)  # which replicates it


def draw_seed(x: Any) -> Tensor:
    """Draw a seed on every rank, and return that of the first rank in x's mesh.

    Programs often seed each rank differently. Replicas would then drift apart with no error.
    """
    mesh = x.device_mesh
    seed = _draw_here(x).to(x.device)
    coordinate = mesh.get_coordinate()
    if coordinate is None:  # this rank is outside the mesh
        return seed
    # A sum with zeros, since torch.compile cannot trace a broadcast.
    seed = seed * int(not any(coordinate))
    for mesh_axis in range(mesh.ndim):
        torch.distributed.all_reduce(seed, group=mesh.get_group(mesh_axis))
    return seed


def _draw_here(x: Tensor) -> Tensor:
    if not torch.compiler.is_compiling():
        return _seeds.draw_traced(x)
    # torch 2.13 cannot compile the tags of `saved_seed` beside a collective on a DTensor's mesh.
    # They are not needed, since it saves the result of a collective whenever it saves anything.
    if _private.compiler_saves_nothing():
        raise ValueError(
            "at an activation_memory_budget of 0, the backward pass would draw another seed for a "
            "DTensor; pass `seed`, or raise the budget"
        )
    seed: Tensor = torch.ops.trainrig.random_seed(torch.empty((), device=x.device))
    return seed


def apply(x: Any, seed: Tensor, offset: int, p: float, axes: tuple[int, ...]) -> Tensor:
    """Return dropout(x), placed like `x`, except that a partial sum has been completed."""
    from torch.distributed.tensor import DTensor, Replicate, Shard

    mesh = x.device_mesh
    if mesh.get_coordinate() is None:
        outside_the_mesh: Tensor = x.clone()
        return outside_the_mesh

    # Only plain shards are boxes. A strided shard, as from FSDP over tensor parallelism, is
    # gathered first. So is a partial sum, whose terms would each be rounded.
    boxes = tuple(place if type(place) is Shard else Replicate() for place in x.placements)
    placements = tuple(Replicate() if place.is_partial() else place for place in x.placements)
    if boxes != x.placements:
        x = x.redistribute(mesh, boxes)

    local = x.to_local()
    starts, sizes = _own_box(x)
    if sizes != list(local.shape):
        raise ValueError(
            f"this rank's shard of a DTensor of shape {tuple(x.shape)} has the shape "
            f"{tuple(local.shape)}, where torch.chunk gives {tuple(sizes)}, so its place in the "
            "mask is unknown; split it that way, and pass shape and stride to DTensor.from_local"
        )
    for start, stride in zip(starts, _rule.unit_strides(x.shape, axes), strict=True):
        offset = offset + start * stride

    if is_dtensor(seed):
        seed = seed.full_tensor()  # type: ignore[attr-defined]
    dropped = _parts.dropout(local, seed.reshape(()), _seeds.as_int64(offset), p, axes, x.shape)
    # Uneven shards do not tell the whole's shape. A meta tensor tells the strides of a dense copy.
    strides = torch.empty_like(torch.empty_strided(x.shape, x.stride(), device="meta")).stride()
    out = DTensor.from_local(dropped, mesh, boxes, shape=x.shape, stride=strides)
    if boxes != placements:
        out = out.redistribute(mesh, placements)
    return out


def _own_box(x: Any) -> tuple[list[int], list[int]]:
    """Return where this rank's shard starts along each axis, and its sizes.

    Each axis of the mesh splits what the earlier ones left, as `torch.chunk` does. Five rows on
    four ranks give shards of 2, 2, 1 and 0.
    """
    mesh = x.device_mesh
    starts, sizes = [0] * x.ndim, list(x.shape)
    for mesh_axis, rank in enumerate(mesh.get_coordinate()):
        place = x.placements[mesh_axis]
        if place.is_shard():
            size = sizes[place.dim]
            chunk = _rule.ceil_div(size, mesh.size(mesh_axis))
            start = min(rank * chunk, size)
            starts[place.dim] += start
            sizes[place.dim] = min(chunk, size - start)
    return starts, sizes
