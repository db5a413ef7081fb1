"""The ops. Each folder has the public function, a reference, and a module per back end."""

from .._eager import resolve_imports
from .fp8 import fp8_qkv_projection, quantize_fp8_weight
from .fp8.format import Fp8Weight
from .merge import merge_attention
from .mla import mla_decode
from .prefill import ragged_prefill
from .qkv import qkv_projection
from .routing import grouped_topk, route_experts
from .routing.rule import Routing

__all__ = [
    "Fp8Weight",
    "Routing",
    "fp8_qkv_projection",
    "grouped_topk",
    "merge_attention",
    "mla_decode",
    "qkv_projection",
    "quantize_fp8_weight",
    "ragged_prefill",
    "route_experts",
]

resolve_imports(__name__)  # importing this package must register the ops
