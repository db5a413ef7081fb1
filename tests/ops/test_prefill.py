import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from support import strategies as some
from support.cases import DTYPES, FP32, indptr, prefill, randn, short_name
from support.layouts import same_bits

ragged_and_paged = pytest.mark.parametrize("page_size", [None, 16], ids=["ragged", "paged"])


def averaging(q_len, kv_len, **options):
    """With q = 0 and v[j] = j, each row returns the mean position of the keys that it sees."""
    call = prefill([q_len], [kv_len], **options)
    call["q"].zero_()
    call["v"].copy_(torch.arange(kv_len)[:, None, None])
    return call


def per_row(out):
    assert (out == out[:, :1, :1]).all()
    return out[:, 0, 0].tolist()


@pytest.mark.parametrize("dtype", DTYPES, ids=short_name)
@pytest.mark.parametrize("paged", [False, True], ids=["ragged", "paged"])
@given(data=st.data())
def test_matches_the_oracle(backend, dtype, paged, data):
    requests = st.tuples(some.sizes, some.sizes, st.integers(0, 70))
    q_lens, kv_lens, starts = zip(*data.draw(st.lists(requests, min_size=1, max_size=3)), strict=True)
    heads = data.draw(st.sampled_from([(6, 2), (1, 1), (3, 3), (4, 1), (7, 1), (16, 2)]))
    dims = st.sampled_from([48, 16, 32, 64, 80, 96, 128, 192, 256])
    sinks = some.dtypes.map(lambda dtype: torch.linspace(-2, 4, heads[0]).to(dtype))
    call = some.draw_call(
        data,
        prefill,
        q_lens,
        kv_lens=st.sampled_from([kv_lens, None]),
        heads=heads,
        dims=st.tuples(dims, dims),
        dtype=dtype,
        index_dtype=some.index_dtypes,
        page_size=some.page_sizes if paged else None,
        kv_starts=st.sampled_from([starts, None]),
        causal=st.booleans(),
        sm_scale=st.sampled_from([None, 0.05, 0.3]),
        window_left=st.none() | some.sizes,
        softcap=st.sampled_from([None, 1.5, 50.0]),
        sinks=st.none() | sinks,
        return_lse=st.booleans(),
        lse_base=some.lse_bases,
    )
    some.check_in_any_layout(data, call, backend)


@pytest.mark.sanitize
@ragged_and_paged
def test_every_option_at_once(backend, page_size):
    options = {"window_left": 40, "softcap": 2.0, "sinks": randn(6, dtype=FP32), "lse_base": math.e}
    sizes = {"heads": (6, 2), "dims": (48, 80), "page_size": page_size, "kv_starts": [5, 0, 37, 0]}
    prefill([70, 0, 3, 9], [150, 4, 90, 2], **sizes, **options).on(backend).check()


@pytest.mark.parametrize("dims", [(16, 16), (96, 96), (128, 128), (192, 128), (240, 256)], ids=str)
def test_head_sizes(backend, dims):
    prefill([70, 5], [90, 5], dims=dims).on(backend).check()


@ragged_and_paged
@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize("window_left", [None, 0, 70])
def test_masks_across_several_tiles(backend, page_size, causal, window_left):
    call = prefill([150, 40, 90], [270, 40, 20], page_size=page_size, causal=causal, window_left=window_left)
    call.on(backend).check()


def test_rows_that_see_no_key_give_zero(backend):
    call = prefill([34, 0, 2, 0, 1], [1, 0, 0, 3, 1])
    call["v"].fill_(1)
    out, lse = call.on(backend).check()
    assert per_row(out) == [0] * 33 + [1] + [0, 0] + [1]
    assert lse.isneginf().all(1).tolist() == [True] * 33 + [False] + [True, True] + [False]


@ragged_and_paged
def test_no_keys_at_all(backend, page_size):
    call = prefill([3, 2], [0, 0], page_size=page_size)
    out, lse = call.but(k=call["k"][:0], v=call["v"][:0]).on(backend).run()
    assert per_row(out) == [0] * 5
    assert lse.isneginf().all()


def test_the_causal_mask_aligns_to_the_last_key(backend):
    assert per_row(averaging(2, 5).on(backend).check()[0]) == [1.5, 2.0]


