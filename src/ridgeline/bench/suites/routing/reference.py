"""The reference behind the official signature. It is copied into `definition.json`."""

from torch import Tensor

from ....ops.routing.reference import route_experts


def run(
    hidden_states: Tensor, weight: Tensor, expert_bias: Tensor, routed_scaling_factor: float
) -> tuple[Tensor, Tensor]:
    weights, ids = route_experts(
        hidden_states, weight, expert_bias, top_k=8, num_groups=8, top_groups=4, scale=routed_scaling_factor
    )
    return ids, weights
