"""Every family gives its stock results, and gets them from the ops."""

import copy
from collections import Counter
from functools import partial

import pytest
import torch

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.backends("cpu", "cuda")

assert_close = partial(torch.testing.assert_close, atol=2e-4, rtol=1e-4)

PADDINGS = {
    "none": ["xxxxxxxxxxxxx"] * 3,
    "left": ["xxxxxxxxxxxxx", ".....xxxxxxxx", "............x"],
    "right": ["xxxxxxxxxxxxx", "xxxxxxxxxx...", "xxxxxxxxx...."],
    "both": ["..xxxxxxxxx..", "........xxx..", "xxxxxxxxxxxx."],
}
GREEDY = {"max_new_tokens": 6, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}


def counts(calls):
    return {op: len(arguments) for op, arguments in calls.items()}


def expected_counts(family, prefills=1, steps=0):
    if family != "deepseek_v3":
        return dict.fromkeys(("ragged_prefill", "qkv_projection"), 2 * (prefills + steps))
    return +Counter(ragged_prefill=2 * prefills, mla_decode=2 * steps, route_experts=prefills + steps)


def assert_same_generation(stock, ours, inputs, **options):
    expected, actual = (model.generate(**inputs, **GREEDY | options) for model in (stock, ours))
    assert_close(actual.logits, expected.logits)
    assert torch.equal(actual.sequences, expected.sequences)


@pytest.mark.parametrize("padding", PADDINGS)
def test_prefill(pair, batch, calls, family, padding):
    stock, ours = pair(family)
    inputs = batch(*PADDINGS[padding])
    logits, is_token = ours(**inputs).logits, inputs["attention_mask"].bool()
    assert_close(logits[is_token], stock(**inputs).logits[is_token])
    assert logits.isfinite().all()
    assert counts(calls) == expected_counts(family)


@pytest.mark.parametrize("family", ["llama", "mistral", "deepseek_v3"])
@pytest.mark.parametrize("rows", [PADDINGS["both"], ["xx...xxx.....", "x............"]], ids=["ends", "gaps"])
def test_padding_has_its_stock_outputs(pair, batch, family, rows):
    """The text encoders of diffusion models pass them on."""
    stock, ours = pair(family)
    # Gaps under a window go to the model's own code, where a query that sees no key gets `eager`'s value.
    if family != "mistral" or rows == PADDINGS["both"]:
        stock.set_attn_implementation("sdpa")
    inputs = batch(*rows)
    assert_close(ours(**inputs).logits, stock(**inputs).logits)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize(
    "rows", [PADDINGS["left"], PADDINGS["right"], ["xxxx"]], ids=["left", "right", "growing-past-the-window"]
)
def test_cached_decoding(pair, batch, calls, family, rows, cache):
    assert_same_generation(*pair(family), batch(*rows), cache_implementation=cache, disable_compile=True)
    assert counts(calls) == expected_counts(family, steps=5)


def test_a_prompt_in_chunks(pair, batch, calls, family):
    inputs = batch("xxxxxxxxxxxxx", "..xxxxxxxxxxx", ".......xxxxxx")
    assert_same_generation(*pair(family), inputs, prefill_chunk_size=5)
    prefills = 2 if family == "deepseek_v3" else 3  # the last chunk is short enough to decode
    assert counts(calls) == expected_counts(family, prefills, steps=8 - prefills)


@pytest.mark.filterwarnings("ignore:`past_key_values`")  # the one name that every tested release takes
@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_the_second_turn_of_a_padded_batch(pair, batch, calls, family, cache):
    stock, ours = pair(family)
    inputs = batch("xxxxxxxxx" + "xxxxxx", "...xxxxxx" + "...xxx", "xxxxxx..." + ".xxx.x")
    tokens, mask = inputs["input_ids"], inputs["attention_mask"]
    logits = []
    for model in (stock, ours):
        kind = transformers.DynamicCache if cache == "dynamic" else transformers.StaticCache
        past = kind(config=model.config, **{"max_cache_len": 20} if cache == "static" else {})
        model(tokens[:, :9], mask[:, :9], past_key_values=past)
        calls.clear()
        logits.append(model(tokens[:, 9:], mask, past_key_values=past).logits)
    assert_close(logits[1], logits[0])
    windowed_layers = {"mistral": 2, "qwen2": 1, "gemma2": 1, "gemma3_text": 1}.get(family, 0)
    assert len(calls["ragged_prefill"]) == 2 - windowed_layers


@pytest.mark.parametrize(
    "rows", [["xxxxxxxxx"], ["xxxxxxxxx", "...xxxxxx", "xx..xxxxx"]], ids=["one", "padded"]
)
def test_a_few_more_tokens_do_not_expand_the_latent_cache(pair, batch, calls, rows):
    assert_same_generation(*pair("deepseek_v3"), batch(*(row * 2 for row in rows)), prefill_chunk_size=14)
    assert [arguments[0].shape[1] for arguments in calls["mla_decode"][:3]] == [4, 4, 1]


def test_beam_search(pair, batch):
    assert_same_generation(*pair("qwen2"), batch("xxxxxxx", "...xxxx"), num_beams=3)


@pytest.mark.parametrize("family", ["gemma3_text", "deepseek_v3"])
def test_guessed_tokens_are_checked_and_cropped_from_the_cache(pair, batch, family):
    inputs = {name: tensor.repeat(1, 3) for name, tensor in batch("xxxx").items()}
    assert_same_generation(*pair(family), inputs, prompt_lookup_num_tokens=3)


