"""How MLA decode is launched: the rule that chooses a tile, and the tiles worth tuning over."""

from collections.abc import Iterator
from typing import NamedTuple

from ...backends.gpu.device import Gpu
from ...backends.gpu.launch import next_power_of_2
from ...backends.gpu.tables import Choice, Chooser, vary


class MlaShape(NamedTuple):
    itemsize: int
    rows: int  # a request's queries times its heads
    latent: int
    rope: int
    aligned: bool


class MlaConfig(NamedTuple):
    block_m: int
    block_n: int
    warps: int
    stages: int
    hopper: bool  # use the Gluon kernel
    occupancy: int  # programs for each multiprocessor
    shortest: int  # chunk, in tokens
    merge_columns: int
    merge_parts: int  # partial results that the merge reads at a time
    merge_warps: int = 4
    prefetch: bool = True


def _rule(gpu: Gpu, shape: MlaShape, batch: int, most_tokens: int) -> MlaConfig:
    merge_columns, merge_parts = (64, 64) if batch * shape.rows < gpu.multiprocessors else (512, 8)
    config = MlaConfig(
        block_m=16,
        block_n=32,
        warps=4,
        stages=5 if gpu.is_large else 3,  # Triton gives half of them to page ids, so five make two buffers
        hopper=False,
        occupancy=2,
        shortest=64,
        merge_columns=merge_columns,
        merge_parts=merge_parts,
    )
    return config._replace(block_n=16, warps=8, stages=1) if shape.itemsize == 4 else config


def _candidates(gpu: Gpu, choice: Choice) -> Iterator[MlaConfig]:
    base, shape = [choice.config], choice.shape
    if gpu.runs_hopper_kernels and shape.itemsize == 2 and shape.aligned and shape.rope == 64:
        block_m = min(next_power_of_2(max(shape.rows, 16)), 64)
        tile = vary(base, hopper=[True], block_m=[block_m], block_n=[64])
        explicit = vary(tile, warps=[4, 8] if block_m == 16 else [8], stages=[2], occupancy=[1])
        if block_m == 16:
            explicit += vary(tile, warps=[4], stages=[1], occupancy=[2])
        yield from vary(explicit, shortest=[32, 64, 128])
    plain = vary(base, hopper=[False], block_m=[16], block_n=[32], warps=[4, 8], occupancy=[2])
    yield from vary(plain, stages=[1, 5], shortest=[32, 64])


_MERGES = [
    {"merge_columns": [columns], "merge_parts": [parts], "merge_warps": [1, 4]}
    for columns, parts in ((32, 128), (64, 32), (128, 16), (256, 16), (512, 4))
]
CHOOSER = Chooser("mla", MlaConfig, _rule, _candidates, refinements=[*_MERGES, {"prefetch": [False]}])
