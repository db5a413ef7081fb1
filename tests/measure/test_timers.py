"""The timers' logic, on made-up clocks and traces."""

from statistics import median

import pytest
import torch

from ridgeline.measure import timeline
from ridgeline.measure.check import Mismatch
from ridgeline.measure.cupti import Tracer
from ridgeline.measure.gpu_timer import Eager, GpuTimer
from ridgeline.measure.timeline import Event
from ridgeline.measure.timer import CpuTimer


def cpu_samples(costs_us, **options):
    """Each call returns its own cost, and the clock believes it."""
    timer = CpuTimer(budget_s=1, clock=lambda call: call())
    timings = timer.measure({name: lambda cost=cost: cost for name, cost in costs_us.items()}, **options)
    return {name: len(timing.samples_us) for name, timing in timings.items()}


def test_a_hopeless_peer_is_timed_once_but_ours_never_stops():
    costs = {"ours": 900_000, "fast": 100_000, "close": 290_000, "hopeless": 310_000}
    assert cpu_samples(costs, ours="ours") == {"ours": 3, "fast": 3, "close": 3, "hopeless": 1}


def test_a_peer_is_not_dropped_for_losing_to_ours_or_on_a_tiny_case():
    assert cpu_samples({"ours": 10_000, "peer": 90_000}, ours="ours") == {"ours": 10, "peer": 10}
    assert set(cpu_samples({"fast": 10, "slow": 100}).values()) == {CpuTimer.MAX_ROUNDS}


def reject_twos(name, result):
    if result == 2:
        raise Mismatch("two")


def test_a_rejected_result_gets_no_time():
    assert cpu_samples({"right": 1, "wrong": 2}, verify=reject_twos) == {"right": 200, "wrong": 0}


FLUSH = (
    "void at::native::vectorized_elementwise_kernel<2, at::native::FillFunctor<c10::complex<double> >, ..."
)
MARKER = FLUSH.replace("double", "float")
# As (start, end, name). The first contender's second kernel starts and ends inside its first.
CONTENDERS = [
    [(0, 9000, "partial"), (2000, 7000, "merge")],
    [(0, 1000, "Memset (Device)"), (2000, 3000, "FillFunctor<long>"), (4000, 5000, "gemm")],
    [(0, 1000, "FillFunctor<long>"), (5000, 8000, "gemm")],
    [(0, 4000, "gemm")],
]
SPANS = [9, 5, 3, 4]


def make_trace(rounds):
    one_round = [[(0, 500, MARKER)]]
    for kernels in CONTENDERS:
        one_round += [[(0, 9000, FLUSH)], kernels]
    steps = [*one_round * rounds, one_round[0]]
    return [
        Event(10_000 * i + start, 10_000 * i + end, name)
        for i, step in enumerate(steps)
        for start, end, name in step
    ]


def spans(events):
    return [[timeline.span_us(call) for call in calls] for calls in timeline.split(events, len(CONTENDERS))]


def test_a_trace_splits_into_spans_and_kernels():
    events = make_trace(3)[::-1]
    assert spans(events) == [[span] * 3 for span in SPANS]
    kernels = timeline.kernel_medians(timeline.split(events, len(CONTENDERS))[0])
    assert [(k.name, k.start_us, k.duration_us) for k in kernels] == [("partial", 0, 9), ("merge", 2, 5)]


def test_lost_events_never_shift_samples():
    events = make_trace(8)
    per_round = len(events) // 8
    for count in range(1, 2 * per_round):
        for first in range(len(events)):
            kept = spans(events[:first] + events[first + count :])
            assert [median(samples) for samples in kept] == SPANS
            # Losing exactly one round's worth can join the halves of two calls into a single outlier.
            assert sum(len(set(samples)) - 1 for samples in kept) <= (count == per_round)


@pytest.mark.backends("cuda")
def test_the_gpu_timer_checks_and_times_without_cupti(backend, monkeypatch):
    monkeypatch.setattr(Tracer, "start", lambda self: None)
    timer, x = GpuTimer(), torch.ones(1024, device="cuda")
    timings = timer.measure({"right": lambda: x.neg()[0], "wrong": lambda: (x + x)[0]}, verify=reject_twos)
    assert timer.description.startswith("CUDA events")
    assert [timing.status for timing in timings.values()] == ["ok", "wrong"]
    assert len(timings["right"].samples_us) >= timer.min_rounds


@pytest.mark.backends("cuda")
def test_the_gpu_timer_attributes_kernels_to_their_calls(backend):
    x = torch.ones(1024, device="cuda")
    calls = {
        "one": lambda: x.neg()[0],
        "fills": lambda: torch.zeros_like(x).exp()[0],
        "eager": Eager(lambda: x.neg()[0]),
        "syncs": lambda: x.neg()[0].item(),
        "wrong": lambda: (x + x)[0],
        "raises": lambda: x[2000],
    }
    timings = GpuTimer().measure(calls, verify=reject_twos)
    assert {name: (t.status, t.mode, len(t.kernels)) for name, t in timings.items()} == {
        "one": ("ok", "graph", 1),
        "fills": ("ok", "graph", 2),
        "eager": ("ok", "eager", 1),
        "syncs": ("ok", "eager", 2),
        "wrong": ("wrong", "eager", 0),
        "raises": ("error", "eager", 0),
    }
