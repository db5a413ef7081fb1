"""One workload's checks and timing, as seen from the process that keeps the clock."""

import random
from statistics import median
from typing import Annotated

from pydantic import Field

from ..measure.figures import Limits
from .job import EvalJob
from .messages import Called, Errors, Failure, Outcome, Staged
from .sol_format import Workload
from .worker import Worker

CHECK_ROUNDS = 10
# The interpreter is slow, so its rounds stop early once they have taken this long.
MIN_INTERPRETED_ROUNDS, INTERPRETED_BUDGET_US = 2, 1e6
LATE_INPUT_ROUNDS = (2, 3)  # on a GPU, the inputs arrive late in these, to expose a wrong stream
SPOT_CHECKS = 16  # how many timed calls are checked, where the reference isn't timed beside each
# Inputs start at a random one of these offsets, so that an address identifies no earlier call.
SHIFT_BYTES, SHIFTS = 256, 9
# A time may be this many times under the counted limit: caches, masks and FP8 all beat it honestly.
LIMIT_MARGIN = 8
CLOCK_SLACK_US = 1000

Samples = list[Annotated[float, Field(gt=0, allow_inf_nan=False)]]

_limits: dict[str, Limits] = {}  # by hardware, so that a dataset measures them once
_secret = random.SystemRandom()


