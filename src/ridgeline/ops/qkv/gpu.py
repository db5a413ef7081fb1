"""The QKV projection in Triton: one call of the matrix core, with the biases in its epilogue."""

from collections.abc import Sequence

from ...backends.gpu.matmul import Projection, multiply
from ...backends.gpu.matmul.config import ProductConfig, ProductShape, float_rule, tile_candidates
from ...backends.gpu.operand import Operand
from ...backends.gpu.plan import Plan, planned
from ...backends.gpu.tables import Chooser

CHOOSER = Chooser(
    "qkv",
    ProductConfig,
    float_rule,
    candidates=lambda gpu, choice: tile_candidates(gpu, choice, choice.shape.weight_itemsize),
    refinements=[{"band": [1, 8]}],
)


@planned
def qkv_projection(
    plan: Plan,
    x: Operand,
    weights: Sequence[Operand],
    biases: Sequence[Operand | None],
    outs: Sequence[Operand],
) -> None:
    tokens, depth = x.shape
    shape = ProductShape(x.itemsize, x.itemsize, sum(weight.shape[0] for weight in weights), depth)
    projections = [
        Projection(weight, out, bias=bias) for weight, out, bias in zip(weights, outs, biases, strict=True)
    ]
    multiply(plan, CHOOSER.choose(plan.gpu, shape, (tokens,)), x, projections)
