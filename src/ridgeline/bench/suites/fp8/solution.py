"""Our GPU kernel behind the official signature. It is copied into `solution.json`."""

from torch import Tensor

from ....ops.fp8 import gpu


def run(
    hidden_states: Tensor,
    q_weight: Tensor,
    k_weight: Tensor,
    v_weight: Tensor,
    q_bias: Tensor,
    k_bias: Tensor,
    v_bias: Tensor,
    q_norm_weight: Tensor,
    k_norm_weight: Tensor,
    rms_norm_eps: float,
) -> tuple[Tensor, ...]:
    weights, tokens, head_dim = (q_weight, k_weight, v_weight), hidden_states.shape[:2], len(q_norm_weight)
    outs = tuple(hidden_states.new_empty((*tokens, len(w) // head_dim, head_dim)) for w in weights)
    gpu.fp8_qkv_projection(
        hidden_states.flatten(0, 1),
        weights,
        (None, None, None),
        (q_bias, k_bias, v_bias),
        (q_norm_weight, k_norm_weight),
        head_dim,
        float(rms_norm_eps),
        outs,
    )
    return tuple(out.transpose(1, 2) for out in outs)
