"""Fast LLM inference ops for PyTorch, on NVIDIA GPUs and on CPUs."""

from importlib import import_module
from typing import TYPE_CHECKING

from ._shield import shielded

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
    "reference",
    "route_experts",
]

if TYPE_CHECKING:
    from . import reference
    from .ops import (
        Fp8Weight,
        Routing,
        fp8_qkv_projection,
        grouped_topk,
        merge_attention,
        mla_decode,
        qkv_projection,
        quantize_fp8_weight,
        ragged_prefill,
        route_experts,
    )
else:

    def __getattr__(name: str) -> object:
        # Lazy, so that commands which need no tensors don't wait for torch.
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        import_module("torch")  # here, since it sets up the thread that imports it
        module = shielded(lambda: import_module(".reference" if name == "reference" else ".ops", __name__))
        globals()[name] = value = module if name == "reference" else getattr(module, name)
        return value

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
