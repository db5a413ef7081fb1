"""The check of a choice of experts."""

import math

import pytest
import torch

from ridgeline.bench.suites.routing.expected import check_routing
from ridgeline.measure.check import Mismatch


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
