"""The matrix core: `x·Wᵀ` for any number of weights, in one launch."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from triton.tools.tensor_descriptor import TensorDescriptor

from ..hopper import THREE_WARPGROUPS
from ..launch import StridedMatrix, StridedVector, cdiv, fits_tma, strided
from ..operand import Operand
from ..plan import Plan
from .config import ProductConfig
from .epilogue import OptionalVector
from .kernel import multiply_tile
from .placement import Tiling
from .weight_formats import FORMATS, Arithmetic

DESCRIPTORS = ("descriptor_0", "descriptor_1", "descriptor_2")


class Projection(NamedTuple):
    """One weight, its epilogue and its output."""

    weight: Operand  # [N, K]
    out: Operand  # contiguous, [config.splits · tokens, N]
    scale: Operand | None = None  # of a quantised weight
    bias: Operand | None = None
    norm_weight: Operand | None = None  # for RMSNorm over each head, after the bias


def multiply(
    plan: Plan,
    config: ProductConfig,
    x: Operand,
    projections: Sequence[Projection],
    *,
    format: str = "float",
    x_scale: Operand | None = None,
    x_rows: Operand | None = None,
    head_dim: int = 1,
    eps: float = 0.0,
    feeds_next_kernel: bool = False,
) -> None:
    """Multiplies x by each weight, all of which are in the same one of `FORMATS`.

    An FP8 x comes with `x_scale [K / 128, its rows rounded up to 256]`. With `x_rows`, output row i is made
    from row `x_rows[i]` of x, or from zeros if there is no such row. With `feeds_next_kernel`, the kernel
    launched next may start early, and must wait for this one on the device.
    """
    gpu, weight_format = plan.gpu, FORMATS[format]
    tokens = x.shape[0] if x_rows is None else x_rows.shape[0]
    weights, outs, scales, biases, norm_weights = zip(*projections, strict=True)
    if head_dim > config.block_n:
        raise ValueError(f"expected a tile that holds a head of {head_dim}, got {config.block_n} columns")
    if config.splits > 1 and any(biases + norm_weights):
        raise ValueError(f"expected no bias or norm on partial sums, got them with {config.splits} splits")
    tiling = _tile(config, weights, head_dim)
    tiles = cdiv(tokens, config.block_m) * tiling.tiles_across * config.splits
    tma = config.tma and x_rows is None and len(weights) <= len(DESCRIPTORS) and fits_tma(gpu, x, *weights)
    arithmetic = Arithmetic()
    if weight_format.has_fp8_x:
        arithmetic = Arithmetic(outs[0].dtype != torch.bfloat16, gpu.rounds_fp8_twice, gpu.has_tensor_memory)
    waits = gpu.overlaps_launches and weight_format.has_fp8_x
    shared: dict[str, Any] = {
        "scales": None if scales[0] is None else tuple(strided(StridedMatrix, scale) for scale in scales),
        "biases": _optional_vectors(biases),
        "norm_weights": _optional_vectors(norm_weights),
        "outs": outs,
        "tokens": tokens,
        "eps": eps,
        "TILING": tiling,
        "WAITS": waits,
        "RELEASES": gpu.overlaps_launches and feeds_next_kernel,
        "launch_pdl": waits,
    }

    suits_gluon = tma and x.dtype == weights[0].dtype and head_dim in (1, config.block_n)
    suits_gluon &= all(vector.strides == (1,) for vector in (*biases, *norm_weights) if vector)
    if config.hopper and suits_gluon and not arithmetic.exact:
        from ..hopper.common import describe
        from . import kernel_hopper

        plan.launch(
            kernel_hopper.multiply_tiles,
            (min(tiles, gpu.multiprocessors),),
            **_descriptors(describe, config, x, weights),
            x_scale=x_scale and describe(x_scale.as_strided([x_scale.numel()], [1]), config.block_m),
            **shared,
            tiles=tiles,
            TAKE_TURNS=config.take_turns,
            **THREE_WARPGROUPS,
        )
        return

    if tma:
        operands = _descriptors(_describe, config, x, weights) | {"weights": None}
    else:
        operands = dict.fromkeys(DESCRIPTORS) | {"x": strided(StridedMatrix, x)}
        operands["weights"] = tuple(strided(StridedMatrix, weight) for weight in weights)
    plan.launch(
        multiply_tile,
        (tiles,),
        **operands,
        x_scale=strided(StridedMatrix, x_scale),
        x_rows=strided(StridedVector, x_rows),
        x_height=x_rows and x.shape[0],
        **shared,
        HEAD_DIM=head_dim,
        FORMAT=weight_format,
        ARITHMETIC=arithmetic,
        num_warps=config.warps,
    )


def _tile(config: ProductConfig, weights: Sequence[Operand], head_dim: int) -> Tiling:
    widths, depth = tuple(weight.shape[0] for weight in weights), weights[0].shape[1]
    span = config.block_n if config.block_n % head_dim == 0 else head_dim
    *first_tiles, tiles_across = accumulate((cdiv(width, span) for width in widths), initial=0)
    return Tiling(
        widths=widths,
        first_tiles=tuple(first_tiles),
        tiles_across=tiles_across,
        depth=depth,
        steps=cdiv(depth, config.block_k),
        block_m=config.block_m,
        block_n=config.block_n,
        block_k=config.block_k,
        span=span,
        band=config.band,
        splits=config.splits,
        stages=config.stages,
    )


def _describe(matrix: Operand, *block: int) -> TensorDescriptor:
    return TensorDescriptor(matrix, list(matrix.shape), list(matrix.stride()), list(block))


def _descriptors(
    describe: Any, config: ProductConfig, x: Operand, weights: Sequence[Operand]
) -> dict[str, Any]:
    described = (describe(weight, config.block_n, config.block_k) for weight in weights)
    given = dict(zip(DESCRIPTORS, described, strict=False))
    return dict.fromkeys(DESCRIPTORS) | given | {"x": describe(x, config.block_m, config.block_k)}


def _optional_vectors(vectors: Sequence[Operand | None]) -> tuple[OptionalVector, ...] | None:
    given = next(filter(None, vectors), None)
    if given is None:
        return None
    absent = OptionalVector(given, stride=1, present=0)
    return tuple(absent if each is None else OptionalVector(each, each.stride(0), 1) for each in vectors)
