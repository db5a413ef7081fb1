"""The mla suite's official signature, workloads and tolerance."""

from ...official import Axes, OfficialProblem, pick
from .cases import FULL, OFFICIAL


def _axes(requests: int, tokens: int, pages: int) -> Axes:
    return {"batch_size": requests, "num_pages": pages, "num_kv_indices": tokens}


PROBLEM = OfficialProblem(
    inputs={
        "q_nope": "batch_size heads latent_dim",
        "q_pe": "batch_size heads rope_dim",
        "ckv_cache": "num_pages page_size latent_dim",
        "kpe_cache": "num_pages page_size rope_dim",
        "kv_indptr": "len_indptr :int32",
        "kv_indices": "num_kv_indices :int32",
        "sm_scale": ":float32",
    },
    outputs={"output": "batch_size heads latent_dim", "lse": "batch_size heads :float32"},
    atol=0.01,
    rtol=0.01,
    constants=pick(OFFICIAL["constants"], "heads", "latent_dim", "rope_dim", "page_size"),
    expressions={"len_indptr": "batch_size + 1"},
    workloads=[_axes(len(case.lengths), sum(case.lengths), case.pages) for case in FULL],
    small=[_axes(1, 8, 64), _axes(3, 200, 512)],
    lengths=[case.lengths for case in FULL],
)
