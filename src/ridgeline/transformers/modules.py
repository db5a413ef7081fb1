"""Subclasses that hand part of a layer's work to an op and leave the rest to the layer's own `forward`.

They add no parameters, and look at the layer on every call, so an adapter or hook added later is respected.
"""

import sys
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses import FakeTensor
from torch.nn.modules import module as hooks
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.models.deepseek_v3 import modeling_deepseek_v3 as deepseek_v3
from transformers.models.gemma2 import modeling_gemma2 as gemma2
from transformers.models.gemma3 import modeling_gemma3 as gemma3
from transformers.models.llama import modeling_llama as llama
from transformers.models.mistral import modeling_mistral as mistral
from transformers.models.qwen2 import modeling_qwen2 as qwen2
from transformers.models.qwen3 import modeling_qwen3 as qwen3

from ..ops import qkv_projection, route_experts
from ..ops.checks import FLOATS
from ..ops.dispatch import BACKENDS
from ..ops.mla import LATENT_WIDTHS, MAX_HEADS, ROPE_WIDTHS
from ..ops.routing import MAX_EXPERTS
from .attention_function import NAME, is_training
from .overlay import Overlay
from .patches import is_call_patched, is_intercepted, is_patched, is_trusted

REPLACED = "its forward has been replaced"
PROJECTIONS = ("q_proj", "k_proj", "v_proj")
# Any other subclass may be quantised or sharded. torch.export traces with fake tensors.
PLAIN_TENSORS = (nn.Parameter, Tensor, FakeTensor)


