"""Our GPU kernel behind the official signature. It is copied into `solution.json`."""

import torch
from torch import Tensor

from ....ops.routing import gpu
from ....ops.routing.rule import Rule

TOP_K, GROUPS, TOP_GROUPS = 8, 8, 4


def run(
    hidden_states: Tensor, weight: Tensor, expert_bias: Tensor, routed_scaling_factor: float
) -> tuple[Tensor, Tensor]:
    rule = Rule(
        TOP_K, GROUPS, TOP_GROUPS, float(routed_scaling_factor), softmax=False, top2=True, renormalize=True
    )
    ids = hidden_states.new_empty((len(hidden_states), TOP_K), dtype=torch.int64)
    weights = torch.empty_like(ids, dtype=torch.float32)
    gpu.route_experts(hidden_states, weight, expert_bias, rule, weights, ids)
    return ids, weights
