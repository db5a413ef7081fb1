"""Small random models of each family, and a count of the ops that they reach."""

import collections
import copy

import pytest
import torch

# One set of sizes, since each new one costs a GPU another compilation.
SIZES = {
    "vocab_size": 96,
    "hidden_size": 128,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 256,
    "initializer_range": 0.15,  # large enough for sharp attention, where a wrong key shows
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
}
MIXED_WINDOWS = {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]}
FAMILIES = {
    "llama": {},
    "mistral": {"sliding_window": 6},
    "qwen2": {"use_sliding_window": True, **MIXED_WINDOWS},
    "qwen3": {},
    "gemma2": {"attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 24, **MIXED_WINDOWS},
    "gemma3_text": {"query_pre_attn_scalar": 24, **MIXED_WINDOWS},
    "deepseek_v3": {
        "num_key_value_heads": 4,
        "head_dim": 16,
        "q_lora_rank": 48,
        "kv_lora_rank": 128,
        "qk_nope_head_dim": 16,
        "qk_rope_head_dim": 16,
        "v_head_dim": 48,
        "first_k_dense_replace": 1,
        "moe_intermediate_size": 16,
        "n_routed_experts": 16,
        "n_group": 4,
        "topk_group": 2,
        "num_experts_per_tok": 3,
        "experts_implementation": "eager",
    },
}


@pytest.fixture(params=FAMILIES)
def family(request):
    return request.param


@pytest.fixture
def build(backend):
    """Makes a stock model with eager attention, the one kind that applies every option in every release."""
    transformers = pytest.importorskip("transformers")

    def build(family="llama", **options):
        config = transformers.AutoConfig.for_model(family, **SIZES | FAMILIES.get(family, {}) | options)
        model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
        for name, tensor in model.state_dict().items():
            if name.endswith(("bias", "norm.weight")):
                tensor += 0.2 * torch.randn_like(tensor)
        return model.eval().to(backend.device)

    with torch.no_grad():
        yield build


@pytest.fixture
def pair(build):
    """Makes a stock model and an accelerated copy."""
    from ridgeline.transformers import accelerate

    def pair(*args, **options):
        stock = build(*args, **options)
        ours = copy.deepcopy(stock)
        accelerate(ours)
        return stock, ours

    return pair


@pytest.fixture
def batch(backend):
    """Makes a model's inputs from a picture of its padding: "..xxx" is two pads, then three tokens."""

    def batch(*rows):
        mask = torch.tensor([[int(mark == "x") for mark in row] for row in rows], device=backend.device)
        return {"input_ids": torch.randint_like(mask, 2, SIZES["vocab_size"]) * mask, "attention_mask": mask}

    return batch


@pytest.fixture
def calls(monkeypatch):
    """The arguments of each call that a model has made to each op."""
    from ridgeline.transformers import attention_function, modules

    seen = collections.defaultdict(list)

    def watch(module, name):
        op = getattr(module, name)

        def watched(*args, **options):
            # Attention takes the same queries to a second call for the padding among them.
            if not (name == "ragged_prefill" and seen[name] and seen[name][-1][0] is args[0]):
                seen[name].append(args)
            return op(*args, **options)

        monkeypatch.setattr(module, name, watched)

    watch(attention_function, "ragged_prefill")
    watch(attention_function, "mla_decode")
    watch(modules, "qkv_projection")
    watch(modules, "route_experts")
    return seen
