"""The reference behind the official signature. It is copied into `definition.json`."""

from torch import Tensor

from ....ops.qkv.reference import qkv_projection


def run(
    hidden_states: Tensor,
    q_weight: Tensor,
    q_bias: Tensor,
    k_weight: Tensor,
    k_bias: Tensor,
    v_weight: Tensor,
    v_bias: Tensor,
) -> tuple[Tensor, ...]:
    return qkv_projection(hidden_states, q_weight, k_weight, v_weight, q_bias, k_bias, v_bias, head_dim=256)
