"""The memory behind tensors. Facts are kept per storage, so that all views of it share them."""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from .._core import torch_private
from .._core.values import floats


def local_memory(tensor: Tensor) -> Tensor | None:
    """Return a plain, detached view of the elements that this process holds, of any dtype."""
    if tensor.is_floating_point() or tensor.is_complex():
        return floats(tensor)
    is_dense = tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_quantized)
    if not is_dense or tensor.is_meta or not tensor.numel():
        return None
    if torch_private.dispatches_itself(type(tensor)) or torch_private.is_batched(tensor):
        return None
    return tensor.detach()


def storages_of(tensors: Iterable[Tensor]) -> Iterator[torch.UntypedStorage]:
    for tensor in tensors:
        memory = local_memory(tensor)
        if memory is not None:
            yield memory.untyped_storage()


def storage_length(values: Tensor) -> int:
    """Return how many elements the whole storage of `values` has."""
    return values.untyped_storage().nbytes() // values.element_size()


def whole_storage(values: Tensor) -> Tensor:
    """Return a flat view of all the memory that `values` is a view of."""
    return values.as_strided((storage_length(values),), (1,), 0)


def alongside(values: Tensor, flat: Tensor) -> Tensor:
    """View `flat`, which has an element for each in the storage of `values`, as `values` does."""
    return flat.as_strided(values.shape, values.stride(), values.storage_offset())