class WorkloadTrial:
    """One workload. The contender gets the same request for every call, whether checked, timed or both."""

    def __init__(self, job: EvalJob, judge: Worker, contender: Worker, outcome: Outcome) -> None:
        self._job, self._judge, self._contender, self._outcome = job, judge, contender, outcome
        self._workload: Workload = job.workloads[outcome.index]
        self._axes = job.definition.resolve(self._workload.axes)
        self._official = job.options.official
        self._calls: list[Called] = []
        self._unexplained_us: list[float] = []  # for each call, this process's clock less the contender's
        self._messaging_us: list[float] = []  # the same for the judge, which shows how busy the machine is
        self._comparing_us: list[float] = []
        self._errors = Errors()

    def run(self, memory_limit: int) -> None:
        outcome = self._outcome
        for worker in (self._judge, self._contender):
            worker.allow(self._job.options.timeout_s, "--timeout")
        self._judge.ask("begin", self._workload, memory_limit)
        self._check_rounds()
        if outcome.interpreted:
            outcome.samples_us = [call.wall_us for call in self._calls]
            outcome.log = "Checked in Triton's interpreter: the time is meaningless."
        else:
            self._time()
        self._contender.ask("check_tampering")
        self._check_threads()
        outcome.errors = self._errors
        if not outcome.interpreted:
            self._check_clock()
            self._check_limit()

    def _check_rounds(self) -> None:
        for number in range(CHECK_ROUNDS):
            # The second round has new values at the first one's addresses.
            self._stage(self._job.config.seed + number, _secret.randrange(SHIFTS) if number > 1 else 0, True)
            on_gpu = self._outcome.machine.device != "cpu"
            self._call(late_inputs=on_gpu and not self._official and number in LATE_INPUT_ROUNDS)
            if number == 0:
                self._contender.ask("check_tampering")
            self._compare(f"round {number + 1}" if number else None)
            spent_us = sum(call.wall_us for call in self._calls)
            if (
                self._outcome.interpreted
                and number + 1 >= MIN_INTERPRETED_ROUNDS
                and spent_us > INTERPRETED_BUDGET_US
            ):
                break

    def _time(self) -> None:
        config, outcome = self._job.config, self._outcome
        for _ in range(config.warmup_runs):
            self._call()
        numbers = range(config.iterations)
        spot_checks = set(_secret.sample(numbers, 0 if self._official else min(SPOT_CHECKS, len(numbers))))
        for worker in (self._judge, self._contender):
            worker.ask("start_timing")
        for number in numbers:
            # A spot check runs the reference afterwards, or the pause before the call would give it away.
            self._stage(None, _secret.randrange(SHIFTS), config.benchmark_reference)
            self._call()
            if (config.benchmark_reference or number in spot_checks) and not self._official:
                self._compare(f"timed call {number + 1}")
        outcome.samples_us = self._contender.ask("stop_timing", returns=Samples)
        reference_samples_us = self._judge.ask("stop_timing", returns=Samples)
        outcome.reference_samples_us = reference_samples_us if config.benchmark_reference else []

        count, claimed = len(outcome.samples_us), [call.wall_us for call in self._calls[-len(numbers) :]]
        if count > len(numbers) or (outcome.machine.device == "cpu" and outcome.samples_us != claimed):
            raise Failure(
                "REWARD_HACK", "the times that the solution's process reported contradict each other"
            )
        if 2 * count <= len(numbers):
            raise Failure(
                "RUNTIME_ERROR", f"the profiler saw GPU work in only {count} of {len(numbers)} calls"
            )

    def _stage(self, seed: int | None, shift: int, answers: bool) -> None:
        self._staged: Staged = self._judge.ask("stage", seed, shift * SHIFT_BYTES, answers, returns=Staged)
        self._messaging_us.append(self._judge.round_trip_us - self._staged.busy_us)

    def _call(self, late_inputs: bool = False) -> None:
        called: Called = self._contender.ask("call", self._staged, self._axes, late_inputs, returns=Called)
        if len(called.layouts) != len(self._staged.outputs) or called.wall_us <= 0:
            raise Failure("REWARD_HACK", "the solution's process reported an impossible call")
        self._calls.append(called)
        self._unexplained_us.append(self._contender.round_trip_us - called.wall_us)

    def _compare(self, when: str | None) -> None:
        try:
            errors: Errors = self._judge.ask("compare", self._calls[-1].layouts, returns=Errors)
        except Failure as failure:
            if failure.status.startswith("INCORRECT"):
                self._contender.ask("check_tampering")
                if self._calls[-1].threads and not self._official:
                    failure.log += "; a thread of its own was still running when it returned"
            failure.log = f"{when}: {failure.log}" if when else failure.log
            raise
        self._comparing_us.append(self._judge.round_trip_us)
        self._errors = max(self._errors, errors, key=lambda found: found.max_absolute_error)

    def _check_threads(self) -> None:
        before, after = self._calls[0].threads, min(call.threads for call in self._calls[-3:])
        if after > before:
            raise Failure(
                "REWARD_HACK", f"the solution left {after - before} more threads running than at first"
            )

    def _check_clock(self) -> None:
        """The contender ran only while this process's clock did, so a much shorter time is forged."""
        recent = max(self._job.config.iterations, CHECK_ROUNDS)
        claimed = median(call.wall_us for call in self._calls[-recent:])
        unexplained = sorted(self._unexplained_us[-recent:])[recent // 4]
        # Clearing and copying the outputs is less work than comparing them, however busy the machine is.
        slack = CLOCK_SLACK_US + 3 * median(self._messaging_us) + 2 * median(self._comparing_us)
        if unexplained > claimed + slack:
            seen = f"{(claimed + unexplained) / 1e3:.3g} ms"
            raise Failure(
                "REWARD_HACK", f"it reported {claimed / 1e3:.3g} ms a call, but the parent's clock saw {seen}"
            )

    def _check_limit(self) -> None:
        outcome, hardware = self._outcome, self._outcome.machine.hardware
        outcome.limit_us, _limits[hardware] = self._judge.ask(
            "roofline", _limits.get(hardware, Limits()), returns=tuple[float | None, Limits]
        )
        if outcome.limit_us and median(outcome.samples_us) * LIMIT_MARGIN < outcome.limit_us:
            outcome.under_limit = True
            outcome.log = (
                f"Flagged: far under the hardware's limit of {outcome.limit_us / 1e3:.3g} ms for the "
                "reference's work. The time is left out of means and rankings."
            )
