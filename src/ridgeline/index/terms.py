"""Search terms. Runs and queries are spelt the same way here, and the full-text table only compares them.

A word is bare (`rmsnorm`), a filter is `:gpu:b200`, an axis `:tokens=2048`, and an axis of one of a
suite's cases `:case:tokens=2048`.
"""

import re
import unicodedata
from collections.abc import Iterable

FILTERS = (
    *("op", "family", "model", "gpu", "arch", "dtype", "shape", "layout", "framework", "language"),
    *("cuda", "trust", "license", "source", "installable", "status", "implementation"),
)

DTYPES = {
    "bfloat16": "bf16",
    "float16": "fp16",
    "float32": "fp32",
    "float64": "fp64",
    "float8_e4m3fn": "fp8_e4m3",
    "float8_e5m2": "fp8_e5m2",
    "float4_e2m1": "fp4_e2m1",
}
_SYNONYMS = {
    "dtype": DTYPES,
    "installable": {"yes": "true", "no": "false"},
    "framework": {"torch": "pytorch"},
}
_PIECE = re.compile(r"[^\W_]+")


def words(text: str) -> list[str]:
    return _PIECE.findall(unicodedata.normalize("NFKC", text).casefold())


def endings(text: str) -> list[str]:
    """A search matches the start of a term, so a word's endings let `norm` find `rmsnorm`."""
    return [word[start:] for word in words(text) if word.isalpha() for start in range(1, len(word[:40]) - 3)]


def filter_terms(key: str, value: str) -> list[str]:
    """Each must be a run's term for the filter to hold, so `gpu:B200` finds "NVIDIA B200" but no GB200."""
    value = _SYNONYMS.get(key, {}).get(value.lower(), value)
    if key == "shape":
        pieces = ["x".join(re.findall("[0-9]+", value))]
    elif key == "cuda":
        pieces = [".".join(words(value))]
    elif key == "arch":
        pieces = words(re.sub(r"(?i)\bsm_", "sm", value))
    else:
        pieces = words(value)
    return [f":{key}:{piece}" for piece in pieces if piece]


def all_filter_terms(values: Iterable[tuple[str, str | None]]) -> set[str]:
    return {term for key, value in values if value for term in filter_terms(key, value)}


def axis_term(name: str, value: int | str, *, in_suite: bool = False) -> str:
    return f"{':case' * in_suite}:{name}={value}"
