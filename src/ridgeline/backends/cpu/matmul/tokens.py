"""A product's tokens, made into words: as a panel for the tile, or as rows for dot products."""

from ..jit.compiler import Floats, Ints, routine
from ..jit.elements import locate
from ..jit.instruction_sets import LANES
from ..jit.structs import SIZE_MASK
from ..jit.vectors import address_of, fill, whole_vectors
from .dots import DOT_COLUMNS
from .packing import transpose
from .product import AT, STAGED_STEP, Product, Span, locate_token
from .tiles import count_words, holds_words, stage_row
from .tiles.arguments import WORD


@routine
def pack_tokens(job: Product, tokens: Span, chunk: Span, scratch: Floats) -> None:
    """Transposes a chunk of up to `PANEL` tokens into the scratch's panel."""
    x, pairs, lines, count = job.x, job.pairs != 0, scratch + AT.lines, chunk.length
    words = count_words(count, pairs)
    in_place = holds_words(x, pairs) and count % (2 * LANES) == 0 and not job.gather.kind
    for first in range(0, tokens.length, LANES):
        source, step = locate(x, tokens.start + first, chunk.start), x.row * (x.kind & SIZE_MASK)
        if not in_place or first + LANES > tokens.length:
            for lane in range(LANES):
                if first + lane < tokens.length:
                    source = locate_token(job, tokens.start + first + lane, chunk.start)
                    stage_row(pairs, x, source, count, lines + lane * STAGED_STEP)
                else:
                    fill(lines + lane * STAGED_STEP, words, 0.0)
            source, step = address_of(lines), STAGED_STEP * WORD
        transpose(source, step, words, scratch + AT.panel + first, whole_vectors(tokens.length))


@routine
def list_tokens(job: Product, tokens: Span, chunk: Span, staged: Floats, found: Ints) -> None:
    """Lists the addresses of a few tokens' words, staging them if need be.

    The last is repeated up to a multiple of `DOT_COLUMNS`, so that the tokens can be the streams.
    """
    pairs, rows = job.pairs != 0, tokens.length
    for at in range(rows):
        found[at] = locate_token(job, tokens.start + at, chunk.start)
        if not holds_words(job.x, pairs):
            line = staged + at * (count_words(chunk.length, pairs) + LANES)
            stage_row(pairs, job.x, found[at], chunk.length, line)
            found[at] = address_of(line)
    for at in range(rows, rows + -rows % DOT_COLUMNS):
        found[at] = found[rows - 1]
