"""The suites' shapes, counts, checks and peers, on cases small enough for any machine."""

import dataclasses
import math

import pytest
import torch

from ridgeline import ops, reference
from ridgeline.bench import catalog
from ridgeline.bench.suites import SUITES
from ridgeline.bench.suites.fp8 import peers as fp8_peers
from ridgeline.bench.suites.fp8.cases import Fp8Case
from ridgeline.bench.suites.mla import peers as mla_peers
from ridgeline.bench.suites.mla.cases import MlaCase
from ridgeline.bench.suites.prefill.cases import PrefillCase
from ridgeline.bench.suites.qkv.cases import QkvCase
from ridgeline.bench.suites.routing import peers as routing_peers
from ridgeline.bench.suites.routing.cases import RoutingCase
from ridgeline.measure.check import Mismatch
from ridgeline.measure.roofline import Roofline
from ridgeline.measure.timer import CpuTimer
from ridgeline.ops.fp8.reference import dequantize, quantize

CPU = torch.device("cpu")
PREFILL = PrefillCase((1, 40, 23), (1, 40, 23), q_heads=4, kv_heads=2, head_dim=64, value_dim=64)
MLA = MlaCase((5, 70, 33), heads=4, latent_dim=512, rope_dim=64, page_size=1, pages=300, sm_scale=0.1)
QKV = QkvCase(2, 300, hidden=96, q_heads=2, kv_heads=1, head_dim=32)
FP8 = Fp8Case(2, 70, hidden=512, q_heads=8, kv_heads=1, head_dim=128)
ROUTING = RoutingCase(300, hidden=64, experts=64, num_groups=8, top_groups=4, top_k=6, scale=2.5)
SUITE_OF = {type(suite.full[0]): suite for suite in SUITES.values()}
vary = dataclasses.replace
SMALL = [
    *(PREFILL, MLA, QKV, FP8, ROUTING),
    vary(PREFILL, kv_lens=(50, 90, 23), page_size=16),
    vary(PREFILL, q_lens=(1, 300), kv_lens=(70, 310), window_left=20, page_size=16),
    vary(PREFILL, q_lens=(100, 130), kv_lens=(100, 200)),
    vary(PREFILL, window_left=7, value_dim=32, dtype=torch.float32),
    vary(MLA, lengths=(1100, 7), page_size=16),
    vary(QKV, dtype=torch.float16),
    vary(FP8, batch=1, seq_len=3, prequantized=True),
    vary(ROUTING, num_groups=1, top_groups=1, dtype=torch.float32),
]
# A suite with no case above is tested on its cheapest one.
SMALL += [
    min([*suite.full, *suite.wide], key=lambda case: case.flops + case.bytes)
    for kind, suite in SUITE_OF.items()
    if kind not in set(map(type, SMALL))
]


def case_id(case):
    return f"{type(case).__name__} {case.name}"


def solve(case, inputs):
    return getattr(reference, SUITE_OF[type(case)].function)(**inputs)


def test_the_official_cases_are_all_there():
    sizes = {name: len(SUITES[name].full) for name in ("prefill", "mla", "qkv", "routing", "fp8")}
    assert sizes == {"prefill": 21, "mla": 47, "qkv": 16, "routing": 16, "fp8": 16}
    for case, official in zip(SUITES["mla"].full, catalog.facts("mla")["cases"], strict=True):
        assert (len(case.lengths), sum(case.lengths)) == (official["batch"], official["total_tokens"])


@pytest.mark.parametrize("suite", SUITES.values(), ids=SUITES)
def test_different_cases_have_different_names(suite):
    cases = {*suite.default, *suite.full, *suite.wide}
    assert len({case.name for case in cases}) == len(cases)


def test_prefill_counts_only_visible_keys():
    case = vary(PREFILL, q_lens=(3,), kv_lens=(10,))
    per_pair = 2 * 4 * 128
    assert case.flops == (8 + 9 + 10) * per_pair
    assert vary(case, window_left=8).flops == (8 + 9 + 9) * per_pair
    assert case.bytes - vary(case, window_left=1).bytes == 6 * 2 * 128 * 2


@pytest.mark.parametrize("case", [PREFILL, QKV, FP8, vary(FP8, prequantized=True), ROUTING], ids=case_id)
def test_bytes_are_the_inputs_and_outputs(case):
    inputs = case.inputs(CPU)
    values = [v.data if isinstance(v, ops.Fp8Weight) else v for v in (*inputs.values(), *solve(case, inputs))]
    assert case.bytes == pytest.approx(sum(v.nbytes for v in values if torch.is_tensor(v)), rel=1e-3)


def test_a_cpus_limit_for_fp8_allows_for_its_bf16_rate():
    roofline = Roofline(CPU, CpuTimer())
    roofline.limits.flops_per_s = {"float16": 1e6, "float32": 2e6, "bfloat16": 4e6}
    for case, rate in ((QKV, 2), (FP8, 4)):
        assert roofline.compute_us(vary(case, dtype=torch.float16)) == pytest.approx(case.flops / rate)


