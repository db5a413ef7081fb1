"""The QKV projection in Triton: one launch over the three weights, with the bias in the epilogue."""

from collections.abc import Sequence

from ...backends.gpu import rules
from ...backends.gpu.operand import Operand
from ...backends.gpu.plan import Plan, planned
from ...backends.gpu.projection import project


@planned
def qkv_projection(
    plan: Plan,
    x: Operand,
    weights: Sequence[Operand],
    biases: Sequence[Operand | None],
    outs: Sequence[Operand],
) -> None:
    tokens, depth = x.shape
    shape = rules.ProductShape(x.itemsize, x.itemsize, sum(weight.shape[0] for weight in weights), depth)
    project(plan, rules.QKV.choose(plan.gpu, shape, (tokens,)), x, weights, outs, biases)
