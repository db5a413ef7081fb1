"""A model that someone has patched, pruned, pickled or shared behaves as the stock one does."""

import copy
import functools
import gc
import os
import pickle
import subprocess
import sys
import weakref

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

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
        ("llama", torch.nn.Linear, "_call_impl"),
        ("deepseek_v3", deepseek.DeepseekV3TopkRouter, "_call_impl"),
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


class Halving(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), options=None):
        result = function(*args, **(options or {}))
        halved = torch.nn.functional.linear, torch.nn.functional.scaled_dot_product_attention
        return result / 2 if function in halved else result


class HalvingProducts(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), options=None):
        result = function(*args, **(options or {}))
        return result / 2 if function is torch.ops.aten.mm.default else result


class HalvingTensor(torch.Tensor):
    @classmethod
    def __torch_function__(cls, function, types, args=(), options=None):
        result = super().__torch_function__(function, types, args, options)
        return result / 2 if function is torch.nn.functional.linear else result


@pytest.mark.parametrize("family", ["llama", "deepseek_v3"])
@pytest.mark.parametrize("mode", [Halving, HalvingProducts])
def test_a_mode_gets_the_calls_that_an_op_would_skip(pair, batch, calls, family, mode):
    (stock, ours), inputs = pair(family), batch("x", "x")
    stock.set_attn_implementation("sdpa")
    with torch.device("cpu"), mode():
        assert_close(ours(**inputs).logits, stock(**inputs).logits)
    assert not calls


def test_a_tensor_subclass_gets_the_projections(pair, batch):
    stock, ours = pair()
    embeddings = stock.model.embed_tokens(batch("xxx")["input_ids"]).as_subclass(HalvingTensor)
    assert_close(ours(inputs_embeds=embeddings).logits, stock(inputs_embeds=embeddings).logits)


def test_the_ops_run_under_a_default_device_and_after_a_mode(build, batch, calls):
    model = build()
    with Halving():
        accelerate(model)
    with torch.device("cpu"):
        model(**batch("xxx"))
    assert len(calls["qkv_projection"]) == len(calls["ragged_prefill"]) == 2


def test_a_compiled_model_stands_aside_only_under_a_mode(pair, batch):
    (stock, ours), tokens, graphs = pair(num_hidden_layers=1), batch("xxx")["input_ids"], []
    stock.set_attn_implementation("sdpa")
    torch.compiler.reset()
    compiled = torch.compile(ours, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)
    with torch.device("cpu"):
        assert_close(compiled(tokens).logits, stock(tokens).logits)
    with Halving():
        compiled(tokens)
    assert ["ridgeline.qkv_projection" in graph.code for graph in graphs] == [True, False]


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_model_uses_the_ops(pair, batch, strict):
    (stock, ours), tokens = pair(num_hidden_layers=1), batch("xxx")["input_ids"]
    options = {"use_cache": False, "attention_mask": None}
    program = torch.export.export(ours, (tokens,), options, strict=strict)
    assert "ridgeline.qkv_projection" in program.graph_module.code
    assert_close(program.module()(tokens, **options).logits, stock(tokens).logits)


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


@pytest.mark.parametrize("part", ["", "model"])
@pytest.mark.parametrize("through", ["the model", "the original"])
def test_later_settings_reach_the_whole_model(build, batch, tmp_path, part, through):
    stock, inputs = build(), batch("..xxx")
    ours = copy.deepcopy(stock)
    original = ours.config
    accelerate(ours.get_submodule(part))
    for config in (stock.config, ours.config if through == "the model" else original):
        config.output_hidden_states, config.num_hidden_layers, config.note = True, 1, "brief"
        del config.note
    assert_close(ours(**inputs).hidden_states[-1][:, 2:], stock(**inputs).hidden_states[-1][:, 2:])
    for name, model in {"stock": stock, "ours": ours}.items():
        model.resize_token_embeddings(120, mean_resizing=False)
        model.save_pretrained(tmp_path / name)
    assert ours.config.vocab_size == ours.model.config.vocab_size == original.vocab_size == 120
    assert (tmp_path / "ours/config.json").read_text() == (tmp_path / "stock/config.json").read_text()
    assert (ours.config._attn_implementation, original._attn_implementation) == ("ridgeline", "eager")
    assert not hasattr(original, "note")


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_has_one_configuration_of_its_own(build, clone):
    model = build()
    original = model.config
    accelerate(model.model)
    copied = clone(model)
    copied.config.num_hidden_layers = 1
    assert (copied.model.config.num_hidden_layers, copied.config._attn_implementation) == (1, "ridgeline")
    assert model.config.num_hidden_layers == original.num_hidden_layers == 2


def test_the_outer_model_follows_the_inner_ones_attention(build, batch, calls):
    stock, inputs = build("qwen2"), batch("xxxx")
    stock.set_attn_implementation("sdpa")
    ours = copy.deepcopy(stock)
    accelerate(ours.model)
    options = GREEDY | {"cache_implementation": "static", "disable_compile": True}
    assert_close(*(model.generate(**inputs, **options).logits for model in (ours, stock)))
    assert len(calls["ragged_prefill"]) == 6
    ours.set_attn_implementation("sdpa")
    assert ours.model.config._attn_implementation == "sdpa"


def test_an_outer_model_that_cannot_be_found_still_agrees(build, batch):
    stock, inputs = build("qwen2"), batch("xxxx")
    stock.set_attn_implementation("sdpa")
    ours = copy.deepcopy(stock)
    gc.freeze()
    try:
        accelerate(ours.model)
    finally:
        gc.unfreeze()
    ours.config.num_hidden_layers = stock.config.num_hidden_layers = 1
    options = GREEDY | {"cache_implementation": "static", "disable_compile": True}
    assert_close(*(model.generate(**inputs, **options).logits for model in (ours, stock)))


def test_a_sibling_in_the_same_container_is_unchanged(build):
    ours = build()
    both = torch.nn.ModuleList([ours, type(ours)(ours.config)])
    accelerate(ours.model)
    assert [model.config._attn_implementation for model in both] == ["ridgeline", "eager"]


@pytest.mark.parametrize("part", ["", "model.language_model"])
def test_a_nested_configuration_shares_all_but_attention(build, part):
    vision = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.Gemma3Config(text_config=build("gemma3_text").config, vision_config=vision)
    model = transformers.Gemma3ForConditionalGeneration(config)
    before = config.text_config._attn_implementation
    accelerate(model.get_submodule(part))
    config.image_token_index, config.text_config.sliding_window = 7, 3
    text = model.model.language_model.config
    assert text is model.config.text_config
    assert (model.config.image_token_index, text.sliding_window) == (7, 3)
    assert (text._attn_implementation, config.text_config._attn_implementation) == ("ridgeline", before)


def test_the_original_configuration_keeps_no_twin_alive(build):
    model = build()
    original = model.config
    accelerate(model)
    twin = weakref.ref(model.config)
    del model
    gc.collect()
    original.use_cache = False
    assert twin() is None


def test_a_model_inside_another_keeps_attention_that_was_left(build):
    model = build()
    model.model.draft = build(head_dim=24)
    assert "head size 24" in str(accelerate(model))
    assert model.config._attn_implementation == "ridgeline"
    assert model.model.draft.config._attn_implementation == "eager"
