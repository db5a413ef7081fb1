"""Times one call at a time, so that the judge can change the inputs and check the outputs in between."""

from collections.abc import Iterable
from typing import Any

import torch

from ..measure.cupti import Tracer
from ..measure.timeline import FLUSH, Event, span_us
from ..measure.timer import Call, collector_paused, timed

END = "spin_kernel"  # what `torch.cuda._sleep` launches


class Stopwatch:
    """Times calls on a CPU, by the wall clock."""

    def __init__(self) -> None:
        self._samples_us: list[float] = []
        self.last_us = 0.0

    def start(self) -> None:
        self._samples_us = []

    def time(self, call: Call) -> Any:
        with collector_paused():
            result, self.last_us = timed(call)
        self._samples_us.append(self.last_us)
        return result

    def stop(self) -> list[float]:
        """The times of the calls since `start`."""
        return self._samples_us


class GpuStopwatch(Stopwatch):
    """The span of each call's kernels and copies on all streams, from CUPTI, after a flush of L2."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._tracer = Tracer(device)
        # CUPTI must be running before a solution builds a graph, and loading a kernel stalls other streams.
        self.start()
        self.time(lambda: None)
        self.stop()

    def start(self) -> None:
        self._tracer.start()

    def time(self, call: Call) -> Any:
        if not self._tracer.is_running:
            return call()
        with collector_paused():
            self._tracer.flush_l2()
            result = call()
            torch.cuda._sleep(1)
        return result

    def stop(self) -> list[float]:
        return spans_us(self._tracer.stop())


def spans_us(events: Iterable[Event]) -> list[float]:
    """A call lasts from a flush to the last end marker before the next one.

    Unlike `timeline.split`, it keeps calls whose kernels vary, and a false marker shortens nothing.
    """
    calls: list[list[Event]] = []
    pending: list[Event] = []
    has_ended = True
    for event in sorted(events):
        if FLUSH in event.name and has_ended:
            calls.append([])
            pending, has_ended = [], False
        elif END in event.name and calls:
            calls[-1] += pending
            pending, has_ended = [], True
        else:
            pending.append(event)
    return [span_us(call) for call in calls if call]


def stopwatch_for(device: torch.device) -> Stopwatch:
    return GpuStopwatch(device) if device.type == "cuda" else Stopwatch()
