"""The two rules for comparing outputs, and the GPU stopwatch's reading of a trace."""

import math

import pytest
import torch

from ridgeline.evaluate import stopwatch
from ridgeline.evaluate.accuracy import OutputCheck
from ridgeline.evaluate.messages import Errors, Failure
from ridgeline.evaluate.sol_format import Tolerance
from ridgeline.measure import timeline as trace


def official(actual, expected, **tolerance):
    comparison = OutputCheck(
        "out", torch.as_tensor(actual), torch.as_tensor(expected), Tolerance(**tolerance)
    )
    comparison.check_official()
    return comparison


def rejection(*arguments, **tolerance):
    with pytest.raises(Failure) as caught:
        official(*arguments, **tolerance)
    return caught.value


def test_errors_are_reported_with_atol_as_the_floor_of_the_relative_one():
    errors = official([0.005, 100.5], [0.0, 100.0]).errors
    assert (errors.max_absolute_error, errors.max_relative_error) == (0.5, pytest.approx(0.5))


def test_the_matched_ratio_and_the_cap():
    expected = torch.ones(2, 5, 10)
    actual = expected.clone()
    actual[1, 2, 3] = 4
    official(actual, expected)
    assert rejection(actual, expected, max_error_cap=2).log.startswith(
        "out[1, 2, 3]: got 4, expected 1; the error"
    )
    actual[0, 0, 0] = 2
    assert rejection(actual, expected).log.startswith("out[1, 2, 3]: got 4, expected 1; 2 of 100 elements")


def test_non_finite_values_fail_on_either_side():
    assert rejection([1.0, math.nan], [math.inf, 1.0]).errors == Errors(has_nan=True)
    assert rejection([1.0, -math.inf], [1.0, -math.inf]).errors == Errors(has_inf=True)
    official([1.0, -math.inf], [1.0, -math.inf], allow_negative_inf=True)
    assert "out[1]" in rejection([1.0, 0.0], [1.0, -math.inf], allow_negative_inf=True).log


def test_zeros_report_the_references_norm_and_empty_passes():
    assert rejection([0.0, 0.0], [3e-4, 4e-4]).errors.max_absolute_error == pytest.approx(5e-4)
    assert not official(torch.empty(0, 4), torch.empty(0, 4)).has_doubtful_rows()
    assert not official(torch.empty(4, 0), torch.empty(4, 0)).has_doubtful_rows()


def normal(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def changed(expected, index, change):
    actual = expected.clone()
    actual[index] = change(actual[index])
    return actual, expected


@pytest.mark.parametrize(
    ("actual", "expected"),
    [
        changed(normal(5000, 128), 4999, torch.zeros_like),
        changed(normal(500, 128), 3, lambda row: row * 1.1),
        changed(normal(64, 512), (slice(None), 511), torch.zeros_like),
        changed(normal(64, 4096), (5, 6), lambda x: x + 3),
        changed(normal(1000), 7, lambda x: x + 1),
        changed(normal(500, 16) * 0.1 + 10, 7, lambda row: row + 1),
        changed(normal(500, 8).mul(50).long(), 7, lambda row: row.flip(0)),
        (normal(4, 4096).softmax(1).roll(1, 0), normal(4, 4096).softmax(1)),
        (torch.full((4, 64), 1e-25), normal(4, 64) * 1e-25),
        (torch.tensor(2e-4), torch.tensor(1e-4)),
    ],
)
def test_wrong_outputs_inside_the_tolerance_are_doubtful(actual, expected):
    assert official(actual, expected).has_doubtful_rows()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_rounded_arithmetic_raises_no_doubt(dtype):
    x, weight = normal(300, 256), normal(128, 256).T / 16
    for function in (lambda y: y, lambda y: y.softmax(1), lambda y: y.logsumexp(1), lambda y: y.relu()):
        expected = function(x @ weight)
        assert not official(function(x.to(dtype) @ weight.to(dtype)).float(), expected).has_doubtful_rows()


def test_a_gpu_call_spans_every_stream_from_its_flush_to_its_last_marker():
    names = {"flush": trace.FLUSH, "end": stopwatch.END}
    timeline = [
        ("copy", 0, 1), ("flush", 2, 3), ("a", 4, 9), ("b", 5, 6), ("end", 7, 8), ("copy", 10, 11),
        ("flush", 12, 13), ("end", 14, 15),  # no work
        ("flush", 20, 21), ("a", 22, 23), ("end", 24, 25), ("b", 26, 30), ("end", 31, 32),  # a false end
    ]  # fmt: skip
    events = [trace.Event(start * 1000, end * 1000, names.get(name, name)) for name, start, end in timeline]
    assert stopwatch.spans_us(reversed(events)) == [5, 8]
