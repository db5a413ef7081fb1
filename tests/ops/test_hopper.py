"""The warp-specialised kernels, forced onto small and awkward inputs that no rule would give them."""

import faulthandler
import math
import sys
from functools import partial

import pytest
import torch

from support.cases import FP16, fp8, indptr, mla, prefill, qkv, route
from support.layouts import same_bits

pytestmark = pytest.mark.backends("interpreter", "cuda")
both_schedules = pytest.mark.parametrize("take_turns", [False, True])

STUCK_SECONDS = 90
HEADS = {"heads": (6, 2), "dims": (128, 128)}
PREFILL_TILE = {"block_m": 128, "block_n": 128, "stages": 2, "tma": True}
PRODUCT_TILE = {"block_m": 128, "block_n": 128, "stages": 4, "tma": True}
TALL_TILE = PRODUCT_TILE | {"block_m": 256}

CASES = {
    "prefill": (partial(prefill, [1, 0, 300, 43, 60], [5, 9, 400, 0, 129], **HEADS), PREFILL_TILE),
    "prefill-options": (
        partial(
            prefill, [300, 3], [600, 2], heads=(2, 2), dims=(96, 48), dtype=FP16, causal=False,
            window_left=200, softcap=2.0, sinks=torch.arange(2.0), lse_base=math.e,
        ),
        PREFILL_TILE,
    ),
    "qkv": (partial(qkv, 401, width=328, heads=(9, 3, 3), head_dim=72, biases="qv"), PRODUCT_TILE),
    "fp8": (partial(fp8, 401, width=200, heads=(3, 1, 1), head_dim=128, norms="q"), PRODUCT_TILE),
    "fp8-tall": (partial(fp8, 300, width=650, heads=(1, 1, 1), head_dim=128), TALL_TILE),
    "route": (partial(route, 301, width=1096), PRODUCT_TILE),
}  # fmt: skip


@pytest.fixture
def forced(backend, monkeypatch):
    """Gives a context in which the ops use the Gluon kernels, and fails the test if none was launched."""
    from ridgeline.backends.gpu import plan, tables

    launch, modules = plan.Plan.launch, []

    def note(self, kernel, *arguments, **options):
        modules.append(kernel.fn.__module__)
        launch(self, kernel, *arguments, **options)

    monkeypatch.setattr(plan.Plan, "launch", note)

    def force(**settings):
        return tables.intercept(lambda choice: choice.config._replace(hopper=True, **settings))

    if backend.name == "interpreter":
        from support.interpreter import gluon

        gluon.simulate()
        yield force
    elif torch.cuda.get_device_capability() == (9, 0):
        # A deadlocked kernel never returns to Python, so only ending the process ends the test.
        faulthandler.dump_traceback_later(STUCK_SECONDS, exit=True, file=sys.__stderr__)
        yield force
        torch.cuda.synchronize()
        faulthandler.cancel_dump_traceback_later()
    else:
        pytest.skip("needs a Hopper GPU")
    assert any(module.endswith("hopper") for module in modules)


def check_repeatedly(backend, call):
    first = call.check()
    # On a GPU, a race seldom shows in one run.
    assert all(same_bits(call.run(), first) for _ in range(5 * (backend.name == "cuda")))


@pytest.mark.sanitize
@both_schedules
@pytest.mark.parametrize("name", CASES)
def test_matches_the_oracle(backend, forced, name, take_turns):
    build, tile = CASES[name]
    with forced(**tile, take_turns=take_turns and tile["block_m"] <= 128):
        check_repeatedly(backend, build().on(backend))


@pytest.mark.sanitize
@pytest.mark.parametrize(
    ("heads", "queries", "block_m", "stages"), [(16, None, 16, 2), (5, 3, 16, 1), (80, None, 64, 2)]
)
def test_mla(backend, forced, heads, queries, block_m, stages):
    call = mla([700, 0, 64, 5], heads=heads, queries=queries, widths=(512, 64))
    with forced(block_m=block_m, block_n=64, warps=4 if block_m == 16 else 8, stages=stages):
        check_repeatedly(backend, call.on(backend))


def test_a_left_padded_transformers_cache(backend, forced):
    call = prefill([60] * 3, [390, 4, 253], page_size=400, kv_starts=[0, 386, 137], **HEADS).on(backend)
    k, v = (call[name].transpose(1, 2).contiguous().transpose(1, 2) for name in "kv")
    with forced(**PREFILL_TILE):
        call.but(k=k, v=v, block_table=call["block_table"][:, :1]).check()


def test_nan_outside_a_request_stays_outside(backend, forced):
    call = prefill([300], **HEADS).but(qo_indptr=indptr([140, 1, 50], start=50))
    call = call.but(kv_indptr=call["qo_indptr"])
    for name in "qkv":
        call[name][:50] = call[name][241:] = math.nan
    with forced(**PREFILL_TILE):
        out, _ = call.on(backend).check()
    assert out.isfinite().all()


@pytest.mark.parametrize(("name", "spoiled"), [("qo_indptr", slice(0, 150)), ("kv_indptr", slice(0, 100))])
def test_a_bad_indptr_gives_nan(backend, forced, name, spoiled):
    call = prefill([50, 50, 50], [60, 60, 60], **HEADS).on(backend)
    call[name][1] = 10**6
    with forced(**PREFILL_TILE):
        out, _ = call.run()
    assert out[spoiled].isnan().all()
    assert out[spoiled.stop :].isfinite().all()
