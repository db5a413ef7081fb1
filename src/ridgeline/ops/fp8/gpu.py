"""The FP8 QKV projection in Triton: one launch quantises, and one multiplies, adds and normalises."""

from collections.abc import Sequence

import torch

from ...backends.gpu import device, rules
from ...backends.gpu.launch import next_power_of_2
from ...backends.gpu.operand import Operand
from ...backends.gpu.plan import Plan, planned
from ...backends.gpu.projection import project
from ...backends.gpu.quantize import Job, activation_job, quantize, weight_job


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
    can_fuse = weights[0].itemsize == 2 and len({w.dtype for w in weights}) == 1 and 128 % head_dim == 0
    width, norm_width = sum(weight.shape[0] for weight in weights), next_power_of_2(head_dim)
    # An fp16 result needs the same exact product as an fp32 one.
    shape = rules.Fp8Shape(2 if x.dtype == torch.bfloat16 else 4, width, depth, norm_width, can_fuse)
    config = rules.FP8.choose(plan.gpu, shape, (tokens,))

    activations, jobs = activation_job(plan, x), []
    if not config.fuse_quantizer:
        pairs = zip(weights, scales, strict=True)
        jobs = [
            weight_job(plan, weight) if scale is None else Job(weight, weight, scale)
            for weight, scale in pairs
        ]
        weights, scales = [job.data for job in jobs], [job.scale for job in jobs]
    quantize(plan, activations, [job for job in jobs if job.data is not job.source], config.quantize_warps)
    norms = (*norm_weights, None)
    project(
        plan, config, activations.data, weights, outs, biases, activations.scale, scales, norms, head_dim, eps
    )


@planned
def quantize_fp8_weight(plan: Plan, weight: Operand, data: Operand, scale: Operand) -> None:
    _require_fp8(plan.gpu)
    quantize(plan, None, [Job(weight, data, scale)])


def _require_fp8(gpu: device.Gpu) -> None:
    if not gpu.has_fp8:
        raise ValueError(f"expected a GPU with FP8 (sm_89 or later), got {gpu.name} (sm_{gpu.capability})")
