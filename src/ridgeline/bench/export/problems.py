"""Each suite's official signature, axes and tolerance."""

from dataclasses import dataclass, field
from typing import Any

from ..suites import SUITES
from ..suites.drawing import SHAPES

Axes = dict[str, int]


@dataclass(frozen=True)
class Problem:
    """A tensor is written as its axes, then its dtype unless that is bf16. One without axes is a scalar."""

    inputs: dict[str, str]
    outputs: dict[str, str]
    atol: float
    rtol: float
    constants: Axes
    workloads: list[Axes]
    small: list[Axes]  # workloads that Triton's interpreter checks in seconds
    small_constants: Axes = field(default_factory=dict)
    expressions: dict[str, str] = field(default_factory=dict)
    scalars: dict[str, float] = field(default_factory=dict)
    lengths: list[tuple[int, ...]] = field(default_factory=list)


def _constants(suite: str, *names: str) -> Axes:
    return {name: SHAPES[suite]["constants"][name] for name in names}


def _cases(suite: str) -> list[Any]:
    return list(SUITES[suite].full)


def _prefill_axes(requests: int, tokens: int) -> Axes:
    return {"len_indptr": requests + 1, "total_q": tokens, "total_kv": tokens}


def _mla_axes(requests: int, tokens: int, pages: int) -> Axes:
    return {"batch_size": requests, "num_pages": pages, "num_kv_indices": tokens}


def _projection(suite: str, **rest: Any) -> Problem:
    return Problem(
        constants=_constants(suite, "hidden", "q_heads", "kv_heads", "head_dim"),
        expressions={"q_width": "q_heads * head_dim", "kv_width": "kv_heads * head_dim"},
        workloads=[{"batch_size": case.batch, "seq_len": case.seq_len} for case in _cases(suite)],
        small=[{"batch_size": 1, "seq_len": 3}, {"batch_size": 2, "seq_len": 35}],
        small_constants={"hidden": 256, "q_heads": 2, "kv_heads": 1},
        **rest,
    )


def _states(axes: str) -> dict[str, str]:
    return {f"{name}_states": axes.format(heads) for name, heads in _HEADS.items()}


_HEADS = {"query": "q_heads", "key": "kv_heads", "value": "kv_heads"}
_X = {"hidden_states": "batch_size seq_len hidden"}
_WEIGHTS = {"q_weight": "q_width hidden", "k_weight": "kv_width hidden", "v_weight": "kv_width hidden"}
_BIASES = {"q_bias": "q_width", "k_bias": "kv_width", "v_bias": "kv_width"}

# Where the official tolerance varies by workload, these are its tightest.
PROBLEMS = {
    "prefill": Problem(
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
        constants=_constants("prefill", "q_heads", "kv_heads", "head_dim"),
        workloads=[_prefill_axes(len(case.q_lens), sum(case.q_lens)) for case in _cases("prefill")],
        small=[_prefill_axes(1, 7), _prefill_axes(2, 37)],
        small_constants={"q_heads": 8, "kv_heads": 2},
        lengths=[case.q_lens for case in _cases("prefill")],
    ),
    "mla": Problem(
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
        constants=_constants("mla", "heads", "latent_dim", "rope_dim", "page_size"),
        expressions={"len_indptr": "batch_size + 1"},
        workloads=[_mla_axes(len(case.lengths), sum(case.lengths), case.pages) for case in _cases("mla")],
        small=[_mla_axes(1, 8, 64), _mla_axes(3, 200, 512)],
        lengths=[case.lengths for case in _cases("mla")],
    ),
    "qkv": _projection(
        "qkv",
        inputs=_X
        | dict(pair for both in zip(_WEIGHTS.items(), _BIASES.items(), strict=True) for pair in both),
        outputs=_states("batch_size seq_len {} head_dim"),
        atol=0.002,
        rtol=0.05,
    ),
    "routing": Problem(
        inputs={
            "hidden_states": "num_tokens hidden",
            "weight": "experts hidden",
            "expert_bias": "experts",
            "routed_scaling_factor": ":float32",
        },
        outputs={"topk_idx": "num_tokens top_k :int64", "topk_weight": "num_tokens top_k :float32"},
        atol=0.44,
        rtol=0.01,
        constants=_constants("routing", "hidden", "experts", "top_k"),
        workloads=[{"num_tokens": case.tokens} for case in _cases("routing")],
        small=[{"num_tokens": 1}, {"num_tokens": 9}],
        small_constants={"hidden": 256},
        scalars={"routed_scaling_factor": SHAPES["routing"]["constants"]["scale"]},
    ),
    "fp8": _projection(
        "fp8",
        inputs=_X
        | _WEIGHTS
        | _BIASES
        | {"q_norm_weight": "head_dim", "k_norm_weight": "head_dim", "rms_norm_eps": ":float32"},
        outputs=_states("batch_size {} seq_len head_dim"),
        atol=0.005,
        rtol=0.02,
    ),
}
