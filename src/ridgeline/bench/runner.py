"""Checks and times one case beside its peers."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from ..measure.figures import Timing
from ..measure.hardware import dtype_name
from ..measure.roofline import Roofline
from ..measure.timer import Call, Timer, failure
from .contract import Case, Suite
from .results import CaseResult

OURS = "ridgeline"
# A set-up that takes this long to fail is a broken build, which would fail as slowly on every case.
BROKEN_BUILD_S = 10


class Runner:
    def __init__(
        self, device: torch.device, timer: Timer, wants_peer: Callable[[str], bool] = lambda name: True
    ) -> None:
        self.device, self.timer, self.wants_peer = device, timer, wants_peer
        self.roofline = Roofline(device, timer)
        self._broken: dict[tuple[str, str], Timing] = {}

    def run(self, suite: Suite, case: Case, seed: int = 0) -> CaseResult:
        """Whatever goes wrong is recorded in the result, so that the other cases still run."""
        result = CaseResult(suite.name, case.name, case.flops, case.bytes, 0.0, 0.0, Timing())
        try:
            with torch.no_grad():
                self._run(suite, case, seed, result)
        except Exception as error:
            result.ours = failure(error)
        return result

    def _run(self, suite: Suite, case: Case, seed: int, result: CaseResult) -> None:
        result.compute_us, result.memory_us = self.roofline.compute_us(case), self.roofline.memory_us(case)
        inputs = case.inputs(self.device, seed)
        expected = case.expected(inputs)
        result.oracle = dtype_name(expected.dtype)

        calls: dict[str, Call] = {OURS: partial(case.run, inputs)}
        for name, peer in suite.peers(case, self.device).items():
            if self.wants_peer(name):
                prepared = self._prepare((result.suite, name), partial(peer, inputs))
                if isinstance(prepared, Timing):
                    result.peers[name] = prepared
                else:
                    calls[name] = prepared

        def verify(name: str, outputs: Any) -> None:
            (expected.check if name == OURS else expected.check_peer)(outputs)

        timings = self.timer.measure(calls, verify=verify, ours=OURS)
        result.ours = timings.pop(OURS)
        result.peers = timings | result.peers

    def _prepare(self, key: tuple[str, str], prepare: Callable[[], Call]) -> Call | Timing:
        if key in self._broken:
            return self._broken[key]
        start = time.monotonic()
        try:
            return prepare()
        except Exception as error:
            if time.monotonic() - start > BROKEN_BUILD_S:
                self._broken[key] = failure(error)
            return failure(error)
