"""The prefill suite's official signature, workloads and tolerance."""

from ...official import Axes, OfficialProblem, pick
from .cases import FULL, OFFICIAL


def _axes(requests: int, tokens: int) -> Axes:
    return {"len_indptr": requests + 1, "total_q": tokens, "total_kv": tokens}


PROBLEM = OfficialProblem(
    inputs={
        "q": "total_q q_heads head_dim",
        "k": "total_kv kv_heads head_dim",
        "v": "total_kv kv_heads head_dim",
        "qo_indptr": "len_indptr :int32",
        "kv_indptr": "len_indptr :int32",
        "sm_scale": ":float32",
    },
    outputs={"output": "total_q q_heads head_dim", "lse": "total_q q_heads :float32"},
    atol=0.01,
    rtol=0.01,
    constants=pick(OFFICIAL["constants"], "q_heads", "kv_heads", "head_dim"),
    workloads=[_axes(len(case.q_lens), sum(case.q_lens)) for case in FULL],
    small=[_axes(1, 7), _axes(2, 37)],
    small_constants={"q_heads": 8, "kv_heads": 2},
    lengths=[case.q_lens for case in FULL],
)
