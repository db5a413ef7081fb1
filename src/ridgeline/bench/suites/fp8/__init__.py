"""The three projections in block-scaled FP8, with RMSNorm over each query and key head."""

from ...contract import Suite
from .. import qkv
from . import cases, peers, problem

SUITE = Suite(
    "fp8",
    full=cases.FULL,
    spread=cases.SPREAD,
    wide=cases.WIDE,
    peers=peers.peers,
    function="fp8_qkv_projection",
    signature=qkv.SUITE.signature.replace("->", "q_norm_weight[head_dim] k_norm_weight[head_dim] ->"),
    problem=problem.PROBLEM,
)
