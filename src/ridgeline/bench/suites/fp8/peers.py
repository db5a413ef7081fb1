"""Other ways to compute the fp8 suite. The three weights are concatenated ahead of time."""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from ....backends.fp8_format import BLOCK, E4M3_MAX, MIN_SCALE
from ....measure.hardware import onednn_linear
from ....measure.timer import Call, Unsupported
from ....ops.fp8.reference import dequantize
from ...contract import Inputs, Peer
from ...peer_tools import compiled, in_each_dtype, onednn_weight, varying
from ..qkv.peers import pack
from .cases import Fp8Case

PANEL_ROWS = 8 * BLOCK
TYPICAL_TOKENS = 2048


def peers(case: Fp8Case, device: torch.device) -> dict[str, Peer]:
    if device.type == "cuda":
        return {"scaled_mm": partial(scaled_mm, case)}
    peer = partial(dequantized, case)
    return {
        **in_each_dtype("whole", peer, case.dtype, chunked=False),
        **in_each_dtype("chunked", peer, case.dtype, chunked=True),
        "onednn-fp32": partial(peer, compute=torch.float32, chunked=True, onednn=True),
    }


def _quantize(matrix: Tensor, block_rows: int) -> tuple[Tensor, Tensor]:
    """Data `[row blocks, column blocks, block_rows, 128]`, in the memory order of the matrix, and scales."""
    blocks = matrix.view(-1, block_rows, matrix.shape[1] // BLOCK, BLOCK).transpose(1, 2).float()
    scale = (blocks.abs().amax((2, 3), keepdim=True) * (1 / E4M3_MAX)).clamp_(min=MIN_SCALE)
    return (blocks / scale).clamp_(-E4M3_MAX, E4M3_MAX).to(torch.float8_e4m3fn), scale


def _as_matrix(blocks: Tensor) -> Tensor:
    return blocks.transpose(1, 2).view(-1, blocks.shape[1] * BLOCK)


def _round_trip(matrix: Tensor, block_rows: int) -> Tensor:
    data, scale = _quantize(matrix, block_rows)
    # PyTorch's own cast from e4m3 is slow on a CPU. Moved into an fp16, the bits are the value over 256.
    halves = data.view(torch.int8).short().mul_(128).bitwise_and_(~0x4000).view(torch.float16)
    return _as_matrix(halves.float().mul_(scale * 256))


def _packed_fp8(inputs: Inputs) -> tuple[Tensor, Tensor]:
    data, scales = zip(*(inputs[f"{name}_weight"] for name in "qkv"), strict=True)
    return torch.cat([part.view(torch.uint8) for part in data]).view(data[0].dtype), torch.cat(scales)


def _norm_tables(case: Fp8Case, inputs: Inputs) -> tuple[Tensor, Tensor]:
    """A weight and an is-normalised flag for every head, so that one pass covers q, k and v."""
    q, k = inputs["q_norm_weight"], inputs["k_norm_weight"]
    weights = torch.stack([q] * case.q_heads + [k] * case.kv_heads + [torch.ones_like(k)] * case.kv_heads)
    return weights, torch.arange(len(weights), device=q.device)[:, None] < case.q_heads + case.kv_heads


def _bias_and_norm(product: Tensor, bias: Tensor, weights: Tensor, normed: Tensor, eps: float) -> Tensor:
    y = (product + bias).unflatten(1, weights.shape).float()
    factor = torch.where(normed, torch.rsqrt(y.square().mean(2, keepdim=True) + eps), 1)
    return y.mul_(factor).to(weights.dtype).mul_(weights)


def _by_chunks(function: Callable[[Tensor], Tensor], source: Tensor, target: Tensor) -> Tensor:
    for rows, out in zip(source.split(BLOCK), target.split(BLOCK), strict=True):
        out.copy_(function(rows).view(out.shape))
    return target


def dequantized(
    case: Fp8Case, inputs: Inputs, compute: torch.dtype, chunked: bool, onednn: bool = False
) -> Call:
    """Quantise, dequantise and multiply. Weights that arrive quantised are dequantised ahead of time."""
    x = inputs["x"].flatten(0, 1)
    weight = dequantize(*_packed_fp8(inputs), BLOCK, compute) if case.prequantized else pack(inputs, "weight")
    bias, tables = pack(inputs, "bias"), _norm_tables(case, inputs)
    step = PANEL_ROWS if chunked and not case.prequantized else len(weight)
    panels = [onednn_weight(weight, len(x))] if onednn and case.prequantized else weight.split(step)

    def finish(product: Tensor) -> Tensor:
        return _bias_and_norm(product, bias, *tables, case.eps)

    def rounded(matrix: Tensor, block_rows: int) -> Tensor:
        round_trip = partial(_round_trip, block_rows=block_rows)
        if chunked:
            return _by_chunks(round_trip, matrix, torch.empty_like(matrix, dtype=compute))
        return round_trip(matrix).to(compute)

    def call() -> tuple[Tensor, ...]:
        activations = rounded(x, 1)
        product = activations.new_empty(len(x), len(weight))
        for panel, out in zip(panels, product.split(step, 1), strict=True):
            values = panel if case.prequantized else rounded(panel, BLOCK)
            if onednn:
                out.copy_(onednn_linear(activations, values))
            else:
                torch.mm(activations, values.T, out=out)
        if chunked:
            return case.split(_by_chunks(finish, product, torch.empty_like(product, dtype=case.dtype)))
        return case.split(finish(product))

    return call


def _quantize_activations(x: Tensor) -> tuple[Tensor, Tensor]:
    """The scales come transposed, since cuBLAS reads them column-major."""
    data, scale = _quantize(x, 1)
    return data.view(x.shape), scale[:, :, 0, 0].T.contiguous()


def scaled_mm(case: Fp8Case, inputs: Inputs) -> Call:
    """Compiled quantisers, cuBLAS's block-scaled product, then compiled bias and norm."""
    x = inputs["x"].flatten(0, 1)
    if torch.cuda.get_device_capability(x.device)[0] != 9:
        raise Unsupported("cuBLAS has 128×128 block scaling only on Hopper")
    weight = _packed_fp8(inputs) if case.prequantized else pack(inputs, "weight")
    bias, tables = pack(inputs, "bias"), _norm_tables(case, inputs)
    quantize_x, finish = compiled(_quantize_activations), compiled(_bias_and_norm)
    # Left to reorder its loops, the compiler makes two kernels and reads the weights from memory twice.
    quantize_blocks = compiled(_quantize, pick_loop_orders=False)

    def quantize_weight() -> tuple[Tensor, Tensor]:
        data, scale = quantize_blocks(weight, BLOCK)
        return _as_matrix(data), scale[:, :, 0, 0]

    def project(rows: Tensor) -> Tensor:
        w, w_scale = weight if case.prequantized else quantize_weight()
        a, a_scale = quantize_x(rows)
        product = torch._scaled_mm(a, w.T, a_scale.T, w_scale.T, out_dtype=case.dtype)
        return finish(varying(product, 0), bias, *tables, case.eps)

    # The compiler chooses its tiles for the first size that it sees, which must not be a tiny one.
    project(varying(x.new_ones(TYPICAL_TOKENS, case.hidden), 0))
    padded = varying(F.pad(x, (0, 0, 0, -len(x) % 4)), 0)  # cuBLAS wants a multiple of four rows
    return lambda: case.split(project(padded)[: len(x)])
