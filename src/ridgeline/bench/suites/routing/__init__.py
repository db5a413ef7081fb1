"""DeepSeek-V3's group-limited choice of experts, router product included."""

from ...contract import Suite
from . import cases, peers, problem

SUITE = Suite(
    "routing",
    full=cases.FULL,
    spread=cases.SPREAD,
    wide=cases.WIDE,
    peers=peers.peers,
    function="route_experts",
    signature=(
        "x[tokens,hidden] weight[experts,hidden] bias[experts] "
        "-> weights[tokens,top_k]:fp32 ids[tokens,top_k]:int64"
    ),
    problem=problem.PROBLEM,
)
