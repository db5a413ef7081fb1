"""The FP8 QKV projection in Triton: one launch quantises, and one multiplies, adds and normalises."""

from collections.abc import Sequence

import torch

from ...backends.fp8_format import BLOCK
from ...backends.gpu import device
from ...backends.gpu.launch import next_power_of_2
from ...backends.gpu.matmul import Projection, multiply
from ...backends.gpu.operand import Operand
from ...backends.gpu.plan import Plan, planned
from .gpu_config import CHOOSER, Fp8Shape
from .gpu_quantize import Quantized, quantize, room_for_activations, room_for_weight


@planned
def fp8_qkv_projection(
    plan: Plan,
    x: Operand,
    weights: Sequence[Operand],
    scales: Sequence[Operand | None],
    biases: Sequence[Operand | None],
    norm_weights: Sequence[Operand | None],
    head_dim: int,
    eps: float,
    outs: Sequence[Operand],
) -> None:
    _require_fp8(plan.gpu)
    tokens, depth = x.shape
    if norm_weights[0] is None and norm_weights[1] is None:
        head_dim = 1
    shape = Fp8Shape(
        out_itemsize=2 if x.dtype == torch.bfloat16 else 4,
        width=sum(weight.shape[0] for weight in weights),
        depth=depth,
        norm_width=next_power_of_2(head_dim),
        can_fuse=weights[0].itemsize == 2 and len({w.dtype for w in weights}) == 1 and BLOCK % head_dim == 0,
    )
    config = CHOOSER.choose(plan.gpu, shape, (tokens,))

    activations, to_quantize, projections = room_for_activations(plan, x), [], []
    for projection in map(Projection, weights, outs, scales, biases, (*norm_weights, None)):
        if projection.scale is None and not config.fuse_quantizer:
            to_quantize.append(room_for_weight(plan, projection.weight))
            projection = projection._replace(weight=to_quantize[-1].data, scale=to_quantize[-1].scale)
        projections.append(projection)
    quantize(plan, activations, to_quantize, config.quantize_warps)
    multiply(
        plan,
        config,
        activations.data,
        projections,
        format="float-as-fp8" if config.fuse_quantizer else "fp8",
        x_scale=activations.scale,
        head_dim=head_dim,
        eps=eps,
    )


@planned
def quantize_fp8_weight(plan: Plan, weight: Operand, data: Operand, scale: Operand) -> None:
    _require_fp8(plan.gpu)
    quantize(plan, None, [Quantized(weight, data, scale)])


def _require_fp8(gpu: device.Gpu) -> None:
    if not gpu.has_fp8:
        raise ValueError(f"expected a GPU with FP8 (sm_89 or later), got {gpu.name} (sm_{gpu.capability})")