@pytest.mark.parametrize(
    ("causal", "expected"),
    [(True, [0, 0.5, 1, 1.5, 2.5, 3.5, 4.5, 5.5]), (False, [3.5, 3.5, 3.5, 3.5, 4, 4.5, 5, 5.5])],
)
def test_a_window_of_three_holds_four_keys(backend, causal, expected):
    assert per_row(averaging(8, 8, window_left=3, causal=causal).on(backend).check()[0]) == expected


def test_the_widest_window_hides_nothing(backend):
    prefill([40, 3], [7, 90], window_left=2**31 - 1).on(backend).check()


@pytest.mark.parametrize(("lse_base", "expected"), [(2, 3.0), (math.e, 2.0794415)])
def test_lse_base(backend, lse_base, expected):
    _, lse = averaging(1, 8, lse_base=lse_base).on(backend).check()
    assert lse[0].tolist() == pytest.approx([expected] * 4, rel=1e-6)


def test_a_sink_counts_in_lse_and_is_neither_scaled_nor_capped(backend):
    sinks = torch.tensor([1.0, 3.0, 7.0, 15.0]).log()
    call = prefill([2], [1], sinks=sinks, sm_scale=0.01, softcap=0.5)
    call["q"].zero_()
    call["v"].fill_(1)
    out, lse = call.on(backend).check()
    assert out[..., 0].tolist() == [[0, 0, 0, 0], [1 / 2, 1 / 4, 1 / 8, 1 / 16]]
    assert lse.exp2().flatten().tolist() == pytest.approx([1, 3, 7, 15, 2, 4, 8, 16], rel=1e-5)


def test_extreme_sinks(backend):
    sinks = torch.tensor([-math.inf, -1e4, 0, 1e4])
    prefill([5, 3], [2, 40], sinks=sinks, softcap=30.0).on(backend).check()


@pytest.mark.parametrize("softcap", [0.01, 1e4])
def test_a_cap_far_from_the_logits_stays_accurate(backend, softcap):
    prefill([20], [70], softcap=softcap, dtype=FP32).on(backend).check()


@pytest.mark.parametrize("sm_scale", [0.0, -0.2, 40.0])
def test_any_finite_scale(backend, sm_scale):
    prefill([70, 4], [150, 2], sm_scale=sm_scale).on(backend).check()


@pytest.mark.parametrize("query", [-8, -(2**30), 2**30])
def test_logits_far_from_zero_still_share_the_weight(backend, query):
    call = averaging(4, 4, sm_scale=1.0)
    call["q"].fill_(query)
    call["k"].fill_(7)
    assert per_row(call.on(backend).check()[0]) == [0, 0.5, 1, 1.5]


@pytest.mark.parametrize("bounds", [[0, 21], [3, 10, 21], [100, 100], [0]], ids=str)
def test_rows_that_no_request_owns_give_zero_and_leak_nothing(backend, bounds):
    call = prefill([24 if bounds[-1] < 24 else 200]).but(qo_indptr=torch.tensor(bounds, dtype=torch.int32))
    unowned = torch.ones(len(call["q"]), dtype=torch.bool)
    unowned[bounds[0] : bounds[-1]] = False
    for name in "qkv":
        call[name][unowned] = math.nan
    out, lse = call.on(backend).check()
    assert not out[unowned].any()
    assert lse[unowned].isneginf().all()


def test_rows_that_no_request_owns_have_no_sink(backend):
    call = prefill([9], [5], sinks=randn(4, dtype=FP32), softcap=30.0).but(qo_indptr=indptr([4], start=2))
    _, lse = call.on(backend).check()
    assert lse.isneginf().all(1).tolist() == [True] * 2 + [False] * 4 + [True] * 3


@pytest.mark.parametrize("poison", [math.nan, math.inf])
@pytest.mark.parametrize("lengths", [(21, 3, 10), (150, 70, 130)], ids=str)
def test_a_neighbours_nan_stays_with_it(backend, lengths, poison):
    call = prefill(lengths).on(backend)
    clean = call.check()
    middle = torch.arange(3).repeat_interleave(torch.tensor(lengths)) == 1
    for name in "qkv":
        call[name][middle] = poison
    assert same_bits([x[~middle] for x in call.run()], [x[~middle] for x in clean])


