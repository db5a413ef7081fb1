"""The tiles of this processor: a module each, with a product and the packing of its operands.

Operands are 32-bit words, and sums are fp32. `pairs` says which tile a product uses: without it `fp32`, and
with it the one that the instruction set has for bf16. `fp32` says what each function does.
"""

from importlib import import_module
from typing import Any

from ...jit.compiler import inline, one_of
from ...jit.instruction_sets import INSTRUCTION_SET
from ...jit.structs import BF16, FP32, View
from . import fp32

BF16_TILE: Any = import_module(f".{INSTRUCTION_SET.bf16_tile}", __name__)
PAIRS_BF16 = BF16_TILE.PER_WORD == 2  # the value of `pairs` for operands that are exact in bf16

# These take `pairs` first.
store_along = one_of(fp32.store_along, BF16_TILE.store_along)
store_across = one_of(fp32.store_across, BF16_TILE.store_across)
multiply = one_of(fp32.multiply, BF16_TILE.multiply)
stage_row = one_of(fp32.stage_row, BF16_TILE.stage_row)
pack_panel = one_of(fp32.pack_panel, BF16_TILE.pack_panel)

write_two = BF16_TILE.write_two


@inline
def count_words(count: int, pairs: bool) -> int:
    return (count + 1) >> 1 if pairs else count


@inline
def holds_words(view: View, pairs: bool) -> bool:
    """Whether the view's rows can be multiplied where they lie."""
    return view.step == 1 and view.kind == (BF16 if pairs else FP32)
