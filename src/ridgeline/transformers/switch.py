"""Switches a loaded model to the ops."""

from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from ..ops.dispatch import BACKENDS
from ..ops.prefill import HEAD_DIMS
from .attention_function import NAME
from .configs import choose_attention
from .modules import REPLACED, SUBCLASSES, Accelerated, DeepseekV3Attention
from .patches import is_trusted
from .report import Report

# These take their masks from Transformers as we do. Flash attention also reads packing from `position_ids`.
REPLACEABLE = (NAME, "eager", "sdpa", "flex_attention")
FAMILIES = "Llama, Mistral, Qwen2, Qwen3, Gemma 2 and 3 or DeepSeek-V3"


def accelerate(model: nn.Module) -> Report:
    """Switches a Transformers model, in place, to our attention, QKV projection and router where they apply.

    Weights stay where they are and keep their names. Returns what was changed, and what was left and why.
    """
    if not isinstance(model, nn.Module) or not any(isinstance(m, PreTrainedModel) for m in model.modules()):
        raise TypeError(f"model: expected a Transformers model, got {type(model).__name__}")

    report = Report()
    _switch_attention(model, report)
    for name, layer in model.named_modules():
        if subclass := _subclass_for(layer):
            reason = REPLACED if "forward" in vars(layer) else subclass.obstacle(layer)
            if reason is None:
                layer.__class__ = subclass
            report.add(subclass.part, name, reason)
    if not report.changed and not report.left:
        report.add("everything", type(model).__name__, f"it has no layer of {FAMILIES}")
    return report


def _subclass_for(layer: nn.Module) -> type[Accelerated] | None:
    return type(layer) if isinstance(layer, Accelerated) else SUBCLASSES.get(type(layer))


def _attention_layers(model: nn.Module) -> dict[PreTrainedModel, dict[str, Any]]:
    """Groups the layers by the innermost model around them, which builds their masks."""
    groups: dict[PreTrainedModel, dict[str, Any]] = {}

    def visit(name: str, module: nn.Module, owner: PreTrainedModel | None) -> None:
        if isinstance(module, PreTrainedModel):
            owner = module
        elif owner is not None and (
            name.endswith("self_attn") or type(module).__name__.endswith("Attention")
        ):
            groups.setdefault(owner, {})[name] = module
            return
        for child_name, child in module.named_children():
            visit(f"{name}.{child_name}" if name else child_name, child, owner)

    visit("", model, None)
    return groups


def _switch_attention(model: nn.Module, report: Report) -> None:
    """Switches all of a model's layers or none, since only our attention can read our masks."""
    switching = []
    for owner, layers in _attention_layers(model).items():
        reasons = {name: _attention_obstacle(layer) for name, layer in layers.items()}
        blocker = next((name for name, reason in reasons.items() if reason), None)
        if blocker is None:
            switching += [owner, *layers.values()]  # a copied layer has a configuration of its own
        for name, reason in reasons.items():
            report.add("attention", name, reason or (blocker and f"it shares its mask with {blocker}"))
    if configs := [module.config for module in switching if module.config._attn_implementation != NAME]:
        choose_attention(model, configs)


def _attention_obstacle(layer: Any) -> str | None:
    if (subclass := _subclass_for(layer)) is None:
        return f"{type(layer).__name__} is not a layer of {FAMILIES}"
    # A `device_map` only wraps the layer's own forward.
    if not is_trusted(subclass.stock.forward) or (
        "forward" in vars(layer) and not hasattr(layer, "_hf_hook")
    ):
        return REPLACED
    config = layer.config
    if devices := {weight.device.type for weight in layer.parameters()} - {*BACKENDS, "meta"}:
        return f"it is on {devices.pop()}"
    if config._attn_implementation not in REPLACEABLE:
        return f'it uses {config._attn_implementation}; load it with attn_implementation="sdpa" to switch'
    if config.output_attentions:
        return "the configuration asks for attention weights"
    if not (layer.is_causal and getattr(config, "is_causal", True)):
        return "it is bidirectional"
    is_latent = isinstance(layer, DeepseekV3Attention.stock)
    for width in (layer.qk_head_dim, layer.v_head_dim) if is_latent else (layer.head_dim,):
        if width not in HEAD_DIMS:
            return f"its head size {width} is not one of 16, 32, ... {HEAD_DIMS[-1]}"
    if all(weight.dtype == torch.float64 for weight in layer.parameters()):
        return "it runs in float64"
    return None
