"""Packs and unpacks FP4 (e2m1), which PyTorch can store but not convert."""

import torch
from torch import Tensor

FP4 = torch.float4_e2m1fn_x2
FP4_VALUES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


def pack_fp4(values: Tensor) -> Tensor:
    """Two values to a byte, the first in its low half, so the last axis is half the declared one."""
    levels = values.new_tensor(FP4_VALUES)
    codes = torch.bucketize(values.abs(), (levels[:-1] + levels[1:]) / 2, out_int32=True) + 8 * (values < 0)
    return (codes[..., ::2] + 16 * codes[..., 1::2]).to(torch.uint8).view(FP4)


def unpack_fp4(packed: Tensor) -> Tensor:
    levels = torch.tensor([*FP4_VALUES, *(-value for value in FP4_VALUES)], device=packed.device)
    codes = packed.view(torch.uint8).int()
    return levels[torch.stack([codes & 15, codes >> 4], -1)].flatten(-2)
