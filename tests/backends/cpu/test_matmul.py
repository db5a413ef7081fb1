"""What the matrix core offers beyond the ops' use of it: any number of weights, and gathered rows."""

import pytest
import torch

from ridgeline import reference
from ridgeline.backends.cpu.matmul.core import project
from ridgeline.backends.cpu.matmul.epilogues import Epilogue, HeadNorm
from ridgeline.backends.cpu.matmul.weight_formats import WEIGHT_FORMATS, Weight
from support.cases import BF16, FP32, randn
from support.layouts import same_bits

# For dot products, for a panel with strays, and for several panels.
each_height = pytest.mark.parametrize("rows", [3, 18, 150])
each_format = pytest.mark.parametrize("format", WEIGHT_FORMATS)


def make_weight(columns, depth, format, dtype=BF16):
    data = randn(columns, depth, dtype=dtype, std=depth**-0.5)
    if format == "fp8":
        data, scale = reference.quantize_fp8_weight(data)
        return Weight(data, format, scale)
    return Weight(data, format)


def blank(rows, columns, dtype=BF16):
    return torch.full((rows, columns), torch.nan, dtype=dtype)


def multiply(x, weight):
    out = blank(len(x), len(weight.data), x.dtype)
    project(x, [weight], [Epilogue(out)])
    return out


@each_format
@each_height
def test_each_of_many_weights_gives_what_it_would_alone(format, rows):
    x, widths = randn(rows, 640), (200, 8, 64, 136, 24)
    weights = [make_weight(width, 640, format) for width in widths]
    epilogues = [
        Epilogue(blank(rows, width), randn(width), None if at % 2 else HeadNorm(randn(8), eps=at + 1.0))
        for at, width in enumerate(widths)
    ]
    project(x, weights, epilogues)
    for weight, epilogue in zip(weights, epilogues, strict=True):
        alone = torch.zeros_like(epilogue.out)
        project(x, [weight], [epilogue._replace(out=alone)])
        assert torch.equal(epilogue.out, alone)


@each_format
@each_height
@pytest.mark.parametrize(("dtype", "index_dtype"), [(BF16, torch.int32), (FP32, torch.int64)])
def test_gathered_rows_give_what_a_copy_of_them_would(format, rows, dtype, index_dtype):
    weight, out = make_weight(70, 1152, format, dtype), blank(rows, 70, dtype)
    (x, gather), (later_x, later_gather) = (
        (randn(160, 1152, dtype=dtype), torch.randint(160, (rows,), dtype=index_dtype)) for _ in range(2)
    )
    repeat = project(x, [weight], [Epilogue(out)], gather)
    assert same_bits(out, multiply(x[gather], weight))
    repeat(later_x, weights=[weight.data], scales=[weight.scale], outs=[out], gather=later_gather)
    assert same_bits(out, multiply(later_x[later_gather], weight))


def test_rows_are_gathered_in_every_slab():
    x, weight, gather, out = (
        randn(9, 128),
        make_weight(16, 128, "fp8"),
        torch.randint(9, (2100,)),
        blank(2100, 16),
    )
    project(x, [weight], [Epilogue(out)], gather)
    assert same_bits(out, multiply(x[gather], weight))


def test_formats_must_agree_on_quantising_the_tokens():
    weights = [make_weight(16, 128, format) for format in ("float", "fp8")]
    with pytest.raises(ValueError, match="expected formats that all quantise"):
        project(randn(2, 128), weights, [Epilogue(blank(2, 16))] * 2)
