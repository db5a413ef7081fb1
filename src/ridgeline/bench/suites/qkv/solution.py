"""Our GPU kernel behind the official signature. It is copied into `solution.json`."""

from torch import Tensor

from ....ops.qkv import gpu

HEAD_DIM = 256


def run(
    hidden_states: Tensor,
    q_weight: Tensor,
    q_bias: Tensor,
    k_weight: Tensor,
    k_bias: Tensor,
    v_weight: Tensor,
    v_bias: Tensor,
) -> tuple[Tensor, ...]:
    weights, tokens = (q_weight, k_weight, v_weight), hidden_states.shape[:2]
    outs = tuple(hidden_states.new_empty((*tokens, len(w) // HEAD_DIM, HEAD_DIM)) for w in weights)
    gpu.qkv_projection(hidden_states.flatten(0, 1), weights, (q_bias, k_bias, v_bias), outs)
    return outs
