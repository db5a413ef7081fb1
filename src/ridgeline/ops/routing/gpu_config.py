"""How the router's product is launched. It has few columns, so it is split along K to fill the chip."""

from collections.abc import Iterator

from ...backends.gpu.device import Gpu
from ...backends.gpu.launch import cdiv
from ...backends.gpu.matmul.config import ProductConfig, ProductShape, float_rule, tile_candidates
from ...backends.gpu.tables import Choice, Chooser


def _rule(gpu: Gpu, shape: ProductShape, tokens: int) -> ProductConfig:
    most_splits = min(8 if tokens <= 512 else 4, max(shape.depth // 512, 1))
    config = float_rule(gpu, shape, tokens, most_splits)
    tiles = cdiv(tokens, config.block_m) * cdiv(shape.width, config.block_n)
    splits = 1
    while splits * 2 <= most_splits and splits * 2 * tiles <= gpu.multiprocessors:
        splits *= 2
    return config._replace(splits=splits)


def _candidates(gpu: Gpu, choice: Choice) -> Iterator[ProductConfig]:
    return tile_candidates(gpu, choice, choice.shape.weight_itemsize, splits=[1, 2, 4, 8])


CHOOSER = Chooser("routing", ProductConfig, _rule, _candidates, refinements=[{"select_rows": [1, 2, 4]}])
