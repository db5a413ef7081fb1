"""Each op's launch configuration, and the rule that chooses one where no table has a measured winner.

Every rule takes the largest tile that still gives each multiprocessor a program, then as many pipeline
stages as fit in shared memory.
"""

from typing import NamedTuple

from .device import Gpu
from .launch import cdiv
from .tables import Chooser


class PrefillShape(NamedTuple):
    itemsize: int
    kv_heads: int
    group: int
    block_d: int
    block_v: int
    paged: bool


class PrefillConfig(NamedTuple):
    block_m: int
    block_n: int
    warps: int
    stages: int
    tma: bool = False
    prefetch: bool = False
    registers: int = 0  # a cap, which lets more programs share a multiprocessor; 0 for none
    occupancy: int = 2  # keys are split until each multiprocessor has this many programs
    hopper: bool = False  # use the warp-specialised kernel
    take_turns: bool = False


class MlaShape(NamedTuple):
    itemsize: int
    rows: int
    latent: int
    rope: int
    aligned: bool


class MlaConfig(NamedTuple):
    block_m: int
    block_n: int
    warps: int
    stages: int
    hopper: bool
    occupancy: int  # programs for each multiprocessor
    shortest: int  # chunk, in tokens
    merge_columns: int
    merge_parts: int
    merge_warps: int = 4
    prefetch: bool = True


class ProductShape(NamedTuple):
    x_itemsize: int
    weight_itemsize: int
    width: int
    depth: int


class Fp8Shape(NamedTuple):
    out_itemsize: int
    width: int
    depth: int
    norm_width: int  # the least tile width that holds a head
    can_fuse: bool  # the weights are 16-bit floats, and no head straddles two of their blocks


class ProductConfig(NamedTuple):
    block_m: int
    block_n: int
    block_k: int
    warps: int
    stages: int
    tma: bool = False
    band: int = 1  # see parts.locate
    splits: int = 1  # along K, in routing
    select_rows: int = 1  # tokens for each program of routing's selection
    quantize_warps: int = 8
    fuse_quantizer: bool = False  # quantise FP8's weights inside the product, once for each row tile
    hopper: bool = False  # use the warp-specialised kernel
    take_turns: bool = False


def _fit_stages(gpu: Gpu, stage_bytes: int, other_bytes: int, most: int) -> int:
    return max(1, min(most, (gpu.shared_memory - other_bytes - 4096) // stage_bytes))


def _prefill(gpu: Gpu, shape: PrefillShape, tokens: int, batch: int, longest: int) -> PrefillConfig:
    width = shape.block_d + shape.block_v
    if shape.itemsize == 4:
        return PrefillConfig(16, 16, 8, 1) if width > 256 else PrefillConfig(32, 16, 4, 1)
    rows = tokens * shape.group
    if rows <= 16 * batch or (longest <= 128 and rows * shape.kv_heads <= 32 * gpu.multiprocessors):
        block_m = 16
    else:
        block_m = 128 if rows >= 512 * batch and rows * shape.kv_heads >= 256 * gpu.multiprocessors else 64
    block_n = 64 if width <= 256 or gpu.is_large else 32
    if not gpu.is_large and width > 256:
        block_m = min(block_m, 64)
    stages = _fit_stages(gpu, 2 * block_n * width, 2 * block_m * (shape.block_d + block_n), 3)
    if shape.paged:
        stages = 2 * stages - 1  # Triton gives half of them to reading the page ids
    tma = gpu.has_tma and block_m == 128
    return PrefillConfig(block_m, block_n, 8 if block_m == 128 else 4, stages, tma, longest <= 128)


def count_whole_chunks(resident: int, unsplit: int) -> int:
    """How many chunks to cut the keys into, given that most requests end in a partial one besides."""
    return max(resident - unsplit * 3 // 4, resident // 2, 1)


def budget_key_splits(
    gpu: Gpu, shape: PrefillShape, config: PrefillConfig, sizes: tuple[int, int, int]
) -> int:
    """Keys are split where few queries leave the chip idle, or one long context could delay a batch."""
    tokens, batch, longest = sizes
    resident = gpu.multiprocessors * config.occupancy // shape.kv_heads
    tiles = max(batch, cdiv(tokens * shape.group, config.block_m))
    if (longest >= 512 and 2 * tiles <= resident) or (longest >= 2048 + tokens and tiles <= 2 * batch):
        return min(count_whole_chunks(resident, tiles), tiles * cdiv(longest, 128))
    return 0


def _mla(gpu: Gpu, shape: MlaShape, batch: int, most_tokens: int) -> MlaConfig:
    merge = (64, 64) if batch * shape.rows < gpu.multiprocessors else (512, 8)
    if shape.itemsize == 4:
        return MlaConfig(16, 16, 8, 1, False, 2, 64, *merge)
    # Triton gives half the stages to reading page ids, so five make two buffers.
    return MlaConfig(16, 32, 4, 5 if gpu.is_large else 3, False, 2, 64, *merge)


def _product_tile(gpu: Gpu, tokens: int, width: int, splits: int = 1) -> tuple[int, int]:
    if tokens <= 32:
        return (16 if tokens <= 16 else 32), 32
    # Splits come in powers of two, so a smaller tile with fewer of them would fill no more of the chip.
    enough = (0.7 if splits == 1 else 0.5) * gpu.multiprocessors
    for block_m, block_n in ((128, 128), (64, 128), (64, 64)):
        programs = cdiv(tokens, block_m) * cdiv(width, block_n) * splits
        if block_m < 2 * tokens and block_n < 2 * width and programs >= enough:
            return block_m, block_n
    return 64, 32


def _product(gpu: Gpu, shape: ProductShape, tokens: int, splits: int = 1) -> ProductConfig:
    block_m, block_n = _product_tile(gpu, tokens, shape.width, splits)
    if shape.weight_itemsize == 4 or shape.x_itemsize == 4:
        return ProductConfig(min(block_m, 64), min(block_n, 64), 32, 4, 3, band=8)
    block_k = 128 if block_n <= 64 else 64
    large = block_m == 128
    stages = _fit_stages(gpu, 2 * block_k * (block_m + block_n), 0, 3 if large else 5)
    return ProductConfig(block_m, block_n, block_k, 4, stages, gpu.has_tma and large, 8 if large else 1)


def _routing(gpu: Gpu, shape: ProductShape, tokens: int) -> ProductConfig:
    most_splits = min(8 if tokens <= 512 else 4, max(shape.depth // 512, 1))
    config = _product(gpu, shape, tokens, most_splits)
    tiles = cdiv(tokens, config.block_m) * cdiv(shape.width, config.block_n)
    splits = 1
    while splits * 2 <= most_splits and splits * 2 * tiles <= gpu.multiprocessors:
        splits *= 2
    return config._replace(splits=splits)


def _fp8(gpu: Gpu, shape: Fp8Shape, tokens: int) -> ProductConfig:
    block_n = max(shape.norm_width, 64 if tokens <= 64 or shape.out_itemsize == 4 else 128)
    if block_n > 128 or shape.out_itemsize == 4:
        return ProductConfig(16 if block_n > 256 else 32, block_n, 128, 8, 2 if block_n <= 128 else 1, band=8)
    block_m = 64 if tokens <= 128 else 128
    stages = _fit_stages(gpu, 128 * (block_m + block_n + 8), 0, 6 if block_m == 64 else 4)
    return ProductConfig(block_m, block_n, 128, block_m // 16, stages, gpu.has_tma, 8)


PREFILL = Chooser("prefill", PrefillConfig, _prefill)
MLA = Chooser("mla", MlaConfig, _mla)
QKV = Chooser("qkv", ProductConfig, _product)
ROUTING = Chooser("routing", ProductConfig, _routing)
FP8 = Chooser("fp8", ProductConfig, _fp8)
