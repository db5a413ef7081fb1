"""Splits a GPU trace into the calls that made it.

The timer launches `marker, (flush, call) for each contender, marker, ...`. Both are fills of a complex
dtype, which no contender uses, so their kernels' names set them apart.
"""

from collections import Counter
from collections.abc import Iterable
from statistics import median
from typing import NamedTuple

from .figures import KernelTime

FLUSH = "FillFunctor<c10::complex<double>"
MARKER = "FillFunctor<c10::complex<float>"
# Some PyTorch versions write the random seed before a graph's replay. That is not the contender's work.
GRAPH_PROLOGUE = "FillFunctor<long>"
NAME_LIMIT = 160


class Event(NamedTuple):
    start_ns: int
    end_ns: int
    name: str


def split(events: Iterable[Event], contenders: int) -> list[list[list[Event]]]:
    """Each contender's calls, and each call's events.

    The profiler can lose events. A round that lacks a marker or a flush is discarded, and so is a call
    whose kernels aren't its contender's usual ones.
    """
    rounds: list[list[list[Event]]] = []
    current: list[list[Event]] | None = None
    for event in sorted(events):
        if MARKER in event.name:
            if current is not None and len(current) == contenders:
                rounds.append(current)
            current = []
        elif FLUSH in event.name and current is not None:
            current.append([])
        elif current and (current[-1] or GRAPH_PROLOGUE not in event.name):
            current[-1].append(event)
    return [_usual([calls[index] for calls in rounds]) for index in range(contenders)]


def _usual(calls: list[list[Event]]) -> list[list[Event]]:
    names = [tuple(sorted(event.name for event in call)) for call in calls]
    counts = Counter(filter(None, names))
    usual = max(counts, key=lambda kernels: (counts[kernels], len(kernels)), default=None)
    return [call for call, kernels in zip(calls, names, strict=True) if kernels == usual]


def span_us(call: list[Event]) -> float:
    """From the first start to the last end: kernels may overlap, so the last to start needn't end last."""
    return (max(event.end_ns for event in call) - call[0].start_ns) / 1e3


def kernel_medians(calls: list[list[Event]]) -> list[KernelTime]:
    origins = [call[0].start_ns for call in calls]
    kernels = []
    for launches in zip(*(sorted(call, key=lambda event: event.name) for call in calls), strict=True):
        start = median(event.start_ns - origin for event, origin in zip(launches, origins, strict=True))
        duration = median(event.end_ns - event.start_ns for event in launches)
        kernels.append(KernelTime(launches[0].name[:NAME_LIMIT], start / 1e3, duration / 1e3))
    return sorted(kernels, key=lambda kernel: kernel.start_us)
