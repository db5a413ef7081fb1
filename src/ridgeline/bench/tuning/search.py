"""Finds a small set of configurations that serves a suite's cases best.

Every candidate runs on a few cases of very different sizes. The best of each then run on all cases.
"""

import contextlib
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import Any

import torch

from ...backends.gpu import tables
from ...backends.gpu.device import Gpu
from ...backends.gpu.tables import Choice
from ...measure.figures import Timing
from ...measure.timer import Timer
from ..contract import Case, Inputs
from .pool import Workers
from .spaces import candidates, refinements

SIZE_STEP = 3  # in work, between the cases on which everything is tried
FINALISTS = 3  # from each of those
TOLERANCE = 1.015  # one variant less to compile is worth this much time
BATCH = 48  # configurations timed together


@dataclass
class Trial:
    """The configurations tried on one case."""

    case: Case
    choice: Choice
    timings: dict[Any, Timing] = field(default_factory=dict)

    @property
    def ranking(self) -> dict[Any, float]:
        """The latencies of those that gave right answers, fastest first."""
        right = {config: timing.median_us for config, timing in self.timings.items() if timing.status == "ok"}
        return dict(sorted(right.items(), key=lambda item: item[1]))


@dataclass
class Search:
    gpu: Gpu
    device: torch.device
    timer: Timer
    workers: Workers | None = None
    hopper: bool = False
    report: Callable[[Case], None] = lambda case: None

    def run(self, cases: Sequence[Case], seconds: float, trials: list[Trial]) -> None:
        """Fills `trials`, which so keeps what was measured if the search is cut short."""
        start = time.monotonic()
        by_size = sorted(cases, key=lambda case: case.flops)
        observed = [Trial(case, choice) for case in by_size if (choice := self._observe(case))]
        trials += {(trial.choice.shape, trial.choice.sizes): trial for trial in observed}.values()
        explored = list(_spread(trials))
        finalists: dict[Any, list[Any]] = {}
        for done, trial in enumerate(explored):
            now = time.monotonic()
            share = (start + 0.75 * seconds - now) / (len(explored) - done)
            self._try(trial, candidates(self.gpu, trial.choice, self.hopper), now + share)
            if trial.ranking:
                self._try(trial, refinements(trial.choice.op, next(iter(trial.ranking))), start + seconds)
            finalists.setdefault(trial.choice.shape, []).extend(list(trial.ranking)[:FINALISTS])
        for trial in trials:
            configs = dict.fromkeys([trial.choice.config, *finalists[trial.choice.shape]])
            self._try(trial, list(configs), start + seconds)

    def _observe(self, case: Case) -> Choice | None:
        """Returns None if the op has no launch configuration to choose."""

        def stop(choice: Choice) -> None:
            raise _ObservedError(choice)

        try:
            with tables.intercept(stop):
                case.run(_inputs(case, self.device))
        except _ObservedError as observed:
            return observed.args[0]
        return None

    def _try(self, trial: Trial, configs: list[Any], deadline: float) -> None:
        if time.monotonic() > deadline:
            return
        self.report(trial.case)
        inputs = _inputs(trial.case, self.device)
        expected = trial.case.expected(inputs)
        for first in range(0, len(configs), BATCH):
            if time.monotonic() > deadline:
                return
            batch = self._screen(trial, configs[first : first + BATCH], deadline)
            calls = {config: partial(_run, trial.case, inputs, config) for config in batch}
            trial.timings |= self.timer.measure(calls, verify=lambda _, result: expected.check(result))

    def _screen(self, trial: Trial, configs: list[Any], deadline: float) -> list[Any]:
        """Returns those that a worker has run without harm. This also fills Triton's disk cache."""
        if self.workers is None:
            return configs
        jobs = {config: partial(_rehearse, trial.case, self.device, config) for config in configs}
        outcomes = self.workers.run(jobs, deadline)
        trial.timings |= {config: Timing("error", reason) for config, reason in outcomes.items() if reason}
        return [config for config, reason in outcomes.items() if reason is None]


def choose_winners(trials: Sequence[Trial]) -> list[Choice]:
    """Gives each case a configuration about as fast as its best, with as few distinct ones as it can."""
    good = [
        (trial, {c: us for c, us in ranking.items() if us <= TOLERANCE * min(ranking.values())})
        for trial in trials
        if (ranking := trial.ranking)
    ]
    winners = []
    while good:
        options = dict.fromkeys(config for _, configs in good for config in configs)
        popular = max(options, key=lambda config: sum(config in configs for _, configs in good))
        winners += [trial.choice._replace(config=popular) for trial, configs in good if popular in configs]
        good = [(trial, configs) for trial, configs in good if popular not in configs]
    return winners


class _ObservedError(Exception):
    """Ends a call once it has shown its choice."""


def _spread(trials: Sequence[Trial]) -> Iterator[Trial]:
    last: dict[Any, int] = {}
    for trial in reversed(trials):
        kind = trial.choice.shape
        if kind not in last or trial.case.flops * SIZE_STEP <= last[kind]:
            last[kind] = trial.case.flops
            yield trial


@lru_cache(maxsize=1)
def _inputs(case: Case, device: torch.device) -> Inputs:
    return case.inputs(device)


def _run(case: Case, inputs: Inputs, config: Any) -> Any:
    with tables.intercept(lambda _: config):
        return case.run(inputs)


def _rehearse(case: Case, device: torch.device, config: Any) -> None:
    """Raises only for a fault on the device. Any other failure shows again when it is timed."""
    try:
        inputs = _inputs(case, device)
    except RuntimeError:  # the GPU has no room for this process
        return
    with contextlib.suppress(Exception):
        _run(case, inputs, config)
    torch.cuda.synchronize(device)
