"""Causal attention over a ragged batch."""

from ...contract import SYNTHETIC_LENGTHS, Suite
from . import cases, peers, problem

SUITE = Suite(
    "prefill",
    full=cases.FULL,
    spread=cases.SPREAD,
    wide=cases.WIDE,
    peers=peers.peers,
    function="ragged_prefill",
    signature=(
        "q[tokens,q_heads,head_dim] k[kv_tokens,kv_heads,head_dim] v[kv_tokens,kv_heads,value_dim] "
        "qo_indptr[len_indptr]:int32 -> out[tokens,q_heads,value_dim] lse[tokens,q_heads]:fp32"
    ),
    problem=problem.PROBLEM,
    note=SYNTHETIC_LENGTHS,
)
