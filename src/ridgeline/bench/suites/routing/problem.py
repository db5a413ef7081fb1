"""The routing suite's official signature, workloads and tolerance."""

from ...official import OfficialProblem, pick
from .cases import FULL, OFFICIAL

PROBLEM = OfficialProblem(
    inputs={
        "hidden_states": "num_tokens hidden",
        "weight": "experts hidden",
        "expert_bias": "experts",
        "routed_scaling_factor": ":float32",
    },
    outputs={"topk_idx": "num_tokens top_k :int64", "topk_weight": "num_tokens top_k :float32"},
    atol=0.44,
    rtol=0.01,
    constants=pick(OFFICIAL["constants"], "hidden", "experts", "top_k"),
    workloads=[{"num_tokens": case.tokens} for case in FULL],
    small=[{"num_tokens": 1}, {"num_tokens": 9}],
    small_constants={"hidden": 256},
    scalars={"routed_scaling_factor": OFFICIAL["constants"]["scale"]},
)
