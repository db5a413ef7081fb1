"""Faults that only a GPU would show, ruled out in the compiler's output."""

import re
import subprocess
import sys

import pytest
import torch

import ridgeline as rl
from ridgeline.backends.gpu import tables
from support import blank_calls as calls
from support.stand_in import GPUS, compiling_for, recording_launches


@pytest.mark.parametrize("tokens", [128, 4096])
def test_every_warp_has_read_a_blocks_sum_before_the_next_product_overwrites_it(tokens):
    with compiling_for(GPUS[100]) as kernels:
        calls.fp8(tokens)
    loop = min((loop for loop in kernels[1].loops if "UTCQMMA" in loop), key=len)
    two_rounds = " ".join(re.findall(r"\b(UTCQMMA|LDTM|BAR\.SYNC)", loop) * 2)
    assert "LDTM BAR.SYNC" in two_rounds
    assert "LDTM UTCQMMA" not in two_rounds
    assert loop.index("UTCQMMA") < loop.index("UTMALDG"), "the loads no longer run ahead of the products"


@pytest.mark.parametrize(("capability", "hopper"), [(89, False), (90, False), (90, True)])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_fp8_tensor_cores_sum_only_for_bf16_results(capability, hopper, dtype):
    """They keep about 14 bits of a sum."""
    forced = tables.intercept(lambda choice: choice.config._replace(hopper=hopper))
    with compiling_for(GPUS[capability]) as kernels, forced:
        calls.fp8(300, 256, (4, 1, 1), 128, dtype)
    sums_in_fp8 = re.search(r"mma\S*\.e4m3\.e4m3", kernels[1].compiled.asm["ptx"])
    assert bool(sums_in_fp8) == (dtype == torch.bfloat16)


@pytest.mark.parametrize(
    ("capability", "rows", "gap", "described"),
    [
        (100, 128, 64, False),
        (120, 128, 64, False),
        (100, 128, 0, True),
        (100, 1024, 64, True),
        (90, 128, 64, True),
    ],
)
def test_blackwell_gets_no_descriptor_of_a_small_tensor_with_gaps(capability, rows, gap, described):
    weights = calls.empty(3 * rows, 256 + gap)[:, :256].chunk(3)
    forced = tables.intercept(lambda choice: choice.config._replace(tma=True))
    with recording_launches(GPUS[capability]) as launches, forced:
        rl.qkv_projection(calls.empty(4096, 256), *weights, head_dim=128)
    assert any(hasattr(argument, "block_shape") for argument in launches[0].arguments) == described


WITHOUT_GLUON = """
from triton.experimental.gluon.language.nvidia import hopper

del hopper.warpgroup_mma
from ridgeline.backends.gpu import tables
from support import blank_calls as calls
from support.stand_in import GPUS, recording_launches

def call_each():
    with recording_launches(GPUS[90]) as launches:
        calls.prefill(12000, 10), calls.mla(70000, 64), calls.qkv(8192), calls.routing(4096), calls.fp8(4096)
    return launches

chosen = []
with tables.intercept(lambda choice: chosen.append(choice) or choice.config):
    call_each()
tuned = [choice._replace(config=choice.config._replace(hopper=True)) for choice in chosen]
tables.save(tables.user_folder(), GPUS[90], tuned)
print(len(call_each()))
"""


def test_the_ops_outlive_a_change_in_gluon_even_if_a_table_asks_for_it(tmp_path, monkeypatch):
    monkeypatch.setenv("RIDGELINE_CACHE", str(tmp_path))
    monkeypatch.setenv("PYTHONPATH", ":".join(sys.path))
    assert subprocess.check_output([sys.executable, "-c", WITHOUT_GLUON], text=True) == "8\n"
