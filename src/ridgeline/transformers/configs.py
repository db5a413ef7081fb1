"""Keeps the choice of our attention with the one model that made it, in this process and the next."""

import copy
from typing import Any

from torch import nn
from transformers import PreTrainedConfig

from .attention_function import NAME


def unshare(model: nn.Module) -> None:
    """Gives the model copies of its configurations, since other models may be built on the same objects."""
    copies: dict[int, Any] = {}  # modules that shared an object share its copy
    for module in model.modules():
        held = {name: value for name, value in vars(module).items() if isinstance(value, PreTrainedConfig)}
        vars(module).update({name: copy.deepcopy(config, copies) for name, config in held.items()})


def unpickled(state: dict[str, Any]) -> dict[str, Any]:
    """A pickle that names this function imports the package, which registers our attention."""
    return state


class _ImportingState(dict[str, Any]):
    def __reduce__(self) -> tuple[Any, ...]:
        return unpickled, (dict(self),)


def import_on_unpickling() -> None:
    """A pickled model may hold nothing of ours but the attention's name, which is set with no hook."""
    stock: Any = PreTrainedConfig.__getstate__

    def get_state(config: PreTrainedConfig) -> Any:
        state = stock(config)
        return _ImportingState(state) if getattr(config, "_attn_implementation", None) == NAME else state

    PreTrainedConfig.__getstate__ = get_state  # type: ignore[assignment, method-assign]
