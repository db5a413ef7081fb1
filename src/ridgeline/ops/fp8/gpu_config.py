"""How the FP8 projection is launched."""

from collections.abc import Iterator
from typing import NamedTuple

from ...backends.fp8_format import BLOCK
from ...backends.gpu.device import Gpu
from ...backends.gpu.matmul.config import ProductConfig, tile_candidates
from ...backends.gpu.tables import Choice, Chooser, vary


class Fp8Shape(NamedTuple):
    out_itemsize: int  # 4 for fp16 too, which needs the same exact product as fp32
    width: int
    depth: int
    norm_width: int  # the least tile width that holds a head
    can_fuse: bool  # the weights are 16-bit floats, and no head straddles two of their blocks


def _rule(gpu: Gpu, shape: Fp8Shape, tokens: int) -> ProductConfig:
    block_n = max(shape.norm_width, 64 if tokens <= 64 or shape.out_itemsize == 4 else 128)
    if block_n > 128 or shape.out_itemsize == 4:
        block_m, stages = 16 if block_n > 256 else 32, 2 if block_n <= 128 else 1
        return ProductConfig(block_m, block_n, BLOCK, warps=8, stages=stages, band=8)
    block_m = 64 if tokens <= 128 else 128
    stages = gpu.fit_stages(BLOCK * (block_m + block_n + 8), most=6 if block_m == 64 else 4)
    return ProductConfig(block_m, block_n, BLOCK, warps=block_m // 16, stages=stages, tma=gpu.has_tma, band=8)


def _candidates(gpu: Gpu, choice: Choice) -> Iterator[ProductConfig]:
    (tokens,) = choice.sizes
    if choice.shape.can_fuse and tokens <= 512:
        fused = choice.config._replace(block_n=128, hopper=False, fuse_quantizer=True, tma=gpu.has_tma)
        heights = [16, 64] if tokens <= 64 else [128, 256]
        yield from vary([fused], block_m=heights, warps=[8, 16], stages=[3, 4])
    separate = tile_candidates(
        gpu,
        choice._replace(config=choice.config._replace(fuse_quantizer=False)),
        itemsize=1,
        widths=[max(choice.shape.norm_width, 128)],
        depths=[BLOCK],
        most_for_four_warps=64 * 128,  # a block's product needs as many registers again as the sums
    )
    yield from (config for config in separate if config.hopper or config.block_m < 256)


CHOOSER = Chooser(
    "fp8",
    ProductConfig,
    _rule,
    _candidates,
    refinements=[{"quantize_warps": [4, 8, 16]}, {"band": [4, 8, 16]}],
)
