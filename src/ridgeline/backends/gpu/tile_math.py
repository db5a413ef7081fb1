"""Tiles of a matrix product: reading, multiplying and writing them."""

import triton
import triton.language as tl

from .launch import offset


@triton.jit
def dot(a, b, acc):
    """`acc + a·b`, at the precision of the wider operand."""
    if a.dtype == b.dtype and a.dtype != tl.float32:
        acc = tl.dot(a, b, acc)
    elif a.dtype == tl.bfloat16 and b.dtype == tl.float32:
        # Three bf16 pieces hold all 24 bits of b, and their products with a are exact.
        high = b.to(tl.bfloat16)
        rest = b - high.to(tl.float32)
        middle = rest.to(tl.bfloat16)
        low = (rest - middle.to(tl.float32)).to(tl.bfloat16)
        acc += tl.dot(a, high, tl.dot(a, middle, tl.dot(a, low)))
    else:
        acc = tl.dot(a.to(tl.float32), b.to(tl.float32), acc, input_precision="tf32x3")
    return acc


@triton.jit
def add_logits(queries, keys, logits):
    if queries.dtype == tl.float32 and queries.shape[1] >= 256:
        # Eight warps take a slice of the columns each. Whole fp32 queries would overflow their registers.
        a = queries.reshape(queries.shape[0], 8, queries.shape[1] // 8).permute(1, 0, 2)
        b = keys.reshape(keys.shape[0], 8, keys.shape[1] // 8).permute(1, 2, 0)
        logits += tl.sum(dot(a, b, None), 0)
    else:
        logits = dot(queries, keys.T, logits)
    return logits


@triton.jit
def load_rows(matrix, rows, readable, column, COLUMNS: tl.constexpr, WIDTH: tl.constexpr):
    """Reads WIDTH columns of these rows, zero in unreadable rows and from column COLUMNS on."""
    across, inside = column + tl.arange(0, WIDTH)[None, :], readable[:, None]
    if COLUMNS % WIDTH != 0:
        inside &= across < COLUMNS
    starts = matrix.pointer + offset(rows[:, None], matrix.row_stride)
    return tl.load(starts + offset(across, matrix.column_stride), mask=inside, other=0.0)


@triton.jit
def load_tile(
    matrix,
    row,
    column,
    rows,
    COLUMNS: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    TMA: tl.constexpr,
):
    """Reads a tile of a `[rows, COLUMNS]` matrix, zero past its edges. `column` is a multiple of WIDTH."""
    if TMA:
        tile = matrix.load([row, column])
    else:
        down = row + tl.arange(0, HEIGHT)
        tile = load_rows(matrix, down, down < rows, column, COLUMNS, WIDTH)
    return tile


@triton.jit
def store_tile(pointer, rows, columns, tile, row_end, column_end, row_stride):
    inside = (rows[:, None] < row_end) & (columns[None, :] < column_end)
    pointers = pointer + offset(rows, row_stride)[:, None] + columns[None, :]
    tl.store(pointers, tile.to(pointer.dtype.element_ty), mask=inside)
