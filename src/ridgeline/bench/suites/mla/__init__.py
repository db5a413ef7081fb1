"""Multi-head latent attention: one new token per request over a paged cache."""

from ...contract import SYNTHETIC_LENGTHS, Suite
from . import cases, peers, problem

SUITE = Suite(
    "mla",
    full=cases.FULL,
    spread=cases.SPREAD,
    wide=cases.WIDE,
    peers=peers.peers,
    function="mla_decode",
    signature=(
        "q_nope[batch,heads,latent_dim] q_pe[batch,heads,rope_dim] ckv_cache[pages,page_size,latent_dim] "
        "kpe_cache[pages,page_size,rope_dim] kv_indptr[len_indptr]:int32 kv_indices[used_pages]:int32 "
        "-> out[batch,heads,latent_dim] lse[batch,heads]:fp32"
    ),
    problem=problem.PROBLEM,
    note=SYNTHETIC_LENGTHS,
)
