"""A weight in block-scaled FP8."""

from typing import NamedTuple

from torch import Tensor


class Fp8Weight(NamedTuple):
    """A weight whose 128 x 128 block (i, j) is that block of `data` times `scale[i, j]`."""

    data: Tensor  # [N, K] float8_e4m3fn
    scale: Tensor  # [ceil(N / 128), ceil(K / 128)] float32
