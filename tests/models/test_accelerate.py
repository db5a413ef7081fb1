"""What `accelerate` changes, and what it leaves to the model's own code."""

import copy
import gc
import os
import pickle
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch

transformers = pytest.importorskip("transformers")

from transformers.masking_utils import create_bidirectional_mask  # noqa: E402

from ridgeline.transformers import accelerate  # noqa: E402

assert_close = partial(torch.testing.assert_close, atol=2e-4, rtol=1e-4)
on_the_cpu = pytest.mark.backends("cpu")
on_devices = pytest.mark.backends("cpu", "cuda")


class Adapter(torch.nn.Linear):
    """Like a LoRA layer, it has the base weight where a careless reader would look."""

    def __init__(self, base):
        super().__init__(base.in_features, base.out_features, bias=False)
        self.weight = base.weight

    def forward(self, x):
        return 1.5 * super().forward(x)


class WrappedWeight(torch.nn.Parameter):
    pass


def wrap(layer, name):
    setattr(layer, name, Adapter(getattr(layer, name)))


def hook(layer, name):
    getattr(layer, name).register_forward_hook(lambda module, inputs, output: -output)


def patch(layer, name):
    linear = getattr(layer, name)
    linear.forward = lambda x: 2 * x @ linear.weight.T


def subclass_weight(layer, name):
    linear = getattr(layer, name)
    linear.weight = WrappedWeight(linear.weight.data)


@on_the_cpu
def test_the_report(build):
    model = build()
    assert str(accelerate(model)) == "changed attention in 2 layers\nchanged QKV projection in 2 layers"
    assert accelerate(model).changed[0] == ("attention", "model.layers.0.self_attn", None)
    assert str(accelerate(build("deepseek_v3", kv_lora_rank=32))).splitlines() == [
        "changed attention in 2 layers",
        "changed router in model.layers.1.mlp",
        "left latent decoding in 2 layers: mla_decode has no kernel for widths 32 and 16",
    ]


@on_the_cpu
def test_weights_and_the_saved_checkpoint_are_unchanged(build, family, tmp_path):
    model = build(family)
    model.save_pretrained(tmp_path / "before")
    addresses = {name: tensor.data_ptr() for name, tensor in model.state_dict().items()}
    assert not accelerate(model).left
    assert {name: tensor.data_ptr() for name, tensor in model.state_dict().items()} == addresses
    model.save_pretrained(tmp_path / "after")
    before, after = ({f.name: f.read_bytes() for f in (tmp_path / d).iterdir()} for d in ("before", "after"))
    assert before == after


@on_the_cpu
def test_loading_by_name(build, batch, calls, tmp_path):
    stock, inputs = build("mistral"), batch("x" * 9)
    stock.save_pretrained(tmp_path)
    ours = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, attn_implementation="ridgeline")
    assert_close(ours(**inputs).logits, stock(**inputs).logits)
    assert list(calls) == ["ragged_prefill"]


@on_the_cpu
@pytest.mark.parametrize("alter", [wrap, hook, patch, subclass_weight])
@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize(
    ("family", "name", "op"),
    [("llama", "v_proj", "qkv_projection"), ("deepseek_v3", "kv_b_proj", "mla_decode")],
)
def test_an_altered_projection_is_still_called(build, batch, calls, alter, when, family, name, op):
    stock = build(family)
    ours = copy.deepcopy(stock)
    if when == "after":
        accelerate(ours)
    for model in (stock, ours):
        alter(model.model.layers[0].self_attn, name)
    if when == "before":
        (entry,) = accelerate(ours).left
        assert entry.module == "model.layers.0.self_attn"
        assert entry.reason.startswith(name)
    inputs = batch("x", "x")
    assert_close(ours(**inputs).logits, stock(**inputs).logits)
    assert len(calls[op]) == 1


@on_the_cpu
def test_lora_from_peft(build, batch, calls):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    model, inputs = peft.get_peft_model(build(), config).eval(), batch("x" * 9)
    expected = model(**inputs).logits
    assert "left QKV projection in 2 layers: q_proj is a peft." in str(accelerate(model))
    assert_close(model(**inputs).logits, expected)
    assert list(calls) == ["ragged_prefill"]


@on_devices
@pytest.mark.parametrize("family", ["llama", "gemma2", "deepseek_v3"])
def test_a_custom_mask_goes_to_the_models_own_attention(pair, batch, calls, family):
    stock, ours = pair(family)
    tokens, bias = batch("x" * 8, "x" * 8)["input_ids"], torch.randn(2, 1, 8, 8, device=stock.device)
    assert_close(ours(tokens, bias).logits, stock(tokens, bias).logits)
    assert "ragged_prefill" not in calls


