"""Calls that cross the CPU back end's boundaries, and a way to run code in a new process."""

import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import ridgeline
from support.cases import FP16, FP32, fp8, merge, mla, prefill, qkv, quantize, route, topk

TESTS = Path(__file__).resolve().parents[2]
PACKAGE = Path(ridgeline.__file__).resolve().parent

# One of each op, with enough work for several threads.
OPS = {
    "prefill": partial(prefill, [300, 1, 70], [400, 900, 70], heads=(8, 2), dims=(128, 128)),
    "mla": partial(mla, [2100, 0, 7, 300], widths=(512, 64)),
    "merge": partial(merge, 300, 8, width=128),
    "qkv": partial(qkv, 150, width=1100, heads=(5, 2, 2), head_dim=72),
    "fp8": partial(fp8, 150, width=1100, heads=(5, 2, 2), head_dim=72),
    "quantize": partial(quantize, 600, 700),
    "route": partial(route, 300, width=1280),
    "topk": partial(topk, 600),
}

# Chunks, panels, bands, slabs, splits and short tiles, each with a ragged last one.
TILINGS = OPS | {
    "prefill-decode": partial(prefill, [1, 2, 1], [1500, 700, 3], heads=(20, 10), page_size=16),
    "prefill-one-kv-head": partial(prefill, [37], [300], heads=(7, 1), dims=(192, 80), softcap=20.0),
    "prefill-window": partial(prefill, [400], heads=(3, 3), dims=(48, 48), window_left=99, dtype=FP16),
    "prefill-large-partials": partial(prefill, [1], [2100], heads=(512, 32), dims=(16, 256)),
    "mla-short-tiles": partial(mla, [300], heads=100, widths=(512, 64), page_size=64),
    "mla-many-heads-split": partial(mla, [2100], heads=128, widths=(128, 16), dtype=FP32),
    "mla-speculative": partial(mla, [700, 3], heads=5, queries=3, dtype=FP16),
    **{f"qkv-{rows}": partial(qkv, rows, width=2112, heads=(3, 1, 1)) for rows in (1, 12, 13, 33, 65)},
    "qkv-one-row-long": partial(qkv, 1, width=8256, heads=(3, 1, 1), head_dim=7, dtype=FP16),
    "qkv-odd-depth": partial(qkv, 70, width=1027, heads=(3, 1, 1), head_dim=7),
    "qkv-fp16": partial(qkv, 300, width=600, heads=(9, 1, 1), dtype=FP16),
    "qkv-fp32": partial(qkv, 131, width=600, dtype=FP32),
    **{f"fp8-prequantized-{rows}": partial(fp8, rows, width=2176, prequantized="qkv") for rows in (5, 7, 90)},
    "fp8-mixed-odd-depth": partial(fp8, 17, width=2051, prequantized="k", dtype=FP16),
    "fp8-slabs": partial(fp8, 2100, width=1030, heads=(2, 1, 1), head_dim=16),
    "route-fp32-weight": partial(route, 70, width=600, experts=160, weight_dtype=FP32),
    "route-slabs": partial(route, 8300, width=64, experts=64),
}


def run_python(*arguments, package=PACKAGE, **environment):
    """Returns what a new interpreter prints. It must succeed."""
    paths = os.pathsep.join(map(str, [package.parent, TESTS]))
    variables = os.environ | {"PYTHONPATH": paths} | {name: str(value) for name, value in environment.items()}
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=600, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout
