"""The matrix core's launch configuration, its rule for float weights, and the tiles worth tuning over."""

from collections.abc import Iterable, Iterator
from itertools import product
from typing import NamedTuple

from ..device import Gpu
from ..launch import cdiv
from ..tables import Choice, vary


class ProductShape(NamedTuple):
    x_itemsize: int
    weight_itemsize: int
    width: int  # of all the weights together
    depth: int


class ProductConfig(NamedTuple):
    block_m: int
    block_n: int
    block_k: int
    warps: int
    stages: int
    tma: bool = False
    band: int = 1  # row tiles that run side by side: see `placement.locate`
    splits: int = 1  # along K; each gives a partial sum, for the next kernel to add up
    select_rows: int = 1  # tokens for each program of that next kernel
    quantize_warps: int = 8  # of the kernel before, if it quantises the operands
    fuse_quantizer: bool = False  # quantise the weights inside the product, once for each row tile
    hopper: bool = False  # use the Gluon kernel
    take_turns: bool = False  # its two warpgroups take whole tiles in turn


def _largest_filling_tile(gpu: Gpu, tokens: int, width: int, splits: int) -> tuple[int, int]:
    if tokens <= 32:
        return (16 if tokens <= 16 else 32), 32
    # Splits come in powers of two, so a smaller tile with fewer of them would fill no more of the chip.
    enough = (0.7 if splits == 1 else 0.5) * gpu.multiprocessors
    for block_m, block_n in ((128, 128), (64, 128), (64, 64)):
        programs = cdiv(tokens, block_m) * cdiv(width, block_n) * splits
        if block_m < 2 * tokens and block_n < 2 * width and programs >= enough:
            return block_m, block_n
    return 64, 32


def float_rule(gpu: Gpu, shape: ProductShape, tokens: int, splits: int = 1) -> ProductConfig:
    """The largest tile that gives most multiprocessors a program, with as many stages as fit."""
    block_m, block_n = _largest_filling_tile(gpu, tokens, shape.width, splits)
    if shape.weight_itemsize == 4 or shape.x_itemsize == 4:
        return ProductConfig(min(block_m, 64), min(block_n, 64), block_k=32, warps=4, stages=3, band=8)
    block_k = 128 if block_n <= 64 else 64
    large = block_m == 128
    stages = gpu.fit_stages(2 * block_k * (block_m + block_n), most=3 if large else 5)
    return ProductConfig(
        block_m, block_n, block_k, warps=4, stages=stages, tma=gpu.has_tma and large, band=8 if large else 1
    )


def tile_candidates(
    gpu: Gpu,
    choice: Choice,
    itemsize: int,
    *,
    widths: Iterable[int] = (16, 32, 64, 128, 256),
    depths: Iterable[int] = (64, 128),
    splits: Iterable[int] = (1,),
    most_for_four_warps: int = 128 * 128,
) -> Iterator[ProductConfig]:
    """Tiles that neither leave most of the chip idle nor need many times the necessary waves."""
    (tokens,) = choice.sizes
    for block_m, block_n, split in product([16, 32, 64, 128, 256], widths, splits):
        waves = cdiv(tokens, block_m) * cdiv(choice.shape.width, block_n) * split / gpu.multiprocessors
        area = block_m * block_n
        if block_m >= max(2 * tokens, 128) or (block_m < 64 and tokens > 4 * 64) or area > 128 * 256:
            continue
        if waves < 0.3 or (waves > 3.1 and area < 64 * 128) or (waves > 1.05 and split > 1):
            continue
        for block_k in depths:
            most = min((gpu.shared_memory - 18 * 1024) // ((block_m + block_n) * block_k * itemsize), 8)
            if most < 3:
                continue
            base = [choice.config._replace(block_m=block_m, block_n=block_n, block_k=block_k, splits=split)]
            base = vary(
                base, hopper=[False], take_turns=[False], warps=[8 if area > most_for_four_warps else 4]
            )
            stages = [most, 3] if waves > 1 else [most]
            yield from vary(base, stages=stages, tma=[False, True] if gpu.has_tma else [False])
            if gpu.runs_hopper_kernels and itemsize < 4 and block_m >= 64 and block_n >= 64:
                turns = [True] * (area <= 128 * 128 and block_m <= 128) + [False] * (block_m >= 128)
                yield from vary(base, hopper=[True], tma=[True], stages=[most], take_turns=turns)
