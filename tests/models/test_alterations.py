"""A model that someone has patched, pruned, pickled or shared behaves as the stock one does."""

import copy
import functools
import os
import subprocess
import sys

import pytest
import torch

transformers = pytest.importorskip("transformers")

from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS  # noqa: E402
from transformers.models.deepseek_v3 import modeling_deepseek_v3 as deepseek  # noqa: E402
from transformers.models.llama import modeling_llama as llama  # noqa: E402

from ridgeline.transformers import accelerate  # noqa: E402

pytestmark = pytest.mark.backends("cpu")
assert_close = functools.partial(torch.testing.assert_close, atol=2e-4, rtol=1e-4)

GREEDY = {"max_new_tokens": 3, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}


def doubled(function):
    """Doubles each floating-point result, and passes for the function itself."""

    def double(value):
        return 2 * value if value.is_floating_point() else value

    @functools.wraps(function)
    def wrapper(*args, **options):
        result = function(*args, **options)
        return tuple(map(double, result)) if isinstance(result, tuple) else double(result)

    return wrapper


@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize(
    ("family", "owner", "name"),
    [
        ("llama", torch.nn.Linear, "forward"),
        ("llama", torch.nn.Linear, "__call__"),
        ("llama", torch.nn.functional, "linear"),
        ("deepseek_v3", torch.nn.Linear, "forward"),
        ("deepseek_v3", deepseek.DeepseekV3TopkRouter, "forward"),
        ("deepseek_v3", deepseek.DeepseekV3Attention, "expand_kv"),
        ("deepseek_v3", "a layer", "expand_kv"),
    ],
)
def test_patched_code_that_an_op_would_skip_still_runs(build, batch, monkeypatch, family, owner, name, when):
    stock, inputs = build(family), batch("x", "x")
    ours = copy.deepcopy(stock)
    if when == "after":
        accelerate(ours)
    for target in [m.model.layers[0].self_attn for m in (stock, ours)] if owner == "a layer" else [owner]:
        monkeypatch.setattr(target, name, doubled(getattr(target, name)))
    if when == "before":
        assert accelerate(ours).left
    assert_close(ours(**inputs).logits, stock(**inputs).logits)


def test_a_bias_that_is_no_parameter_is_added(pair, batch):
    stock, ours = pair("qwen2")
    for model in (stock, ours):
        projection = model.model.layers[0].self_attn.v_proj
        del projection.bias
        projection.register_buffer("bias", torch.ones(projection.out_features))
    inputs = batch("xxx")
    assert_close(ours(**inputs).logits, stock(**inputs).logits)


@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize(
    ("family", "kind"),
    [
        ("llama", llama.LlamaAttention),
        ("deepseek_v3", deepseek.DeepseekV3Attention),
        ("deepseek_v3", deepseek.DeepseekV3MoE),
    ],
)
def test_a_wrapper_on_a_layers_class_gets_the_layer_itself(build, batch, monkeypatch, family, kind, when):
    model, inputs, stock_forward, seen = build(family), batch("x"), kind.forward, []
    expected = model(**inputs).logits

    @functools.wraps(stock_forward)
    def forward(self, *args, **options):
        self.calls = 1
        seen.append(self)
        return stock_forward(self, *args, **options)

    if when == "after":
        accelerate(model)
    monkeypatch.setattr(kind, "forward", forward)
    if when == "before":
        accelerate(model)
    assert_close(model(**inputs).logits, expected)
    layers = [layer for layer in model.modules() if isinstance(layer, kind)]
    assert (seen, {layer.calls for layer in layers}) == (layers, {1})


@pytest.mark.parametrize("family", ["llama", "deepseek_v3"])
@pytest.mark.parametrize("name", ["ridgeline", "sdpa", "eager"])
def test_a_wrapped_attention_function_gets_the_layer_itself(pair, batch, monkeypatch, family, name):
    stock, ours = pair(family)
    inputs, seen = batch("x"), []
    expected = stock(**inputs).logits
    source = {"llama": llama, "deepseek_v3": deepseek}[family]
    function = ALL_ATTENTION_FUNCTIONS.get(name, source.eager_attention_forward)

    def attend(layer, *args, **options):
        seen.append(layer)
        return function(layer, *args, **options)

    ours.set_attn_implementation(name)
    if name == "eager":
        monkeypatch.setattr(source, "eager_attention_forward", attend)
    else:
        monkeypatch.setitem(ALL_ATTENTION_FUNCTIONS, name, attend)
    assert_close(ours(**inputs).logits, expected)
    assert seen == [layer.self_attn for layer in ours.model.layers]


