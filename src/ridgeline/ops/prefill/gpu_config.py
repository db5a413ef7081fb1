"""How prefill is launched: the rule that chooses a tile, and the tiles worth tuning over."""

from collections.abc import Iterator
from typing import NamedTuple

from ...backends.gpu.device import Gpu
from ...backends.gpu.launch import cdiv
from ...backends.gpu.splitting import count_whole_chunks
from ...backends.gpu.tables import Choice, Chooser, vary


class PrefillShape(NamedTuple):
    itemsize: int
    kv_heads: int
    group: int  # query heads for each KV head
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
    hopper: bool = False  # use the Gluon kernel
    take_turns: bool = False  # its two warpgroups use the tensor cores in turn


def _rule(gpu: Gpu, shape: PrefillShape, tokens: int, batch: int, longest: int) -> PrefillConfig:
    """The largest tile that still gives each multiprocessor a program, with as many stages as fit."""
    width = shape.block_d + shape.block_v
    if shape.itemsize == 4:
        block_m, warps = (16, 8) if width > 256 else (32, 4)
        return PrefillConfig(block_m, block_n=16, warps=warps, stages=1)
    rows = tokens * shape.group
    if rows <= 16 * batch or (longest <= 128 and rows * shape.kv_heads <= 32 * gpu.multiprocessors):
        block_m = 16
    else:
        block_m = 128 if rows >= 512 * batch and rows * shape.kv_heads >= 256 * gpu.multiprocessors else 64
    block_n = 64 if width <= 256 or gpu.is_large else 32
    if not gpu.is_large and width > 256:
        block_m = min(block_m, 64)
    stages = gpu.fit_stages(2 * block_n * width, most=3, other_bytes=2 * block_m * (shape.block_d + block_n))
    if shape.paged:
        stages = 2 * stages - 1  # Triton gives half of them to reading the page ids
    large = block_m == 128
    return PrefillConfig(
        block_m, block_n, 8 if large else 4, stages, tma=gpu.has_tma and large, prefetch=longest <= 128
    )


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


def _candidates(gpu: Gpu, choice: Choice) -> Iterator[PrefillConfig]:
    tokens, batch, longest = choice.sizes
    base = [choice.config._replace(tma=False, prefetch=False, registers=0, hopper=False, take_turns=False)]
    tma = [False, True] if gpu.has_tma and not choice.shape.paged else [False]
    if longest <= 256:
        small = vary(base, block_m=[16, 32, 64], block_n=[16, 32, 64, 128], warps=[2, 4], stages=[1, 2])
        yield from vary(small, prefetch=[True])
    elif tokens * choice.shape.group <= 32 * batch:
        yield from vary(base, block_n=[32, 64, 128], stages=[2, 3, 5], tma=tma, occupancy=[1, 2, 4])
    else:
        if gpu.runs_hopper_kernels and not choice.shape.paged and choice.shape.itemsize == 2:
            explicit = vary(
                base, hopper=[True], tma=[True], block_m=[128], warps=[8], take_turns=[False, True]
            )
            yield from vary(explicit, block_n=[64, 128], stages=[2, 4])
        base = vary(base, stages=[3, 5] if choice.shape.paged else [2, 3], tma=tma)
        yield from vary(base, block_m=[64], block_n=[32, 64, 128], warps=[4])
        yield from vary(base, block_m=[128], block_n=[64, 128], warps=[8])
        yield from vary(base, block_m=[128], block_n=[64], warps=[8], registers=[128])


CHOOSER = Chooser("prefill", PrefillConfig, _rule, _candidates, refinements=[{"prefetch": [False]}])
