"""The configurations worth trying for a call. One that doesn't compile or fit is dropped later."""

from collections.abc import Iterable, Iterator
from itertools import product
from typing import Any

from ...backends.gpu.device import Gpu
from ...backends.gpu.launch import cdiv, next_power_of_2
from ...backends.gpu.tables import Choice

MERGES = ((32, 128), (64, 32), (128, 16), (256, 16), (512, 4))


def candidates(gpu: Gpu, choice: Choice, hopper: bool) -> list[Any]:
    """The current configuration comes first. Others use the Gluon kernels only if `hopper` allows."""
    space = {"prefill": _prefill, "mla": _mla, "qkv": _qkv, "routing": _routing, "fp8": _fp8}[choice.op]
    others = (config for config in space(gpu, choice) if hopper or not config.hopper)
    return list(dict.fromkeys([choice.config, *others]))


def refinements(op: str, best: Any) -> list[Any]:
    """Settings that hardly interact with the tile, and so are tried on the best tile alone."""
    groups: dict[str, list[dict[str, list[Any]]]] = {
        "prefill": [{"prefetch": [False]}],
        "mla": [
            *(
                {"merge_columns": [columns], "merge_parts": [parts], "merge_warps": [1, 4]}
                for columns, parts in MERGES
            ),
            {"prefetch": [False]},
        ],
        "qkv": [{"band": [1, 8]}],
        "routing": [{"select_rows": [1, 2, 4]}],
        "fp8": [{"quantize_warps": [4, 8, 16]}, {"band": [4, 8, 16]}],
    }
    return [config for values in groups[op] for config in _vary([best], **values)]


def _vary(configs: Iterable[Any], **values: Iterable[Any]) -> list[Any]:
    return [
        config._replace(**dict(zip(values, setting, strict=True)))
        for config, setting in product(configs, product(*values.values()))
    ]


def _prefill(gpu: Gpu, choice: Choice) -> Iterator[Any]:
    tokens, batch, longest = choice.sizes
    base = [choice.config._replace(tma=False, prefetch=False, registers=0, hopper=False, take_turns=False)]
    tma = [False, True] if gpu.has_tma and not choice.shape.paged else [False]
    if longest <= 256:
        small = _vary(base, block_m=[16, 32, 64], block_n=[16, 32, 64, 128], warps=[2, 4], stages=[1, 2])
        yield from _vary(small, prefetch=[True])
    elif tokens * choice.shape.group <= 32 * batch:
        yield from _vary(base, block_n=[32, 64, 128], stages=[2, 3, 5], tma=tma, occupancy=[1, 2, 4])
    else:
        if gpu.runs_hopper_kernels and not choice.shape.paged and choice.shape.itemsize == 2:
            explicit = _vary(
                base, hopper=[True], tma=[True], block_m=[128], warps=[8], take_turns=[False, True]
            )
            yield from _vary(explicit, block_n=[64, 128], stages=[2, 4])
        base = _vary(base, stages=[3, 5] if choice.shape.paged else [2, 3], tma=tma)
        yield from _vary(base, block_m=[64], block_n=[32, 64, 128], warps=[4])
        yield from _vary(base, block_m=[128], block_n=[64, 128], warps=[8])
        yield from _vary(base, block_m=[128], block_n=[64], warps=[8], registers=[128])


def _mla(gpu: Gpu, choice: Choice) -> Iterator[Any]:
    base, shape = [choice.config], choice.shape
    if gpu.runs_hopper_kernels and shape.itemsize == 2 and shape.aligned and shape.rope == 64:
        block_m = min(next_power_of_2(max(shape.rows, 16)), 64)
        tile = _vary(base, hopper=[True], block_m=[block_m], block_n=[64])
        explicit = _vary(tile, warps=[4, 8] if block_m == 16 else [8], stages=[2], occupancy=[1])
        if block_m == 16:
            explicit += _vary(tile, warps=[4], stages=[1], occupancy=[2])
        yield from _vary(explicit, shortest=[32, 64, 128])
    plain = _vary(base, hopper=[False], block_m=[16], block_n=[32], warps=[4, 8], occupancy=[2])
    yield from _vary(plain, stages=[1, 5], shortest=[32, 64])


def _products(gpu: Gpu, choice: Choice, splits: Iterable[int], depths: Iterable[int]) -> Iterator[Any]:
    """Tiles that neither leave most of the chip idle nor need many times the necessary waves."""
    (tokens,), itemsize = choice.sizes, 1 if choice.op == "fp8" else choice.shape.weight_itemsize
    widths = [max(choice.shape.norm_width, 128)] if choice.op == "fp8" else [16, 32, 64, 128, 256]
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
            base = _vary(base, hopper=[False], take_turns=[False], warps=[8 if area > 128 * 128 else 4])
            if choice.op == "fp8":
                base = _vary(base, warps=[8 if area > 64 * 128 else 4])
            stages = [most, 3] if waves > 1 else [most]
            yield from _vary(base, stages=stages, tma=[False, True] if gpu.has_tma else [False])
            if gpu.runs_hopper_kernels and itemsize < 4 and block_m >= 64 and block_n >= 64:
                turns = [True] * (area <= 128 * 128 and block_m <= 128) + [False] * (block_m >= 128)
                yield from _vary(base, hopper=[True], tma=[True], stages=[most], take_turns=turns)


def _qkv(gpu: Gpu, choice: Choice) -> Iterator[Any]:
    yield from _products(gpu, choice, [1], [64, 128])


def _routing(gpu: Gpu, choice: Choice) -> Iterator[Any]:
    yield from _products(gpu, choice, [1, 2, 4, 8], [64, 128])


def _fp8(gpu: Gpu, choice: Choice) -> Iterator[Any]:
    (tokens,), base = choice.sizes, [choice.config._replace(block_n=128, hopper=False, fuse_quantizer=True)]
    if choice.shape.can_fuse and tokens <= 512:
        heights = [16, 64] if tokens <= 64 else [128, 256]
        yield from _vary(base, block_m=heights, warps=[8, 16], stages=[3, 4], tma=[gpu.has_tma])
    separate = choice._replace(config=choice.config._replace(fuse_quantizer=False))
    yield from (c for c in _products(gpu, separate, [1], [128]) if c.hopper or c.block_m < 256)
