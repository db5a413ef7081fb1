"""`x · weightᵀ` for any number of weights, each in its format and with its epilogue."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..jit.instruction_sets import INSTRUCTION_SET, LANES
from ..jit.memory import Spare
from ..jit.structs import ABSENT
from ..jit.threads import Message, PackedJob, find_item_words, find_words
from .division import describe_product, list_runs
from .epilogues import Epilogue
from .fp8_tokens import count_quantized_bytes
from .product import FEW_ROWS, MAX_BAND, MAX_SUMS, Part, Product
from .weight_formats import WEIGHT_FORMATS, Weight

SLAB_ROWS = MAX_SUMS // MAX_BAND  # tokens that are held quantised at a time
_WORDS, (_QUANTIZED_WORD,) = find_words(Product, "x", "gather"), find_words(Product, "quantized")
_quantized_tokens = Spare()


def project(
    x: Tensor, weights: Sequence[Weight], epilogues: Sequence[Epilogue], gather: Tensor | None = None
) -> Callable[..., None] | None:
    """Multiplies the tokens by each weight, and passes the sums through that weight's epilogue.

    The tokens are the rows of `x [rows, depth]`, or `x[gather]`, whose indices the caller has checked.

    Where it can, returns `repeat(x, *, weights, outs, scales, biases, norms, gather)`, which does the same on
    other tensors. Each list has a tensor or None for every weight, and one of all None may be left out.
    """
    rows = (x if gather is None else gather).shape[0]
    if INSTRUCTION_SET.prefers_onednn and gather is None and _suits_onednn(x, weights, epilogues):
        _run_onednn(x, weights, epilogues)
        return None
    if rows <= SLAB_ROWS or not WEIGHT_FORMATS[weights[0].format].quantizes_tokens:
        return _run_kernels(x, weights, epilogues, gather)
    for slab in cut_slabs(rows, SLAB_ROWS, LANES):
        pieces = [epilogue._replace(out=epilogue.out.view(rows, -1)[slab]) for epilogue in epilogues]
        if gather is None:
            _run_kernels(x[slab], weights, pieces, None)
        else:
            _run_kernels(x, weights, pieces, gather[slab])
    return None


def cut_slabs(rows: int, most: int, multiple: int) -> list[slice]:
    """The fewest slices of at most `most` rows, equal but for the last and a multiple of `multiple` long."""
    size = -(-rows // (-(-rows // most) * multiple)) * multiple
    return [slice(first, first + size) for first in range(0, rows, size)]


def _suits_onednn(x: Tensor, weights: Sequence[Weight], epilogues: Sequence[Epilogue]) -> bool:
    """Only plain bf16 products gain, and PyTorch would copy a weight with gaps in it."""
    return x.shape[0] > FEW_ROWS and all(
        x.dtype == weight.data.dtype == epilogue.out.dtype == torch.bfloat16
        and weight.format == "float"
        and weight.data.is_contiguous()
        and epilogue.norm is None
        for weight, epilogue in zip(weights, epilogues, strict=True)
    )


def _run_onednn(x: Tensor, weights: Sequence[Weight], epilogues: Sequence[Epilogue]) -> None:
    with torch.no_grad():
        for weight, epilogue in zip(weights, epilogues, strict=True):
            out = epilogue.out.view(len(x), len(weight.data))
            if epilogue.bias is None:
                torch.mm(x, weight.data.T, out=out)
            else:
                torch.addmm(epilogue.bias, x, weight.data.T, out=out)


def _run_kernels(
    x: Tensor, weights: Sequence[Weight], epilogues: Sequence[Epilogue], gather: Tensor | None
) -> Callable[..., None]:
    job, parts = describe_product(x, weights, epilogues, gather)
    packed, runs = PackedJob(job, parts), list_runs(job, parts)
    quantized_bytes = 0 if job.quantized is ABSENT else count_quantized_bytes(job)
    words = _WORDS + find_item_words(Product, Part, len(parts), "weight", "out", "bias", "scale", "norm")
    absent = (None,) * len(parts)

    def run(message: Message) -> None:
        if quantized_bytes:
            buffer = _quantized_tokens.borrow(quantized_bytes)  # held until the kernels are done
            message[_QUANTIZED_WORD] = buffer.address
        for kernel, tasks, work in runs:
            kernel.run(message, tasks, work)

    def repeat(
        x: Tensor,
        *,
        weights: Sequence[Tensor],
        outs: Sequence[Any],
        biases: Sequence[Tensor | None] = absent,
        scales: Sequence[Tensor | None] = absent,
        norms: Sequence[Tensor | None] = (),
        gather: Tensor | None = None,
    ) -> None:
        run(packed.bind(words, (x, gather, *weights, *outs, *biases, *scales, *norms)))

    run(packed.bind())
    return repeat
