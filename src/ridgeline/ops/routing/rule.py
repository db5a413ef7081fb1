"""How experts are chosen, and the result of choosing."""

from typing import NamedTuple

from torch import Tensor

MAX_EXPERTS = 1024


class Rule(NamedTuple):
    top_k: int
    num_groups: int
    top_groups: int
    scale: float
    softmax: bool  # else sigmoid
    top2: bool  # a group scores the sum of its two best experts, else its best
    renormalize: bool


class Routing(NamedTuple):
    """Each token's chosen experts, both `[..., top_k]`."""

    weights: Tensor
    ids: Tensor
