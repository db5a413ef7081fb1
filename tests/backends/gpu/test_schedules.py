"""Schedules that are worked out on the device stay within what the host allocated for them."""

from contextlib import nullcontext

import pytest
import torch

from support.backends import interpreted_as
from support.cases import mla

pytestmark = pytest.mark.backends("interpreter", "cuda")


@pytest.mark.sanitize
def test_an_indptr_that_rises_and_falls_gives_more_tokens_than_there_are(backend):
    good = mla([300], heads=2, page_size=1)
    call = good.but(kv_indptr=torch.tensor([0, 300] * 5, dtype=torch.int32))
    call = call.but(**{name: good[name].expand(9, -1, -1) for name in ("q_nope", "q_pe")})
    with interpreted_as(multiprocessors=32) if backend.name == "interpreter" else nullcontext():
        out, lse = (output.cpu() for output in call.on(backend).run())
    assert out[1::2].isnan().all()
    for request in range(0, 9, 2):
        good.check((out[request, None], lse[request, None]))
