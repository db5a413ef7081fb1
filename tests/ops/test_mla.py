import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from support import strategies as some
from support.cases import DTYPES, indptr, mla, short_name
from support.layouts import same_bits

both_page_lists = pytest.mark.parametrize("block_table", [False, True], ids=["indptr", "table"])


@pytest.mark.parametrize("dtype", DTYPES, ids=short_name)
@both_page_lists
@given(data=st.data())
def test_matches_the_oracle(backend, dtype, block_table, data):
    call = some.draw_call(
        data,
        mla,
        lengths=st.lists(some.sizes, min_size=1, max_size=4),
        heads=st.sampled_from([5, 1, 16, 17, 40, 128]),
        widths=st.tuples(st.sampled_from([256, 128, 512]), st.sampled_from([16, 32, 64])),
        queries=st.sampled_from([2, None, 1, 3]),
        page_size=some.page_sizes,
        block_table=block_table,
        dtype=dtype,
        index_dtype=some.index_dtypes,
        sm_scale=st.sampled_from([0.1, 0.02]),
        return_lse=st.booleans(),
        lse_base=some.lse_bases,
    )
    some.check_in_any_layout(data, call, backend)


@pytest.mark.sanitize
@pytest.mark.parametrize(("heads", "page_size"), [(16, 1), (128, 64), (1, 16)])
def test_deepseeks_widths(backend, heads, page_size):
    mla([150, 1, 65], heads=heads, widths=(512, 64), page_size=page_size).on(backend).check()


def test_a_cache_that_holds_both_parts_in_one_row(backend):
    call = mla([70, 9]).on(backend)
    ckv, kpe = torch.cat([call["ckv_cache"], call["kpe_cache"]], -1).split([128, 32], -1)
    q_nope, q_pe = torch.cat([call["q_nope"], call["q_pe"]], -1).split([128, 32], -1)
    assert same_bits(call.but(q_nope=q_nope, q_pe=q_pe, ckv_cache=ckv, kpe_cache=kpe).run(), call.check())


@both_page_lists
def test_stale_slots_are_never_used(backend, block_table):
    stale = mla([13], block_table=block_table).on(backend)
    assert stale["ckv_cache"].isnan().all(-1).sum() == 3 + 4
    assert same_bits(stale.check(), stale.map(torch.nan_to_num).run())


@both_page_lists
def test_empty_requests_give_zero(backend, block_table):
    call = mla([5, 0, 0, 3], block_table=block_table).on(backend)
    out, lse = call.but(out=torch.full_like(call["q_nope"], math.nan)).check()
    assert not out[1:3].any()
    assert lse[1:3].isneginf().all()


@both_page_lists
def test_an_empty_cache(backend, block_table):
    call = mla([0, 0], block_table=block_table)
    out, lse = call.but(ckv_cache=call["ckv_cache"][:0], kpe_cache=call["kpe_cache"][:0]).on(backend).run()
    assert not out.any()
    assert lse.isneginf().all()


def test_a_table_padded_for_a_graph(backend):
    call = mla([16, 16], block_table=True)
    table, lengths = torch.tensor([[3, -1], [-1, -1]]), torch.tensor([2, 0])
    call.but(block_table=table.int(), kv_lens=lengths.int()).on(backend).check()


def test_pages_past_the_length_are_never_used(backend):
    call = mla([12, 12], page_size=1)
    call["kv_indices"][5:12] = 2**31 - 1
    call.but(kv_lens=torch.tensor([5, 12], dtype=torch.int32)).on(backend).check()


def test_page_lists_may_start_late_and_share_pages(backend):
    call = mla([8, 8])
    pages = torch.tensor([-1, -1, 2, 1, 2, 2, -1], dtype=torch.int32)
    call.but(kv_indptr=indptr([2, 2], start=2), kv_indices=pages).on(backend).check()


def test_speculative_queries_are_the_last_tokens(backend):
    call = mla([5, 2], queries=3, page_size=8, block_table=True)
    call["q_nope"].zero_()
    call["q_pe"].zero_()
    call["ckv_cache"].copy_(torch.arange(8)[:, None])
    out, lse = call.on(backend).check()
    assert out[:, :, 0, 0].tolist() == [[1, 1.5, 2], [0, 0, 0.5]]
    assert lse[:, :, 0].exp2().flatten().tolist() == pytest.approx([3, 4, 5, 0, 1, 2], rel=1e-5)


@pytest.mark.parametrize("sm_scale", [0.0, -0.1, 20.0])
def test_any_finite_scale(backend, sm_scale):
    mla([150, 3], sm_scale=sm_scale).on(backend).check()


@pytest.mark.parametrize("length", [9, 3000])
def test_a_requests_nan_shows_and_stays_with_it(backend, length):
    call = mla([7, length, 70], block_table=True).on(backend)
    clean = call.check()
    call["ckv_cache"][call["block_table"][1, 1]] = math.nan
    result = call.run()
    assert result[0][1].isnan().all()
    assert same_bits([x[::2] for x in result], [x[::2] for x in clean])


@pytest.mark.sanitize
@both_page_lists
@pytest.mark.parametrize("queries", [None, 3])
def test_long_contexts(backend, block_table, queries):
    mla([4097, 2, 0, 1025], block_table=block_table, queries=queries).on(backend).check()


def test_a_long_context_without_lse(backend):
    mla([5000], return_lse=False).on(backend).check()


@both_page_lists
def test_one_long_request_among_hundreds(backend, block_table):
    lengths = [(i % 9 == 0) * (1 + i % 7) for i in range(270)]
    lengths[260] = 2000
    heads = 1 if backend.name == "interpreter" else 16  # each head is a program of the merge
    mla(lengths, heads=heads, block_table=block_table).on(backend).check()