@on_the_cpu
@pytest.mark.parametrize("family", ["mpnet", "roformer"])
def test_a_model_that_adds_its_mask_itself_ignores_its_padding(batch, family):
    sizes = {"vocab_size": 96, "hidden_size": 32, "num_attention_heads": 2, "num_hidden_layers": 1}
    stock, ours = (
        transformers.AutoModel.from_config(
            transformers.AutoConfig.for_model(family, **sizes, initializer_range=0.3),
            attn_implementation=name,
        ).eval()
        for name in ("eager", "ridgeline")
    )
    ours.load_state_dict(stock.state_dict())
    inputs = batch("xxxxxx", "xxx...")
    assert_close(ours(**inputs)[0], stock(**inputs)[0])


@pytest.mark.parametrize(
    ("q_shape", "mask_rows"), [((2, 4, 5, 16), 2), ((2, 4, 1, 16), 1), ((1, 4, 5, 16), 0)]
)
def test_a_mask_or_queries_can_be_broadcast(q_shape, mask_rows):
    q, (k, v) = torch.randn(q_shape), torch.randn(2, 2, 4, 7, 16)
    is_token = (torch.arange(7) < torch.tensor([[4], [6]]))[:mask_rows]
    results = []
    for name in ("ridgeline", "sdpa"):
        config = transformers.BertConfig(attn_implementation=name)
        mask = (
            create_bidirectional_mask(config, torch.zeros(mask_rows, 1, 8), is_token) if mask_rows else None
        )
        results.append(
            transformers.AttentionInterface()[name](torch.nn.Module(), q, k, v, mask, is_causal=False)
        )
    assert_close(*results)


@on_the_cpu
def test_attention_weights_and_router_logits_are_returned(pair, batch, family):
    stock, ours = pair(family)
    inputs = batch("x" * 9, "x" * 9) | {"output_attentions": True}
    assert len(stock(**inputs).attentions) == 2
    assert_close(ours(**inputs).attentions, stock(**inputs).attentions)
    if family == "deepseek_v3":
        seen = []
        for model in (stock, ours):
            model.model.layers[1].mlp.gate.register_forward_hook(
                lambda gate, x, output: seen.append(output[0])
            )
            model(**inputs)
        assert_close(*seen)


@on_the_cpu
def test_a_bidirectional_call(pair, batch):
    stock, ours = pair()
    for inputs in (batch("xxxxx", "xxxxx"), batch("xxxxx", "xxx..")):
        assert_close(ours(**inputs, is_causal=False).logits, stock(**inputs, is_causal=False).logits)


@on_the_cpu
def test_training_uses_the_models_own_code(pair, batch, calls, family):
    inputs, gradients = batch("xxxxxxxxx", "xxxxxx..."), []
    labels = inputs["input_ids"].masked_fill(inputs["attention_mask"] == 0, -100)
    for model in pair(family):
        with torch.enable_grad():
            model.train()(**inputs, labels=labels).loss.backward()
        gradients.append(model.get_input_embeddings().weight.grad)
    assert_close(*gradients)
    assert not calls


@on_the_cpu
def test_training_without_padding_gives_sdpa_no_mask(pair, batch, monkeypatch):
    stock, ours = pair()
    inputs, masks = batch("xxxxx", "xxxxx"), []
    sdpa = torch.nn.functional.scaled_dot_product_attention
    monkeypatch.setattr(
        torch.nn.functional,
        "scaled_dot_product_attention",
        lambda *args, **options: masks.append(options["attn_mask"]) or sdpa(*args, **options),
    )
    with torch.enable_grad():
        assert_close(ours.train()(**inputs).logits, stock(**inputs).logits)
    assert masks == [None, None]


@on_the_cpu
def test_copied_layers_are_switched_too(build, batch, calls):
    model, inputs = build(), batch("..xxx")
    model.model.layers[1] = copy.deepcopy(model.model.layers[1])
    expected = model(**inputs).logits
    assert not accelerate(model).left
    assert_close(model(**inputs).logits[:, 2:], expected[:, 2:])
    assert len(calls["ragged_prefill"]) == 2


@on_the_cpu
@pytest.mark.parametrize("by", ["subclass", "patch"])
def test_a_layer_of_the_users_own_keeps_its_mask(build, batch, by):
    model, inputs = build(), batch("..xxx")
    layer = model.model.layers[1].self_attn
    stock_forward = type(layer).forward

    def forward(self, attention_mask, **options):
        return stock_forward(self, attention_mask=attention_mask + torch.eye(5), **options)

    if by == "subclass":
        layer.__class__ = type("Biased", (type(layer),), {"forward": forward})
    else:
        layer.forward = partial(forward, layer)
    expected = model(**inputs).logits
    assert accelerate(model).left[0].reason == "it shares its mask with model.layers.1.self_attn"
    assert_close(model(**inputs).logits, expected)


