"""Quantises a product's tokens to FP8 ahead of it, into `job.quantized`.

For dot products that is fp32 `[token, depth]`, each e4m3 value already times its scale. For the tile it is:

    | panel 0: [word, token] | panel 1 | ... | the last, narrower | scales: [block, token] |

with words and tokens rounded up to whole vectors.
"""

from ...fp8_format import BLOCK, count_blocks
from ..jit.compiler import Floats, inline
from ..jit.elements import read
from ..jit.instruction_sets import LANES
from ..jit.memory import carve
from ..jit.structs import SIZE_MASK
from ..jit.threads import Kernel
from ..jit.vectors import address_of, ceil_div, fill, floats_at, store, whole_vectors
from .packing import transpose
from .product import Product, locate_token
from .quantize import block_scale, quantize, stage_quantized_row
from .tiles import count_words
from .tiles.arguments import WORD, Right
from .tiles.registers import PANEL

QUANTIZED_CHUNK = 16 * BLOCK  # elements of the summed axis in a task
_LINE_STEP = QUANTIZED_CHUNK + LANES
_AT = carve(scales=QUANTIZED_CHUNK // BLOCK, lines=LANES * _LINE_STEP)


def count_quantized_bytes(job: Product) -> int:
    if job.streams:
        return job.rows * job.depth * WORD
    rows, words = (count + -count % LANES for count in (job.rows, count_words(job.depth, job.pairs)))
    return rows * (words + count_blocks(job.depth)) * WORD


@inline
def _words_per_token(job: Product) -> int:
    return whole_vectors(count_words(job.depth, job.pairs != 0))


@inline
def find_quantized_panel(job: Product, token: int, start: int) -> Right:
    """The panel that begins with that token, from element `start` of the summed axis."""
    width, word = min(PANEL, whole_vectors(job.rows - token)), count_words(start, job.pairs != 0)
    return Right(floats_at(job.quantized.address) + (token * _words_per_token(job) + word * width), width)


@inline
def find_token_scales(job: Product, block: int) -> Floats:
    return floats_at(job.quantized.address) + (_words_per_token(job) + block) * whole_vectors(job.rows)


@Kernel
def quantize_rows(job: Product, task: int, scratch: Floats) -> None:
    """Quantises all of a few tokens."""
    for token in range(job.rows):
        target = floats_at(job.quantized.address) + token * job.depth
        for column in range(0, job.depth, BLOCK):
            start, count = locate_token(job, token, column), min(BLOCK, job.depth - column)
            scale = block_scale(job.x, start, 1, count)
            for at in range(0, count, LANES):
                store(target + column + at, quantize(read(job.x, start, at, count), scale) * scale)


@Kernel
def quantize_panels(job: Product, task: int, scratch: Floats) -> None:
    """Quantises a chunk of one vector of tokens."""
    x, pairs, lines, scales = job.x, job.pairs != 0, scratch + _AT.lines, scratch + _AT.scales
    vector, chunk = divmod(task, ceil_div(job.depth, QUANTIZED_CHUNK))
    first, start = vector * LANES, chunk * QUANTIZED_CHUNK
    count = min(QUANTIZED_CHUNK, job.depth - start)
    for token in range(first, first + LANES):
        present, line = token < job.rows, lines + (token - first) * _LINE_STEP
        source = locate_token(job, token, start) if present else 0
        for at in range(0, count, BLOCK):
            corner = source + at * x.step * (x.kind & SIZE_MASK)
            scale = block_scale(x, corner, int(present), min(BLOCK, count - at))
            find_token_scales(job, (start + at) // BLOCK)[token] = scales[at // BLOCK] = scale
        if present:
            stage_quantized_row(pairs, x, source, count, scales, line)
        else:
            fill(line, count_words(count, pairs), 0.0)
    panel = find_quantized_panel(job, first - first % PANEL, start)
    transpose(
        address_of(lines),
        _LINE_STEP * WORD,
        count_words(count, pairs),
        panel.words + first % PANEL,
        panel.step,
    )
