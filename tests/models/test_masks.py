"""A layout must say exactly what Transformers' own mask says."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

masking = pytest.importorskip("transformers.masking_utils")

from ridgeline.transformers import masks  # noqa: E402
from ridgeline.transformers.layout import Layout  # noqa: E402


@st.composite
def descriptions(draw):
    """Arguments for a mask function, and whether a layout can express them."""
    batch, q_length, past = draw(st.integers(1, 3)), draw(st.integers(1, 9)), draw(st.integers(0, 6))
    total, dropped, size = past + q_length, draw(st.integers(0, past)), draw(st.integers(1, 8))
    rows = st.lists(
        st.lists(st.integers(0, 1), min_size=total, max_size=total), min_size=batch, max_size=batch
    )
    marks = torch.nn.functional.pad(torch.tensor(draw(rows)), (0, 3)).cumsum(-1)
    kind = draw(st.sampled_from(["causal", "window", "chunks", "packed", "packed window", "blocks", "all"]))
    function = {
        "window": masking.sliding_window_causal_mask_function(size),
        "packed window": masking.sliding_window_causal_mask_function(size),
        "chunks": masking.chunked_causal_mask_function(size, torch.zeros(batch, dtype=torch.int64)),
        "blocks": masking.or_masks(masking.causal_mask_function, masking.blockwise_overlay(marks)),
        "all": masking.bidirectional_mask_function,
    }.get(kind, masking.causal_mask_function)
    if "packed" in kind:
        function = masking.and_masks(function, masking.packed_sequence_mask_function(marks))

    padding = draw(st.sampled_from(["none", "ends", "anywhere"]))
    is_token = None if padding == "none" else torch.tensor(draw(rows)).bool()
    if padding == "ends":
        is_token = is_token.cummax(-1).values & is_token.flip(-1).cummax(-1).values.flip(-1)
    arguments = {
        "batch_size": batch,
        "q_length": q_length,
        "kv_length": total - dropped + draw(st.integers(0, 3)),
        "q_offset": draw(st.sampled_from([past, torch.tensor(past)])),
        "kv_offset": dropped,
        "mask_function": function,
        "attention_mask": is_token,
        "local_size": size if kind in ("window", "packed window", "chunks") else None,
        "allow_is_causal_skip": False,
    }
    return arguments, kind not in ("blocks", "all") and (padding != "anywhere" or kind == "causal")


@settings(max_examples=400)
@given(descriptions(), st.sampled_from([1, 40, 1 << 24]))
def test_a_layout_equals_the_dense_mask(description, chunk):
    arguments, is_expressible = description
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(masks, "CHUNK", chunk)
        mask = masks.make_mask(**arguments)
    expected = masking.sdpa_mask(**arguments)
    if not isinstance(mask, Layout):
        assert not is_expressible
        assert torch.equal(mask, masking.eager_mask(**arguments))
        return
    assert torch.equal(mask.to_dense(), expected)
    if mask.parts:
        tokens, padding = (part.to_dense() for part in mask.parts)
        assert torch.equal(tokens | padding, expected)
        assert not (tokens.any(-1) & padding.any(-1)).any()


def test_a_padded_row_is_one_request_and_its_padding_another():
    is_token = torch.tensor([[0, 0, 1, 1, 1, 1], [1, 1, 1, 0, 0, 0]]).bool()
    tokens, padding = masks.make_mask(2, 6, 6, attention_mask=is_token).parts
    assert (tokens.qo_indptr.tolist(), tokens.ends.tolist()) == ([0, 2, 6, 9, 12], [0, 6, 3, 0])
    assert (padding.qo_indptr.tolist(), padding.ends.tolist()) == ([0, 6, 9, 12], [0, 0, 3])


def test_a_long_packed_row_is_cut_without_building_its_mask(monkeypatch):
    monkeypatch.setattr(masks, "sdpa_mask", lambda **_: pytest.fail("the mask was built"))
    lengths = torch.tensor([70_000, 1, 30_000])
    positions = torch.cat([torch.arange(length) for length in lengths])[None]
    config = pytest.importorskip("transformers").MistralConfig(attn_implementation="ridgeline")
    for create in (masking.create_causal_mask, masking.create_sliding_window_causal_mask):
        layout = create(config, positions[..., None].float(), None, None, position_ids=positions)
        assert torch.equal(layout.qo_indptr.diff(), lengths)


def test_a_mask_function_from_elsewhere_is_examined_in_full():
    function = masking.and_masks(masking.causal_mask_function, lambda row, head, query, key: key != 1)
    arguments = {"batch_size": 1, "q_length": 5, "kv_length": 5, "mask_function": function}
    assert torch.equal(masks.make_mask(**arguments), masking.eager_mask(**arguments))


def test_a_layout_moves_to_another_device_whole():
    layout = masks.make_mask(1, 1, 3, q_offset=2, attention_mask=torch.tensor([[True, False, True]]))
    assert [field.is_meta for field in layout.to("meta") if isinstance(field, torch.Tensor)] == [True] * 5
