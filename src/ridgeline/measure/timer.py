"""The timers' common interface, and the CPU's timer."""

import gc
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from time import perf_counter_ns  # by name, so that a solution gains nothing by replacing `time`'s
from typing import Any, Protocol, TypeVar

from .check import Mismatch
from .figures import Timing

Call = Callable[[], Any]
Key = TypeVar("Key")
Verify = Callable[[Key, Any], None]


class Unsupported(Exception):  # noqa: N818
    """A contender can't take this case, or isn't installed."""


class Timer(Protocol):
    description: str

    def measure(
        self, calls: Mapping[Key, Call], *, verify: Verify[Key] | None = None, ours: Key | None = None
    ) -> dict[Key, Timing]:
        """Time the calls in turns. One that raises, or whose result `verify` rejects, gets no samples.

        Each call is warmed up first. The slow ones may be sampled less, but `ours` is never cut short.
        """


def failure(error: Exception) -> Timing:
    if isinstance(error, Mismatch | Unsupported):
        return Timing("wrong" if isinstance(error, Mismatch) else "unsupported", " ".join(str(error).split()))
    return Timing("error", one_line(error))


def one_line(error: BaseException) -> str:
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    # A compiler's message starts with the source and ends with the complaint.
    message = " ... ".join(line[:200] for line in lines[:1] + lines[1:][-1:])
    return f"{type(error).__name__}: {message}"


def wall_us(call: Call) -> float:
    """The time of the call and of freeing its result."""
    start = perf_counter_ns()
    call()
    return (perf_counter_ns() - start) / 1e3


def timed(call: Call) -> tuple[Any, float]:
    """The call's result, and its time in microseconds."""
    kept: list[Any] = []
    elapsed_us = wall_us(lambda: kept.append(call()))
    return kept[0], elapsed_us


@contextmanager
def collector_paused() -> Iterator[None]:
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


class CpuTimer:
    description = "wall clock, caches not flushed, contenders interleaved, median"

    MIN_ROUNDS = 3
    MAX_ROUNDS = 200
    # A peer is sampled no further once it takes this many times as long as the best peer, and over this time.
    HOPELESS_RATIO = 3
    HOPELESS_US = 10_000

    def __init__(self, budget_s: float = 0.75, clock: Callable[[Call], float] = wall_us) -> None:
        self.budget_us = budget_s * 1e6
        self._clock = clock

    def measure(
        self, calls: Mapping[Key, Call], *, verify: Verify[Key] | None = None, ours: Key | None = None
    ) -> dict[Key, Timing]:
        timings = {key: Timing() for key in calls}
        for key, call in calls.items():
            try:
                result = call()
                if verify is not None:
                    verify(key, result)
            except Exception as error:
                timings[key] = failure(error)
            result = None

        active = [key for key in calls if timings[key].status == "ok"]
        with collector_paused():
            for done in range(self.MAX_ROUNDS):
                spent = sum(sum(timing.samples_us) for timing in timings.values())
                if done >= self.MIN_ROUNDS and spent >= self.budget_us:
                    break
                # The order reverses in every other round, so no call always inherits the same one's cache.
                for key in active if done % 2 else active[:1] + active[:0:-1]:
                    try:
                        timings[key].samples_us.append(self._clock(calls[key]))
                    except Exception as error:
                        timings[key] = failure(error)
                best = {key: min(timings[key].samples_us) for key in active if timings[key].status == "ok"}
                best_peer = min((us for key, us in best.items() if key != ours), default=0)
                hopeless = max(self.HOPELESS_RATIO * best_peer, self.HOPELESS_US)
                active = [key for key, us in best.items() if key == ours or us <= hopeless]
        return timings