@on_devices
def test_autocast(pair, batch, calls):
    stock, ours = pair()
    inputs = batch(*["x" * 40] * 4)
    exact = stock(**inputs).logits
    with torch.autocast(stock.device.type, torch.bfloat16):
        errors = [(model(**inputs).logits - exact).square().mean().sqrt() for model in (ours, stock)]
    assert errors[0] <= 1.1 * errors[1]
    assert [arguments[0].dtype for arguments in calls["ragged_prefill"]] == [torch.bfloat16] * 2


@on_the_cpu
@pytest.mark.parametrize(
    ("family", "options", "reason"),
    [
        ("llama", {"head_dim": 24}, "head size 24"),
        ("llama", {"output_attentions": True}, "asks for attention weights"),
        ("llama", {"dtype": torch.float64}, "float64"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "bidirectional"),
        ("phi3", {}, "Phi3Attention is not a layer of"),
    ],
)
def test_attention_that_we_cannot_run_is_left(build, batch, family, options, reason):
    model, inputs = build(family, **options), batch("x" * 9)
    expected = model(**inputs).logits
    assert reason in accelerate(model).left[0].reason
    assert model.config._attn_implementation == "eager"
    assert_close(model(**inputs).logits, expected)


@on_the_cpu
def test_flash_attention_is_left(build):
    model = build()
    model.config._attn_implementation = "flash_attention_2"
    report = accelerate(model)
    assert {entry.part for entry in report.changed} == {"QKV projection"}
    assert "it uses flash_attention_2" in report.left[0].reason


@on_the_cpu
def test_images_in_gemma3_keep_their_bidirectional_blocks(build, batch, calls):
    vision = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.Gemma3Config(
        text_config=build("gemma3_text").config,
        vision_config=vision | {"image_size": 8, "patch_size": 4},
        mm_tokens_per_image=4,
        image_token_index=1,
    )
    model = transformers.Gemma3ForConditionalGeneration(config).eval()
    torch.nn.init.normal_(model.model.multi_modal_projector.mm_input_projection_weight)
    text = batch("x" * 12) | {"token_type_ids": torch.zeros(1, 12, dtype=torch.int64)}
    image = copy.deepcopy(text) | {"pixel_values": torch.randn(1, 3, 8, 8)}
    image["input_ids"][:, 3:7] = image["token_type_ids"][:, 3:7] = 1
    expected = [model(**inputs).logits for inputs in (image, text)]
    assert "SiglipAttention is not a layer of" in str(accelerate(model))
    assert_close(model(**image).logits, expected[0])
    assert "ragged_prefill" not in calls
    assert_close(model(**text).logits, expected[1])
    assert len(calls["ragged_prefill"]) == 2


@on_the_cpu
def test_what_attention_cannot_apply_is_refused(pair, batch):
    _, ours = pair()
    with pytest.raises(ValueError, match="position_bias: "):
        ours(**batch("xxx"), position_bias=torch.zeros(1, 4, 3, 3))
    with pytest.raises(ValueError, match="cu_seq_lens_q: expected one row"):
        ours(**batch("xxx", "xxx"), cu_seq_lens_q=torch.tensor([0, 3, 6]))


@on_the_cpu
def test_threads_share_a_model(pair, batch):
    stock, ours = pair("qwen3")
    batches = [batch("x" * length) for length in range(5, 21)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda inputs: ours(**inputs).logits.detach(), batches))
    assert_close(results, [stock(**inputs).logits for inputs in batches])


@on_the_cpu
def test_a_model_can_be_copied_pickled_switched_back_and_freed(pair, batch, calls):
    stock, ours = pair("deepseek_v3")
    inputs = batch("x")
    for clone in (copy.deepcopy(ours), pickle.loads(pickle.dumps(ours))):
        assert_close(clone(**inputs).logits, stock(**inputs).logits)
    ours.set_attn_implementation("sdpa")
    assert_close(ours(**inputs).logits, stock(**inputs).logits)
    assert len(calls.pop("mla_decode")) == 4

    layer = weakref.ref(ours.model.layers[0].self_attn)
    gc.disable()
    try:
        del ours
        assert layer() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("model", ["a name", torch.nn.Linear(1, 1)])
def test_anything_but_a_model_is_refused(model):
    with pytest.raises(TypeError, match="model: expected a Transformers model"):
        accelerate(model)


def test_a_missing_extra_says_what_to_install():
    code = "import sys; sys.modules['transformers'] = None; import ridgeline.transformers"
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, env=environment)
    assert "pip install" in result.stderr.splitlines()[-1]