def test_inputs_follow_the_seed():
    first, again, other = (MLA.inputs(CPU, seed)["kv_indices"] for seed in (0, 0, 1))
    assert torch.equal(first, again)
    assert not torch.equal(first, other)
    assert len(first.unique()) == len(first)


@pytest.mark.parametrize("case", SMALL, ids=case_id)
def test_the_reference_and_our_op_pass(case):
    inputs = case.inputs(CPU)
    expected = case.expected(inputs)
    expected.check(solve(case, inputs))
    expected.check(case.run(inputs))


@pytest.mark.parametrize("case", SMALL, ids=case_id)
def test_every_cpu_peer_solves_the_problem(case):
    inputs = case.inputs(CPU)
    expected = case.expected(inputs)
    for peer in SUITE_OF[type(case)].peers(case, CPU).values():
        expected.check_peer(peer(inputs)())


def test_the_gpu_peers_formulas(monkeypatch):
    """The functions that a GPU compiles, run eagerly around stand-ins for its two special products."""

    def scaled_mm(a, b, a_scale, b_scale, out_dtype):
        assert (len(a) % 4, a_scale.stride(), b_scale.stride()) == (0, (1, len(a)), (1, len(b_scale)))
        return (dequantize(a, a_scale, 1, torch.float32) @ dequantize(b, b_scale, 128, torch.float32)).to(
            out_dtype
        )

    monkeypatch.setattr(torch, "_scaled_mm", scaled_mm)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    for module in (fp8_peers, mla_peers, routing_peers):
        monkeypatch.setattr(module, "compiled", lambda function, **options: function)
    for case, peer in [
        (FP8, fp8_peers.scaled_mm),
        (vary(FP8, seq_len=3, prequantized=True), fp8_peers.scaled_mm),
        (MLA, mla_peers.compiled_batch),
        (vary(ROUTING, dtype=torch.float32), routing_peers.compiled_chain),
    ]:
        inputs = case.inputs(CPU)
        case.expected(inputs).check_peer(peer(case, inputs)())


@pytest.mark.parametrize("block_rows", [1, 128])
def test_the_cpu_peers_fp8_rounding_is_exact(block_rows):
    generator = torch.Generator().manual_seed(0)
    matrix = torch.randn(256, 384, generator=generator) ** 7  # reaches e4m3's subnormals
    expected = dequantize(*quantize(matrix, block_rows), block_rows, torch.float32)
    assert torch.equal(fp8_peers._round_trip(matrix, block_rows), expected)


def drop_last_page(inputs):
    indptr = inputs["kv_indptr"].clone()
    indptr[-1] -= 1
    return {"kv_indptr": indptr}


FAULTS = {
    "prefill, one dropped key": (PREFILL, lambda inputs: {"window_left": 38}),
    "prefill, wrong head": (PREFILL, lambda inputs: {"v": inputs["v"].flip(1)}),
    "prefill, wrong lse base": (PREFILL, lambda inputs: {"lse_base": math.e}),
    "mla, one dropped key": (MLA, drop_last_page),
    "mla, wrong head": (MLA, lambda inputs: {"q_pe": inputs["q_pe"].roll(1, 1)}),
    "qkv, ignored bias": (QKV, lambda inputs: {"v_bias": None}),
    "fp8, ignored norm weight": (FP8, lambda inputs: {"k_norm_weight": inputs["k_norm_weight"].abs()}),
    "routing, ignored groups": (ROUTING, lambda inputs: {"top_groups": 8}),
    "routing, ignored scale": (ROUTING, lambda inputs: {"scale": 1.0}),
}


@pytest.mark.parametrize("oracle", [torch.float64, torch.float32])
@pytest.mark.parametrize("fault", FAULTS)
def test_a_faulty_kernel_fails(fault, oracle, monkeypatch):
    if oracle == torch.float32:
        monkeypatch.setattr("ridgeline.bench.oracle.CPU_FLOAT64_FLOPS", 0)
    case, change = FAULTS[fault]
    inputs = case.inputs(CPU)
    expected = case.expected(inputs)
    assert expected.dtype == (torch.float64 if case is ROUTING else oracle)
    expected.check(solve(case, inputs))
    with pytest.raises(Mismatch):
        expected.check(solve(case, inputs | change(inputs)))


def test_routing_on_rounded_logits_passes_only_as_a_peer():
    inputs = ROUTING.inputs(CPU)
    expected = ROUTING.expected(inputs)
    result = reference.grouped_topk(expected.logits.bfloat16(), inputs["bias"], **ROUTING.options)
    expected.check_peer(result)
    with pytest.raises(Mismatch):
        expected.check(result)


@pytest.mark.parametrize("spoil", [lambda q: q * 1.1, lambda q: q.index_fill(1, torch.tensor(7), 0)])
def test_a_wrong_peer_fails(spoil):
    inputs = QKV.inputs(CPU)
    q, k, v = solve(QKV, inputs)
    with pytest.raises(Mismatch):
        QKV.expected(inputs).check_peer((spoil(q), k, v))