@pytest.mark.parametrize("family", ["llama", "qwen3", "deepseek_v3"])
@pytest.mark.parametrize("layer", [0, 1])
def test_decoding_after_one_layers_cache_is_compressed(pair, batch, family, layer):
    stock, ours = pair(family)
    stock.set_attn_implementation("sdpa")
    tokens, logits = batch("x" * 9, "x" * 9)["input_ids"], []
    for model in (stock, ours):
        cache = model(tokens[:, :8]).past_key_values
        cut = cache.layers[layer]
        cut.keys, cut.values = cut.keys[:, :, -4:], cut.values[:, :, -4:]
        logits.append(model(tokens[:, 8:], torch.ones_like(tokens), past_key_values=cache).logits)
    assert_close(*logits)


def test_padding_is_not_guessed_in_a_compressed_cache(pair, batch):
    _, ours = pair()
    tokens, mask = batch("x" * 9, "..xxxxxxx").values()
    cache = ours(tokens[:, :8], mask[:, :8]).past_key_values
    cut = cache.layers[1]
    cut.keys, cut.values = cut.keys[:, :, -4:], cut.values[:, :, -4:]
    with pytest.raises(ValueError, match="expected a mask for 5 keys, got one for 9"):
        ours(tokens[:, 8:], mask, past_key_values=cache)


@pytest.mark.parametrize("family", ["llama", "mistral", "deepseek_v3"])
@pytest.mark.parametrize("rows", [["xxxxxxxx"], ["xxxxxxxx", "..xxxxxx"]], ids=["one", "padded"])
def test_generating_without_the_first_layer(pair, batch, family, rows):
    stock, ours = pair(family)
    stock.set_attn_implementation("sdpa")
    del stock.model.layers[0], ours.model.layers[0]
    inputs = batch(*rows)
    assert_close(*(model.generate(**inputs, **GREEDY).logits for model in (ours, stock)))


def test_a_prompt_in_chunks_without_the_first_layer(pair, batch):
    stock, ours = pair()
    del stock.model.layers[0], ours.model.layers[0]
    inputs = batch("x" * 8)
    expected = stock.generate(**inputs, **GREEDY).logits
    assert_close(ours.generate(**inputs, **GREEDY, prefill_chunk_size=4).logits, expected)


LOAD = """
import sys, torch
model, inputs, expected = torch.load(sys.argv[1], weights_only=False)
torch.testing.assert_close(model(**inputs).logits, expected, atol=2e-4, rtol=1e-4)
assert model.config._attn_implementation == "ridgeline"
"""


@pytest.mark.parametrize("by", ["accelerate", "name"])
def test_a_saved_model_with_no_layer_of_ours_runs_in_a_new_process(build, batch, tmp_path, by):
    model, inputs = build(), batch("x" * 8)
    if by == "accelerate":
        peft = pytest.importorskip("peft")
        model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj", "v_proj"])).eval()
    expected = model(**inputs).logits
    accelerate(model) if by == "accelerate" else model.set_attn_implementation("ridgeline")
    torch.save((model, inputs, expected), tmp_path / "model.pt")
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, "-c", LOAD, tmp_path / "model.pt"], env=environment, check=True)


@pytest.mark.parametrize("part", ["", "model"])
def test_a_model_built_from_the_same_configuration_is_unchanged(build, batch, calls, part):
    ours, inputs = build(), batch("..xxx")
    other = type(ours)(ours.config).eval()
    accelerate(ours.get_submodule(part))
    with torch.enable_grad():
        other(**inputs).logits.sum().backward()
    assert (other.config._attn_implementation, dict(calls)) == ("eager", {})
    ours(**inputs)
    assert len(calls["ragged_prefill"]) == 2
    assert ours.get_submodule(part).config is ours.model.layers[0].self_attn.config


def test_a_model_inside_another_keeps_attention_that_was_left(build):
    model = build()
    model.model.draft = build(head_dim=24)
    assert "head size 24" in str(accelerate(model))
    assert model.config._attn_implementation == "ridgeline"
    assert model.model.draft.config._attn_implementation == "eager"
