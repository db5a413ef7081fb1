"""The qkv suite's official signature, workloads and tolerance."""

from ...official import OfficialProblem, pick
from .cases import FULL, OFFICIAL

PROBLEM = OfficialProblem(
    inputs={
        "hidden_states": "batch_size seq_len hidden",
        "q_weight": "q_width hidden",
        "q_bias": "q_width",
        "k_weight": "kv_width hidden",
        "k_bias": "kv_width",
        "v_weight": "kv_width hidden",
        "v_bias": "kv_width",
    },
    outputs={
        "query_states": "batch_size seq_len q_heads head_dim",
        "key_states": "batch_size seq_len kv_heads head_dim",
        "value_states": "batch_size seq_len kv_heads head_dim",
    },
    atol=0.002,
    rtol=0.05,
    constants=pick(OFFICIAL["constants"], "hidden", "q_heads", "kv_heads", "head_dim"),
    expressions={"q_width": "q_heads * head_dim", "kv_width": "kv_heads * head_dim"},
    workloads=[{"batch_size": case.batch, "seq_len": case.seq_len} for case in FULL],
    small=[{"batch_size": 1, "seq_len": 3}, {"batch_size": 2, "seq_len": 35}],
    small_constants={"hidden": 256, "q_heads": 2, "kv_heads": 1},
)
