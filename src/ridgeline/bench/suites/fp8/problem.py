"""The fp8 suite's official signature, workloads and tolerance."""

from dataclasses import replace

from ...official import pick
from ..qkv import problem as qkv
from .cases import FULL, OFFICIAL

PROBLEM = replace(
    qkv.PROBLEM,
    inputs={
        "hidden_states": "batch_size seq_len hidden",
        "q_weight": "q_width hidden",
        "k_weight": "kv_width hidden",
        "v_weight": "kv_width hidden",
        "q_bias": "q_width",
        "k_bias": "kv_width",
        "v_bias": "kv_width",
        "q_norm_weight": "head_dim",
        "k_norm_weight": "head_dim",
        "rms_norm_eps": ":float32",
    },
    outputs={
        "query_states": "batch_size q_heads seq_len head_dim",
        "key_states": "batch_size kv_heads seq_len head_dim",
        "value_states": "batch_size kv_heads seq_len head_dim",
    },
    atol=0.005,
    rtol=0.02,
    constants=pick(OFFICIAL["constants"], *qkv.PROBLEM.constants),
    workloads=[{"batch_size": case.batch, "seq_len": case.seq_len} for case in FULL],
)