class Accelerated(nn.Module):
    """Comes before the Transformers class, `stock`, in a subclass's bases."""

    part: str
    stock: Any

    def __init_subclass__(cls) -> None:
        cls.stock = cls.__bases__[-1]

    @classmethod
    def obstacle(cls, layer: Any) -> str | None:
        """Says why the op can't stand in for this layer's part, if it can't."""
        # An overlay passes for the layer only in code that we know. Other code gets the layer itself.
        return cls.part_obstacle(layer) if is_trusted(cls.stock.forward) else REPLACED

    @classmethod
    def part_obstacle(cls, layer: Any) -> str | None:
        raise NotImplementedError

    def overlay(self, hidden_states: Tensor) -> Overlay:
        raise NotImplementedError

    def forward(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        device = hidden_states.device.type
        applies = (
            device in BACKENDS
            and hidden_states.dtype in FLOATS
            and type(hidden_states) in PLAIN_TENSORS
            and not (torch.is_autocast_enabled(device) or is_training(self) or is_intercepted())
            and not self.obstacle(self)
        )
        layer = self.overlay(hidden_states) if applies else self
        return self.stock.forward(layer, hidden_states, *args, **kwargs)


class FusedProjections(Accelerated):
    part = "QKV projection"

    @classmethod
    def part_obstacle(cls, layer: Any) -> str | None:
        for name in PROJECTIONS:
            if reason := _why_not_read(layer._modules.get(name), nn.Linear):
                return f"{name} {reason}"
        return _why_not_overlaid(layer, cls.stock)

    def overlay(self: Any, hidden_states: Tensor) -> Overlay:
        # The modules' own tables, since `nn.Module.__getattr__` costs more than the rest of this.
        q_proj, k_proj, v_proj = self._modules["q_proj"], self._modules["k_proj"], self._modules["v_proj"]
        of_q, of_k, of_v = q_proj._parameters, k_proj._parameters, v_proj._parameters
        weights = of_q["weight"], of_k["weight"], of_v["weight"]
        biases = of_q["bias"], of_k["bias"], of_v["bias"]
        q, k, v = qkv_projection(hidden_states, *weights, *biases, head_dim=self.head_dim)
        return Overlay(
            self,
            q_proj=partial(_reuse, q, hidden_states, q_proj),
            k_proj=partial(_reuse, k, hidden_states, k_proj),
            v_proj=partial(_reuse, v, hidden_states, v_proj),
        )


class LlamaAttention(FusedProjections, llama.LlamaAttention): ...


class MistralAttention(FusedProjections, mistral.MistralAttention): ...


class Qwen2Attention(FusedProjections, qwen2.Qwen2Attention): ...


class Qwen3Attention(FusedProjections, qwen3.Qwen3Attention): ...


class Gemma2Attention(FusedProjections, gemma2.Gemma2Attention): ...


class Gemma3Attention(FusedProjections, gemma3.Gemma3Attention): ...


class DeepseekV3Attention(Accelerated, deepseek_v3.DeepseekV3Attention):
    part = "latent decoding"

    @classmethod
    def part_obstacle(cls, layer: Any) -> str | None:
        if layer.config._attn_implementation != NAME:
            return "the layer's attention is not Ridgeline's"
        if layer.num_heads > MAX_HEADS:
            return f"it has {layer.num_heads} heads, over {MAX_HEADS}"
        if layer.kv_lora_rank not in LATENT_WIDTHS or layer.qk_rope_head_dim not in ROPE_WIDTHS:
            return f"mla_decode has no kernel for widths {layer.kv_lora_rank} and {layer.qk_rope_head_dim}"
        if reason := _why_not_read(layer.kv_b_proj, nn.Linear):
            return f"kv_b_proj {reason}"
        if layer.kv_b_proj.bias is not None:
            return "kv_b_proj has a bias"
        if is_patched(layer, cls.stock, "expand_kv"):
            return "its expand_kv has been replaced"
        return _why_not_overlaid(layer, cls.stock)

    def overlay(self, hidden_states: Tensor) -> Overlay:
        return Overlay(self, is_latent=True, expand_kv=lambda latents, rotary_keys: (latents, rotary_keys))


class DeepseekV3MoE(Accelerated, deepseek_v3.DeepseekV3MoE):
    part = "router"

    @classmethod
    def part_obstacle(cls, layer: Any) -> str | None:
        if reason := _why_not_read(layer.gate, deepseek_v3.DeepseekV3TopkRouter):
            return f"gate {reason}"
        gate = layer.gate
        if gate.num_experts > MAX_EXPERTS:
            return f"it has {gate.num_experts} experts, over {MAX_EXPERTS}"
        if gate.top_k > gate.topk_group * (gate.num_experts // gate.num_group):
            return "it chooses more experts than its kept groups hold"
        return None

    def overlay(self, hidden_states: Tensor) -> Overlay:
        return Overlay(self, gate=partial(_route, self.gate))


SUBCLASSES: dict[type, type[Accelerated]] = {
    subclass.stock: subclass
    for subclass in (*FusedProjections.__subclasses__(), *Accelerated.__subclasses__())
    if subclass is not FusedProjections
}


def _why_not_read(module: Any, kind: type) -> str | None:
    """Says why computing from a module's weights might differ from calling it, if it might."""
    actual = type(module)
    if actual is not kind:
        return f"is a {actual.__module__}.{actual.__name__}"
    if module._forward_hooks or module._forward_pre_hooks or is_call_patched(module):
        return "has a hook or a replaced forward"
    if hooks._global_forward_hooks or hooks._global_forward_pre_hooks:
        return "is under a global forward hook"
    weight = module._parameters.get("weight")
    if type(weight) not in PLAIN_TENSORS:
        return f"has a weight of type {type(weight).__name__}"
    if kind is nn.Linear:
        bias = module._parameters.get("bias", False)
        if bias is not None and type(bias) not in PLAIN_TENSORS:
            return "has a bias that is not a plain parameter"
    return None if weight.dtype in FLOATS else f"has a weight in {weight.dtype}"


def _why_not_overlaid(layer: Any, stock: type) -> str | None:
    """An attention layer passes itself on to the attention function."""
    eager = sys.modules[stock.__module__].eager_attention_forward
    function = ALL_ATTENTION_FUNCTIONS.get(layer.config._attn_implementation, eager)
    return None if is_trusted(function) else "its attention function has been replaced"


def _reuse(heads: Tensor, source: Tensor, projection: nn.Module, x: Tensor) -> Tensor:
    """The result is already split into heads, as the layer is about to view it."""
    return heads if x is source else projection(x)


def _route(gate: Any, hidden_states: Tensor) -> tuple[None, Tensor, Tensor]:
    """Gives no logits: Transformers collects them with a hook, and a hooked router is called as it is."""
    weights, ids = route_experts(
        hidden_states.flatten(0, -2),
        gate.weight,
        gate.e_score_correction_bias,
        top_k=gate.top_k,
        num_groups=gate.num_group,
        top_groups=gate.topk_group,
        scale=gate.routed_scaling_factor,
        renormalize=bool(gate.norm_topk_prob),
    )
    return None, weights, ids
