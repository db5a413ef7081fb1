"""The query, key and value projections, with bias."""

from ...contract import Suite
from . import cases, peers, problem

SUITE = Suite(
    "qkv",
    full=cases.FULL,
    spread=cases.SPREAD,
    wide=cases.WIDE,
    peers=peers.peers,
    function="qkv_projection",
    signature=(
        "x[batch,seq_len,hidden] q_weight[q_width,hidden] k_weight[kv_width,hidden] "
        "v_weight[kv_width,hidden] q_bias[q_width] k_bias[kv_width] v_bias[kv_width] "
        "-> q[batch,seq_len,q_heads,head_dim] k[batch,seq_len,kv_heads,head_dim] "
        "v[batch,seq_len,kv_heads,head_dim]"
    ),
    problem=problem.PROBLEM,
)
