import math

import pytest
import torch

from ridgeline.measure.check import Mismatch, check_routing, check_rows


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


def route(logits, ids, scale=1.0, **options):
    logits, ids = torch.tensor([logits], dtype=torch.float64), torch.tensor([ids])
    scores = logits.sigmoid().gather(1, ids.clamp(0, logits.shape[1] - 1))
    check_routing((scale * scores / scores.sum()).float(), ids, logits, top_k=ids.shape[1], **options)


def test_routing_allows_any_order_and_only_near_ties():
    route([2, 1, 1 - 1e-6, 0], [2, 0])
    route([math.nan, 1, -5, math.nan], [1, 2])
    with pytest.raises(Mismatch, match="better expert"):
        route([2, 1, 1 - 1e-3, 0], [2, 0])


def test_routing_follows_the_groups():
    logits = [3, -9, 1, 1, 0.5, 0.5]
    route(logits, [2, 3], num_groups=3)
    route(logits, [0, 1], num_groups=3, group_score="max")
    route([1, 0, 1, -1e-6], [2, 3], num_groups=2)
    with pytest.raises(Mismatch, match="better group"):
        route(logits, [0, 1], num_groups=3)
    with pytest.raises(Mismatch, match="more than 1 groups"):
        route(logits, [0, 2], num_groups=3)
    with pytest.raises(Mismatch, match="better expert in one"):
        route([3, 0, 1, 1, -5, -5], [2, 3], num_groups=3, top_groups=2)


@pytest.mark.parametrize(
    ("ids", "scale", "message"), [([0, 0], 1, "repeated"), ([0, 4], 1, "range"), ([0, 1], 1.0003, "weights")]
)
def test_routing_rejects_bad_ids_and_weights(ids, scale, message):
    with pytest.raises(Mismatch, match=message):
        route([2, 1, 0, -1], ids, scale)
