"""Merging attention results on the CPU."""

import math
from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from ...backends.cpu.attention.softmax import merge_weights
from ...backends.cpu.jit.compiler import Floats
from ...backends.cpu.jit.elements import locate_head, read, read_float, write
from ...backends.cpu.jit.instruction_sets import LANES
from ...backends.cpu.jit.structs import View, view
from ...backends.cpu.jit.threads import ELEMENT_WORK, Kernel
from ...backends.cpu.jit.vectors import INFINITY, floats_at, lane_max, splat

TASK_ROWS = 256


class Merge(NamedTuple):
    out_a: View
    lse_a: View
    out_b: View
    lse_b: View
    out: View
    lse: View  # contiguous
    rows: int
    heads: int
    width: int
    lse_scale: float


@Kernel
def merge_rows(job: Merge, task: int, scratch: Floats) -> None:
    for row in range(task * TASK_ROWS, min((task + 1) * TASK_ROWS, job.rows)):
        token, head = divmod(row, job.heads)
        lse_a, lse_b = read_float(job.lse_a, token, head), read_float(job.lse_b, token, head)
        # Subtracting before the change of base keeps the precision of large lses.
        largest = max(lse_a, lse_b) if lse_a != -INFINITY or lse_b != -INFINITY else 0.0
        _, weight_a, weight_b = merge_weights(
            splat((lse_a - largest) / job.lse_scale), splat((lse_b - largest) / job.lse_scale)
        )
        total = weight_a + weight_b
        floats_at(job.lse.address)[row] = largest + math.log2(lane_max(total)) * job.lse_scale
        weight_a, weight_b = weight_a / total, weight_b / total
        a, b = locate_head(job.out_a, 0, token, head), locate_head(job.out_b, 0, token, head)
        target = locate_head(job.out, 0, token, head)
        for at in range(0, job.width, LANES):
            merged = splat(0.0)
            # An empty part may hold anything, even NaN.
            if lse_a != -INFINITY:
                merged = read(job.out_a, a, at, job.width) * weight_a
            if lse_b != -INFINITY:
                merged = merged + read(job.out_b, b, at, job.width) * weight_b
            write(job.out, target, at, job.width, merged)


def merge_attention(
    out_a: Tensor, lse_a: Tensor, out_b: Tensor, lse_b: Tensor, lse_scale: float, out: Tensor, lse: Tensor
) -> Callable[..., None]:
    tokens, heads, width = out.shape
    rows = tokens * heads
    job = Merge(
        out_a=view(out_a),
        lse_a=view(lse_a),
        out_b=view(out_b),
        lse_b=view(lse_b),
        out=view(out),
        lse=view(lse),
        rows=rows,
        heads=heads,
        width=width,
        lse_scale=lse_scale,
    )
    return merge_rows(job, -(-rows // TASK_ROWS), rows * width * ELEMENT_WORK)
