import torch
from torch import Tensor
from torch.nn.functional import pad

from ...backends.fp8_format import BLOCK, E4M3_MAX, MIN_SCALE
from ..qkv.reference import linear
from .format import Fp8Weight


def fp8_qkv_projection(
    x: Tensor,
    q_weight: Tensor | Fp8Weight,
    k_weight: Tensor | Fp8Weight,
    v_weight: Tensor | Fp8Weight,
    q_bias: Tensor | None = None,
    k_bias: Tensor | None = None,
    v_bias: Tensor | None = None,
    *,
    head_dim: int,
    q_norm_weight: Tensor | None = None,
    k_norm_weight: Tensor | None = None,
    eps: float = 1e-6,
) -> tuple[Tensor, Tensor, Tensor]:
    wide = torch.promote_types(x.dtype, torch.float32)
    activations = dequantize(*quantize(x.reshape(-1, x.shape[-1]), 1), 1, wide).reshape(x.shape)

    def project(weight: Tensor | Fp8Weight, bias: Tensor | None, norm_weight: Tensor | None) -> Tensor:
        data, scale = weight if isinstance(weight, Fp8Weight) else quantize_fp8_weight(weight)
        y = linear(activations, dequantize(data, scale, BLOCK, wide), bias)
        y = y.to(x.dtype).unflatten(-1, (-1, head_dim))
        if norm_weight is None:
            return y
        y = y.to(wide)
        return norm_weight * (y * torch.rsqrt(y.square().mean(-1, keepdim=True) + eps)).to(x.dtype)

    return (
        project(q_weight, q_bias, q_norm_weight),
        project(k_weight, k_bias, k_norm_weight),
        project(v_weight, v_bias, None),
    )


def quantize_fp8_weight(weight: Tensor) -> Fp8Weight:
    return Fp8Weight(*quantize(weight, BLOCK))


def quantize(matrix: Tensor, block_rows: int) -> tuple[Tensor, Tensor]:
    """Returns the e4m3 data and the fp32 scale of each `block_rows` x 128 block."""
    rows, columns = matrix.shape
    padded = pad(matrix.float(), (0, -columns % BLOCK, 0, -rows % block_rows))
    blocks = padded.view(len(padded) // block_rows, block_rows, padded.shape[1] // BLOCK, BLOCK)
    # bf16 inputs often land on rounding ties, so the scale's last bit matters: a product, not a quotient.
    scale = (blocks.abs().amax((1, 3), keepdim=True) * (1 / E4M3_MAX)).clamp(min=MIN_SCALE)
    data = (blocks / scale).clamp(-E4M3_MAX, E4M3_MAX).view(padded.shape)[:rows, :columns]
    return data.to(torch.float8_e4m3fn).contiguous(), scale[:, 0, :, 0]


def dequantize(data: Tensor, scale: Tensor, block_rows: int, dtype: torch.dtype) -> Tensor:
    scales = scale.to(dtype).repeat_interleave(block_rows, 0).repeat_interleave(BLOCK, 1)
    return data.to(dtype) * scales[: data.shape[0], : data.shape[1]]
