"""Times calls on a GPU from their kernels' own timestamps."""

import math
import time
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from statistics import median
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from . import timeline
from .cupti import Tracer
from .figures import Timing
from .timer import Call, Key, Verify, collector_paused, failure, timed, wall_us

BY_CUPTI = "CUPTI span from first kernel start to last kernel end"
BY_EVENTS = "CUDA events around each call (CUPTI gave nothing), which adds microseconds to every time"


@dataclass
class Eager:
    """Marks a call that must not be captured in a CUDA graph."""

    call: Call

    def __call__(self) -> Any:
        return self.call()


@dataclass
class _Staged:
    launch: Call
    cost_us: float  # wall time, host work included
    timing: Timing


class GpuTimer:
    """Where CUPTI gives nothing, as under a debugger or in some containers, it uses CUDA events."""

    ATTEMPTS = 3
    HOST_CALLS = 15
    HOST_BUDGET_S = 0.01
    FLUSH_US = 50
    # Calls this slow are traced apart and only a few times, or they would use up everyone's budget.
    SLOW_US = 20_000
    SLOW_ROUNDS = 3

    def __init__(
        self,
        device: torch.device | str = "cuda",
        *,
        budget_s: float = 0.15,
        min_rounds: int = 15,
        max_rounds: int = 50,
    ) -> None:
        """A measurement takes as many rounds as fit `budget_s`, within the two bounds."""
        self.budget_us, self.min_rounds, self.max_rounds = budget_s * 1e6, min_rounds, max_rounds
        self._stream = torch.cuda.Stream(device)  # the default stream can't be captured
        self._tracer = Tracer(device)
        self._marker = torch.empty(1, dtype=torch.complex64, device=device)
        with torch.cuda.stream(self._stream):
            self._has_cupti = self._start_cupti()  # which must be running before the first graph is built
        clock = BY_CUPTI if self._has_cupti else BY_EVENTS
        self.description = f"{clock}, CUDA-graph replay, L2 flushed, contenders interleaved, median"

    def _start_cupti(self) -> bool:
        try:
            return any(self._trace([], 1) for _ in range(self.ATTEMPTS))
        except RuntimeError:
            return False

    def measure(
        self, calls: Mapping[Key, Call], *, verify: Verify[Key] | None = None, ours: Key | None = None
    ) -> dict[Key, Timing]:
        """See `Timer.measure`. Each call is also run eagerly, and `verify` sees the result of a replay."""
        torch.cuda.synchronize(self._stream.device)
        with torch.cuda.stream(self._stream), collector_paused():
            timings = self._measure(calls, verify, ours)
        torch.cuda.empty_cache()  # nothing else can reuse the graphs' memory pool
        return timings

    def _measure(
        self, calls: Mapping[Key, Call], verify: Verify[Key] | None, ours: Key | None
    ) -> dict[Key, Timing]:
        timings: dict[Key, Timing] = {}
        quick: list[_Staged] = []
        slow: list[_Staged] = []
        graphs: list[torch.cuda.CUDAGraph] = []
        for key, call in calls.items():
            try:
                staged, result = self._stage(call, graphs)
                if verify is not None:
                    verify(key, result)
                (quick if key == ours or staged.cost_us < self.SLOW_US else slow).append(staged)
                timings[key] = staged.timing
            except Exception as error:
                timings[key] = failure(error)
            result = None  # lets the next graph reuse its memory
        if quick:
            rounds = int(self.budget_us / sum(staged.cost_us + self.FLUSH_US for staged in quick))
            self._sample(quick, min(max(rounds, self.min_rounds), self.max_rounds))
        if slow:
            self._sample(slow, self.SLOW_ROUNDS)
        return timings

    def _stage(self, call: Call, graphs: list[torch.cuda.CUDAGraph]) -> tuple[_Staged, Any]:
        call()  # compiles, and makes whatever a library keeps per stream
        torch.cuda.synchronize()
        host: list[float] = []
        deadline = time.perf_counter() + self.HOST_BUDGET_S
        while not host or (len(host) < self.HOST_CALLS and time.perf_counter() < deadline):
            host.append(wall_us(call))
            torch.cuda.synchronize()

        timing = Timing(host_us=median(host))
        launch, result = call, None
        if not isinstance(call, Eager):
            try:
                result = _capture(call, graphs)
                launch, timing.mode = graphs[-1].replay, "graph"
            except RuntimeError as error:
                timing.reason = f"not captured: {failure(error).reason}"
        _poison(result)
        returned, cost_us = timed(launch)
        cost_us += wall_us(torch.cuda.synchronize)
        return _Staged(launch, cost_us, timing), result if timing.mode == "graph" else returned

    def _sample(self, group: Sequence[_Staged], rounds: int) -> None:
        (self._sample_with_cupti if self._has_cupti else self._sample_with_events)(group, rounds)

    def _sample_with_events(self, group: Sequence[_Staged], rounds: int) -> None:
        spans = []
        for staged in [*group] * rounds:
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            self._tracer.flush_l2()
            start.record()
            staged.launch()
            end.record()
            spans.append((staged.timing, start, end))
        torch.cuda.synchronize()
        for timing, start, end in spans:
            timing.samples_us.append(start.elapsed_time(end) * 1e3)

    def _sample_with_cupti(self, group: Sequence[_Staged], rounds: int) -> None:
        kept: list[list[list[timeline.Event]]] = []
        for _ in range(self.ATTEMPTS):
            kept = timeline.split(self._trace([staged.launch for staged in group], rounds), len(group))
            if all(2 * len(calls) > rounds for calls in kept):
                break
        for staged, calls in zip(group, kept, strict=True):
            timing = staged.timing
            if 2 * len(calls) > rounds:
                timing.samples_us = [timeline.span_us(call) for call in calls]
                timing.kernels = timeline.kernel_medians(calls)
            else:
                timing.status = "error"
                timing.reason = (
                    f"right but untimed: the profiler saw its kernels in only {len(calls)} of {rounds} calls"
                )

    def _trace(self, launches: Sequence[Call], rounds: int) -> list[timeline.Event]:
        self._tracer.start()
        try:
            for _ in range(rounds):
                self._marker.fill_(0)
                for launch in launches:
                    self._tracer.flush_l2()
                    launch()
            self._marker.fill_(0)
        finally:
            events = self._tracer.stop()
        return events


def _capture(call: Call, graphs: list[torch.cuda.CUDAGraph]) -> Any:
    """Append the call's graph to `graphs` and return its outputs.

    The graphs replay one at a time, so they share a memory pool. `torch.cuda.graph` is avoided because
    it empties the allocator's cache at each capture.
    """
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin(pool=graphs[0].pool() if graphs else None)
    try:
        with _synchronizing_raises():
            result = call()
    finally:
        graph.capture_end()
    graphs.append(graph)
    return result


def _poison(result: Any) -> None:
    """A graph's outputs may lie where another's right answer did, so they must not pass unwritten."""
    for leaf in tree_leaves(result):
        if isinstance(leaf, torch.Tensor) and leaf.is_floating_point():
            leaf.fill_(math.nan)


@contextmanager
def _synchronizing_raises() -> Iterator[None]:
    """PyTorch then refuses a host read before CUDA sees it, which lets the capture end cleanly."""
    previous = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):
        torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode(previous)
