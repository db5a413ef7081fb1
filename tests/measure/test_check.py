import math

import pytest
import torch

from ridgeline.measure.check import Mismatch, check_rows


@pytest.fixture
def oracle():
    return torch.randn(300, 64, dtype=torch.float64, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_one_wrong_element_fails_and_is_located(oracle, dtype):
    plain = oracle.to(dtype)
    check_rows("out", plain, oracle, plain)
    wrong = plain.clone()
    wrong[217, 5] += 16 * max(torch.finfo(dtype).eps, 1e-5)
    with pytest.raises(Mismatch, match=r"out\[217, 5\].*1 of 300 rows"):
        check_rows("out", wrong, oracle, plain)


def test_a_tiny_row_has_a_tiny_tolerance(oracle):
    oracle[3] *= 1e-8
    plain = oracle.bfloat16()
    with pytest.raises(Mismatch, match=r"out\[3, "):
        check_rows("out", plain.index_fill(0, torch.tensor(3), 0), oracle, plain)


def test_the_bound_is_twice_the_plain_error_plus_an_ulp():
    oracle = torch.tensor([[1.0, 0.0]], dtype=torch.float64)
    ulp = 2**-7

    def off_by(ulps):
        return torch.tensor([[1.0, ulps * ulp]], dtype=torch.bfloat16)

    check_rows("out", off_by(5), oracle, off_by(2))
    with pytest.raises(Mismatch):
        check_rows("out", off_by(5.25), oracle, off_by(2))


@pytest.mark.parametrize("expected", [1.0, math.inf, -math.inf, math.nan])
@pytest.mark.parametrize("got", [1.0, math.inf, -math.inf, math.nan])
def test_special_values_must_match(expected, got):
    oracle = torch.tensor([[0.5, expected]], dtype=torch.float64)
    actual = torch.tensor([[0.5, got]])
    if repr(expected) == repr(got):
        check_rows("out", actual, oracle, actual)
    else:
        with pytest.raises(Mismatch):
            check_rows("out", actual, oracle, actual)


def test_shape_and_dtype_must_match(oracle):
    plain = oracle.bfloat16()
    for actual in (plain[None], plain.float()):
        with pytest.raises(Mismatch, match=r"expected torch.bfloat16 \[300, 64\]"):
            check_rows("out", actual, oracle, plain)
    check_rows("out", plain[:0], oracle[:0], plain[:0])