@pytest.mark.parametrize("family", ["mistral", "deepseek_v3"])
@pytest.mark.parametrize("bounds", [[0, 5, 13], [0, 5]])
def test_packing_keeps_the_padding_mask(pair, batch, family, bounds):
    stock, ours = pair(family)
    inputs = batch("..xxxxxxxxxx.")
    logits = ours(**inputs, cu_seq_lens_q=torch.tensor(bounds, device=ours.device)).logits
    for tokens in (slice(2, 5), slice(5, 12)):
        assert_close(logits[:, tokens], stock(inputs["input_ids"][:, tokens]).logits)


@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_packing_holds_with_padding_between_the_sequences(pair, batch, family):
    stock, ours = pair(family)
    inputs = batch("xxx..xxxxxxx.")
    logits = ours(**inputs, cu_seq_lens_q=torch.tensor([0, 5, 13], device=ours.device)).logits
    assert_close(logits[:, 5:12], stock(inputs["input_ids"][:, 5:12]).logits)


@pytest.mark.parametrize("marked_by", ["position_ids", "cu_seq_lens"])
def test_packed_sequences_do_not_see_each_other(pair, batch, calls, family, marked_by):
    stock, ours = pair(family)
    sequences = [batch("x" * length)["input_ids"] for length in (9, 1, 3)]
    packed = torch.cat(sequences, 1)
    options = {"position_ids": torch.cat([torch.arange(s.shape[1]) for s in sequences]).to(packed)[None]}
    if marked_by == "cu_seq_lens":
        bounds = torch.tensor([0, 9, 10, 13], dtype=torch.int32, device=packed.device)
        options |= {"cu_seq_lens_q": bounds, "cu_seq_lens_k": bounds, "max_length_q": 9, "max_length_k": 9}
    logits = ours(packed, use_cache=marked_by == "cu_seq_lens", **options).logits
    assert_close(logits, torch.cat([stock(sequence).logits for sequence in sequences], 1))
    assert counts(calls) == expected_counts(family)


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_bfloat16_is_as_accurate_as_the_stock_model(pair, batch, family):
    stock, ours = pair(family)
    inputs = batch(*["x" * 40] * 4)
    exact = stock(**inputs).logits
    errors = [(model.bfloat16()(**inputs).logits - exact).square().mean().sqrt() for model in (ours, stock)]
    assert errors[0] <= 1.1 * errors[1]


@pytest.mark.parametrize(
    ("family", "op", "stored"), [("llama", "ragged_prefill", 1), ("deepseek_v3", "mla_decode", 2)]
)
@pytest.mark.parametrize("padding", ["left", "right"])
def test_the_cache_is_read_in_place(pair, batch, calls, family, op, stored, padding):
    _, ours = pair(family)
    inputs = batch(*PADDINGS[padding])
    cache = ours.generate(**inputs, **GREEDY, cache_implementation="static", disable_compile=True)[-1]
    keys, values = calls[op][-1][stored : stored + 2]
    assert keys.data_ptr() == cache.layers[-1].keys.data_ptr()
    assert values.data_ptr() == cache.layers[-1].values.data_ptr()


@pytest.mark.parametrize("family", ["gemma2", "deepseek_v3"])
@pytest.mark.parametrize("padding", ["left", "right"])
def test_a_compiled_decoding_step_is_one_graph(pair, batch, family, padding):
    # Routed experts have graph breaks of their own.
    stock, ours = pair(
        family, **{"first_k_dense_replace": 2} if family == "deepseek_v3" else {"sliding_window": 64}
    )
    graphs = []
    torch.compiler.reset()
    step = torch.compile(ours.forward, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)
    prefill = ours.forward
    ours.forward = partial(
        lambda **inputs: (step if inputs["input_ids"].shape[1] == 1 else prefill)(**inputs)
    )
    ours.forward.__wrapped__ = prefill
    assert_same_generation(
        stock, ours, batch(*PADDINGS[padding]), cache_implementation="static", disable_compile=True
    )
    assert 1 <= len(graphs) <= 2  # a sliding cache counts in Python, so its count turns symbolic once
    assert all("ridgeline" in graph.code for graph in graphs)


@pytest.mark.parametrize("padded", [False, True])
def test_a_whole_model_compiles_with_no_graph_break(pair, batch, padded):
    stock, ours = pair("qwen2")
    inputs = batch("xxxxxxxxx", "..xxx.xxx") if padded else {"input_ids": batch("x" * 9)["input_ids"]}
    graphs = []
    torch.compiler.reset()
    compiled = torch.compile(ours, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)
    assert_close(compiled(**inputs).logits[:, 2:], stock(**inputs).logits[:, 2:])
    assert "ridgeline.qkv_projection" in graphs[0].code
    assert ("ridgeline.ragged_prefill" in graphs[0].code) is not padded


@pytest.mark.backends("cpu")
@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("phi3", {}),
        ("gpt_oss", {"num_local_experts": 4, "sliding_window": 6, "experts_implementation": "eager"}),
    ],
)
def test_other_families_can_choose_the_attention_by_name(build, batch, calls, family, options):
    stock = build(family, **options)
    ours = copy.deepcopy(stock)
    ours.set_attn_implementation("ridgeline")
    assert_same_generation(stock, ours, batch(*PADDINGS["left"]))
    assert counts(calls) == {"ragged_prefill": 12}