@pytest.mark.parametrize(("queries", "keys", "window"), [(1, 4, 1), (1, 40, 8), (5, 300, 21), (40, 200, 70)])
def test_keys_behind_every_window_may_be_stale(backend, queries, keys, window):
    call = prefill([queries], [keys], window_left=window).on(backend)
    clean = call.run()
    call["k"][: keys - queries - window] = call["v"][: keys - queries - window] = math.nan
    assert same_bits(call.check(), clean)


def test_nan_in_a_query_or_a_key_is_not_hidden(backend):
    call = prefill([2, 2], [9, 9])
    call["q"][0, 0, 0] = call["k"][9, 0, 0] = math.nan
    out, _ = call.on(backend).check()
    assert out.isnan().all(-1).sum(1).tolist() == [1, 0, 2, 2]


def test_views_of_a_fused_buffer(backend):
    q, k, v = randn(7, 12, 128).to(backend.device).split([8, 2, 2], dim=1)
    fused = prefill([7]).on(backend).but(q=q, k=k, v=v)
    assert same_bits(fused.check(), fused.map(torch.Tensor.contiguous).run())


@pytest.mark.parametrize("heads", [(28, 4), (40, 8), (9, 3), (8, 1), (142, 2)], ids=str)
def test_each_head_reads_its_own_kv_head(backend, heads):
    call = prefill([5, 19], heads=heads)
    call["q"].zero_()
    call["v"].copy_(torch.arange(heads[1])[:, None])
    out, _ = call.on(backend).check()
    assert (out.cpu() == (torch.arange(heads[0]) // (heads[0] // heads[1]))[:, None]).all()


def test_a_left_padded_transformers_cache(backend):
    """One page per request, stored `[B, Hkv, S, D]`."""
    call = prefill([4, 4, 4], [90, 4, 53], page_size=100, kv_starts=[0, 86, 37]).on(backend)
    k, v = (call[name].transpose(1, 2).contiguous().transpose(1, 2) for name in "kv")
    call.but(k=k, v=v, block_table=call["block_table"][:, :1]).check()


@pytest.mark.parametrize("page", [-1, 4, 2**31 - 1])
def test_a_lone_page_out_of_range_spoils_only_its_request(backend, page):
    call = prefill([2, 3, 1], [9, 20, 0], page_size=24)
    table = call["block_table"][:, :1].clone()
    table[1:] = page
    call = call.but(block_table=table).on(backend)
    if not backend.runs_triton:
        with pytest.raises(ValueError, match="block_table"):
            call.run()
        return
    assert call.run()[0].isnan().flatten(1).all(1).tolist() == [False] * 2 + [True] * 3 + [False]


def test_requests_may_share_pages(backend):
    call = prefill([3, 5], [48, 40], page_size=16).on(backend)
    call.but(block_table=call["block_table"][:1].expand(2, -1)).check()


def test_index_dtypes_may_differ(backend):
    call = prefill([3, 5], [48, 40], page_size=16).on(backend)
    assert same_bits(call.but(block_table=call["block_table"].long()).run(), call.check())


@pytest.mark.sanitize
@ragged_and_paged
@pytest.mark.parametrize(
    "options",
    [{}, {"window_left": 2500, "sinks": torch.arange(4.0) * 3, "lse_base": math.e}],
    ids=["plain", "window-and-sinks"],
)
def test_long_contexts_with_few_queries(backend, page_size, options):
    prefill([1, 3, 2], [4100, 1, 0], page_size=page_size, **options).on(backend).check()


def test_long_contexts_among_many_short_ones(backend):
    kv_lens = [9] * 20 + [2600] + [9] * 15 + [1900, 0]
    prefill([1] * 36 + [12, 1], kv_lens, heads=(2, 1), page_size=16).on(backend).check()


def test_a_long_context_without_lse_and_with_unowned_rows(backend):
    call = prefill([6], [5000], return_lse=False)
    call.but(qo_indptr=indptr([2], start=1)).on(backend).check()


@ragged_and_paged
def test_hundreds_of_requests(backend, page_size):
    q_lens = [(i % 7 == 0) * (1 + i % 3) for i in range(299)] + [70]
    kv_lens = [i * 5 % 23 for i in range(300)]
    prefill(q_lens, kv_lens, page_size=page_size).on(backend).check()
