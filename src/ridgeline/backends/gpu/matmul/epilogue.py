"""What happens to a tile of sums before it is stored: a bias, then RMSNorm over each head."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ..launch import load_vector


class OptionalVector(NamedTuple):
    """A bias or a norm weight. An absent one borrows another's pointer, so that all have one type."""

    pointer: Any
    stride: Any
    present: Any


@triton.jit
def load_bias(bias, columns, end):
    return load_vector(bias, columns, (columns < end) & (bias.present != 0))


@triton.jit
def normalize(y, norm_weight, within, eps, HEAD_DIM: tl.constexpr, SPAN: tl.constexpr):
    """RMSNorm over each head in the first SPAN columns of a tile, which `within` numbers from 0."""
    if norm_weight.present != 0:
        gain = load_vector(norm_weight, within % HEAD_DIM, within < SPAN)
        wide = y.to(tl.float32)
        if y.shape[1] > SPAN:
            wide = tl.where(within[None, :] < SPAN, wide, 0.0)
        if SPAN == HEAD_DIM:
            wide *= tl.rsqrt(tl.sum(wide * wide, 1) / HEAD_DIM + eps)[:, None]
        else:
            heads = wide.reshape(y.shape[0], SPAN // HEAD_DIM, HEAD_DIM)
            wide = (heads * tl.rsqrt(tl.sum(heads * heads, 2) / HEAD_DIM + eps)[:, :, None]).reshape(y.shape)
        y = (wide.to(y.dtype).to(tl.float32) * gain.to(tl.float32)[None, :]).to(y.dtype)
    return y
