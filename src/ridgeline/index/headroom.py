"""Estimates how far a single case's best time is from its GPU's data-sheet limits."""

import re
from math import prod
from typing import NamedTuple

from .digests import Json
from .terms import words
from .views import Headroom


class Peaks(NamedTuple):
    bytes_per_s: float
    flops_per_s: float  # dense, on 16-bit operands; it doubles with each halving of their width
    least_bits: int  # the narrowest operands that the tensor cores take


# The SXM parts, by words of the product's name. The first that fits counts.
PEAKS = {
    "a100 40gb": Peaks(1.555e12, 312e12, 8),
    "a100": Peaks(2.039e12, 312e12, 8),
    "h100": Peaks(3.35e12, 989e12, 8),
    "h200": Peaks(4.8e12, 989e12, 8),
    "b200": Peaks(8e12, 2.25e15, 4),
    "gb200": Peaks(8e12, 2.5e15, 4),
}


def _bits(dtype: str) -> int:
    digits = re.search("[0-9]{1,3}", dtype)
    return max(int(digits[0]), 1) if digits else 8


def _flops(family: str, axes: dict[str, int]) -> int:
    def size(*names: str, default: int = 0) -> int:
        return next((axes[name] for name in names if name in axes), default)

    batch = size("batch", "batch_size", "b", default=1)
    if {"gemm", "matmul", "bmm"} & set(words(family)):
        return 2 * batch * size("m") * size("n") * size("k")
    if {"attention", "gqa", "mha", "mla"} & set(words(family)):
        lengths = size("q_len", "seq_len_q", "seq_len") * size("kv_len", "seq_len_kv", "seq_len")
        return 4 * batch * size("heads", "num_heads", "num_qo_heads") * lengths * size("head_dim")
    return 0


def _peaks(hardware: Json) -> Peaks | None:
    name = f"{hardware['product']} {hardware.get('formFactor', '')}"
    named = set(words(re.sub(r"(?i)(?<=0) gb\b", "gb", name)))
    if named & {"pcie", "nvl", "mig"} or hardware.get("count", 1) > 1:
        return None
    return next((peaks for key, peaks in PEAKS.items() if named.issuperset(key.split())), None)


def headroom(best_ns: float, parts: dict[str, Json]) -> Headroom | None:
    """None for a suite, an unlisted GPU, or a case that beats the estimate by reading part of a tensor."""
    peaks = _peaks(parts["environment"]["spec"]["hardware"])
    tensors = list(parts.get("workload", {"spec": {}})["spec"].get("tensors", {}).values())
    if not peaks or not tensors:
        return None
    operation = parts["operation"]["spec"]
    axes = {name: axis["value"] for name, axis in operation["axes"].items() if "value" in axis}
    flops = _flops(operation["family"], axes | parts["workload"]["spec"]["axes"])
    size = sum(prod(map(float, tensor["shape"])) * _bits(tensor["dtype"]) / 8 for tensor in tensors)
    narrowest = min((_bits(tensor["dtype"]) for tensor in tensors if tensor["dtype"] != "bool"), default=16)
    width = next((bits for bits in (4, 8, 16) if bits >= max(narrowest, peaks.least_bits)), 32)
    limits = {
        "memory": size / peaks.bytes_per_s * 1e9,
        "compute": flops / (peaks.flops_per_s * 16 / width) * 1e9,
    }
    bound = max(limits, key=limits.__getitem__)
    if not 0 < limits[bound] <= best_ns:
        return None
    return {"limitNs": limits[bound], "bound": bound, "factor": best_ns / limits[bound]}
