"""The reference behind the official signature. It is copied into `definition.json`."""

from typing import Any

import torch
from torch import Tensor

from ....ops.fp8.reference import fp8_qkv_projection
from ...reference_inputs import draw_normal


def draw_inputs(axes: dict[str, int], device: torch.device) -> dict[str, Any]:
    hidden = axes["hidden"]
    inputs: dict[str, Any] = {
        "hidden_states": draw_normal(device, axes["batch_size"], axes["seq_len"], hidden)
    }
    for name, width in (("q", axes["q_width"]), ("k", axes["kv_width"]), ("v", axes["kv_width"])):
        inputs[f"{name}_weight"] = draw_normal(device, width, hidden).div_(hidden**0.5)
        inputs[f"{name}_bias"] = draw_normal(device, width)
    # Officially all ones, which would pass a kernel that ignores them.
    for name in "qk":
        signs = draw_normal(device, axes["head_dim"])
        inputs[f"{name}_norm_weight"] = torch.ones_like(signs).copysign(signs)
    return inputs | {"rms_norm_eps": 1e-5}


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
    outputs = fp8_qkv_projection(
        hidden_states,
        q_weight,
        k_weight,
        v_weight,
        q_bias,
        k_bias,
        v_bias,
        head_dim=len(q_norm_weight),
        q_norm_weight=q_norm_weight,
        k_norm_weight=k_norm_weight,
        eps=rms_norm_eps,
    )
    return tuple(output.transpose(1, 2) for output in outputs)
