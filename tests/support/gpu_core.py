"""Calls of the GPU's matrix core that no op makes."""

from ridgeline.backends.gpu.matmul import Projection, multiply
from ridgeline.backends.gpu.matmul.config import ProductConfig
from ridgeline.backends.gpu.plan import planned
from ridgeline.ops.fp8.gpu_quantize import quantize, room_for_activations, room_for_weight


@planned
def project_rows(plan, x, rows, weights, biases, outs):
    config = ProductConfig(64, 32, 64, warps=4, stages=3, tma=plan.gpu.has_tma, band=2)
    projections = [Projection(w, out, bias=bias) for w, out, bias in zip(weights, outs, biases, strict=True)]
    multiply(plan, config, x, projections, x_rows=rows)


@planned
def project_rows_in_fp8(plan, x, rows, weight, out):
    x, weight = room_for_activations(plan, x), room_for_weight(plan, weight)
    quantize(plan, x, [weight])
    config, projection = (
        ProductConfig(64, 64, 128, warps=4, stages=2),
        Projection(weight.data, out, weight.scale),
    )
    multiply(plan, config, x.data, [projection], format="fp8", x_scale=x.scale, x_rows=rows)
