"""Runs an attention call: one kernel checks its indices and schedules it, and another computes it."""

from collections.abc import Callable

from torch import Tensor

from ..jit.memory import Buffer, borrow
from ..jit.structs import ABSENT, layout, pack
from ..jit.threads import PackedJob, find_words
from ..matmul.tiles import PAIRS_BF16
from .call import (
    KV_INDPTR,
    KV_LENS,
    KV_STARTS,
    QO_INDPTR,
    REQUEST_BYTES,
    SUMMARY_BYTES,
    Attention,
    AttentionJob,
    Summary,
)
from .query_tiles import attend_tiles
from .schedule import schedule

_read_summary = layout(Summary).unpack_from


def prepare(
    attention: Attention, is_bf16: bool, table_name: str, views: tuple[str, ...]
) -> Callable[..., None]:
    """Returns a function that computes the outputs, given a tensor or None for each of the named views.

    `table_name` is what the caller calls its page table.
    """
    job = PackedJob(AttentionJob(schedule=ABSENT, attention=pack(attention), pairs=is_bf16 and PAIRS_BF16))
    least_bytes = SUMMARY_BYTES + attention.batch * REQUEST_BYTES
    words = find_words(AttentionJob, "schedule", *views)

    def attend(*tensors: Tensor | None) -> None:
        buffer = borrow(least_bytes)
        while True:
            message = job.bind(words, (buffer, *tensors))
            schedule.run(message, 1, 0)
            bad_argument, needed_bytes, tasks, work, request, value, lowest, highest = _read_summary(
                buffer.memory
            )
            if bad_argument:
                names = {
                    QO_INDPTR: "qo_indptr",
                    KV_INDPTR: "kv_indptr",
                    KV_LENS: "kv_lens",
                    KV_STARTS: "kv_starts",
                }
                expected = f"a value from {lowest} to {highest} for request {request}"
                raise ValueError(f"{names.get(bad_argument, table_name)}: expected {expected}, got {value}")
            if needed_bytes <= buffer.size:
                return attend_tiles.run(message, tasks, work)
            buffer = Buffer(needed_bytes)

    return attend
