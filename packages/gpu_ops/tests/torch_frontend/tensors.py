"""Test tensors, and conversions that keep their bits and strides."""

import ml_dtypes
import numpy as np
import torch


def to_torch(array, device="cpu"):
    if array.dtype == ml_dtypes.bfloat16:
        return to_torch(array.view(np.int16), device).view(torch.bfloat16)
    forwards = min(array.strides, default=0) >= 0
    return torch.from_numpy(array if forwards else array.copy()).to(device)


def to_numpy(tensor):
    if tensor.dtype == torch.bfloat16:
        return to_numpy(tensor.view(torch.int16)).view(ml_dtypes.bfloat16)
    return tensor.detach().cpu().numpy()


def randn(*shape, device="cpu", **options):
    generator = torch.Generator().manual_seed(sum(shape))
    return torch.randn(shape, generator=generator, **options).to(device).requires_grad_()
