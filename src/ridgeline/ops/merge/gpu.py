"""`merge_attention` in Triton."""

import triton
import triton.language as tl

from ...backends.gpu import softmax
from ...backends.gpu.launch import Heads, StridedMatrix, cdiv, head_pointers, next_power_of_2, offset, strided
from ...backends.gpu.operand import Operand
from ...backends.gpu.plan import Plan, planned

TILE_ELEMENTS = 2048


@planned
def merge_attention(
    plan: Plan,
    out_a: Operand,
    lse_a: Operand,
    out_b: Operand,
    lse_b: Operand,
    lse_scale: float,
    out: Operand,
    lse: Operand,
) -> None:
    tokens, heads, width = out.shape
    block_columns = min(next_power_of_2(width), TILE_ELEMENTS)
    block_rows = TILE_ELEMENTS // block_columns
    plan.launch(
        _merge,
        (cdiv(tokens * heads, block_rows), cdiv(width, block_columns)),
        out_a=strided(Heads, out_a),
        lse_a=strided(StridedMatrix, lse_a),
        out_b=strided(Heads, out_b),
        lse_b=strided(StridedMatrix, lse_b),
        out=out,
        lse=lse,
        row_count=tokens * heads,
        heads=heads,
        lse_scale=lse_scale,
        WIDTH=width,
        BLOCK_ROWS=block_rows,
        BLOCK_COLUMNS=block_columns,
    )


@triton.jit
def _load_part(out, lse, token, head, columns, live, inside):
    lse_pointers = lse.pointer + offset(token, lse.row_stride) + offset(head, lse.column_stride)
    part_lse = tl.load(lse_pointers, mask=live, other=0.0)
    values = tl.load(head_pointers(out, token, head, columns), mask=inside, other=0.0)
    return tl.where(part_lse[:, None] == float("-inf"), 0.0, values.to(tl.float32)), part_lse[:, None]


@triton.jit(do_not_specialize=["row_count", "heads"])
def _merge(
    out_a,
    lse_a,
    out_b,
    lse_b,
    out,
    lse,
    row_count,
    heads,
    lse_scale,
    WIDTH: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
):
    rows = tl.program_id(0) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    columns = tl.program_id(1) * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)
    live = rows < row_count
    inside = live[:, None] & (columns < WIDTH)
    a, a_lse = _load_part(out_a, lse_a, rows // heads, rows % heads, columns, live, inside)
    b, b_lse = _load_part(out_b, lse_b, rows // heads, rows % heads, columns, live, inside)

    # Subtracting before changing base keeps the precision of large lses.
    peak = tl.maximum(tl.maximum(a_lse, b_lse), -3.0e38)
    a_weight, b_weight = tl.exp2((a_lse - peak) / lse_scale), tl.exp2((b_lse - peak) / lse_scale)
    factor, log_total = softmax.finish(0.0, a_weight + b_weight, False)
    result = (a * (a_weight * factor) + b * (b_weight * factor)).to(out.dtype.element_ty)
    tl.store(out + offset(rows, WIDTH)[:, None] + columns, result, mask=inside)
    tl.store(lse + rows[:, None], peak + log_total * lse_scale, mask=live[:, None] & (tl.program_id(1) == 0))
